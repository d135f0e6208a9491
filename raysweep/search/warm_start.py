"""A warm start: an earlier run's best configurations, converted to the current space to be trained again.

No score is transferred, so the metric, the data and the epochs may differ between the runs.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from raysweep.config.domains import Choice, Domain, Range, Scalar
from raysweep.config.objective import Objective
from raysweep.config.space import SearchSpace, Values
from raysweep.report.trials import is_finite_number, is_hyperparameter_active
from raysweep.search.searchers import INITIAL_DESIGN_SIZE
from raysweep.search.searchers.designs import sample_sobol_points
from raysweep.storage.records import TrialRecord, exclude_confirmation, rank_trials

WARM_START_TRIALS = INITIAL_DESIGN_SIZE // 2
"""The rest of the initial design still covers the space, which limits the cost of an unrelated run."""
BEST_FRACTION = 1 / 3
MAX_STORED_CONFIGS = 50
MIN_DISTANCE = 0.1
"""Two converted configurations differ by at least this fraction of some domain."""


def list_best_configs(records: Sequence[TrialRecord], objective: Objective, winner: int | None = None) -> list[Values]:
    """Return the active values of the trial `winner`, then those of each group's best trials, best first."""
    records = [record for record in records if record.stage != "select"]
    candidates: list[TrialRecord] = []
    for group in dict.fromkeys(record.group for record in exclude_confirmation(records)):
        ranking = rank_trials([record for record in records if record.group == group], objective)
        candidates += ranking[: math.ceil(BEST_FRACTION * len(ranking))]
    winners = [record for record in records if record.trial == winner]
    return [
        {name: value for name, value in record.config.items() if is_hyperparameter_active(record, name)}
        for record in [*rank_trials(winners, objective), *rank_trials(candidates, objective)]
        if not record.has_error
    ][:MAX_STORED_CONFIGS]


def convert_configs(
    space: SearchSpace[Any], configs: Sequence[Values], searched_names: Collection[str], seed: int
) -> list[Values]:
    """Return up to `WARM_START_TRIALS` dissimilar, allowed configurations of `space` that are nearest to `configs`.

    A hyperparameter that is not in the earlier run's `searched_names` keeps its earlier or default value in the first
    configuration, and is sampled in the others.
    """
    is_shared = [name in searched_names for name in space.domains]
    if not any(is_shared):
        return []
    samples = [
        {
            name: domain.from_unit(position)
            for (name, domain), position in zip(space.domains.items(), point, strict=True)
        }
        for point in sample_sobol_points(len(space.domains), WARM_START_TRIALS, seed)
    ]
    defaults = samples[0] | _find_nearest_values(space, space.base)
    converted: list[Values] = []
    points: list[np.ndarray] = []
    for config in sorted(configs, key=lambda config: _count_excluded_values(space, config)):
        nearest = _find_nearest_values(space, config)
        if converted:
            nearest = {name: value for name, value in nearest.items() if name in searched_names}
        values = space.complete_values((samples[len(converted)] if converted else defaults) | nearest)
        if not space.is_allowed(values):
            continue
        point = np.array(space.to_unit(values))[is_shared]
        if all(np.abs(point - other).max() >= MIN_DISTANCE for other in points):
            converted.append(values)
            points.append(point)
        if len(converted) == WARM_START_TRIALS:
            break
    return converted


def _count_excluded_values(space: SearchSpace[Any], config: Values) -> int:
    """Count the discrete values that `space` excludes. The best learning rate of another optimizer is a poor start."""
    return sum(
        not isinstance(value, float) and value not in space.domains.get(name, Choice((space.base[name],)))
        for name, value in config.items()
        if name in space.base
    )


def _find_nearest_values(space: SearchSpace[Any], config: Values) -> Values:
    """Return the nearest value in each domain. Omit a name that is missing, or has a category that was removed."""
    return {
        name: _find_nearest_value(domain, config[name])
        for name, domain in space.domains.items()
        if name in config and (config[name] in domain or (is_finite_number(config[name]) and _is_numeric(domain)))
    }


def _is_numeric(domain: Domain) -> bool:
    return isinstance(domain, Range) or all(map(is_finite_number, domain.values))


def _find_nearest_value(domain: Domain, value: Any) -> Scalar:
    if isinstance(domain, Choice) and value not in domain:
        return min(domain.values, key=lambda number: abs(number - value))
    if isinstance(domain, Range) and domain.step is None and value in domain:
        return float(value)  # `from_unit` would round it.
    return domain.from_unit(domain.to_unit(value))
