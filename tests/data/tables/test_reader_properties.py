"""A table that is written in any supported dialect is read back with the same values."""

import csv
import io
from datetime import datetime, timedelta

import numpy as np
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.csv_lines import iter_csv_lines
from raysweep.data.tables import csv_table
from raysweep.data.tables.dataset import parse_rows
from raysweep.data.tables.reader import read_table

ROW_COUNT = 30
EPOCH = datetime(1970, 1, 1)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
CATEGORIES = ["Köln", "São Paulo", "a,b", "c;d", "e|f", 'say "hi"', "two\nlines", "5 €", "Tromsø", "it's"]
SWAPPED_MARKS = str.maketrans(".,", ",.")
NUMBER_FORMATS = [
    ("{:.2f}".format, False),
    ("{:,.2f}".format, False),
    ("{:.8e}".format, False),
    ("{:+.2f} kg".format, False),
    (lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}", False),
    (lambda value: f"{100 * value:.0f} %", False),
    ("{:.2f}".format, True),
    ("{:,.2f} €".format, True),
    (lambda value: f"{value:_.2f}".replace("_", "\xa0"), True),
]
"""Pairs of a formatter and whether the decimal mark is a comma."""
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d/%m/%y"),
    *("%m-%d-%Y", "%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%b %d %Y", "%A, %B %d, %Y", "%a, %d %b %Y"),
]
TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", ", %I:%M:%S %p", "T%H:%M:%SZ", " %H:%M:%S.%f +0000"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, seed):
    """Read two thirds of the files in several blocks, some of which are shorter than a record."""
    if seed % 3:
        monkeypatch.setattr(csv_table, "_THREADED_BLOCK_BYTES", 40 * (1 + seed % 7))


def write_rows(generator, path, rows):
    """Write `rows` with a random delimiter, quoting, line ending and encoding."""
    output = io.StringIO()
    line_ending = str(generator.choice(["\n", "\r\n", "\r"]))
    # The writer quotes only the line breaks that are part of the line ending.
    quotes_all = line_ending == "\r" or generator.random() < 0.3
    csv.writer(
        output,
        delimiter=str(generator.choice(list(",;\t|"))),
        quoting=csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL,
        lineterminator=line_ending,
    ).writerows(rows)
    path.write_bytes(output.getvalue().encode(generator.choice(ENCODINGS)))


@pytest.mark.parametrize("seed", range(len(DATE_FORMATS) * 3))
def test_written_values_are_read_back(tmp_path, seed):
    generator = np.random.default_rng(seed)
    format_value, has_decimal_comma = NUMBER_FORMATS[seed % len(NUMBER_FORMATS)]
    time_format = TIME_FORMATS[seed % len(TIME_FORMATS)]
    date_format = DATE_FORMATS[seed % len(DATE_FORMATS)] + time_format
    numbers, targets = generator.normal(0, 3000, (2, ROW_COUNT)).round(2)
    numbers[generator.integers(ROW_COUNT, size=3)] = np.nan
    categories = generator.choice(generator.choice(CATEGORIES, 4, replace=False), ROW_COUNT).tolist()
    minutes = generator.integers(0, 1440, ROW_COUNT) * bool(time_format) + 1440 * generator.integers(0, 999, ROW_COUNT)
    dates = [datetime(2021, 1, 1) + timedelta(minutes=int(offset)) for offset in minutes]

    def format_number(value):
        text = generator.choice(["", "NA", "#N/A"]) if np.isnan(value) else format_value(value)
        return text.translate(SWAPPED_MARKS) if has_decimal_comma else text

    columns = [map(format_number, numbers), categories, [date.strftime(date_format) for date in dates]]
    rows = zip(*columns, map(format_number, targets), strict=True)
    titles = [["Sales"], []] * (seed % 2)
    write_rows(generator, tmp_path / "table.csv", [*titles, ["amount", "city", "date", "target"], *rows])

    parsed = parse_rows(str(tmp_path / "table.csv"), target="target")
    values = {column.name: values for column, values in parsed.feature_values.items()}
    np.testing.assert_array_equal(parsed.targets, targets)
    np.testing.assert_array_equal(values["amount"], numbers)
    assert values["city"].tolist() == [" ".join(category.lower().split()) for category in categories]
    assert values["date"].tolist() == [(date - EPOCH) / timedelta(days=1) for date in dates]


@pytest.mark.parametrize("seed", range(40))
def test_cells_and_line_numbers_match_the_csv_module(tmp_path, seed):
    generator = np.random.default_rng(seed)
    fragments = ["x", "üb", "€", "Ã©t", "±§1", " ", ",", ";", "\t", "|", '"', "\n", "'"]
    rows = [["first", "second", "third"]]
    for _ in range(12):
        rows.append([f"é{''.join(generator.choice(fragments, generator.integers(4)))}" for _ in range(3)])
        rows += [[]] * (generator.random() < 0.2)
    path = tmp_path / "table.csv"
    write_rows(generator, path, rows)

    table = read_table(str(path), ["second"])
    cells = zip(*(cells.source for cells in table.columns.values()), strict=True)
    assert list(map(list, cells)) == [row for row in rows[1:] if row]
    lines = list(iter_csv_lines(path.read_bytes(), table.delimiter, "table.csv"))
    assert table.row_labels.tolist() == [line.number for line in lines[1:]]


@pytest.mark.parametrize("seed", range(20))
def test_stray_quotes_never_lose_rows(tmp_path, seed):
    generator = np.random.default_rng(seed)
    rows = [[str(row), "good", str(row * row)] for row in range(150)]
    first_row, second_row = sorted(generator.choice(149, 2, replace=False))
    column = generator.integers(3)
    rows[first_row][column] = '"as new'
    rows[second_row][column] = ["7", '"as new', '5"', '"'][seed % 4]
    delimiter = ",;\t|"[seed // 5]
    (tmp_path / "table.csv").write_text("".join(f"{delimiter.join(row)}\n" for row in [["a", "b", "target"], *rows]))
    with pytest.raises(SweepError, match=f"table.csv:{first_row + 2} has a quote that isn't closed"):
        read_table(str(tmp_path / "table.csv"), ["target"])
