"""Inference of the problem type from raw labels, and their encoding as arrays."""

import ast
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.report.formatting import format_count
from raysweep.targets.spec import TargetSpec

RawLabel = str | float | tuple[str, ...]
"""A cell's text or number, or the names in a list of labels."""

DELIMITERS = (";", "|", ",", " ")
MAX_INTEGER_CLASSES = 10
MIN_EXAMPLES_PER_NUMERIC_CLASS = 3


class EncodedTargets(NamedTuple):
    spec: TargetSpec
    """It has no statistics yet: call `fit_statistics` after splitting."""
    targets: np.ndarray
    """One row per label. Rows without a label are zero."""
    notes: list[str]


class UnknownClassError(SweepError):
    def __init__(self, name: str, row: int, classes: Sequence[str]) -> None:
        super().__init__(f"The class {name!r} is in validation or test, but not in train. Add it, or remove it.")
        self.name, self.row, self.classes = name, row, classes


@dataclass(frozen=True)
class _Inference:
    problem_type: ProblemType
    reason: str | None = None
    """None if no other problem type is plausible."""
    alternative: ProblemType = "classification"


def encode_targets(
    labels: Sequence[RawLabel | None],
    train_rows: Sequence[int] | np.ndarray,
    *,
    problem_type: ProblemType | None,
    class_order: Sequence[str] = (),
    max_integer_classes: float = MAX_INTEGER_CLASSES,
) -> EncodedTargets:
    """Encode `labels`, of which None marks a missing one. Only `train_rows` determine the type and the classes.

    Args:
        labels: The label of each row.
        train_rows: The indices of the rows that are in neither validation nor test. At least one must have a label.
        problem_type: The user's setting, or None to infer it.
        class_order: The order of the classes, if the source declares one. Other classes are sorted.
        max_integer_classes: Integers with more distinct values than this are a regression target.
    """
    parsed = {label: _parse_list(label) for label in set(labels) if label is not None}
    train_labels = [label for row in train_rows if (label := labels[row]) is not None]
    if _are_indicator_vectors({parsed[label] for label in train_labels}):
        parsed = {label: _decode_indicator_vector(value) for label, value in parsed.items()}
    train_counts = Counter(parsed[label] for label in train_labels)
    notes = []
    if problem_type is None:
        inference = _infer_problem_type(train_counts, max_integer_classes)
        problem_type = inference.problem_type
        if inference.reason:
            notes.append(
                f"The problem type is {problem_type}, because {inference.reason}. "
                f"To change it, pass --set problem_type={inference.alternative}."
            )
    if problem_type == "regression":
        values = {label: _require_number(label) for label in parsed}
        if len({values[label] for label in train_labels}) < 2:
            raise SweepError("Every training example has the same target, so there is nothing to predict.")
        targets = np.array([0.0 if label is None else values[label] for label in labels])
        return EncodedTargets(TargetSpec(problem_type=problem_type), targets, notes)

    if problem_type == "multilabel":
        delimiter = _find_delimiter(train_counts)
        names = {label: _split_label(value, delimiter) for label, value in parsed.items()}
    else:
        names = {label: (_get_class_name(label, value),) for label, value in parsed.items()}
    train_names = {name for label in train_labels for name in names[label]}
    classes = _sort_classes(train_names, class_order)
    class_indices = {name: index for index, name in enumerate(classes)}
    is_multilabel = problem_type == "multilabel"
    targets = np.zeros((len(labels), len(classes)), np.uint8) if is_multilabel else np.zeros(len(labels), np.int64)
    for row, label in enumerate(labels):
        for name in () if label is None or len(classes) < 2 else names[label]:
            if name not in class_indices:
                raise UnknownClassError(name, row, classes)
            if is_multilabel:
                targets[row, class_indices[name]] = 1
            else:
                targets[row] = class_indices[name]
    return EncodedTargets(TargetSpec(problem_type=problem_type, classes=tuple(classes)), targets, notes)


def convert_indicators(indicators: np.ndarray, column_names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the names of the nonzero columns of each row, as labels for `encode_targets`."""
    return [tuple(column_names[column] for column in np.flatnonzero(row).tolist()) for row in indicators]


def _infer_problem_type(counts: Counter[RawLabel], max_integer_classes: float) -> _Inference:
    if any(isinstance(label, tuple) and len(label) > 1 for label in counts):
        return _Inference("multilabel", "some examples have several labels")
    if any(isinstance(label, tuple) for label in counts):
        return _Inference("classification") if () not in counts else _Inference("multilabel", "some lists are empty")
    numbers = [_parse_number(label) for label in counts]
    if None not in numbers and len(numbers) > 2:
        are_integers = all(number is not None and number.is_integer() for number in numbers)
        description = (
            f"the targets are {format_count(len(numbers), 'distinct ' + ('integer' if are_integers else 'number'))}"
        )
        is_repeated = counts.total() >= MIN_EXAMPLES_PER_NUMERIC_CLASS * len(numbers)
        if (
            are_integers
            and len(numbers) <= max_integer_classes
            and (is_repeated or len(numbers) <= MAX_INTEGER_CLASSES)
        ):
            return _Inference("classification", description, "regression")
        return _Inference("regression", description)
    if delimiter := _find_delimiter(counts):
        return _infer_from_delimited_text([label for label in counts if isinstance(label, str)], delimiter)
    return _Inference("classification")


def _find_delimiter(counts: Counter[RawLabel]) -> str | None:
    """Return the first of `DELIMITERS` that occurs in a label, or None if some labels are already lists."""
    if any(isinstance(label, tuple) for label in counts):
        return None
    texts = [label for label in counts if isinstance(label, str)]
    return next((candidate for candidate in DELIMITERS if any(candidate in text for text in texts)), None)


def _infer_from_delimited_text(texts: list[str], delimiter: str) -> _Inference:
    """The labels are multi-label only if it is evident that they are lists."""
    lists = {frozenset(_split_label(text, delimiter)) for text in texts}
    names = frozenset().union(*lists)
    if len(names) >= len(lists):
        return _Inference("classification")
    single_names = frozenset().union(*(items for items in lists if len(items) == 1))
    # Class names such as "very good" and "good" share words too, but a modifier is never a label by itself.
    combines_single_names = any(len(items) > 1 and items <= single_names for items in lists)
    has_many_combinations = len(lists) >= 2 * len(names) and len(set(map(len, lists))) > 1
    example = min((text for text in texts if delimiter in text), key=len)
    if delimiter in ";|" or combines_single_names or has_many_combinations:
        return _Inference("multilabel", f"labels such as {example!r:.60} combine several names")
    return _Inference("classification", f"labels such as {example!r:.60} can be class names", "multilabel")


def _parse_list(label: RawLabel) -> RawLabel:
    """Convert the text of a JSON or Python list to a tuple. Other labels are unchanged."""
    if isinstance(label, str) and label.startswith("[") and label.endswith("]"):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            # NumPy prints arrays without commas, and Python would concatenate the adjacent strings.
            items = ast.literal_eval(label if "," in label else label.replace("' '", "', '"))
            if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
                return tuple(map(_format_scalar, items))
    return label


def _are_indicator_vectors(labels: set[RawLabel]) -> bool:
    """Return whether `labels` are lists of one length, such as [0, 1, 1], with a 0 or 1 for each class."""
    vectors = [label for label in labels if isinstance(label, tuple) and set(label) <= {"0", "1"}]
    return len(vectors) == len(labels) and len(set(map(len, vectors))) == 1 and len(vectors[0]) > 1


def _decode_indicator_vector(label: RawLabel) -> RawLabel:
    return tuple(str(index) for index, flag in enumerate(label) if flag == "1") if isinstance(label, tuple) else label


def _split_label(label: RawLabel, delimiter: str | None) -> tuple[str, ...]:
    if isinstance(label, tuple):
        return label
    text = _format_scalar(label)
    return tuple(filter(None, map(str.strip, text.split(delimiter) if delimiter else [text])))


def _get_class_name(label: RawLabel, parsed_label: RawLabel) -> str:
    if not isinstance(parsed_label, tuple):
        return _format_scalar(parsed_label)
    if len(parsed_label) == 1:
        return parsed_label[0]
    if isinstance(label, str):  # A class name that resembles a list, such as the interval "[0, 10]".
        return label
    raise SweepError(
        f"problem_type=classification needs one label per example, but one has {list(parsed_label)}. "
        "Pass --set problem_type=multilabel."
    )


def _format_scalar(label: str | float) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _sort_classes(names: set[str], class_order: Sequence[str]) -> list[str]:
    classes = [name for name in dict.fromkeys(class_order) if name in names]
    return classes + sorted(names - set(classes), key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def _parse_number(label: RawLabel) -> float | None:
    if isinstance(label, tuple) or (isinstance(label, str) and "_" in label):  # float() accepts "1_0".
        return None
    try:
        return number if math.isfinite(number := float(label)) else None
    except ValueError:
        return None


def _require_number(label: RawLabel) -> float:
    if (number := _parse_number(label)) is None:
        raise SweepError(
            f"Regression needs finite numbers, but a target is {label!r:.60}. Correct it, or pass "
            "--set problem_type=classification."
        )
    return number
