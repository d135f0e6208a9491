"""Searchers. A proposal is a function of the seed and the records, so a searcher has no state to checkpoint."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raysweep.config.experiment import SearcherName
from raysweep.config.space import SearchSpace, Values, ValuesKey, get_values_key
from raysweep.search.searchers.designs import iter_initial_design, iter_local_design, list_grid_points
from raysweep.storage.records import Origin, TrialRecord

INITIAL_DESIGN_SIZE = 8
"""The number of trials, including the defaults, before the surrogate model proposes."""
GOOD_DEFAULTS_QUANTILE = 0.4
"""Unless the defaults rank below this fraction of the trials, every second initial trial is close to them."""
MAX_SURROGATE_TRIALS = 100
SURROGATE_ATTEMPTS = 12
MIN_SPACING = 0.15
"""The preferred minimum distance to earlier trials, as a fraction of the spacing of uniformly distributed trials."""
RANDOM_ATTEMPTS = 5000

TrialRanker = Callable[[Sequence[TrialRecord]], list[TrialRecord]]
"""Returns the trials that have a result, best first."""


@dataclass(frozen=True, kw_only=True)
class Searcher:
    name: SearcherName
    space: SearchSpace[Any]
    seed: int
    warm_start_configs: Sequence[Values] = ()
    """Proposed first, as part of the initial design."""
    defaults: Values | None = None

    def propose_config(self, records: Sequence[TrialRecord], rank_trials: TrialRanker) -> tuple[Values, Origin] | None:
        """Return an allowed configuration that is not in `records`, or None if the space is exhausted."""
        tried = {record.config_key for record in records}
        for values, origin in self._iter_proposals(records, rank_trials):
            if get_values_key(values) not in tried and self.space.is_allowed(values):
                return values, origin
        return None

    @cached_property
    def grid(self) -> list[Values]:
        return list_grid_points(self.space, self.seed)

    @cached_property
    def _points(self) -> dict[ValuesKey, list[float] | None]:
        return {}

    def _get_point(self, record: TrialRecord) -> list[float] | None:
        """Return the position of `record` in the unit cube, or None if it is outside the space."""
        if record.config_key not in self._points:
            self._points[record.config_key] = self.space.to_unit(record.config) if record.config in self.space else None
        return self._points[record.config_key]

    def _stack_points(self, records: Iterable[TrialRecord]) -> np.ndarray:
        return np.array(list(filter(None, map(self._get_point, records)))).reshape(-1, len(self.space.domains))

    def _iter_proposals(
        self, records: Sequence[TrialRecord], rank_trials: TrialRanker
    ) -> Iterator[tuple[Values, Origin]]:
        if self.name == "grid" or not self.space.domains:
            yield from ((values, "initial") for values in self.grid)
            return
        if len(records) < INITIAL_DESIGN_SIZE:
            yield from ((values, "warm_start") for values in self.warm_start_configs)
        generator = np.random.default_rng([self.seed, len(records)])
        if self.name != "random":
            ranking = [record for record in rank_trials(records) if self._get_point(record)]
            if len(records) >= INITIAL_DESIGN_SIZE and len(ranking) >= INITIAL_DESIGN_SIZE // 2:
                proposals = itertools.islice(
                    self._iter_surrogate_proposals(ranking, records, generator), SURROGATE_ATTEMPTS
                )
                yield from ((values, "model") for values in self._defer_near_duplicates(proposals, records))
            elif (
                self.defaults
                and self.defaults in self.space
                and self._should_sample_near_defaults(len(records), ranking)
            ):
                local_design = iter_local_design(self.space, self.defaults, SURROGATE_ATTEMPTS, generator)
                yield from ((values, "initial") for values in local_design)
            design = iter_initial_design(self.space, len(records) + SURROGATE_ATTEMPTS, self.seed)
            yield from ((values, "initial") for values in design)
        for _ in range(RANDOM_ATTEMPTS):
            yield self.space.from_unit(generator.random(len(self.space.domains)).tolist()), "initial"

    def _should_sample_near_defaults(self, trial_index: int, ranking: Sequence[TrialRecord]) -> bool:
        max_rank = GOOD_DEFAULTS_QUANTILE * (len(ranking) - 1)
        has_poor_defaults = any(
            record.config == self.defaults and (rank > max_rank or record.has_error)
            for rank, record in enumerate(ranking)
        )
        return trial_index < INITIAL_DESIGN_SIZE and trial_index % 2 == 1 and not has_poor_defaults

    def _defer_near_duplicates(self, proposals: Iterator[Values], records: Sequence[TrialRecord]) -> Iterator[Values]:
        """Yield last the proposals close to an earlier trial, whose score difference would be below the noise."""
        recent = self._stack_points(records[-MAX_SURROGATE_TRIALS:])
        spacing, deferred = MIN_SPACING / len(records) ** (1 / len(self.space.domains)), []
        for values in proposals:
            if len(recent) and np.abs(recent - self.space.to_unit(values)).max(axis=1).min() <= spacing:
                deferred.append(values)
            else:
                yield values
        yield from deferred

    def _iter_surrogate_proposals(
        self, ranking: list[TrialRecord], records: Sequence[TrialRecord], generator: np.random.Generator
    ) -> Iterator[Values]:
        """Surrogates are fitted to ranks, which put pruned, completed and failed trials on one scale."""
        if len(ranking) > MAX_SURROGATE_TRIALS:  # Subsampling bounds the time per proposal.
            best, rest = ranking[: MAX_SURROGATE_TRIALS // 2], ranking[MAX_SURROGATE_TRIALS // 2 :]
            ranking = best + [rest[n] for n in np.sort(generator.choice(len(rest), len(best), replace=False))]
        if self.name == "hyperopt":
            from raysweep.search.searchers import tpe

            return tpe.iter_proposals(self.space, [record.config for record in ranking], generator)
        from raysweep.search.searchers import kriging

        pending = self._stack_points(record for record in records if not record.history and not record.is_finished)
        return kriging.iter_proposals(self.space, self._stack_points(ranking), pending, generator)
