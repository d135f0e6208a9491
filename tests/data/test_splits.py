from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raysweep.config.errors import SweepError
from raysweep.data.split_names import find_split_column, find_table_split, parse_split_column, parse_split_name
from raysweep.data.splits import split_dataset
from raysweep.storage.serialization import dump_dataclass


def split_rows(source_splits, **options):
    return split_dataset(source_splits, get_fingerprint_payload=np.ndarray.tolist, fingerprint_schema=[], **options)


def sample_splits(size, *, strata=None, duplicate_keys=None, seed=0):
    splits, _ = split_rows(
        {"train": np.arange(size)}, duplicate_keys=duplicate_keys or range(size), labels=strata, seed=seed
    )
    return splits


@pytest.mark.parametrize(("size", "held_out"), [(100, 20), (2500, 500), (4000, 500), (20000, 2000)])
def test_held_out_fraction_is_between_10_and_20_percent(size, held_out):
    assert [len(rows) for rows in sample_splits(size).values()] == [size - 2 * held_out, held_out, held_out]


def test_class_proportions_are_preserved():
    strata = np.repeat([0, 1, 2], [100, 50, 10])
    counts = [np.bincount(strata[rows]).tolist() for rows in sample_splits(160, strata=strata).values()]
    assert counts == [[60, 30, 6], [20, 10, 2], [20, 10, 2]]


def test_seed_determines_the_sample():
    first, repeated, other = (sample_splits(100, seed=seed)["validation"].tolist() for seed in (1, 1, 2))
    assert first == repeated != other


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 80), max_size=100), st.integers(1, 12), st.integers(-5, 5))
def test_splits_partition_rows_keep_duplicates_together_and_train_has_every_class(extra_keys, class_count, seed):
    duplicate_keys = [*range(30), *extra_keys]
    strata = np.array(duplicate_keys) % class_count
    splits = sample_splits(len(duplicate_keys), strata=strata, duplicate_keys=duplicate_keys, seed=seed)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(duplicate_keys)))
    assert sum(len({duplicate_keys[row] for row in rows}) for rows in splits.values()) == len(set(duplicate_keys))
    assert set(strata[splits["train"]]) == set(strata)


def test_training_duplicates_of_held_out_rows_are_dropped():
    splits, summary = split_rows(
        {"train": np.arange(4), "validation": np.array([4, 5]), "test": np.array([6, 7])},
        duplicate_keys="abcdaxdx",
        seed=0,
    )
    assert [rows.tolist() for rows in splits.values()] == [[1, 2], [4, 5], [6, 7]]
    assert summary.notes == [
        "Dropped 2 training examples with a copy in validation or test.",
        "Validation and test have 1 example in common.",
    ]


def test_one_example_per_class_is_rejected():
    with pytest.raises(SweepError, match="Too few distinct examples"):
        sample_splits(5, strata=np.arange(5))


def test_split_name_must_match_entirely():
    names = ["Train", "VAL", "valid", "test_set", "val2017", "test_tube", "trains", "my_test"]
    splits = ["train", "validation", "validation", "test", "validation", None, None, None]
    assert [parse_split_name(name) for name in names] == splits


@pytest.mark.parametrize(
    ("path", "table_split", "sharded_table_split"),
    [
        ("train/test.parquet", "test", "test"),
        ("val-00000-of-00002.parquet", None, "validation"),
        ("test/2024/rows.parquet", None, None),
        ("my_test.parquet", None, None),
    ],
)
def test_split_is_found_in_file_path(path, table_split, sharded_table_split):
    assert find_table_split(path) == table_split
    assert find_table_split(path, allow_shard_suffix=True) == sharded_table_split


def split_frame(frame, source_splits):
    return split_rows(source_splits, duplicate_keys=list(frame.itertuples(index=False)), values=frame, seed=0)[0]


@pytest.mark.parametrize(("column_count", "level_count"), [(1, 5), (3, 3), (6, 5), (8, 4)])
def test_rows_that_repeat_by_chance_are_all_kept(column_count, level_count):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, level_count, (6000, column_count)))
    frame["target"] = frame.sum(axis=1)
    splits = split_frame(frame, {"train": np.arange(5000), "test": np.arange(5000, 6000)})
    assert [len(rows) for rows in splits.values()] == [4500, 500, 1000]


def test_one_hot_rows_are_all_kept():
    categories = np.random.default_rng(0).integers(0, 200, 6000)
    frame = pd.DataFrame(np.eye(200)[categories]).assign(target=categories % 20)
    splits = split_frame(frame, {"train": np.arange(5000), "test": np.arange(5000, 6000)})
    assert sum(map(len, splits.values())) == 6000


def make_original_rows(kind, row_count=300):
    generator = np.random.default_rng(0)
    if kind == "normal":
        return pd.DataFrame(generator.normal(size=(row_count, 2)).round(2))
    level_counts = {"insurance": [47, 200, 5, 4, 2, 2], "integers": [40, 40], "binary": [2, 2]}[kind]
    return pd.DataFrame(generator.integers(0, level_counts, (row_count, len(level_counts))))


@pytest.mark.parametrize(
    ("kind", "repeat_count", "target_count"),
    [
        *product(["insurance", "integers", "normal"], [3, 12], [2, 100, 10**9]),
        ("binary", 2, 30),
        ("binary", 3, 100),
        ("binary", 3, 10**9),
    ],
)
def test_oversampled_rows_stay_in_one_sampled_split_and_count_once(kind, repeat_count, target_count):
    originals = make_original_rows(kind).assign(target=np.random.default_rng(1).integers(0, target_count, 300))
    frame = pd.concat([originals] * repeat_count)
    keys = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    splits, summary = split_rows({"train": np.arange(len(frame))}, duplicate_keys=keys, values=frame, seed=0)
    assert sum(len(set(keys[rows])) for rows in splits.values()) == len(set(keys))
    assert summary.test_groups == pd.factorize(keys[splits["test"]])[0].tolist()


def test_training_row_with_an_equal_continuous_target_in_test_is_dropped():
    frame = pd.concat([make_original_rows("integers").assign(target=np.arange(300) / 7)] * 3)
    splits = split_frame(
        frame, {"train": np.arange(800), "validation": np.arange(800, 850), "test": np.arange(850, 900)}
    )
    assert sorted(splits["train"] % 300) == np.repeat(np.arange(200), 3).tolist()


def test_coincidences_across_splits_are_reported_and_count_as_independent():
    frame = make_original_rows("binary").assign(target=np.arange(300) % 2)
    keys = list(frame.itertuples(index=False))
    _, summary = split_rows({"train": np.arange(300)}, duplicate_keys=keys, values=frame, seed=0)
    assert summary.notes[-1].startswith("Kept 120 held-out examples with an equal example in train")
    assert summary.test_groups is None


@pytest.mark.parametrize(("test_keys", "expected"), [("xyxz", [0, 1, 0, 2]), ("wxyz", None)])
def test_copies_within_test_form_groups(test_keys, expected):
    source_splits = {"train": np.arange(20), "test": np.arange(20, 24)}
    assert split_rows(source_splits, duplicate_keys=[*range(20), *test_keys], seed=0)[1].test_groups == expected


def test_dataset_that_is_repeated_as_a_whole_is_split_by_original():
    originals = np.tile(np.arange(100), 12)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 5))[originals])
    splits = split_frame(frame, {"train": np.arange(1200)})
    assert [len(set(originals[rows])) for rows in splits.values()] == [60, 20, 20]


@pytest.mark.parametrize("has_test_split", [False, True])
def test_oversampled_copies_never_cross_splits(has_test_split):
    generator = np.random.default_rng(0)
    originals = generator.permutation([*range(900), *np.repeat(range(900, 1000), 9)])
    frame = pd.DataFrame(generator.normal(size=(1000, 4)).round(2)[originals]).assign(target=originals >= 900)
    rows = np.arange(len(frame))
    splits = split_frame(frame, {"train": rows[:1600], "test": rows[1600:]} if has_test_split else {"train": rows})
    assert sum(len(set(originals[rows])) for rows in splits.values()) == 1000


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(6, 40), st.integers(1, 4))
def test_no_group_or_copy_crosses_a_sampled_split(seed, group_count, class_count):
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(-1, group_count), generator.integers(4, 12, group_count + 1))
    keys = np.arange(len(groups))
    keys[generator.choice(len(keys), 2)] = generator.choice(len(keys), 2)
    labels = generator.integers(0, class_count, len(keys))[keys]
    splits, _ = split_rows(
        {"train": np.arange(len(keys))}, duplicate_keys=keys, groups=groups, labels=labels, seed=seed
    )
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(keys)))
    assert sum(len(set(keys[rows])) for rows in splits.values()) == len(set(keys))
    assert sum(len(set(groups[rows]) - {-1}) for rows in splits.values()) == group_count
    assert set(labels[splits["train"]]) == set(labels)


def test_source_splits_that_share_a_group_are_reported_and_kept():
    groups = np.array([*np.arange(40) // 4, 0, 1, 99])
    splits, summary = split_rows(
        {"train": np.arange(40), "test": np.arange(40, 43)}, duplicate_keys=range(43), groups=groups, seed=0
    )
    assert splits["test"].tolist() == [40, 41, 42]
    assert set(range(8)) <= set(splits["train"])
    assert summary.notes[-1].startswith("The train and test splits share 2 groups")


def test_the_summary_numbers_the_test_groups_without_storing_them():
    source_splits = {"train": np.arange(40), "test": np.arange(40, 45)}
    groups = np.array([*np.arange(40) // 4, 70, -1, 70, -1, 71])
    _, summary = split_rows(source_splits, duplicate_keys=range(45), groups=groups, seed=0)
    assert summary.test_groups == [0, 1, 0, 2, 3]
    assert "test_groups" not in dump_dataclass(summary)


def test_missing_test_split_is_reported():
    _, summary = split_rows({"train": np.arange(20)}, duplicate_keys=range(20), groups=np.arange(20) // 10, seed=0)
    assert summary.sizes == {"train": 10, "validation": 10}
    assert summary.notes[-1].startswith("Too few groups to sample a test split")


def test_one_group_per_class_is_rejected():
    groups = np.arange(20) // 10
    with pytest.raises(SweepError, match="Too few groups"):
        split_rows({"train": np.arange(20)}, duplicate_keys=range(20), groups=groups, labels=groups, seed=0)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"is_valid": ["False", "False", "True"]}, ["train", "train", "validation"]),
        ({"Is Train": [1, 1, 0]}, ["train", "train", "test"]),
        ({"is_val": [False, True, False], "is_test": [False, False, True]}, ["train", "validation", "test"]),
        ({"is_train": [1, 0, 0], "is_val": [0, 1, 0]}, ["train", "validation", "test"]),
        ({"subset": ["train", "valid", "Test"]}, ["train", "validation", "test"]),
        ({"usage": ["Training", "Training", "Testing"]}, ["train", "train", "test"]),
        ({"subset": ["train", "train", "holdout"]}, ["train", "train", "test"]),
        ({"is_dev_set": [0, 0, 1]}, ["train", "train", "validation"]),
        ({"stage": ["training", "validation", "testing"]}, ["train", "validation", "test"]),
        ({"stage": ["train", "train", "test"]}, ["train", "train", "test"]),
        ({"stage": ["train", *["test"] * 9]}, None),
        ({"is_training": ["yes", *["no"] * 9]}, None),
        ({"in_training": ["yes", "yes", "no"]}, None),
        ({"is_dev": [0, 0, 1]}, None),
        ({"activity": ["training", "training", "testing"]}, None),
        ({"is_valid": [True, True, False]}, None),
        ({"set": ["a", "b", "test"]}, None),
        ({"environment": ["dev", "test", "dev"]}, None),
    ],
)
def test_split_column_is_found_by_heading_or_values(columns, expected):
    column = find_split_column({name: pd.Series(cells) for name, cells in columns.items()})
    assert (column and column.splits.tolist()) == expected


def test_holdout_is_test_unless_the_column_also_names_test():
    assert parse_split_column({"line 2": "train", "line 3": "Hold-out"}) == {"line 2": "train", "line 3": "test"}
    with pytest.raises(SweepError, match="Unknown split 'holdout'"):
        parse_split_column({"line 2": "test", "line 3": "holdout"})


def test_unknown_name_in_split_column_is_rejected():
    with pytest.raises(SweepError, match=r"Unknown split 'tset' \(line 4\)"):
        find_split_column({"set": pd.Series(["train", "val", "tset"], index=["line 2", "line 3", "line 4"])})
