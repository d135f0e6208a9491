"""Where ASHA's rungs are, and how many trials each of them promotes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from raysweep.config.domains import Domain, is_number
from raysweep.storage.records import Origin

REDUCTION_FACTOR, UNTRUSTED_REDUCTION_FACTOR = 3, 2
MIN_RUNG_FRACTION = 1 / 54
MIN_RUNG_EXAMPLES = 512
"""The minimum for a rung within the first epoch. Batches overshoot an earlier rung, which favors large batch sizes."""
LENGTH_OR_WARMUP_NAME = re.compile(r"epochs|warm_?up|(max|num|total|train|training)_steps", re.IGNORECASE)
WARMUP_FRACTION_NAME = re.compile(r"(.*[_/])?warm_?up(_(ratio|frac|fraction|proportion))?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SearchedWarmup:
    """A hyperparameter that is the fraction of a trial during which the learning rate warms up."""

    name: str
    mean: float


@dataclass(frozen=True, kw_only=True)
class AshaSchedule:
    rungs: tuple[float, ...] = (1.0,)
    """Fractions of a trial's `max_epochs`. The last is 1."""
    untrusted_rungs: frozenset[int] = frozenset()
    """The indices of the rungs whose scores predict the final score poorly. They promote more trials, and sooner."""
    exempt_origin: Origin | None = None
    """The origin of the one trial that passes every rung without using a promotion."""
    searched_warmup: SearchedWarmup | None = None

    @property
    def expected_rungs(self) -> tuple[float, ...]:
        """The rungs of a trial with the mean warm-up."""
        return _delay_rungs(self.rungs, self.searched_warmup.mean) if self.searched_warmup else self.rungs

    def get_trial_rungs(self, values: Mapping[str, Any]) -> tuple[float, ...]:
        """Return the rungs of a trial with the configuration `values`."""
        warmup = values.get(self.searched_warmup.name) if self.searched_warmup else None
        return _delay_rungs(self.rungs, warmup) if isinstance(warmup, float | int) and 0 < warmup <= 1 else self.rungs

    def get_reduction_factor(self, rung: int) -> int:
        """Return the number of arrivals per promotion at the rung with index `rung`."""
        return UNTRUSTED_REDUCTION_FACTOR if rung in self.untrusted_rungs else REDUCTION_FACTOR

    def count_competing_trials(self, trial_count: int) -> list[int]:
        """Return how many of `trial_count` trials, none of which is exempt, reach each rung."""
        counts = [trial_count]
        for rung in range(len(self.rungs) - 1):
            counts.append(math.ceil(counts[-1] / self.get_reduction_factor(rung)))
        return counts

    def count_trials(self, trial_count: int) -> list[int]:
        """Return how many of a stage's `trial_count` trials reach each rung."""
        exempt_count = min(self.exempt_origin is not None, trial_count)
        return [count + exempt_count for count in self.count_competing_trials(trial_count - exempt_count)]


NO_PRUNING = AshaSchedule()
REFINE_SCHEDULE = AshaSchedule(rungs=(1 / 3, 1.0), exempt_origin="carried")


def get_search_rungs(epochs: float, epoch_examples: float = math.inf) -> tuple[float, ...]:
    """Return rungs at 1/9 and 1/3 of `epochs`. Above 9 epochs, the first rung is at about one epoch."""
    first = min(max(1 / epochs, MIN_RUNG_FRACTION), 1 / 9)
    rungs = (first * REDUCTION_FACTOR**step for step in range(3))
    lower_bound = min(min(MIN_RUNG_EXAMPLES / epoch_examples, 1) / epochs, 1 / 3)
    clamped = (rung if rung > lower_bound + 1e-9 else lower_bound for rung in rungs if rung < 1 / 3 + 1e-9)
    return (*dict.fromkeys(clamped), 1.0)


def build_search_schedule(
    rungs: tuple[float, ...], domains: Mapping[str, Domain], *, warmup: float = 0.0, has_defaults: bool = True
) -> AshaSchedule:
    """Return the schedule of the search stage. `warmup` is the fraction of a trial that warms up, if it is known.

    If the length or the warm-up is searched, trials are at different points of their learning-rate schedules at a rung.
    No rung is trusted then, and none may prune the defaults.
    """
    if any(map(LENGTH_OR_WARMUP_NAME.search, domains)):
        return AshaSchedule(
            rungs=rungs,
            untrusted_rungs=frozenset(range(len(rungs) - 1)),
            exempt_origin="defaults" if has_defaults else None,
            searched_warmup=_find_searched_warmup(domains),
        )
    return AshaSchedule(
        rungs=rungs, untrusted_rungs=frozenset(index for index, rung in enumerate(rungs) if rung < warmup / 2)
    )


def _find_searched_warmup(domains: Mapping[str, Domain]) -> SearchedWarmup | None:
    for name in filter(WARMUP_FRACTION_NAME.fullmatch, domains):
        values: list[Any] = domains[name].get_grid_values()
        if all(is_number(value) and 0 <= value <= 1 for value in values):
            return SearchedWarmup(name=name, mean=fmean(values))
    return None


def _delay_rungs(rungs: tuple[float, ...], warmup: float) -> tuple[float, ...]:
    """Move each rung within the warm-up to where its fraction of the summed learning rate has been applied.

    With a linear warm-up and decay, the fraction that is applied at the position t < `warmup` is t^2 / `warmup`.
    """
    return tuple(max(rung, math.sqrt(rung * warmup)) for rung in rungs)
