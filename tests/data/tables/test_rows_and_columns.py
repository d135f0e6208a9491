import numpy as np
import pandas as pd
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.tables import feature_selection
from raysweep.data.tables.cells import _COMMON_MISSING_VALUES, Cells
from raysweep.data.tables.dataset import load_tables

ROW_COUNT = 60
ROW_NUMBERS = np.arange(ROW_COUNT)
AREAS = np.random.default_rng(0).choice(np.arange(300, 2000), ROW_COUNT, replace=False) / 10
FRAME = pd.DataFrame({"area": AREAS, "target": (3 * AREAS).round(1)})


@pytest.fixture
def load_frame(tmp_path):
    def load(frame, footer="", **settings):
        (tmp_path / "train.csv").write_text(frame.to_csv(index=False) + footer, encoding="utf-8")
        return load_tables(str(tmp_path), target="target", seed=0, **settings)

    return load


def get_features(data):
    return {feature.column.name: feature for feature in data.features}


@pytest.mark.parametrize(
    ("footer", "row_count"),
    [
        ("Average,88.5,265.5\n", ROW_COUNT + 1),
        ("Total,88.5,265.5\n", ROW_COUNT + 1),
        (f"Average,88.5,{FRAME['target'].mean():.1f}\n", ROW_COUNT + 1),
        (f"Average,{AREAS.mean():.0f},{FRAME['target'].mean():.1f}\n", ROW_COUNT),
        (f"Total:,,{FRAME['target'].sum():.0f}\nMean,,{FRAME['target'].mean():.2f}\n", ROW_COUNT),
    ],
)
def test_last_row_is_dropped_only_if_it_summarizes_the_others(load_frame, footer, row_count):
    data = load_frame(pd.DataFrame({"condition": ["Good", "Poor"] * 30}).join(FRAME), footer)
    assert len(data.targets) == row_count
    assert data.summary.notes[0].startswith("Dropped the summary") == (row_count == ROW_COUNT)


def test_naturally_repeated_rows_are_kept(load_frame, tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: generator.integers(0, 3, 700) for name in "abc"}).eval("target = a + b")
    frame[500:600].to_csv(tmp_path / "val.csv", index=False)
    frame[600:].to_csv(tmp_path / "test.csv", index=False)
    assert load_frame(frame[:500]).summary.sizes == {"train": 500, "validation": 100, "test": 100}


@pytest.mark.parametrize(
    ("spellings", "categorical", "categories"),
    [
        (["AA", "Aa", "aa"], "", ["AA", "Aa", "aa"]),
        (["RrYy", "rryy", "RRYY"], "", ["RRYY", "RrYy", "rryy"]),
        (["Oslo", "OSLO", "Rome"], "", ["oslo", "rome"]),
        (["Polish", "polish", "wax"], "kind", ["Polish", "polish", "wax"]),
        (["A", "B", "C"], "kind", ["a", "b", "c"]),
    ],
)
def test_letter_case_is_kept_where_it_distinguishes_categories(load_frame, spellings, categorical, categories):
    data = load_frame(FRAME.assign(kind=spellings * 20), categorical=categorical)
    assert get_features(data)["kind"].categories == categories
    assert len(set(data.codes[:, 1])) == len(categories)


def test_running_numbers_are_excluded_and_quantities_are_kept(load_frame):
    random_integers = np.random.default_rng(1).choice(10**6, ROW_COUNT, replace=False)
    identifiers = {
        "customerid": 1000 + np.random.default_rng(2).permutation(ROW_COUNT),
        "id_user": 500 + ROW_NUMBERS,
        "InvoiceNo": random_integers,
        "n": 1 + ROW_NUMBERS,
        "ticket": 9000 + 3 * ROW_NUMBERS,
    }
    quantities = {
        "paid": random_integers,
        "num_visits": random_integers,
        "floor_no": ROW_NUMBERS % 5,
        "week_number": 1 + ROW_NUMBERS,
        "length": 30 + ROW_NUMBERS,
    }
    data = load_frame(FRAME.assign(**identifiers, **quantities))
    assert get_features(data).keys() == {"area", *quantities}
    assert data.summary.notes[0] == f"Excluded 5 columns of IDs or free text: {', '.join(map(repr, identifiers))}."


@pytest.mark.parametrize(
    ("name", "cells"),
    [("is_valid", (False, True)), ("is_valid", (0, 1)), ("Subset", ("train", "valid")), ("set", ("TRAIN", "dev"))],
)
def test_split_column_alias_assigns_the_splits(load_frame, tmp_path, name, cells):
    FRAME[50:].to_csv(tmp_path / "test.csv", index=False)
    data = load_frame(FRAME[:50].assign(**{name: [cells[1]] * 10 + [cells[0]] * 40}))
    assert data.summary.sizes == {"train": 40, "validation": 10, "test": 10}
    assert data.targets[data.splits["validation"]].tolist() == FRAME["target"][:10].tolist()
    assert list(get_features(data)) == ["area"]


def test_note_on_the_split_column_names_the_opt_out(load_frame):
    frame = FRAME.assign(is_test=ROW_NUMBERS < 6)
    assert "--set categorical=" in load_frame(frame).summary.notes[0]
    data = load_frame(frame, categorical="is_test")
    assert (list(get_features(data)), data.summary.sizes["test"]) == (["area", "is_test"], 12)


@pytest.mark.parametrize(
    ("name", "settings"), [("Patient ID", {}), ("user", {"ignore": "user"}), ("clinic", {"group": "Clinic"})]
)
def test_groups_stay_in_one_split(load_frame, name, settings):
    data = load_frame(FRAME.assign(**{name: ROW_NUMBERS % 15}), **settings)
    assert sum(len(set(rows % 15)) for rows in data.splits.values()) == 15
    assert list(get_features(data)) == ["area"]
    assert data.summary.notes[0].startswith(f"Grouped by {name!r}")


def test_group_setting_can_be_disabled_and_is_validated(load_frame):
    frame = FRAME.assign(patient=ROW_NUMBERS % 15)
    data = load_frame(frame, group="")
    assert sum(len(set(rows % 15)) for rows in data.splits.values()) > 15
    with pytest.raises(SweepError, match="Did you mean 'patient'"):
        load_frame(frame, group="patiant")
    with pytest.raises(SweepError, match="group='target' is the target"):
        load_frame(frame, group="target")


def test_far_held_out_value_is_clipped_and_reported(load_frame, tmp_path):
    FRAME[40:50].assign(arrears=[2500, 5, *[0] * 8]).to_csv(tmp_path / "val.csv", index=False)
    FRAME[50:].assign(arrears=0, extra=1).to_csv(tmp_path / "test.csv", index=False)
    data = load_frame(FRAME[:40].assign(arrears=[1, 2, *[0] * 38]))
    arrears = get_features(data)["arrears"]
    assert data.numbers[40:42, 1] * arrears.scale + arrears.mean == pytest.approx([8, 5])
    assert data.summary.notes == [
        f"Excluded 1 column that {tmp_path}/train.csv lacks: 'extra'.",
        "Clipped held-out values that are far outside the range of train: 1 in 'arrears'.",
    ]


def test_wide_table_is_rejected_without_inferring_every_column(load_frame, monkeypatch):
    inferred_keys, infer_column = [], feature_selection.infer_column
    monkeypatch.setattr(feature_selection, "MAX_FEATURES", 5)
    monkeypatch.setattr(
        feature_selection, "infer_column", lambda table, key: inferred_keys.append(key) or infer_column(table, key)
    )
    with pytest.raises(SweepError, match="has 31 features"):
        load_frame(FRAME.assign(**{f"gene{index}": AREAS for index in range(30)}))
    assert len(inferred_keys) == 6


def test_typo_after_the_sampled_cells_is_reported(load_frame):
    frame = pd.concat([FRAME] * 40)
    with pytest.raises(SweepError, match=r"train.csv:2402: '1o5' in column 'area' isn't a number"):
        load_frame(frame, "1O5,7\n")


@pytest.mark.parametrize("missing_value", _COMMON_MISSING_VALUES.to_pylist())
def test_missing_values_are_cleared_in_a_sliced_column(missing_value):
    cells = Cells(pd.Series(["a,b", missing_value, "1", "2.", missing_value], dtype="str")[1:])
    np.testing.assert_array_equal(cells.plain_numbers.values, [np.nan, 1, 2, np.nan])
    assert cells.plain_numbers.decimal == "."
