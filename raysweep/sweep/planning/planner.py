"""Fitting a sweep to its time limit: the initial size, and adjustments as trials report."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

from raysweep.config.depth import DepthStep
from raysweep.config.domains import Choice
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.size import MIN_NEW_SEEDS, SweepSize
from raysweep.report.formatting import format_duration
from raysweep.search.candidates import select_candidates
from raysweep.search.schedule import AshaSchedule
from raysweep.search.searchers.designs import list_grid_points
from raysweep.search.stage import TrialCountEstimator
from raysweep.storage.metadata import Candidate
from raysweep.storage.records import TrialRecord, rank_completed
from raysweep.sweep.deadline import get_training_limit
from raysweep.sweep.planning.cost_estimator import CostEstimator
from raysweep.sweep.planning.durations import MAX_TRIALS, measure_cost
from raysweep.sweep.planning.scaling import MIN_USEFUL_TRIALS, iter_smaller_sizes, scale_up_epochs
from raysweep.sweep.planning.stage_estimator import StageEstimator

DEFAULT_LIMIT_SECONDS = 3600.0
"""The soft time limit of a run without a budget."""
PLANNED_BUDGET_FRACTION = 0.95
"""The remainder of the budget is a margin for estimation error."""
MIN_SPENT_BUDGET_FRACTION = 0.8
"""If less of the budget is spent after the confirmation, the confirmation is extended."""
MAX_SEEDS = 10


class BudgetTooSmallError(SweepError):
    @staticmethod
    def from_estimate(budget_seconds: float, work: str, estimated_seconds: float) -> "BudgetTooSmallError":
        """`estimated_seconds` is the run's elapsed time at the end of `work`."""
        required = estimated_seconds / PLANNED_BUDGET_FRACTION * 1.1
        minimum = f"{math.ceil(required / 5) * 5}s" if required < 300 else f"{math.ceil(required / 60)}m"
        return BudgetTooSmallError(
            f"A budget of {format_duration(budget_seconds)} is too small for {work}. The minimum is --budget {minimum}."
        )


class BudgetPlanner:
    def __init__(
        self,
        experiment: Experiment[Any],
        costs: CostEstimator,
        records: Sequence[TrialRecord],
        *,
        budget_seconds: float | None,
        fixed_fields: Collection[str],
        clock: Callable[[], float],
    ) -> None:
        """`fixed_fields` names the `SweepSize` fields that must not change. `clock` gives the run's elapsed seconds."""
        self.experiment, self.costs, self.records = experiment, costs, records
        self.budget_seconds, self.fixed_fields, self.clock = budget_seconds, fixed_fields, clock
        self.estimator = StageEstimator(experiment, costs, records, are_seeds_fixed="seeds" in fixed_fields)
        self.depth_policy = costs.task.depth_policy.restrict_to(experiment)
        # Preparation cannot be reduced, so half of the default limit is always available after it.
        default_limit = max(DEFAULT_LIMIT_SECONDS, clock() + self.estimator.prepare_seconds + DEFAULT_LIMIT_SECONDS / 2)
        self.limit_seconds = default_limit if budget_seconds is None else PLANNED_BUDGET_FRACTION * budget_seconds
        self.size = SweepSize.from_experiment(experiment)

    @cached_property
    def max_trial_count(self) -> int:
        """The number of distinct configurations, including the defaults, or `MAX_TRIALS` for a large space."""
        space, defaults = self.experiment.search_space, self.experiment.default_values
        domains = space.domains.values()
        is_discrete = all(isinstance(domain, Choice) or (domain.step and not domain.log) for domain in domains)
        is_small = is_discrete and math.prod(len(domain.get_grid_values()) for domain in domains) <= MAX_TRIALS
        if not is_small and self.experiment.searcher != "grid":
            return MAX_TRIALS
        grid = list_grid_points(space, seed=0)
        return len(grid) + (self.experiment.has_defaults and defaults not in grid)

    @property
    def remaining_seconds(self) -> float:
        return self.limit_seconds - self.clock()

    @property
    def can_deepen(self) -> bool:
        return bool(self.depth_policy.list_steps(self.experiment.default_values))

    def fit_size(self, requested: SweepSize) -> None:
        """Set `size` to `requested`, scaled to the time limit."""
        trial_seconds = sum(record.seconds for record in self.records if record.stage in ("search", "refine"))
        available = self.remaining_seconds + trial_seconds / self.costs.durations.slot_count
        self.size = self._shrink_size(requested, available)
        if self.budget_seconds is not None and not self.can_deepen and self.costs.has_profiles:
            self.size = self._expand_size(self.size, requested, available)

    def _estimate_total(self, size: SweepSize) -> float:
        return self.estimator.estimate_stages(size).total

    def _shrink_size(self, requested: SweepSize, available_seconds: float) -> SweepSize:
        sizes = list(iter_smaller_sizes(requested, self.fixed_fields))
        if fitting := next((size for size in sizes if self._estimate_total(size) <= available_seconds), None):
            return fitting
        if self.budget_seconds is None:  # The default limit is soft, so the sweep keeps a minimum useful size.
            return next(
                size
                for size in reversed(sizes)
                if size.trials >= min(requested.trials, MIN_USEFUL_TRIALS)
                and size.epochs >= requested.epochs / 2
                and size.seeds == requested.seeds
            )
        if not all(record.is_probe for record in self.records):
            return sizes[-1]
        smallest = sizes[-1]
        work = f"trials={smallest.trials}, epochs={smallest.epochs:g}, seeds={smallest.seeds}"
        raise BudgetTooSmallError.from_estimate(
            self.budget_seconds, work, self.clock() + self._estimate_total(smallest)
        )

    def _expand_size(self, size: SweepSize, requested: SweepSize, available_seconds: float) -> SweepSize:
        if size == requested:
            longer = scale_up_epochs(size, self.fixed_fields, available_seconds / self._estimate_total(size))
            size = longer if self._estimate_total(longer) <= available_seconds else size
        for name in ("trials", "refine_trials"):
            while name not in self.fixed_fields and 0 < getattr(size, name) < self.max_trial_count:
                changes: dict[str, Any] = {name: min(math.ceil(getattr(size, name) * 1.05), self.max_trial_count)}
                larger, limit = replace(size, **changes), available_seconds
                if name == "trials" and size.refine_trials and "refine_trials" not in self.fixed_fields:
                    # The search gets half of the surplus time, and the refine stage the other half.
                    limit = (limit + self._estimate_total(replace(larger, trials=requested.trials))) / 2
                if self._estimate_total(larger) > limit:
                    break
                size = larger
        return size

    def make_trial_count_estimator(
        self,
        size_field: str,
        epochs: float,
        *,
        max_count: float = math.inf,
        precedes_refine: bool = False,
    ) -> TrialCountEstimator | None:
        """Return an estimator that reserves time for the later stages, or None if `size_field` is not budgeted."""
        if self.budget_seconds is None or size_field in self.fixed_fields:
            return None

        def estimate_trial_count(records: Sequence[TrialRecord], schedule: AshaSchedule) -> int:
            best = rank_completed(self.records, self.experiment.objective)[:1]
            cost = measure_cost(records) or (
                self.costs.estimate_cost(best[0].config, self.records) if best else self.costs.mean_cost
            )
            if not cost.epoch_seconds or (records and not any(record.history for record in records)):
                # Without a result, every trial may be failing, so the count must not grow.
                return (
                    int(min(max_count, self.size.trials, self.experiment.trials)) if self.remaining_seconds > 0 else 0
                )
            reserved = self._estimate_final_stages(self.size.final_epochs if precedes_refine else epochs)
            if precedes_refine:
                reserved += self.estimator.estimate_refine_seconds(self.size, cost)
            seconds = self.remaining_seconds - reserved
            mean_epochs = fmean(record.max_epochs for record in records) if records else epochs
            trial_count = self.costs.durations.find_max_trial_count(seconds, mean_epochs, schedule, cost, records)
            return int(min(max_count, trial_count))

        return estimate_trial_count

    def _estimate_final_stages(self, epochs: float) -> float:
        """Estimate the confirmation and the export if the best trial so far is confirmed at `epochs`."""
        ranking = rank_completed(self.records, self.experiment.objective)
        if not ranking:
            seconds = self.estimator.estimate_stages(self.size)
            return seconds.confirm + seconds.export
        finalist = ranking[0].config
        return self.estimator.estimate_finalist_seconds(
            finalist, self.depth_policy.get_depth(finalist), epochs, self.size
        )

    def find_step_within_budget(self, best: TrialRecord) -> DepthStep | None:
        """Return the first depth step from `best` that leaves time to confirm one finalist."""
        finalist = rank_completed(self.records, self.experiment.objective)[0].config
        for step in self.depth_policy.list_steps(best.config):
            seconds = self.estimator.estimate_depth_step_seconds(best.config, best.max_epochs, step)
            seconds += self.estimator.estimate_finalist_seconds(
                finalist | step.depth, step.depth, best.max_epochs, self.size
            )
            if seconds <= self.remaining_seconds:
                return step
        return None

    def select_candidates(self, size: SweepSize) -> list[Candidate]:
        return select_candidates(self.experiment, self.depth_policy, self.records, size)

    def _list_required_candidates(self, size: SweepSize) -> list[Candidate]:
        return self.select_candidates(replace(size, finalists=1))

    def can_confirm_candidates(self, candidates: Sequence[Candidate], size: SweepSize) -> bool:
        """Return whether the remaining trials of `candidates` and the export end before training must stop."""
        available = max(self.limit_seconds, get_training_limit(self.budget_seconds or 0)) - self.clock()
        return self.estimator.estimate_confirmation(candidates, size).total <= available

    def fit_confirmation(self) -> SweepSize:
        """Return `size`, with fewer seeds if the first finalist and the defaults would exceed the budget."""
        sizes, candidates = [self.size], self._list_required_candidates(self.size)
        if "seeds" not in self.fixed_fields and self.budget_seconds is not None:
            sizes += [replace(self.size, seeds=seeds) for seeds in (MIN_NEW_SEEDS, 0) if seeds < self.size.seeds]
        return next((size for size in sizes if self.can_confirm_candidates(candidates, size)), sizes[-1])

    def extend_confirmation(self, size: SweepSize) -> SweepSize | None:
        """Return `size` with the most seeds that fit in the unspent budget, or None for no change."""
        budget = self.budget_seconds
        if budget is None or "seeds" in self.fixed_fields or self.clock() > MIN_SPENT_BUDGET_FRACTION * budget:
            return None
        candidates = self._list_required_candidates(size)
        for seeds in range(MAX_SEEDS, size.seeds, -1):
            extended = replace(size, seeds=seeds)
            if self.estimator.estimate_confirmation(candidates, extended).total <= self.remaining_seconds:
                return extended
        return None
