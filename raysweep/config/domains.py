"""Domains: the sets of values that a hyperparameter is searched over.

A search space is an instance of the configuration class with domains as field values. Like `dataclasses.field`,
each constructor function is annotated with the field's type, so that mypy checks names and types.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar, cast

Scalar = bool | int | float | str | None
S = TypeVar("S", bound=Scalar | tuple[Any, ...])

GRID_POINTS = 5


@dataclass(frozen=True)
class Range:
    """The closed interval from `low` to `high`."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def find_error(self) -> str | None:
        if not all(is_number(bound) and math.isfinite(bound) for bound in (self.low, self.high)):
            return f"its bounds must be finite numbers, not {self.low!r} and {self.high!r}"
        if self.low >= self.high:
            return f"low ({self.low:g}) must be below high ({self.high:g})"
        if self.log and self.low <= 0:
            return f"a log range must start above 0, not at {self.low:g}"
        if self.step is not None and not 0 < self.step <= self.high - self.low:
            return f"step ({self.step:g}) must be above 0 and no wider than the range"
        return None

    def from_unit(self, position: float) -> float:
        low, high = self._get_scaled_bounds()
        value = low + position * (high - low)
        return self._round_value(math.exp(value) if self.log else value)

    def to_unit(self, value: Any) -> float:
        low, high = self._get_scaled_bounds()
        value = min(max(value, self.low), self.high)
        return ((math.log(value) if self.log else value) - low) / (high - low)

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and self.low <= value <= self.high

    def get_grid_values(self) -> list[Scalar]:
        if self.step is None or self.log:
            points = (self.from_unit(index / (GRID_POINTS - 1)) for index in range(GRID_POINTS))
        else:
            points = (self._round_value(self.low + index * self.step) for index in range(self._count_steps() + 1))
        return list(dict.fromkeys(points))

    def narrow_around(self, best: Sequence[Any]) -> "Range":
        """Return a subrange that contains `best[0]`: half of the range, and at most one decade if it is logarithmic."""
        width = min(0.5, 1 / math.log10(self.high / self.low)) if self.log else 0.5
        first = self.to_unit(best[0])
        offset = sum(map(self.to_unit, best)) / len(best) - first
        center = first + min(max(offset, -width / 4), width / 4)
        start = min(max(center - width / 2, 0), 1 - width)
        low, high = self.from_unit(start), self.from_unit(start + width)
        return replace(self, low=low, high=high) if low < high else self

    def is_edge(self, value: Any) -> bool:
        if value == self.low == 0:  # Zero disables a setting, so the range cannot extend below it.
            return False
        return value in (self.low, self.high) or not 0.05 < self.to_unit(value) < 0.95

    def __str__(self) -> str:
        scale = " (log)" if self.log else f" in steps of {self.step:g}" if self.step not in (None, 1) else ""
        return f"{self.low:.4g} to {self.high:.4g}{scale}"

    def _count_steps(self) -> int:
        assert self.step is not None
        return math.floor((self.high - self.low) / self.step + 1e-9)

    def _get_scaled_bounds(self) -> tuple[float, float]:
        # A margin of half a step makes the two bounds as probable as the inner values.
        margin = (self.step or 0) / 2
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def _round_value(self, value: float) -> float:
        if self.step is None:
            # Round for readability, to a resolution of at most 1/1000 of the range or of the value.
            digits = 3 - math.floor(math.log10(min(self.high - self.low, value) if self.log else self.high - self.low))
            return float(min(max(round(value, digits), self.low), self.high))
        index = min(max(round((value - self.low) / self.step), 0), self._count_steps())
        return round(self.low + index * self.step, 12)


@dataclass(frozen=True)
class Choice:
    """A finite set of values. Searchers treat adjacent values as similar only if `ordered`."""

    values: tuple[Scalar, ...]
    ordered: bool = False

    def find_error(self) -> str | None:
        if not self.values:
            return "it has no values"
        for value in self.values:
            if not isinstance(value, Scalar):
                return f"give each value as its own argument: a number, a string, a bool or None, not {value!r}"
        if len(set(self.values)) < len(self.values):
            return "a value is listed twice"
        return None

    def from_unit(self, position: float) -> Scalar:
        return self.values[min(max(int(position * len(self.values)), 0), len(self.values) - 1)]

    def to_unit(self, value: Any) -> float:
        return (self.values.index(value) + 0.5) / len(self.values)

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def get_grid_values(self) -> list[Scalar]:
        return list(self.values)

    def narrow_around(self, best: Sequence[Any]) -> "Choice":
        """Return the value `best[0]`, with its two adjacent values if the choice is ordered."""
        index, radius = self.values.index(best[0]), int(self.ordered)
        return replace(self, values=self.values[max(index - radius, 0) : index + radius + 1])

    def is_edge(self, value: Any) -> bool:
        return self.ordered and len(self.values) > 3 and value in (self.values[0], self.values[-1])

    def __str__(self) -> str:
        return ", ".join(map(str, self.values))


Domain = Range | Choice


def serialize_domain(domain: Domain) -> dict[str, Any]:
    return {"kind": "range" if isinstance(domain, Range) else "choice", **asdict(domain)}


def deserialize_domain(content: Mapping[str, Any]) -> Domain:
    fields = {name: value for name, value in content.items() if name != "kind"}
    return Range(**fields) if content["kind"] == "range" else Choice(tuple(fields["values"]), fields["ordered"])


@dataclass(frozen=True)
class Conditional:
    """A domain that is searched only while the named hyperparameters have one of the given values."""

    domain: Domain
    requires: tuple[tuple[str, tuple[Scalar, ...]], ...]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def uniform(low: float, high: float, *, step: float | None = None) -> float:
    """Search uniformly from `low` to `high`. With `step`, search only `low`, `low + step`, and so on."""
    return cast(float, Range(low, high, step=step))


def loguniform(low: float, high: float) -> float:
    """Search from `low` to `high`, uniformly in the logarithm."""
    return cast(float, Range(low, high, log=True))


def integer(low: int, high: int, *, log: bool = False) -> int:
    """Search the integers from `low` to `high`, both included."""
    return cast(int, Range(low, high, log=log, step=1))


def ordered(*values: S) -> S:
    """Search ordinal `values`, such as batch sizes, given in order."""
    return cast(S, Choice(cast(tuple[Scalar, ...], values), ordered=True))


def choice(*values: S) -> S:
    """Search categorical `values`."""
    return cast(S, Choice(cast(tuple[Scalar, ...], values)))


def only_if(domain: S, **requires: Scalar | tuple[Scalar, ...]) -> S:
    """Search `domain` only while other hyperparameters have these values: `only_if(..., optimizer="sgd")`."""
    pairs = tuple((name, value if isinstance(value, tuple) else (value,)) for name, value in requires.items())
    return cast(S, Conditional(cast(Domain, domain), pairs))
