"""A hyperparameter named `epochs`, which sets the length of each trial in place of the experiment's `epochs`."""

import math
from dataclasses import dataclass, replace
from typing import Any

from raysweep.config.columns import get_column_name
from raysweep.config.domains import Choice, Conditional, Range, is_number
from raysweep.config.errors import SweepError
from raysweep.config.settings import get_field_types, get_field_values, matches_type, require_value

EPOCHS_NAME = "epochs"
DICT_EPOCHS_NAME = get_column_name(EPOCHS_NAME)
"""The field name of a dict's key `epochs`."""


@dataclass(frozen=True, kw_only=True)
class EpochsField:
    name: str
    is_integer: bool

    def round_epochs(self, epochs: float) -> float:
        """Return `epochs` as a value of the field. Users' code may pass a whole number to `range`."""
        return math.ceil(epochs) if self.is_integer or float(epochs).is_integer() else epochs


def find_epochs_field(declared: Any, defaults: Any, pinned: frozenset[str]) -> EpochsField | None:
    """Return the field of the space `declared` that sets the trial length, if it has one.

    In a dict, a constant `epochs`, or one with other values than positive numbers, is only the loop's own setting.
    """
    values, default_values = get_field_values(declared), get_field_values(defaults)
    if DICT_EPOCHS_NAME in values:
        value = values[DICT_EPOCHS_NAME]
        lengths = [*_list_lengths(value), default_values[DICT_EPOCHS_NAME]]
        is_length = (not is_number(value) or DICT_EPOCHS_NAME in pinned) and all(map(_is_valid_length, lengths))
        is_integer = all(isinstance(length, int) for length in lengths)
        return EpochsField(name=DICT_EPOCHS_NAME, is_integer=is_integer) if is_length else None
    value, default = values.get(EPOCHS_NAME), default_values.get(EPOCHS_NAME)
    if value is None and default is not None:
        raise SweepError(f"defaults has epochs={default!r}, but space has none. Give space a value or a range for it.")
    if value is None:
        return None
    for length in [*_list_lengths(value), default]:
        require_value(_is_valid_length(length), EPOCHS_NAME, length, "above 0")
    return EpochsField(name=EPOCHS_NAME, is_integer=not matches_type(0.5, get_field_types(declared)[EPOCHS_NAME]))


def clip_lengths(declared: Any, max_epochs: float) -> Any:
    """Return the domain `declared` without values above `max_epochs`."""
    if isinstance(declared, Conditional):
        return replace(declared, domain=clip_lengths(declared.domain, max_epochs))
    if isinstance(declared, Choice):
        return replace(
            declared, values=tuple(dict.fromkeys(min(value, max_epochs) for value in _list_lengths(declared)))
        )
    clipped = replace(declared, high=min(declared.high, max_epochs))
    return Choice((min(declared.low, max_epochs),)) if clipped.find_error() else clipped


def _list_lengths(declared: Any) -> list[Any]:
    """Return a constant, or values of a domain that include its smallest and largest."""
    domain = declared.domain if isinstance(declared, Conditional) else declared
    if isinstance(domain, Range):
        return [domain.from_unit(0), domain.from_unit(1)]
    return list(domain.values) if isinstance(domain, Choice) else [domain]


def _is_valid_length(value: Any) -> bool:
    return is_number(value) and 0 < value < math.inf
