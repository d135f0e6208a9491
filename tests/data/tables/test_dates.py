import pandas as pd
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.tables.columns import Column, infer_column
from raysweep.data.tables.source_table import convert_frame


def parse_timestamps(cells, column=None):
    table = convert_frame(pd.DataFrame({"date": cells}), "table")
    days = (column or infer_column(table, "date")).parse_values(table)
    return pd.to_datetime(days, unit="D").dt.round("s").dt.strftime("%Y-%m-%d %H:%M").tolist()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("3/20/2023 11:22 PM", "2023-03-20 23:22"),
        ("3/20/2023 12:05 AM", "2023-03-20 00:05"),
        ("3/20/23 12:05 p.m.", "2023-03-20 12:05"),
        ("March 1st, 2023 at 4pm", "2023-03-01 16:00"),
        ("Sept. 2, 2023", "2023-09-02 00:00"),
        ("2nd of March 2023", "2023-03-02 00:00"),
        ("02MAR2023:08:30:00", "2023-03-02 08:30"),
        ("02MAR23:08:30:00", "2023-03-02 08:30"),
        ("02/Mar/2023:08:30:00 +0100", "2023-03-02 07:30"),
        ("Mon Apr  8 07:15:00 2024", "2024-04-08 07:15"),
        ("Mon Apr 08 07:15:00 +0200 2024", "2024-04-08 05:15"),
        ("2. 3. 2023", "2023-03-02 00:00"),
        ("2023年3月2日", "2023-03-02 00:00"),
        ("2023-3-2 8:30 -05:00", "2023-03-02 13:30"),
        ("2023-03-02T08:30:00+01:00", "2023-03-02 07:30"),
        ("20/03/99", "1999-03-20 00:00"),
        ("99/03/20", "1999-03-20 00:00"),
    ],
)
def test_date_spelling_is_parsed(cell, expected):
    assert parse_timestamps([cell]) == [expected]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1/2/2023 1:00 PM", "3/4/2023 2:00 PM"], "table:1: .* could have the day or the month first"),
        (["24/01/05", "24/02/17", "24/03/28"], "table:1: .* could have the day or the year first"),
        (["13/01/85", "14/02/55"], "table:2: '14/02/55' .* could be in the 1900s or the 2000s"),
        (["3/20/2023 13:22 PM"], "isn't a date"),
        (["3/20/2023", "3/21/2023", "22/3/2023"], "table:3: .* isn't a date"),
    ],
)
def test_ambiguous_or_invalid_dates_are_rejected(cells, message):
    with pytest.raises(SweepError, match=message):
        parse_timestamps(cells)


def test_stored_column_keeps_its_field_order_and_century():
    column = Column(name="date", kind="date", date_format="%m/%d/%y %H:%M")
    assert parse_timestamps(["01/02/55 10:00"], column) == ["2055-01-02 10:00"]


@pytest.mark.parametrize(
    "cells",
    [
        pd.to_timedelta([1, 30], unit="h"),
        ["0 days 01:00:00", "12 days 06:00:00"],
        ["Apr  8 07:15:00", "Apr  9 12:00:00"],
        ["Mon Apr  8 07:15:00 EST 2024"],
    ],
)
def test_hour_is_not_parsed_as_a_year(cells):
    assert infer_column(convert_frame(pd.DataFrame({"time": cells}), "table"), "time").kind == "category"
