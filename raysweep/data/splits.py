"""The splitter for images, tables and PyTorch datasets: disjoint splits, their summary and their fingerprint."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raysweep.config.errors import SweepError
from raysweep.data.cache import compute_digest
from raysweep.data.groups import NO_GROUP
from raysweep.data.repeats import Repeats, classify_repeats
from raysweep.data.split_names import HELD_OUT_SPLITS, SPLITS
from raysweep.report.formatting import format_count
from raysweep.storage.data_summary import DataSummary

NO_LABEL = -1
MIN_DISTINCT_FRACTION = 0.9
"""If at least this fraction of train is distinct, equal rows are sampled together even where they are coincidences."""


def split_dataset(
    source_splits: Mapping[str, np.ndarray],
    *,
    duplicate_keys: Sequence[Hashable],
    seed: int,
    get_fingerprint_payload: Callable[[np.ndarray], object],
    fingerprint_schema: object,
    values: pd.DataFrame | None = None,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    example_noun: str = "example",
) -> tuple[dict[str, np.ndarray], DataSummary]:
    """Return the row indices of each split, and the summary of the dataset.

    Training rows that have a copy in validation or test are dropped. Each split that `source_splits` lacks is then
    sampled from train, in units of rows that are connected by being copies or by sharing a group. The result omits an
    empty test split. Train can be empty: callers must check it.

    Args:
        source_splits: The row indices of the splits that the source defines, including "train".
        duplicate_keys: One key per row. Rows with equal keys are copies, unless `values` explains them as chance.
        seed: The seed for sampling the missing splits.
        get_fingerprint_payload: Maps the row indices of a split to a JSON value that identifies their content.
        fingerprint_schema: A JSON value that identifies the classes or columns. The fingerprint identifies existing
            runs, so neither this value nor the payloads may change for the same input.
        values: The feature columns and then the target, for data whose rows can be equal by chance, such as survey
            answers. Such rows are independent examples, and none is dropped.
        groups: One group index per row, or `NO_GROUP`. Source splits that share a group are reported, not changed.
        labels: One stratum per row, such as its class index, or None for regression. Test rows with
            `NO_LABEL` take part in duplicate removal and are then excluded.
        example_noun: The word for one row in notes and errors.
    """
    splits = {name: np.asarray(rows, dtype=np.int64) for name, rows in source_splits.items()}
    equal_ids = pd.factorize(pd.Series(list(duplicate_keys), dtype=object))[0]
    copy_ids, possible_copy_ids = (
        Repeats(equal_ids, equal_ids) if values is None else classify_repeats(equal_ids, values)
    )
    # Copies share a group anyway, whereas coincidences could connect all groups.
    dependent_ids = possible_copy_ids if groups is None else merge_groups(copy_ids, groups)
    is_mostly_distinct = len(np.unique(equal_ids[splits["train"]])) >= MIN_DISTINCT_FRACTION * len(splits["train"])
    units = equal_ids if is_mostly_distinct and groups is None else dependent_ids
    notes = _drop_held_out_duplicates(splits, copy_ids, example_noun)
    notes += _sample_missing_splits(splits, units, labels, seed, example_noun, is_grouped=groups is not None)
    notes += _describe_equal_rows(splits, equal_ids, example_noun)
    if groups is not None:
        notes += _describe_shared_groups(splits, groups)
    if labels is not None and (is_unlabeled := labels[splits["test"]] == NO_LABEL).any():
        splits["test"] = splits["test"][~is_unlabeled]
        notes.append(f"Excluded {format_count(int(is_unlabeled.sum()), f'test {example_noun}')} with no label.")
    test_groups, distinct_test_groups = pd.factorize(dependent_ids[splits["test"]])
    splits = {name: splits[name] for name in SPLITS if name == "train" or len(splits[name])}

    payloads = {name: get_fingerprint_payload(rows) for name, rows in splits.items()}
    return splits, DataSummary(
        fingerprint=compute_digest(payloads, fingerprint_schema),
        sizes={name: len(rows) for name, rows in splits.items()},
        notes=notes,
        test_groups=test_groups.tolist() if len(distinct_test_groups) < len(test_groups) else None,
    )


def merge_groups(copy_ids: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return one ID per row, which is equal for rows that are connected through copies and groups."""
    has_group = groups != NO_GROUP
    group_nodes = copy_ids.max() + 1 + groups[has_group]
    node_count = group_nodes.max(initial=copy_ids.max()) + 1
    edges = coo_array((np.ones(len(group_nodes)), (copy_ids[has_group], group_nodes)), shape=(node_count, node_count))
    return np.asarray(connected_components(edges, directed=False)[1])[copy_ids]


def _drop_held_out_duplicates(splits: dict[str, np.ndarray], copy_ids: np.ndarray, example_noun: str) -> list[str]:
    """Remove the rows of `splits["train"]` that have a copy in validation or test, and return notes."""
    validation_ids, test_ids = (copy_ids[splits.get(name, [])] for name in HELD_OUT_SPLITS)
    is_duplicate = np.isin(copy_ids[splits["train"]], np.concatenate([validation_ids, test_ids]))
    notes = []
    if is_duplicate.any():
        splits["train"] = splits["train"][~is_duplicate]
        count_text = format_count(int(is_duplicate.sum()), f"training {example_noun}")
        notes.append(f"Dropped {count_text} with a copy in validation or test.")
    if shared_count := len(np.intersect1d(validation_ids, test_ids)):
        notes.append(f"Validation and test have {format_count(shared_count, example_noun)} in common.")
    return notes


def _describe_equal_rows(splits: dict[str, np.ndarray], equal_ids: np.ndarray, example_noun: str) -> list[str]:
    held_out_rows = np.concatenate([splits[name] for name in HELD_OUT_SPLITS])
    equal_count = int(np.isin(equal_ids[held_out_rows], equal_ids[splits["train"]]).sum())
    if not equal_count:
        return []
    return [
        f"Kept {format_count(equal_count, f'held-out {example_noun}')} with an equal {example_noun} in train, because "
        "such values can repeat by chance. If they are copies, remove them: they make the scores too good."
    ]


def _describe_shared_groups(splits: dict[str, np.ndarray], groups: np.ndarray) -> list[str]:
    notes = []
    for first, second in combinations(SPLITS, 2):
        shared_groups = np.intersect1d(groups[splits[first]], groups[splits[second]])
        if shared_count := np.count_nonzero(shared_groups != NO_GROUP):
            notes.append(
                f"The {first} and {second} splits share {format_count(int(shared_count), 'group')}, so the {second} "
                "score may overestimate the performance on new groups."
            )
    return notes


def _sample_missing_splits(
    splits: dict[str, np.ndarray],
    units: np.ndarray,
    labels: np.ndarray | None,
    seed: int,
    example_noun: str,
    *,
    is_grouped: bool,
) -> list[str]:
    """Move rows from `splits["train"]` to each held-out split that `splits` lacks, and return notes."""
    train_count = len(splits["train"])
    sample_size = _get_held_out_fraction(train_count) * train_count
    generator = np.random.default_rng(seed % 2**64)
    notes = []
    for name in HELD_OUT_SPLITS:
        if name in splits:
            continue
        if is_grouped:
            splits[name] = _sample_groups(splits, sample_size, units, labels, generator)
        else:
            splits[name] = _sample_rows(splits["train"], sample_size, units, labels, generator)
        splits["train"] = np.setdiff1d(splits["train"], splits[name])
        if len(splits[name]):
            count_text = format_count(len(splits[name]), example_noun)
            notes.append(f"There is no {name} split, so sampled {count_text} from train with seed {seed}.")
        elif name == "validation" and is_grouped:
            raise SweepError(
                "Too few groups to sample a validation split that shares none with train. Add more groups or a "
                "validation split, or pass --set group='' to split within groups."
            )
        elif name == "validation":
            raise SweepError(
                f"Too few distinct {example_noun}s to sample a validation split: train has {train_count}. "
                f"Add more {example_noun}s, or a validation split."
            )
        elif is_grouped:
            notes.append(
                "Too few groups to sample a test split, so the result is a validation score. Add more groups or a "
                "test split, or pass --set group='' to split within groups."
            )
    return notes


def _get_held_out_fraction(example_count: int) -> float:
    """Return 0.1, increasing to 0.2 for small datasets to limit the variance of the score."""
    return min(0.2, max(0.1, 500 / max(example_count, 1)))


def _list_unit_rows(rows: np.ndarray, units: np.ndarray) -> list[list[int]]:
    """Return the rows of each unit, in order of first occurrence."""
    rows_by_unit: dict[int, list[int]] = defaultdict(list)
    for row, unit in zip(rows.tolist(), units[rows].tolist(), strict=True):
        rows_by_unit[unit].append(row)
    return list(rows_by_unit.values())


def _sample_rows(
    rows: np.ndarray, sample_size: float, units: np.ndarray, labels: np.ndarray | None, generator: np.random.Generator
) -> np.ndarray:
    """Sample about `sample_size` of `rows` in complete units, leaving at least one unit per class.

    scikit-learn's splitters either reject a class with one member or divide units.
    """
    row_units = pd.factorize(units[rows])[0]
    unit_sizes = np.bincount(row_units)
    first_rows = rows[np.unique(row_units, return_index=True)[1]]
    unit_classes = pd.Series(np.zeros(len(first_rows)) if labels is None else labels[first_rows])

    is_sampled = np.zeros(len(unit_sizes), dtype=bool)
    sampled_count = 0
    cumulative_quota = 0.0  # Accumulated across classes, so that per-class rounding errors cancel.
    for _, class_units in unit_classes.groupby(unit_classes, sort=False):
        cumulative_quota += sample_size * unit_sizes[class_units.index].sum() / len(rows)
        candidates = class_units.index.to_numpy()[generator.permutation(len(class_units))[1:]]
        # Take each candidate in turn if at least half of it fits in the quota.
        while len(candidates := candidates[sampled_count + unit_sizes[candidates] / 2 <= cumulative_quota]):
            sizes = unit_sizes[candidates]
            fitting_count = np.count_nonzero(sampled_count + sizes.cumsum() - sizes / 2 <= cumulative_quota)
            is_sampled[candidates[:fitting_count]] = True
            sampled_count += int(sizes[:fitting_count].sum())
            candidates = candidates[fitting_count:]
    return np.sort(rows[is_sampled[row_units]])


def _sample_groups(
    splits: dict[str, np.ndarray],
    sample_size: float,
    units: np.ndarray,
    labels: np.ndarray | None,
    generator: np.random.Generator,
) -> np.ndarray:
    """Sample about `sample_size` training rows in complete units, which can be large and contain several classes."""
    rows = splits["train"]
    labels = np.zeros(len(units), dtype=np.int64) if labels is None else labels
    remaining_counts = np.bincount(labels[rows])
    held_out_units = [units[splits[name]] for name in HELD_OUT_SPLITS if name in splits]
    unshared_rows = rows[~np.isin(units[rows], np.concatenate([units[:0], *held_out_units]))]
    # Source splits that share most groups, as a split by date does, leave too few unshared ones.
    candidate_rows = unshared_rows if len(unshared_rows) >= sample_size else rows
    candidates = _list_unit_rows(candidate_rows, units)
    strata = labels.copy()
    for unit_rows in candidates:
        strata[unit_rows] = min(labels[unit_rows], key=remaining_counts.__getitem__)  # The unit's rarest class.

    def remove_unit(unit_rows: list[int]) -> bool:
        """Subtract the unit from `remaining_counts` and return True, unless train would lose a class."""
        unit_labels, counts = np.unique(labels[unit_rows], return_counts=True)
        if (remaining_counts[unit_labels] <= counts).any():
            return False
        remaining_counts[unit_labels] -= counts
        return True

    sample = _sample_rows(candidate_rows, sample_size, units, strata, generator)
    sampled_units = list(filter(remove_unit, _list_unit_rows(sample, units)))
    if not sampled_units:  # Every unit exceeds the quota.
        sampled_units = [next(filter(remove_unit, sorted(candidates, key=len)), [])]
    return np.array(sorted(row for unit_rows in sampled_units for row in unit_rows), dtype=np.int64)
