"""Converting the domains and trainable wrappers of Ray Tune. They are recognized by name, without importing Ray."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from raysweep.config.domains import Choice, Range, is_number
from raysweep.config.errors import SweepError


def is_grid_search(value: object) -> bool:
    return isinstance(value, Mapping) and list(value) == ["grid_search"]


def is_tune_domain(value: object) -> bool:
    return is_grid_search(value) or type(value).__module__ == "ray.tune.search.sample"


def convert_tune_domain(name: str, domain: Any) -> Any:
    """Return the raysweep domain with the same values as `domain`, or its value if it has only one."""
    if is_grid_search(domain) or hasattr(domain, "categories"):
        return build_choice(domain["grid_search"] if is_grid_search(domain) else domain.categories)
    if domain.is_function():
        raise SweepError(
            f"{name} uses tune.sample_from, which a searcher cannot model. Use choice(...) or a range, and compute "
            "derived values in the training function."
        )
    low, high, sampler = domain.lower, domain.upper, domain.get_sampler()
    if math.isinf(high - low):
        raise SweepError(f"{name} uses tune.randn, which has no bounds. Use uniform(low, high).")
    step = getattr(sampler, "q", None)
    is_log = "LogUniform" in type(sampler if step is None else sampler.sampler).__name__
    if type(domain).__name__ == "Integer":
        step = int(step or 1)
        # Tune excludes the upper bound, unless the step is above 1.
        low, high = math.ceil(low / step) * step, math.floor(high / step) * step - (step == 1)
    else:
        low, high = float(low), float(high)
    return low if low == high else Range(low, high, log=is_log, step=step)


def build_choice(options: Iterable[Any]) -> Any:
    """Return a Choice of the distinct `options`, or the only one. It is ordered if they are ascending numbers."""
    values: list[Any] = []
    for value in map(convert_numpy_scalar, options):
        if not (isinstance(value, int | float | str) and any(type(v) is type(value) and v == value for v in values)):
            values.append(value)
    is_ordered = all(map(is_number, values)) and values == sorted(values)
    return values[0] if len(values) == 1 else Choice(tuple(values), ordered=is_ordered)


def convert_numpy_scalar(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def unwrap_trainable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace a result of `tune.with_parameters` by a partial, whose arguments count in the run's code digests."""
    if getattr(function, "__qualname__", None) != "with_parameters.<locals>.inner":
        return function
    closure = inspect.getclosurevars(function).nonlocals
    registry, prefix = closure["parameter_registry"], closure["prefix"]
    arguments = {key: registry.get(prefix + key) for key in sorted(closure["keys"])}
    return partial(unwrap_trainable(closure["trainable"]), **arguments)


def get_requested_resources(function: object) -> Mapping[str, float]:
    """Return the "CPU" and "GPU" amounts that `tune.with_resources` attached to `function`."""
    return getattr(getattr(function, "_resources", None), "required_resources", {})
