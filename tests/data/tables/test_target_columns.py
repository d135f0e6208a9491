"""The problem type and the classes of a table's target."""

import numpy as np
import pandas as pd
import pytest

from raysweep.config.errors import SweepError
from raysweep.data.tables.dataset import load_tables

ROW_COUNT = 60
FEATURES = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)).round(3), columns=["a", "b"])
LABEL_LISTS = [["cat"], ["dog"], ["cat", "dog"], ["fox"], ["cat", "fox"], []] * 10
INDICATORS = pd.DataFrame({name: [int(name in labels) for labels in LABEL_LISTS] for name in ("cat", "dog", "fox")})


@pytest.fixture
def load_targets(tmp_path):
    def write_and_load(targets, *, file_name="table.csv", last_line="", **settings):
        columns = targets if isinstance(targets, pd.DataFrame) else pd.DataFrame({"y": targets})
        frame, path = pd.concat([FEATURES, columns], axis=1), tmp_path / file_name
        if path.suffix == ".parquet":
            frame.to_parquet(path)
        else:
            path.write_text(frame.to_csv(index=False) + last_line)
        return load_tables(str(path), seed=0, **{"target": ",".join(columns), "problem_type": None} | settings)

    return write_and_load


def join_notes(data):
    return " ".join(data.summary.notes)


def test_few_integers_are_classes_and_the_note_says_so(load_targets):
    data = load_targets([0, 1, 10] * 20)
    assert (data.summary.problem_type, data.summary.classes) == ("classification", ["0", "1", "10"])
    assert data.targets.tolist() == [0, 1, 2] * 20
    assert "classification, because the targets are 3 distinct integers" in join_notes(data)
    assert "--set problem_type=regression" in join_notes(data)

    explicit = load_targets([0, 1, 10] * 20, problem_type="classification")
    regression = load_targets([0, 1, 10] * 20, problem_type="regression")
    assert explicit.summary.fingerprint == data.summary.fingerprint != regression.summary.fingerprint
    assert regression.targets.tolist() == [0, 1, 10] * 20


def test_inferred_regression_equals_explicit_regression(load_targets):
    prices = [f"${price:,}" for price in range(990, 990 + 7 * ROW_COUNT, 7)]
    data = load_targets(prices)
    assert data.target_spec.is_regression
    assert "regression, because the targets are 60 distinct integers" in join_notes(data)
    assert data.summary.fingerprint == load_targets(prices, problem_type="regression").summary.fingerprint


def test_a_target_in_categorical_is_classified(load_targets):
    assert len(load_targets(list(range(15)) * 4, categorical="y").summary.classes) == 15


@pytest.mark.parametrize(
    ("labels", "classes", "targets"),
    [
        (["Benign", "Benign", " BENIGN", "malignant"], ["Benign", "malignant"], [0, 0, 0, 1]),
        (["AA", "Aa", "aa", "AA"], ["AA", "Aa", "aa"], [0, 1, 2, 0]),
        (["5 m²", "large", "none", "very large"], ["5 m²", "large", "none", "very large"], [0, 1, 2, 3]),
        (["01", "02", "NA", "02"], ["01", "02"], [0, 1, 1]),
        ([1.0, 0.0, np.nan, 0.0], ["0", "1"], [1, 0, 0]),
        ([True, False, None, False], ["False", "True"], [1, 0, 0]),
    ],
)
@pytest.mark.parametrize("file_name", ["table.csv", "table.parquet"])
def test_classes_keep_their_spelling_and_unlabeled_rows_are_dropped(load_targets, labels, classes, targets, file_name):
    data = load_targets(labels * 15, file_name=file_name)
    assert (data.summary.classes, data.targets.tolist()) == (classes, targets * 15)
    assert ("Dropped 15 rows with no 'y'" in join_notes(data)) == (len(targets) == 3)


def test_a_class_that_resembles_a_missing_value_is_reported(load_targets):
    assert "Read 'NA' in 'y' as a class" in join_notes(load_targets(["EU", "NA", "APAC"] * 20))


def test_similar_labels_are_merged_or_reported(load_targets):
    data = load_targets(["caf\u00e9;tea", "cafe\u0301", "tea", "TEA;tea."] * 15, problem_type="multilabel")
    assert data.summary.classes == ["TEA", "café", "tea", "tea."]
    assert "a final period: 'TEA', 'tea', 'tea.'" in join_notes(data)


def test_splits_are_stratified_and_rare_classes_are_reported(load_targets):
    data = load_targets(["rare"] * 5 + ["common"] * 55)
    assert data.summary.class_counts == {"train": [33, 3], "validation": [11, 1], "test": [11, 1]}
    assert "fewer than 5 training rows: rare (3)" in join_notes(data)


@pytest.mark.parametrize(
    ("targets", "file_name"),
    [
        ([";".join(labels) for labels in LABEL_LISTS], "table.csv"),
        ([" ".join(labels) for labels in LABEL_LISTS], "table.csv"),
        ([", ".join(labels) for labels in LABEL_LISTS], "table.csv"),
        (LABEL_LISTS, "table.csv"),
        (LABEL_LISTS, "table.parquet"),
        (INDICATORS, "table.csv"),
        (INDICATORS.astype(bool), "table.parquet"),
        (INDICATORS.map(["", "x"].__getitem__), "table.csv"),
    ],
)
def test_every_form_of_multiple_labels_gives_the_same_data(load_targets, targets, file_name):
    data = load_targets(targets, file_name=file_name)
    assert (data.summary.problem_type, data.summary.classes) == ("multilabel", ["cat", "dog", "fox"])
    np.testing.assert_array_equal(data.targets, INDICATORS)
    assert [feature.column.name for feature in data.features] == ["a", "b"]
    assert data.summary.fingerprint == load_targets(INDICATORS).summary.fingerprint


@pytest.mark.parametrize("names", [(1, 20), ("a, b", "it's")])
def test_parquet_lists_keep_their_items(load_targets, names):
    data = load_targets([list(names), [names[0]], [names[1]]] * 20, file_name="table.parquet")
    assert data.summary.classes == list(map(str, names))
    assert data.targets.tolist() == [[1, 1], [1, 0], [0, 1]] * 20


def test_exclusive_one_hot_columns_are_classes_in_the_given_order(load_targets):
    data = load_targets(pd.DataFrame({"low": [1, 0, 0] * 20, "high": [0, 1, None] * 20}))
    assert (data.summary.problem_type, data.summary.classes) == ("classification", ["low", "high"])
    assert data.targets.tolist() == [0, 1] * 20


@pytest.mark.parametrize(("targets", "cell"), [(["yes", "no"] * 30, "Total"), ([0, 1] * 30, "30")])
def test_a_total_row_is_not_a_class(load_targets, targets, cell):
    data = load_targets(targets, last_line=f",,{cell}\n")
    assert len(data.summary.classes) == 2
    assert "table.csv:62" in join_notes(data)


@pytest.mark.parametrize(
    ("targets", "settings", "message"),
    [
        (["yes"] * 60, {}, "fewer than two classes"),
        ([None] * 60, {}, "no rows with a value for 'y'"),
        ([f"name{index}" for index in range(60)], {}, "has 60 classes in 60 rows"),
        (["yes", "no"] * 30, {"problem_type": "regression"}, "contains text.*problem_type=classification"),
        (["2024-01-31", "2024-02-28"] * 30, {}, "contains dates"),
        (["1", "2", "more"] * 20, {}, "table.csv:4: 'more'.*problem_type=classification"),
        (INDICATORS * 2, {}, "table.csv:2: '2' in column 'cat' isn't 0, 1"),
        (INDICATORS, {"problem_type": "regression"}, "names several columns"),
        (INDICATORS, {"problem_type": "classification"}, "one label per example"),
        (INDICATORS, {"target": "cat,dgo"}, "'dgo'"),
        (INDICATORS, {"group": "dog"}, "is the target"),
        (
            pd.DataFrame({"y": ["yes", "no"] * 29 + ["yes", "maybe"], "split": ["train"] * 50 + ["test"] * 10}),
            {"target": "y"},
            "table.csv:61: The class 'maybe' is in validation or test",
        ),
    ],
)
def test_an_unusable_target_is_an_error(load_targets, targets, settings, message):
    with pytest.raises(SweepError, match=message):
        load_targets(targets, **settings)


@pytest.mark.parametrize("classes", [("-1", "1"), ("-2", "-1", "0", "3"), ("0.5", "2", "10.5")])
def test_numeric_classes_are_in_ascending_order(load_targets, classes):
    data = load_targets(np.resize(classes[::-1], ROW_COUNT), problem_type="classification")
    assert data.target_spec.classes == classes
