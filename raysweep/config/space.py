"""The search space: named domains, and the mapping between unit-cube points and configurations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

from raysweep.config.domains import Choice, Conditional, Domain, Range, Scalar
from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.config.settings import check_type, get_derived_values, get_field_types, get_field_values, matches_type
from raysweep.config.trial_length import EpochsField
from raysweep.config.value_labels import decode_value, encode_value

C = TypeVar("C")
Values = dict[str, Scalar]
ValuesKey = frozenset[tuple[str, Scalar]]


def get_values_key(values: Mapping[str, Scalar]) -> ValuesKey:
    """Return a hashable form of `values`."""
    return frozenset(values.items())


@dataclass(frozen=True, kw_only=True)
class SearchSpace(Generic[C]):
    config_class: type[C]
    base: Values
    """The value of each field when it is not searched: its fixed value, or its default if its condition is unmet."""
    domains: dict[str, Domain]
    conditions: dict[str, dict[str, tuple[Scalar, ...]]]
    constraint: Callable[[C], bool] | None = None
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By field name and label, the values that are not scalars, such as tuples."""
    epochs_field: EpochsField | None = None
    """The hyperparameter that sets a trial's length, if there is one."""

    @property
    def is_length_searched(self) -> bool:
        return self.epochs_field is not None and self.epochs_field.name in self.domains

    def get_epochs(self, values: Values, stage_epochs: float) -> float:
        """Return the length of a trial of `values`. It is `stage_epochs` unless a hyperparameter sets it."""
        return cast(float, values[self.epochs_field.name]) if self.epochs_field else stage_epochs

    def replace_epochs(self, values: Values, epochs: float) -> Values:
        """Return `values` for a trial of `epochs`, so that the configuration always states the true length."""
        return (
            values | {self.epochs_field.name: self.epochs_field.round_epochs(epochs)} if self.epochs_field else values
        )

    def fix_epochs(self, epochs: float) -> "SearchSpace[C]":
        """Return the space in which every trial has `epochs`."""
        fixed_name = self.epochs_field and self.epochs_field.name
        domains = {name: domain for name, domain in self.domains.items() if name != fixed_name}
        return replace(self, base=self.replace_epochs(self.base, epochs), domains=domains)

    def list_epochs(self, stage_epochs: float) -> list[float]:
        """Return evenly spaced quantiles of the trials' lengths, from the shortest to the longest."""
        if self.epochs_field is None or (domain := self.domains.get(self.epochs_field.name)) is None:
            return [self.get_epochs(self.base, stage_epochs)]
        return sorted(cast(float, domain.from_unit(index / 100)) for index in range(101))

    def build_config(self, values: Mapping[str, Scalar]) -> C:
        return self.config_class(
            **{name: decode_value(value, self.objects.get(name, {})) for name, value in values.items()}
        )

    def encode_config(self, config: C) -> Values:
        """Invert `build_config`."""
        values = dict.fromkeys(self.base) | get_field_values(config)  # An optional field is absent while it is None.
        return {name: encode_value(value, self.objects.get(name, {})) for name, value in values.items()}

    def is_active(self, name: str, values: Mapping[str, Scalar]) -> bool:
        required = self.conditions.get(name, {})
        return all(values[parent] in allowed and self.is_active(parent, values) for parent, allowed in required.items())

    def complete_values(self, searched: Mapping[str, Scalar]) -> Values:
        """Return a value for every field, given the values of the searched fields."""
        values = self.base | dict(searched)
        return {name: value if self.is_active(name, values) else self.base[name] for name, value in values.items()}

    def from_unit(self, point: Sequence[float]) -> Values:
        pairs = zip(self.domains.items(), point, strict=True)
        return self.complete_values({name: domain.from_unit(float(position)) for (name, domain), position in pairs})

    def to_unit(self, values: Mapping[str, Scalar]) -> list[float]:
        return [
            domain.to_unit(values[name]) if self.is_active(name, values) else 0.5
            for name, domain in self.domains.items()
        ]

    def __contains__(self, values: Mapping[str, Scalar]) -> bool:
        return all(values[name] in domain for name, domain in self.domains.items() if self.is_active(name, values))

    def is_allowed(self, values: Values) -> bool:
        return self.constraint is None or self.constraint(self.build_config(values))

    def get_display_config(self, values: Values) -> Values:
        """Return `values` for the result tables: with derived values added, and None for inactive fields."""
        active = {name: value if self.is_active(name, values) else None for name, value in values.items()}
        return active | get_derived_values(self.build_config(values))

    def narrow_around(self, best: Sequence[Values]) -> "SearchSpace[C]":
        """Return the space narrowed to the neighborhood of the `best` configurations, which are sorted best first."""
        domains: dict[str, Domain] = {}
        for name, domain in self.domains.items():
            if self.is_active(name, best[0]) and best[0][name] in domain:
                domains[name] = domain.narrow_around([values[name] for values in best if values[name] in domain])
        varying = {name: domain for name, domain in domains.items() if len(domain.get_grid_values()) > 1}
        return replace(self, base=best[0], domains=varying)

    def find_edge_names(self, values: Values) -> list[str]:
        """Return the searched fields whose value in `values` is at a bound of its domain."""
        return [
            name
            for name, domain in self.domains.items()
            if self.is_active(name, values) and values[name] in domain and domain.is_edge(values[name])
        ]

    def __str__(self) -> str:
        return "; ".join(f"{name} {domain}" for name, domain in self.domains.items()) or "no searched values"


def is_searched(value: object) -> bool:
    return isinstance(value, Range | Choice | Conditional)


def get_central_value(declared: Domain | Conditional) -> Any:
    """Return the value in the middle of a domain, or None if the domain is invalid."""
    domain = declared.domain if isinstance(declared, Conditional) else declared
    is_valid = not domain.find_error() if isinstance(domain, Range) else isinstance(domain, Choice) and domain.values
    return domain.from_unit(0.5) if is_valid else None


def _parse_domain(name: str, domain: object, annotation: Any, objects: dict[str, Any]) -> Domain:
    if not isinstance(domain, Range | Choice):
        raise SweepError(f"only_if for {name} needs a range or a choice, not {domain!r}.")
    # A single list or tuple is a misplaced sequence of values, for which `find_error` has a message.
    if isinstance(domain, Choice) and len(domain.values) > 1:
        values = (encode_value(v, objects) if matches_type(v, annotation) else v for v in domain.values)
        domain = replace(domain, values=tuple(values))
    if error := domain.find_error():
        raise SweepError(f"Invalid range for {name}: {error}.")
    return domain


def parse_space(declared: C, defaults: C, constraint: Callable[[C], bool] | None) -> SearchSpace[C]:
    """Validate `declared` against its field types and its `check` method, and extract its domains."""
    annotations, default_values = get_field_types(declared), get_field_values(defaults)
    base: Values = {}
    domains: dict[str, Domain] = {}
    conditions: dict[str, dict[str, tuple[Scalar, ...]]] = {}
    objects: dict[str, dict[str, Any]] = {name: {} for name in annotations}
    for name, value in get_field_values(declared).items():
        if isinstance(value, Conditional):
            conditions[name] = dict(value.requires)
        if is_searched(value):
            domain = value.domain if isinstance(value, Conditional) else value
            domains[name], value = (
                _parse_domain(name, domain, annotations[name], objects[name]),
                default_values.get(name),
            )
        for constant in (value, default_values.get(name)):
            if not isinstance(constant, Scalar | tuple) and annotations[name] is not object:
                raise SweepError(f"{name} must be a number, a string, a bool, a tuple or None, not {constant!r}.")
            check_type(name, constant, annotations[name])
        base[name] = encode_value(value, objects[name])
    space = SearchSpace(
        config_class=type(declared),
        base=base,
        domains=domains,
        conditions=conditions,
        constraint=constraint,
        objects=objects,
    )
    for name in conditions:
        _check_condition(space, name, annotations, ())
    _check_config(defaults)
    _check_config(space.build_config(base))
    for name, domain in domains.items():
        extremes = [domain.from_unit(0), domain.from_unit(1)] if isinstance(domain, Range) else domain.get_grid_values()
        for extreme in extremes:
            check_type(name, decode_value(extreme, objects[name]), annotations[name])
            _check_config(space.build_config(base | {name: extreme}))
    return space


def _check_condition(space: SearchSpace[C], name: str, annotations: dict[str, Any], chain: tuple[str, ...]) -> None:
    if name in chain:
        raise SweepError(f"The conditions on {', '.join(chain)} depend on each other.")
    for parent, allowed in space.conditions.get(name, {}).items():
        if parent not in annotations:
            raise make_unknown_name_error(f"name in the condition on {name}:", parent, annotations)
        for value in allowed:
            check_type(f"{parent}, in the condition on {name},", value, annotations[parent])
        _check_condition(space, parent, annotations, (*chain, name))


def _check_config(config: object) -> None:
    if callable(check := getattr(type(config), "check", None)):
        check(config)
