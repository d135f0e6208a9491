"""Encoding of a table's labels, with the errors and notes about its classes."""

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.tables.target_columns import TargetColumns
from raysweep.report.formatting import format_count, format_list
from raysweep.targets.encoding import MAX_INTEGER_CLASSES, UnknownClassError, encode_targets
from raysweep.targets.spec import TargetSpec

MAX_CLASSES = 1000
MIN_ROWS_PER_CLASS = 5
"""A class with fewer training rows is reported in a note."""


def encode_labels(
    target: TargetColumns, labels: pd.Series, locations: pd.Series, train_rows: np.ndarray
) -> tuple[TargetSpec, np.ndarray]:
    """Return the spec, without statistics, and the encoded `labels` of the rows at `locations`."""
    if target.problem_type == "regression":
        return TargetSpec(problem_type="regression"), labels.to_numpy()
    class_order = target.class_order or _sort_numeric_names(labels.iloc[train_rows])
    try:
        spec, targets, _ = encode_targets(
            labels.tolist(), train_rows, problem_type=target.problem_type, class_order=class_order
        )
    except UnknownClassError as error:
        raise SweepError(f"{locations.iloc[error.row]}: {error}") from error
    class_count = len(spec.classes)
    if class_count < 2:
        raise SweepError(f"The target {target.name!r} has fewer than two classes in train. Add rows of another class.")
    is_mostly_distinct = target.problem_type == "classification" and class_count > len(train_rows) / 2
    if class_count > MAX_CLASSES or (class_count > MAX_INTEGER_CLASSES and is_mostly_distinct):
        raise SweepError(
            f"The target {target.name!r} has {class_count:,} classes in {format_count(len(train_rows), 'row')}, like "
            f"an ID, free text or a measurement. The limit is {MAX_CLASSES:,} classes, with two rows each on average. "
            "Select another column with --set target=COLUMN, or for numbers pass --set problem_type=regression."
        )
    return spec, targets


def _sort_numeric_names(labels: pd.Series) -> list[str]:
    """Return the distinct labels that are numbers, in ascending order. Of -1 and 1, the positive class is then 1."""
    names = pd.Series(labels.unique())
    return names[pd.to_numeric(names, errors="coerce").dropna().sort_values(kind="stable").index].tolist()


def check_train_targets(name: str, spec: TargetSpec, train_targets: np.ndarray) -> list[str]:
    """Raise `SweepError` if nothing can be learned from `train_targets`, and return notes. `name` is the target's."""
    if (train_targets == train_targets[0]).all():
        count_text = format_count(len(train_targets), "training row")
        raise SweepError(f"The target {name!r} is constant in the {count_text}. Add more rows.")
    if spec.is_regression:
        return []
    counts = dict(zip(spec.classes, spec.count_classes(train_targets).tolist(), strict=True))
    if spec.problem_type == "classification" and (lost := [repr(key) for key, count in counts.items() if not count]):
        raise SweepError(
            f"Every training row of {format_list(lost)} has a copy in validation or test. Make the splits disjoint."
        )
    notes = []
    if rare := [f"{key} ({count})" for key, count in counts.items() if count < MIN_ROWS_PER_CLASS]:
        notes.append(f"Classes with fewer than {MIN_ROWS_PER_CLASS} training rows: {format_list(rare)}.")
    names = pd.Series(spec.classes)
    if similar := names[names.str.casefold().str.rstrip(".").duplicated(keep=False)].map(repr).tolist():
        notes.append(f"Separate classes differ only in letter case or a final period: {format_list(similar)}.")
    return notes
