import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Image, Value
from image_sets import (
    REFERENCE_LABELS,
    get_all_labels,
    get_labels_by_split,
    load_source,
    make_image_bytes,
    make_reference_files,
    write_files,
)

from raysweep.config.errors import SweepError
from raysweep.data.images.parquet import list_parquet
from raysweep.data.shards import assign_file_splits


def write_parquet(path, numbers, features=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": make_image_bytes(number), "path": None} for number in numbers]
    schema = Features({"photo": Image(), **features}).arrow_schema if features else None
    pq.write_table(pa.table({"photo": images, **columns}, schema=schema), path, row_group_size=2)
    return path


def write_hub_parquet(path, split_labels, names=("dog", "unused", "cat")):
    features = {"file": Value("string"), "kind": ClassLabel(names=list(names))}
    class_indices = [names.index(label) if label else -1 for label in split_labels.values()]
    write_parquet(path, split_labels, features, file=[f"{number}.png" for number in split_labels], kind=class_indices)


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet"])
def test_declared_class_order_is_preserved(tmp_path, pattern):
    for split, split_labels in REFERENCE_LABELS.items():
        write_hub_parquet(tmp_path / pattern.format(split), split_labels)
    data = load_source(write_files(tmp_path, {"preview.png": 99}))
    assert get_labels_by_split(data) == REFERENCE_LABELS
    assert data.summary.classes == ["dog", "cat"]
    assert data.names[1] == pattern.format("train") + "#1"


def test_labels_are_decoded_with_per_file_class_names(tmp_path):
    for split, split_labels in REFERENCE_LABELS.items():
        write_hub_parquet(tmp_path / f"{split}.parquet", split_labels, ("cat", "dog")[:: 1 if split == "train" else -1])
    data, directory = load_source(tmp_path), load_source(write_files(tmp_path / "directory", make_reference_files()))
    assert (data.summary.fingerprint, data.pixels) == (directory.summary.fingerprint, directory.pixels)
    assert data.summary.notes == ["Unused columns: 'file'.", *directory.summary.notes]


@pytest.mark.parametrize("has_column", [True, False])
def test_unlabeled_test_rows_are_excluded(tmp_path, has_column):
    write_hub_parquet(tmp_path / "train.parquet", REFERENCE_LABELS["train"])
    if has_column:
        write_hub_parquet(tmp_path / "test.parquet", {21: None, 22: None})
    else:
        write_parquet(tmp_path / "test.parquet", [21, 22], id=[0, 1])
    data = load_source(tmp_path)
    assert data.summary.sizes == {"train": 5, "validation": 1}
    assert data.labels[6:].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        ({"breed": ["b"] * 3 + ["a"] * 3}, ["a", "b"]),
        ({"id": list(range(6)), "Label": [10] * 3 + [2] * 3}, ["2", "10"]),
        ({"label": [-1] * 3 + [1] * 3}, ["1", "-1"]),
        ({"label": [1.0] * 3 + [0.0] * 3}, ["0", "1"]),
        ({"breed": pa.array(["b"] * 3 + ["a"] * 3).dictionary_encode()}, ["a", "b"]),
    ],
)
def test_single_file_without_class_metadata(tmp_path, columns, classes):
    data = load_source(write_parquet(tmp_path / "my_test.parquet", range(6), **columns))
    assert data.summary.classes == classes
    assert get_all_labels(data) == {number: classes[number < 3] for number in range(6)}


def test_split_column_and_binary_image_column(tmp_path):
    rows = [
        {"png": make_image_bytes(number), "y": label, "split": split}
        for split, split_labels in REFERENCE_LABELS.items()
        for number, label in split_labels.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "all.parquet")
    assert get_labels_by_split(load_source(tmp_path)) == REFERENCE_LABELS


def test_contents_resume_from_any_row_across_shards(tmp_path):
    shards = {"train-0.parquet": [0, 1, 2], "train-1.parquet": [3, 4]}
    files = {name: write_parquet(tmp_path / name, numbers, label=numbers) for name, numbers in shards.items()}
    listing = list_parquet(files, "shards")
    for start_row in range(6):
        assert list(listing.iter_contents(start_row)) == [make_image_bytes(number) for number in range(start_row, 5)]


def test_ambiguous_or_invalid_files_are_rejected(tmp_path):
    write_parquet(tmp_path / "two.parquet", [1], a=[0], b=["x"])
    write_parquet(tmp_path / "range.parquet", [1], {"label": ClassLabel(names=["a", "b"])}, label=[2])
    pq.write_table(pa.table({"label": [0]}), tmp_path / "table.parquet")
    write_files(tmp_path, {"cut.parquet": b"PAR1"})
    for subset in "small", "large":
        write_parquet(tmp_path / "sets" / subset / "train.parquet", [1], label=[0])
    messages = {
        "two.parquet": r"several possible label columns \(a, b\)",
        "range.parquet": "contains 2, but the file declares 2 classes",
        "table.parquet": "no image column",
        "cut.parquet": "Can't read .* as Parquet",
        "sets": "several sets of Parquet files: large, small",
    }
    for name, message in messages.items():
        with pytest.raises(SweepError, match=message):
            load_source(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("data/{}-00000-of-00001", {"train": "train", "train_val": None, "test": "test", "test_ood": None}),
        ("{}", {"train": "train", "train_extra": None, "val": "validation", "test_ood": None, "test": "test"}),
        ("default/{}/0000", {"train": "train", "test": "test", "test_ood": None, "extra": None}),
        ("{}", {"pets_train_0": "train", "pets_train_1": "train", "pets_test": "test"}),
        ("data/{}-00000-of-00001", {"trainval_x": None, "train": "train", "test_2019": None, "test_2020": None}),
        ("{}", {"part-0": "train", "part-1": "train"}),
    ],
)
def test_distinct_splits_are_not_merged(pattern, expected):
    names = {pattern.format(name) + ".parquet": split for name, split in expected.items()}
    assert assign_file_splits(list(names), "source") == {name: split for name, split in names.items() if split}


CARD = """---
configs:
- config_name: blurred
  data_files: [{split: train, path: data/blurred-*}]
- config_name: sharp
  default: true
  data_files: [{split: train, path: data/a-*}, {split: validation, path: [data/b-*]}, {split: test, path: "**/c-*"}]
---
"""


def test_dataset_card_selects_configuration_and_splits(tmp_path):
    for stem, split_labels in zip(["a", "b", "c", "blurred"], [*REFERENCE_LABELS.values(), {50: "cat"}], strict=True):
        write_hub_parquet(tmp_path / f"data/{stem}-0.parquet", split_labels)
    data = load_source(write_files(tmp_path, {"README.md": CARD}))
    assert get_labels_by_split(data) == REFERENCE_LABELS
    assert data.summary.notes[0].endswith("other configurations or splits: data/blurred-0.parquet.")
    with pytest.raises(SweepError, match="several configurations and no default: blurred, sharp"):
        load_source(write_files(tmp_path, {"README.md": CARD.replace("  default: true\n", "")}))


def test_group_and_split_alias_columns_are_used(tmp_path):
    numbers = range(40)
    columns = {"breed": ["ab"[n % 2] for n in numbers], "user_id": [n // 4 for n in numbers]}
    data = load_source(write_parquet(tmp_path / "a.parquet", numbers, **columns, is_test=[n >= 32 for n in numbers]))
    groups = [{number // 4 for number in labels} for labels in get_labels_by_split(data).values()]
    assert (sum(map(len, groups)), groups[2]) == (10, {8, 9})
