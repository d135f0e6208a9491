"""Parsing of split names in directory names, file paths and split columns."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_list

SPLITS = ("train", "validation", "test")
HELD_OUT_SPLITS = SPLITS[1:]
SPLIT_COLUMN = "split"
"""The normalized name of the column that assigns rows to splits."""
MIN_TRAIN_FRACTION = 1 / 3
"""A column that assigns fewer rows to train is a feature, unless it has a heading such as "split" or "subset"."""

_SPLIT_NAME_PATTERN = re.compile(
    r"(?:(?P<train>train|training)|(?P<validation>val|valid|validation|dev)"
    r"|(?P<test>test|testing|eval|evaluation))(?:[-_ ]?(?:set|data|images|split|labels|\d+))?",
    re.IGNORECASE,
)
_SPLIT_COLUMN_PATTERN = re.compile(r"(?:data_?|dataset_?|image_?)?(?:split|subset|set|partition)(?:_?name|_?type)?")
_FLAG_COLUMN_PATTERN = re.compile(r"(?:is|in|for)[-_ ]?(?P<split>.+?)(?:[-_ ]?(?:image|row|example|sample))?")
_FEATURE_FLAG_PATTERN = re.compile(r"(?:is|in|for)[-_ ]?(?:dev|testing|evaluation)|(?:in|for)[-_ ]?training")
"""Flag names that usually describe a person or a product. With a suffix, as in `is_dev_set`, they denote a split."""
_AMBIGUOUS_HEADINGS = frozenset({"usage", "dataset", "fold"})
_HOLDOUT_PATTERN = re.compile(r"(?:hold|held)[-_ ]?out(?:[-_ ]?set)?", re.IGNORECASE)
_HELD_OUT = "held out"
"""The split of a row whose `is_train` is false. It becomes test unless another column names the split."""
_FLAG_VALUES = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", ""], False),
}


@dataclass(frozen=True, kw_only=True)
class SplitColumn:
    names: list[str]
    """The column's key in the mapping that it was found in. Boolean columns can have one key per held-out split."""
    splits: np.ndarray
    """The name of each row's split, one of `SPLITS`."""
    note: str
    """The message for the data summary."""


def parse_split_name(name: str) -> str | None:
    """Return the split that the entire `name` denotes, or None. "Val" and "test_set" match; "test_tube" doesn't."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name)
    return match.lastgroup if match else None


def list_split_words(name: str) -> list[str]:
    """Return the distinct splits that the words of `name` denote: train for "seg_train", two for "train_val"."""
    return list(dict.fromkeys(filter(None, map(parse_split_name, list_words(name)))))


def list_words(name: str) -> list[str]:
    """Return the runs of letters in `name`, which are also divided at capitals as in "FruitsTrain"."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def parse_split_column(cells_by_location: Mapping[str, object]) -> dict[str, str]:
    """Return the split that each cell denotes. The keys identify the rows in the error for unknown names."""
    splits, invalid_cells = {}, []
    cell_splits = _parse_split_cells([str(cell) for cell in cells_by_location.values()])
    for (location, cell), split in zip(cells_by_location.items(), cell_splits, strict=True):
        if split:
            splits[location] = split
        else:
            invalid_cells.append(f"{cell!r} ({location})")
    if invalid_cells:
        raise SweepError(f"Unknown split {format_list(invalid_cells)}. Use train, validation or test.")
    return splits


def _parse_split_cells(cells: list[str]) -> list[str]:
    """Return the split that each cell denotes, or "". "holdout" is test, unless another cell denotes test."""
    splits = [parse_split_name(cell) or "" for cell in cells]
    if "test" in splits:
        return splits
    return ["test" if _HOLDOUT_PATTERN.fullmatch(cell) else split for cell, split in zip(cells, splits, strict=True)]


def find_split_column(
    columns: Mapping[str, pd.Series], opt_out: str = "To sample the splits instead, remove the column."
) -> SplitColumn | None:
    """Return the column that assigns rows to splits, or None.

    It is a column of split names under any heading, or a boolean column such as `is_valid` or `is_train`.

    Args:
        columns: The cells of every row by column heading, without the target. Errors identify rows by index label.
        opt_out: The sentence of the note that says how to disable the detection.
    """
    found = {}
    for name, cells in columns.items():
        key = "_".join(name.casefold().split())
        for read_splits in (_read_split_flags, _read_split_names):
            if len(cells) and (splits := read_splits(key, cells)) is not None:
                found[name] = splits
    if not found:
        return None
    # Flag columns such as is_valid and is_test complement each other: each marks the rows of one held-out split.
    names = [name for name in found if name.strip().casefold() == SPLIT_COLUMN] or list(found)
    splits = found[names[0]]
    for name in names[1:]:
        is_open = np.isin(splits, ["train", _HELD_OUT])
        if (~is_open & np.isin(found[name], HELD_OUT_SPLITS) & (splits != found[name])).any():
            raise SweepError(f"The columns {names[0]!r} and {name!r} assign different splits. Remove one of them.")
        splits = np.where(is_open & (found[name] != "train"), found[name], splits)
    splits = np.where(splits == _HELD_OUT, "test", splits)
    note = f"Read the splits from the column named {' and '.join(map(repr, names))}. {opt_out}"
    return SplitColumn(names=names, splits=splits, note=note)


def _read_split_flags(key: str, cells: pd.Series) -> np.ndarray | None:
    match = _FLAG_COLUMN_PATTERN.fullmatch(key)
    if not match or _FEATURE_FLAG_PATTERN.fullmatch(key) or not (split := parse_split_name(match["split"])):
        return None
    flags = cells.astype(str).fillna("").str.strip().str.casefold().map(_FLAG_VALUES)
    if flags.isna().any() or flags.nunique() < 2:
        return None
    true_fraction = flags.astype(bool).mean()
    if split == "train":
        return np.where(flags.astype(bool), "train", _HELD_OUT) if true_fraction >= MIN_TRAIN_FRACTION else None
    # If most rows are "valid", the column describes the rows' quality.
    return np.where(flags.astype(bool), split, "train") if true_fraction <= 0.5 else None


def _read_split_names(key: str, cells: pd.Series) -> np.ndarray | None:
    has_split_heading = bool(_SPLIT_COLUMN_PATTERN.fullmatch(key))
    if not has_split_heading and not _parse_split_cells([str(cells.iloc[0]).strip()])[0]:
        return None
    codes, values = pd.factorize(cells, use_na_sentinel=False)
    names = [str(value).strip().casefold() for value in values]
    value_splits = np.array(_parse_split_cells(names))
    splits = value_splits[codes]
    is_unknown = splits == ""
    if key == SPLIT_COLUMN:
        if is_unknown.all():
            return None
    elif "train" not in value_splits or len(values) < 2 or is_unknown.mean() > (0.5 if has_split_heading else 0):
        return None
    elif not has_split_heading:
        # "training" and "testing" are also activities, so they need further evidence.
        is_ambiguous = "training" in names and len(set(value_splits)) < len(SPLITS) and key not in _AMBIGUOUS_HEADINGS
        if is_ambiguous or (splits == "train").mean() < MIN_TRAIN_FRACTION:
            return None
    if is_unknown.any():
        invalid_cells = [f"{cell!r} ({location})" for location, cell in cells[is_unknown].items()]
        raise SweepError(f"Unknown split {format_list(invalid_cells)}. Use train, validation or test.")
    return splits


def find_table_split(relative_path: str, *, allow_shard_suffix: bool = False) -> str | None:
    """Return the split that a table's file stem denotes, or else its parent directory's name."""
    path = PurePosixPath(relative_path)
    stem = re.sub(r"-\d+-of-\d+.*", "", path.stem) if allow_shard_suffix else path.stem
    return _find_first_split([stem, path.parent.name])


def _find_first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(parse_split_name, names)), None)
