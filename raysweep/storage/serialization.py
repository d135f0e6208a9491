"""Conversion between the run's dataclasses and JSON values."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from raysweep.config.domains import Domain, deserialize_domain, serialize_domain

T = TypeVar("T")
Epochs = int | float
"""Unlike `float`, this keeps integers unconverted, and with them the dtype of the tables' columns."""
StoredDomain = Annotated[Domain, PlainValidator(deserialize_domain), PlainSerializer(serialize_domain)]

_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def parse_dataclass(dataclass_type: type[T], content: Any) -> T:
    """Validate the JSON value `content` and convert it to `dataclass_type`."""
    instance: T = _get_adapter(dataclass_type).validate_python(content)
    return instance


def dump_dataclass(instance: Any) -> dict[str, Any]:
    """Return `instance` as nested dicts, lists and scalars."""
    content: dict[str, Any] = _get_adapter(type(instance)).dump_python(instance, warnings=False)
    return content
