"""Multi-label and regression targets in label files and Parquet files."""

import json

import numpy as np
import pandas as pd
import pytest
from image_sets import load_source, make_image_bytes, write_files

from raysweep import SweepError

CLASSES = ["cat", "dog", "owl"]
LABEL_SETS = [["cat"], ["dog"], ["owl"], ["cat", "dog"], ["dog", "owl"], []] * 5
INDICATORS = np.array([[name in names for name in CLASSES] for names in LABEL_SETS], dtype=int)
FILE_NAMES = [f"{number}.png" for number in range(len(LABEL_SETS))]
IMAGES = {name: number for number, name in enumerate(FILE_NAMES)}


def format_label_file(**columns):
    return pd.DataFrame({"file": FILE_NAMES, **columns}).to_csv(index=False)


def write_parquet(directory, **columns):
    images = [make_image_bytes(number) for number in range(len(LABEL_SETS))]
    pd.DataFrame({"image": images, **columns}).to_parquet(directory / "train.parquet")
    return directory


def get_targets_by_number(data):
    assert sum(map(len, data.splits.values())) == len(LABEL_SETS)
    return data.labels[np.argsort(data.pixels.open_memmap()[:, 0, 0, 0])].tolist()


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": format_label_file(tags=[" ".join(names) for names in LABEL_SETS])},
        {"labels.csv": format_label_file(label=[";".join(names) for names in LABEL_SETS])},
        {"labels.csv": format_label_file(label=LABEL_SETS)},
        {"labels.csv": format_label_file(choice=[json.dumps({"choices": names}) for names in LABEL_SETS])},
        {"labels.csv": format_label_file(**dict(zip(CLASSES, INDICATORS.T, strict=True)))},
        {
            "metadata.jsonl": pd.DataFrame({"file": FILE_NAMES, "label": LABEL_SETS}).to_json(
                orient="records", lines=True
            )
        },
    ],
)
def test_multilabel_file_is_read(tmp_path, files):
    data = load_source(write_files(tmp_path, IMAGES | files))
    assert (data.summary.problem_type, data.summary.classes) == ("multilabel", CLASSES)
    assert get_targets_by_number(data) == INDICATORS.tolist()
    assert data.summary.class_counts["train"] == data.labels[data.splits["train"]].sum(0).tolist()
    assert all(min(counts) > 0 for counts in data.summary.class_counts.values())


@pytest.mark.parametrize(
    "columns", [{"tags": LABEL_SETS}, {"labels": INDICATORS.tolist()}, dict(zip(CLASSES, INDICATORS.T, strict=True))]
)
def test_multilabel_parquet_is_read(tmp_path, columns):
    assert get_targets_by_number(load_source(write_parquet(tmp_path, **columns))) == INDICATORS.tolist()


def test_test_split_with_only_empty_labels_is_unlabeled(tmp_path):
    labels = [" ".join(names) for names in LABEL_SETS[:24]] + [""] * 6
    label_file = format_label_file(label=labels, split=["train"] * 24 + ["test"] * 6)
    assert "test" not in load_source(write_files(tmp_path, IMAGES | {"labels.csv": label_file})).splits


def test_numbers_are_regression_targets(tmp_path):
    values = np.arange(len(LABEL_SETS)) / 4 - 1
    (tmp_path / "parquet").mkdir()
    csv_directory = write_files(tmp_path / "csv", IMAGES | {"labels.csv": format_label_file(weight=values)})
    for directory in (csv_directory, write_parquet(tmp_path / "parquet", weight=values)):
        data = load_source(directory)
        assert (data.summary.problem_type, data.summary.class_counts) == ("regression", {})
        assert get_targets_by_number(data) == values.tolist()
        assert data.target_spec.mean == pytest.approx(data.labels[data.splits["train"]].mean())


def test_numeric_directories_are_classes_unless_set_otherwise(tmp_path):
    write_files(tmp_path, {f"{number % 3 + 0.5}/{number}.png": number for number in range(len(LABEL_SETS))})
    assert load_source(tmp_path).summary.classes == ["0.5", "1.5", "2.5"]
    assert get_targets_by_number(load_source(tmp_path, problem_type="regression")) == [0.5, 1.5, 2.5] * 10


def test_label_lists_are_rejected_for_classification(tmp_path):
    with pytest.raises(SweepError, match="one label per example"):
        load_source(write_parquet(tmp_path, labels=LABEL_SETS), problem_type="classification")
