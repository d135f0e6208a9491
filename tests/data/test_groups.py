import pandas as pd
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.groups import NO_GROUP, select_group_column

REPEATED_IDS = pd.Series([f"p{row // 2}" for row in range(24)])


@pytest.mark.parametrize(
    "name",
    [
        *("patient_id", "PatientID", "Subject", "user id", "id_user", "group", "case_id"),
        *("patient_nbr", "src_subject_id", "bcr_patient_barcode", "ParticipantRef"),
    ],
)
def test_repeating_identifier_is_the_default_group(name):
    column = select_group_column({"age": REPEATED_IDS, name: REPEATED_IDS}, None)
    assert (column.name, column.groups.tolist()) == (name, [row // 2 for row in range(24)])
    assert f"{name!r}" in column.note
    assert "12 groups" in column.note


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("patient_id", pd.Series(range(24))),
        ("patient_age", REPEATED_IDS),
        ("age_group", REPEATED_IDS),
        ("group", pd.Series(["treatment", "control"] * 12)),
        ("age_group_id", REPEATED_IDS),
        ("outpatient_num", REPEATED_IDS),
        ("customer", pd.Series(["yes", "no"] * 12)),
        ("donor", pd.Series([0, 1] * 12)),
        ("patient", pd.Series(["inpatient", "outpatient"] * 12)),
        ("user", pd.Series(["casual", "member", "staff"] * 8)),
        ("group_no", pd.Series([1, 2, 3] * 8)),
        ("person", pd.Series([1, 2, 3, 4, 5, 6] * 4)),
    ],
)
def test_unique_identifiers_and_categories_are_not_groups(name, cells):
    assert select_group_column({name: cells}, None) is None


def test_coarsest_identifier_is_selected():
    columns = {"lesion_id": REPEATED_IDS, "patient_id": pd.Series(range(24)) // 4}
    assert select_group_column(columns, None).name == "patient_id"


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("user", pd.Series(range(96)) % 2, "patient_id"),
        ("user_id", pd.Series(range(96)) // 48, "patient_id"),
        ("user_id", pd.Series(range(96)) % 12, "patient_id"),
        ("family_id", pd.Series(range(96)) // 8, "family_id"),
    ],
)
def test_default_group_keeps_each_patient_whole(name, cells, expected):
    assert select_group_column({name: cells, "patient_id": pd.Series(range(96)) // 4}, None).name == expected


def test_group_setting_selects_or_disables_the_column():
    columns = {"patient_id": REPEATED_IDS[:5], "Site Name": pd.Series([7, "7 ", "", None, 8])}
    assert select_group_column(columns, "site_name").groups.tolist() == [0, 0, NO_GROUP, NO_GROUP, 1]
    assert select_group_column(columns, "") is None
    with pytest.raises(SweepError, match=r"group='ward' is not a column.*'Site Name'"):
        select_group_column(columns, "ward")
