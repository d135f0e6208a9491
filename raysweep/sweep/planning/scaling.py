"""Scaling a sweep's size down or up, in order of priority."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from raysweep.config.size import SweepSize

MIN_USEFUL_TRIALS = 9
SHRINK_FACTOR = 0.85
MAX_EPOCH_FACTOR = 3.0


def _round_epochs(epochs: float) -> float:
    return int(epochs) if epochs >= 3 else float(f"{epochs:.2g}")


def iter_smaller_sizes(requested: SweepSize, fixed_fields: Collection[str]) -> Iterator[SweepSize]:
    """Yield `requested`, then decreasing sizes. The fields with the least effect on the result are reduced first."""
    size = requested
    yield size
    # Each phase reduces its fields alternately, in small steps, until all of them are at these lower bounds.
    phases: list[dict[str, float]] = [
        {"refine_epochs": 4 * requested.epochs, "refine_trials": 6},
        {"refine_epochs": 2 * requested.epochs, "refine_trials": 3},
        {"refine_trials": 0},
        {"trials": MIN_USEFUL_TRIALS, "epochs": requested.epochs / 2},
        {"seeds": 2},
        {"trials": 6, "epochs": requested.epochs / 4},
        {"seeds": 0},
        {"trials": 3, "epochs": min(requested.epochs / 8, 1)},
        {"trials": 1, "epochs": min(requested.epochs / 8, 0.25)},
    ]
    for bounds in phases:
        adjustable = [name for name, bound in bounds.items() if not _is_fixed(name, bound, fixed_fields)]
        while names := [name for name in adjustable if getattr(size, name) > bounds[name]]:
            for name in names:
                value = getattr(size, name) * SHRINK_FACTOR
                value = 0 if bounds[name] == 0 else _round_epochs(value) if name.endswith("epochs") else int(value)
                changes: dict[str, Any] = {name: max(value, bounds[name])}
                size = replace(size, **changes)
                yield size


def _is_fixed(name: str, lower_bound: float, fixed_fields: Collection[str]) -> bool:
    disables_refine = name == "refine_trials" and lower_bound == 0
    return name in fixed_fields or (disables_refine and "refine_epochs" in fixed_fields)


def scale_up_epochs(requested: SweepSize, fixed_fields: Collection[str], time_ratio: float) -> SweepSize:
    """Lengthen the trials for a budget of `time_ratio` times the duration of `requested`.

    Only the cube root of the ratio goes to epochs. The planner spends the remainder on more trials.
    """
    factor = min(time_ratio ** (1 / 3), MAX_EPOCH_FACTOR)
    lengths = {name: getattr(requested, name) for name in ("epochs", "refine_epochs") if name not in fixed_fields}
    changes: dict[str, Any] = {name: max(_round_epochs(epochs * factor), epochs) for name, epochs in lengths.items()}
    return replace(requested, **changes)
