"""The estimated duration of each stage of a sweep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysweep.config.depth import DepthStep
from raysweep.config.experiment import Experiment
from raysweep.config.size import SweepSize
from raysweep.config.space import Values
from raysweep.search.candidates import build_candidates
from raysweep.search.schedule import NO_PRUNING, REFINE_SCHEDULE, AshaSchedule, build_search_schedule, get_search_rungs
from raysweep.storage.metadata import Candidate
from raysweep.storage.records import StageName, TrialRecord, exclude_confirmation
from raysweep.sweep.planning.cost_estimator import CostEstimator
from raysweep.sweep.planning.durations import count_asha_epochs
from raysweep.training.cost import TrialCost

EXPORT_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class StageSeconds:
    prepare: float = 0.0
    search: float = 0.0
    refine: float = 0.0
    confirm: float = 0.0
    export: float = 0.0

    @property
    def total(self) -> float:
        return self.prepare + self.search + self.refine + self.confirm + self.export


class StageEstimator:
    def __init__(
        self,
        experiment: Experiment[Any],
        costs: CostEstimator,
        records: Sequence[TrialRecord],
        *,
        are_seeds_fixed: bool,
    ) -> None:
        """`records` is the run's own list, so estimates include the trials that are added later."""
        self.experiment, self.costs, self.records = experiment, costs, records
        self.are_seeds_fixed = are_seeds_fixed
        self.refine_schedule = REFINE_SCHEDULE if experiment.prune else NO_PRUNING
        self.preparation = costs.estimate_preparation(experiment.default_values)
        self.prepare_seconds = self.preparation.seconds / self.costs.durations.slot_count

    def get_search_schedule(self, size: SweepSize) -> AshaSchedule:
        experiment, task, space = self.experiment, self.costs.task, self.experiment.search_space
        if not experiment.prune:
            return NO_PRUNING
        return build_search_schedule(
            get_search_rungs(size.epochs, task.summary.sizes.get("train", math.inf)),
            space.domains,
            warmup=task.get_warmup(space.build_config(experiment.default_values)),
            has_defaults=experiment.has_defaults,
        )

    def can_reuse_search_trials(self, size: SweepSize) -> bool:
        """A trial of the search is reused only on the test split, and never for one of the new seeds of `--seeds`."""
        return size.can_reuse_search_trials and self.costs.task.has_test_split and not self.are_seeds_fixed

    def _count_new_seeds(self, candidate: Candidate, size: SweepSize) -> int:
        is_searched = candidate.kind == "finalist" or any(
            (record.config, record.max_epochs, record.status) == (candidate.values, candidate.epochs, "completed")
            for record in exclude_confirmation(self.records)
        )
        return size.seeds - (is_searched and self.can_reuse_search_trials(size))

    def estimate_stages(self, size: SweepSize, cost: TrialCost | None = None) -> StageSeconds:
        """Estimate a whole run in which each searched configuration has `cost`, by default the sampled mean."""
        cost = cost or self.costs.mean_cost
        return replace(
            self.estimate_confirmation(self._list_placeholder_candidates(size), size, finalist_cost=cost),
            prepare=self.prepare_seconds,
            search=self.costs.durations.estimate_asha_seconds(
                size.trials, size.epochs, self.get_search_schedule(size), cost
            ),
            refine=self.estimate_refine_seconds(size, cost) if size.refine_trials else 0.0,
        )

    def estimate_remaining(self, size: SweepSize, cost: TrialCost | None = None) -> StageSeconds:
        """Return `estimate_stages` without the fraction of each stage's epochs that is already trained."""

        def get_remaining_fraction(stage: StageName, planned_epochs: float) -> float:
            trained_epochs = sum(record.epochs for record in self.records if record.stage == stage)
            return max(1 - trained_epochs / planned_epochs, 0) if planned_epochs else 0

        seconds = self.estimate_stages(size, cost)
        search_epochs = count_asha_epochs(size.trials, size.epochs, self.get_search_schedule(size))
        refine_epochs = count_asha_epochs(size.refine_trials, size.refine_epochs, self.refine_schedule)
        confirm_epochs = sum(self._count_new_seeds(c, size) * c.epochs for c in self._list_placeholder_candidates(size))
        return replace(
            seconds,
            search=seconds.search * get_remaining_fraction("search", search_epochs),
            refine=seconds.refine * get_remaining_fraction("refine", refine_epochs),
            confirm=seconds.confirm * get_remaining_fraction("confirm", confirm_epochs),
        )

    def estimate_refine_seconds(self, size: SweepSize, cost: TrialCost) -> float:
        return self.costs.durations.estimate_asha_seconds(
            size.refine_trials, size.refine_epochs, self.refine_schedule, cost
        )

    def estimate_depth_step_seconds(
        self, values: Values, epochs: float, step: DepthStep, *, is_prepared: bool = False
    ) -> float:
        """Estimate the trials of `step` from `values`, and their preparation unless `is_prepared`."""
        configs = step.list_configs(values, self.experiment.search_space)
        self.costs.profile_configs([configs[0], self.experiment.default_values | step.depth])
        trial_seconds = self.costs.estimate_cost(configs[0]).estimate_trial(epochs)
        prepare_seconds = 0 if is_prepared else self.costs.estimate_preparation(configs[0]).seconds
        return prepare_seconds / self.costs.durations.slot_count + self.costs.durations.estimate_makespan(
            [trial_seconds] * len(configs)
        )

    def estimate_confirmation(
        self, candidates: Sequence[Candidate], size: SweepSize, *, finalist_cost: TrialCost | None = None
    ) -> StageSeconds:
        """Estimate the unfinished trials of `candidates` on the seeds of `size`, and the export.

        With `finalist_cost`, the finalists are placeholders with that cost, and the records are ignored.
        """
        records = () if finalist_cost else self.records
        finished = [(r.config, r.max_epochs) for r in records if r.stage == "confirm" and r.is_finished]
        trial_seconds: list[float] = []
        for candidate in candidates:
            placeholder_cost = finalist_cost if candidate.kind == "finalist" else None
            cost = placeholder_cost or self.costs.estimate_cost(candidate.values, records)
            pending_count = self._count_new_seeds(candidate, size) - finished.count(
                (candidate.values, candidate.epochs)
            )
            trial_seconds += [cost.estimate_trial(candidate.epochs)] * pending_count
        profiles = [finalist_cost or self.costs.get_profiled_cost(candidate.values) for candidate in candidates]
        pass_count = 2 + 2 * size.seeds + 2 * (size.seeds > 1)  # The seeds' average is scored on two splits.
        scoring_seconds = max(cost.evaluation_seconds for cost in profiles) * pass_count
        return StageSeconds(
            confirm=self.costs.durations.estimate_makespan(sorted(trial_seconds, reverse=True)),
            export=EXPORT_SECONDS + scoring_seconds / self.costs.durations.slot_count,
        )

    def estimate_finalist_seconds(self, finalist: Values, depth: Values, epochs: float, size: SweepSize) -> float:
        """Estimate the confirmation and the export if `finalist` is the first, at `depth` and `epochs`."""
        candidates = build_candidates(self.experiment, size, [finalist], depth=depth, epochs=epochs)
        return self.estimate_confirmation(candidates, size).total

    def _list_placeholder_candidates(self, size: SweepSize) -> list[Candidate]:
        """A second finalist is retrained only if the first disappoints, so no time is reserved for it."""
        finalist = self.experiment.search_space.replace_epochs(self.experiment.default_values, size.final_epochs)
        finalists = [finalist] * min(1, size.trials - self.experiment.has_defaults)
        return build_candidates(self.experiment, size, finalists, depth={}, epochs=size.final_epochs)
