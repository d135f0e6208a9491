"""Parsing and type-checking the dataclass fields of configurations and tasks."""

import dataclasses
import math
import types
import typing
from typing import Any, Literal

from raysweep.config.domains import Scalar
from raysweep.config.errors import SweepError


def get_field_types(instance: Any) -> dict[str, Any]:
    annotations = {field.name: field.type for field in dataclasses.fields(instance)}
    if not any(isinstance(annotation, str) for annotation in annotations.values()):
        return annotations  # Resolving these would fail on tasks that name torch's classes without importing it.
    hints = typing.get_type_hints(type(instance))
    return {name: hints[name] for name in annotations}


def optional_field() -> Any:
    """Declare a field that defaults to None, and that is absent from records, tables and digests while it is None."""
    return dataclasses.field(default=None, metadata={"is_optional": True})


def get_field_values(instance: Any) -> dict[str, Any]:
    values = {field: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return {
        field.name: value for field, value in values.items() if value is not None or "is_optional" not in field.metadata
    }


def get_derived_values(config: Any) -> dict[str, Scalar]:
    """Return the values of the public scalar properties of `config`."""
    names = (name for name in dir(type(config)) if not name.startswith("_"))
    values = {name: getattr(config, name) for name in names if isinstance(getattr(type(config), name), property)}
    return {name: value for name, value in values.items() if isinstance(value, Scalar)}


def _list_alternatives(annotation: Any) -> list[Any]:
    """Return the classes and literal values that `annotation` allows."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union, Literal):
        return [leaf for part in typing.get_args(annotation) for leaf in _list_alternatives(part)]
    if annotation in (Any, object):
        return [int, float, bool, None, str, tuple if annotation is Any else object]
    if typing.get_origin(annotation) is tuple:
        return [tuple]
    return [None if annotation is type(None) else annotation]


def _matches_alternative(alternative: Any, value: object) -> bool:
    if isinstance(alternative, Scalar):
        return type(value) is type(alternative) and value == alternative
    if isinstance(value, bool):
        return alternative is bool
    if alternative is float:
        return isinstance(value, int | float) and not math.isnan(value)
    return isinstance(alternative, type) and isinstance(value, alternative)


def _describe_type(annotation: Any) -> str:
    words: dict[object, str] = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}
    words |= {None: "none", tuple: "a tuple", object: "an object"}
    return " or ".join(words.get(part, repr(part)) for part in _list_alternatives(annotation))


def matches_type(value: object, annotation: Any) -> bool:
    return any(_matches_alternative(alternative, value) for alternative in _list_alternatives(annotation))


def check_type(name: str, value: object, annotation: Any) -> None:
    if not matches_type(value, annotation):
        raise SweepError(f"{name} must be {_describe_type(annotation)}, not {value!r}.")


def is_scalar_annotation(annotation: Any) -> bool:
    """Return whether a field with `annotation` can be set from the command line."""
    return any(isinstance(part, Scalar) or part in (int, float, str, bool) for part in _list_alternatives(annotation))


def parse_setting(name: str, text: str, annotation: Any) -> Scalar:
    """Parse `text` as a value of type `annotation`."""
    candidates: list[Scalar] = []
    for number_type in (int, float):
        try:
            candidates.append(number_type(text))
        except ValueError:
            continue
    words: dict[str, Scalar] = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        candidates.append(words[text.lower()])
    alternatives = _list_alternatives(annotation)
    for value in [*candidates, text]:
        if any(_matches_alternative(alternative, value) for alternative in alternatives):
            return float(value) if type(value) is int and float in alternatives and int not in alternatives else value
    raise SweepError(f"{name} must be {_describe_type(annotation)}, not {text!r}.")


def require_value(condition: bool, name: str, value: object, allowed: str) -> None:
    if not condition:
        raise SweepError(f"{name} must be {allowed}, not {value!r}.")
