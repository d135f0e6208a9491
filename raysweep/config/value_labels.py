"""Labels for hyperparameter values that are not scalars. Records, searchers and tables see only the labels."""

import ast
import itertools
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from raysweep.config.domains import Scalar

MAX_LITERAL_LENGTH = 60


def is_literal(value: object) -> bool:
    """Return whether `value` is a scalar, or a container whose short `repr` identifies it."""
    if isinstance(value, Scalar):
        return True
    if not isinstance(value, tuple | list | dict) or type(value).__module__ != "builtins":
        return False
    items = value.items() if isinstance(value, dict) else value
    return len(value) <= MAX_LITERAL_LENGTH and all(map(is_literal, items)) and len(repr(value)) <= MAX_LITERAL_LENGTH


def encode_value(value: Any, objects: dict[str, Any]) -> Scalar:
    """Return a scalar unchanged. For another value return its label, and add it to `objects` under that label."""
    if isinstance(value, Scalar):
        return value
    if is_literal(value):
        objects[repr(value)] = value
        return repr(value)
    name = value.__name__ if isinstance(getattr(value, "__name__", None), str) else type(value).__name__
    if isinstance(value, Enum | PurePath) or name == "dtype":
        name = str(value)
    labels = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
    return next(label for label in labels if objects.setdefault(label, value) is value)


def decode_value(label: Scalar, objects: Mapping[str, Any]) -> Any:
    """Invert `encode_value`. An earlier trial may have a literal that has since been removed from `objects`."""
    if not objects or not isinstance(label, str):
        return label
    if label in objects and not is_literal(objects[label]):
        return objects[label]
    try:
        return ast.literal_eval(label) if label.startswith(tuple("([{")) else label  # A copy, which a trial may mutate.
    except (ValueError, SyntaxError):
        return objects.get(label, label)
