"""A dict as a search space: it becomes a dataclass with one field per leaf, and a dict again in each trial."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from raysweep.config.domains import Choice, Conditional
from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.config.ray_tune import (
    build_choice,
    convert_numpy_scalar,
    convert_tune_domain,
    is_grid_search,
    is_tune_domain,
)
from raysweep.config.settings import get_field_types, get_field_values, matches_type
from raysweep.config.space import is_searched
from raysweep.config.value_labels import is_literal

C = TypeVar("C")
KeyPath = tuple[Any, ...]


class DictConfig:
    """The base of the generated classes. Field names need not be identifiers, so no method is generated from them."""

    __template__: ClassVar[dict[Any, Any]]
    """The user's dict, with each leaf replaced by its field name."""
    __objects__: ClassVar[list[Any]]
    """The constants and options that their labels do not identify."""

    def __init__(self, /, **values: Any) -> None:
        vars(self).update(values)

    def __repr__(self) -> str:
        return repr(convert_to_dict(self))


def convert_to_dict(config: DictConfig) -> dict[Any, Any]:
    def fill_node(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: fill_node(child) for key, child in node.items()}
        return vars(config)[node] if isinstance(node, str) else type(node)(map(fill_node, node))

    filled: dict[Any, Any] = fill_node(config.__template__)
    return filled


def get_user_config(config: Any) -> Any:
    """Return `config` in the form in which the user declared the space."""
    return convert_to_dict(config) if isinstance(config, DictConfig) else config


def count_grid_searches(node: Any) -> int:
    """Count the uses of `tune.grid_search` in a dict space that have several values."""
    if is_grid_search(node):
        return is_searched(convert_tune_domain("grid_search", node))
    return sum(map(count_grid_searches, _list_children(node)))


def parse_dict_space(space: Mapping[Any, Any], reserved_names: Collection[str]) -> DictConfig:
    """Name a nested key "parent/child", and a key in `reserved_names` "config/key", as Ray Tune's tables do."""
    values: dict[str, Any] = {}

    def build_node(node: Any, path: KeyPath) -> Any:
        if not path or (isinstance(node, Mapping) and node and not is_tune_domain(node)):
            return {key: build_node(child, (*path, key)) for key, child in node.items()}
        if type(node) in (list, tuple) and _contains_domain(node):
            return type(node)(build_node(child, (*path, index)) for index, child in enumerate(node))
        name = "/".join(map(str, path))
        name = f"config/{name}" if name in reserved_names else name
        if name in values:
            raise SweepError(f"Two keys of space have the name {name!r}. Rename one of them.")
        values[name] = _convert_value(name, node, is_tuple_allowed=False)
        return name

    template = build_node(space, ())
    namespace = {
        "__annotations__": dict.fromkeys(values, object),
        "__template__": template,
        "__objects__": [
            option for value in values.values() for option in _list_options(value) if not is_literal(option)
        ],
    }
    config_class: Any = dataclass(init=False, repr=False, eq=False)(type("Config", (DictConfig,), namespace))
    config: DictConfig = config_class(**values)
    return config


def parse_dict_defaults(defaults: Mapping[Any, Any], space: DictConfig) -> DictConfig:
    """Return `space` with the values of `defaults`, which must cover every searched key."""

    def iter_values(node: Any, given: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(node, str):
            yield node, convert_numpy_scalar(given)
            return
        children = node if isinstance(node, dict) else dict(enumerate(node))
        if not isinstance(given, Mapping | list | tuple):
            raise SweepError(f"defaults must be nested like space, but has {given!r} in place of a dict or a list.")
        for key, child in given.items() if isinstance(given, Mapping) else enumerate(given):
            if key not in children:
                raise make_unknown_name_error("key of defaults", str(key), map(str, children))
            yield from iter_values(children[key], child)

    values = vars(space) | dict(iter_values(space.__template__, defaults))
    if missing := [name for name, value in values.items() if is_searched(value)]:
        raise SweepError(f"defaults needs a value for every searched hyperparameter, but lacks {', '.join(missing)}.")
    return type(space)(**values)


def convert_typed_space(space: C) -> C:
    """Convert Ray Tune's domains in a dataclass, and each tuple in a field that cannot hold one."""
    annotations, values = get_field_types(space), get_field_values(space)
    converted = {
        name: _convert_value(name, value, is_tuple_allowed=matches_type((), annotations[name]))
        for name, value in values.items()
    }
    return space if all(converted[name] is values[name] for name in values) else type(space)(**converted)


def _convert_value(name: str, value: Any, *, is_tuple_allowed: bool) -> Any:
    if isinstance(value, Conditional) and not is_searched(value.domain):
        return replace(value, domain=_convert_value(name, value.domain, is_tuple_allowed=False))
    if is_tune_domain(value):
        value = convert_tune_domain(name, value)
    elif type(value) is tuple and len(value) > 1 and not is_tuple_allowed:
        value = build_choice(value)
    if isinstance(value, Choice) and _contains_domain(value.values):
        raise SweepError(f"A value of the choice for {name} contains a domain. Give that its own key, with only_if.")
    return convert_numpy_scalar(value)


def _contains_domain(node: Any) -> bool:
    return is_searched(node) or is_tune_domain(node) or any(map(_contains_domain, _list_children(node)))


def _list_children(node: Any) -> Collection[Any]:
    return node.values() if isinstance(node, Mapping) else node if type(node) in (list, tuple) else ()


def _list_options(value: Any) -> tuple[Any, ...]:
    value = value.domain if isinstance(value, Conditional) else value
    return value.values if isinstance(value, Choice) else () if is_searched(value) else (value,)
