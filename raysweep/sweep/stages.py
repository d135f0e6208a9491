"""The stages that search. A stage runs only the trials that the records lack, so all are resumable."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raysweep.config.depth import DepthStep
from raysweep.config.errors import SweepError
from raysweep.config.space import SearchSpace, Values
from raysweep.search.candidates import is_stage_length
from raysweep.search.refinement import describe_refinement, narrow_space
from raysweep.search.searchers import Searcher
from raysweep.search.stage import Proposal, Stage
from raysweep.search.warm_start import convert_configs
from raysweep.storage.records import SEARCH_GROUP, Origin, TrialGroup, TrialRecord, rank_completed
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.sweep.stage_runner import StageRunner

MIN_ADDITIONAL_TRIALS = 2


class SweepStages:
    def __init__(self, runner: StageRunner, planner: BudgetPlanner) -> None:
        self.runner, self.planner = runner, planner
        self.experiment, self.writer = runner.experiment, runner.writer
        self.space, self.objective = self.experiment.search_space, self.experiment.objective
        self.seed = self.writer.metadata.seed

    def run_search(self) -> TrialRecord:
        """Run ASHA over the whole space, starting with the defaults, and return the best trial."""
        size, records = self.planner.size, self.writer.get_group_records(SEARCH_GROUP)
        if not any(record.status == "completed" for record in records):
            for record in records:  # The cause of the failures may have been fixed since the last invocation.
                if record.status == "failed":
                    record.status, record.error = "running", None
        self.runner.prepare_configs(self.planner.depth_policy.list_depth_configs(self.space))
        searcher = replace(
            self._make_searcher(self.space),
            warm_start_configs=self._list_warm_start_configs(),
            defaults=self.experiment.default_values if self.experiment.has_defaults else None,
        )
        max_count = size.trials if size.refine_trials or self.planner.can_deepen else math.inf
        defaults = self.experiment.default_values
        self.runner.run_stage(
            Stage(
                group=SEARCH_GROUP,
                space=self.space,
                schedule=self.planner.estimator.get_search_schedule(size),
                epochs=size.epochs,
                required=[self._make_proposal(defaults, "defaults", size.epochs)] * self.experiment.has_defaults,
                searcher=searcher,
                trial_count=size.trials,
                estimate_trial_count=self.planner.make_trial_count_estimator(
                    "trials", size.epochs, max_count=max_count, precedes_refine=size.refine_trials > 0
                ),
            )
        )
        records = self.writer.get_group_records(SEARCH_GROUP)
        if not any(record.status == "completed" for record in records):
            first = min(records, key=lambda record: (record.status != "failed", record.trial))
            raise SweepError(f"No trial completed. Trial {first.trial} {first.status}: {first.error}")
        best = self._find_best_trial(SEARCH_GROUP)
        for name in self.space.find_edge_names(best.config):
            self.runner.add_note(
                f"The best {name}, {best.config[name]}, is at the edge of its range, {self.space.domains[name]}. "
                "A wider range may score better."
            )
        return best

    def run_refine(self, best: TrialRecord) -> TrialRecord:
        """Search with longer trials in a space narrowed around `best`, and return the best trial of both stages."""
        size, schedule = self.planner.size, self.planner.estimator.refine_schedule
        group = TrialGroup(kind="refine", epochs=size.refine_epochs)
        space = narrow_space(self.experiment, best, self.writer.records).fix_epochs(size.refine_epochs)
        carried_config = self.space.replace_epochs(best.config, size.refine_epochs)
        fixed_values = "".join(
            f"; {name} {carried_config[name]}"
            for name in self.space.domains
            if name not in space.domains and best.display_config[name] is not None
        )
        self.runner.add_note(f"Refining around trial {best.trial}: {space}{fixed_values}.")
        self.runner.run_stage(
            Stage(
                group=group,
                space=space,
                schedule=schedule,
                epochs=size.refine_epochs,
                required=[self._make_proposal(carried_config, "carried", size.refine_epochs)],
                searcher=self._make_searcher(space),
                trial_count=size.refine_trials,
                estimate_trial_count=self.planner.make_trial_count_estimator("refine_trials", size.refine_epochs),
            )
        )
        if comparison := describe_refinement(self.writer.get_group_records(group), carried_config, self.objective):
            self.runner.add_note(comparison)
        return self._find_best_trial(best.group, group)

    def run_depth_steps(self, best: TrialRecord) -> TrialRecord:
        """Increase the depth of `best` while the score improves and time remains, and return the best trial."""
        objective = self.objective
        while steps := self.planner.depth_policy.list_steps(best.config):
            step = self._find_started_step(best, steps) or self.planner.find_step_within_budget(best)
            if step is None:
                self.runner.add_note(f"The time limit does not allow {steps[-1].label}. Raise --budget to try it.")
                break
            group = TrialGroup(kind="deepen", depth=tuple(step.depth.items()))
            configs = step.list_configs(best.config, self.space)
            self.planner.costs.profile_configs(configs[:1])
            self.planner.costs.limit_concurrency(configs[:1])
            self.runner.prepare_configs(configs)
            required = [self._make_proposal(values, "carried", best.max_epochs) for values in configs]
            self.runner.run_stage(Stage(group=group, space=self.space, epochs=best.max_epochs, required=required))
            previous, best = best, self._find_best_trial(best.group, group)
            before, after = previous.get_score(objective), best.get_score(objective)
            prefix = f"With {step.label}, validation {objective.metric}"
            if before == after:  # A lower loss at an equal score does not justify another step.
                self.runner.add_note(f"{prefix} did not improve on {objective.format_score(before)}.")
                break
            self.runner.add_note(
                f"{prefix} went from {objective.format_score(before)} to {objective.format_score(after)}."
            )
        return best

    def search_remaining_budget(self, best: TrialRecord) -> None:
        """Search around `best`, at its depth, with the budget that the confirmation does not need."""
        group = replace(best.group, narrowing_count=best.group.narrowing_count + 1)
        space = narrow_space(self.experiment, best, self.writer.records)
        if is_stage_length(self.space, self.planner.size, best.max_epochs):
            space = space.fix_epochs(best.max_epochs)
        schedule = replace(self.planner.estimator.refine_schedule, exempt_origin=None)
        estimate = self.planner.make_trial_count_estimator("trials", best.max_epochs)
        has_time = estimate is not None and space.domains and estimate([], schedule) >= MIN_ADDITIONAL_TRIALS
        if not (has_time or self.writer.get_group_records(group)):
            return
        self.runner.prepare_configs([best.config])
        self.runner.add_note(f"Using the remaining budget to refine around trial {best.trial}: {space}.")
        self.runner.run_stage(
            Stage(
                group=group,
                space=space,
                schedule=schedule,
                epochs=best.max_epochs,
                searcher=self._make_searcher(space),
                estimate_trial_count=estimate,
            )
        )

    def _find_best_trial(self, *groups: TrialGroup) -> TrialRecord:
        return rank_completed((record for record in self.writer.records if record.group in groups), self.objective)[0]

    def _find_started_step(self, best: TrialRecord, steps: Sequence[DepthStep]) -> DepthStep | None:
        """Return the step that an earlier invocation started from the configuration of `best`."""
        carried_configs = [record.config for record in self.writer.records if record.origin == "carried"]
        return next((step for step in steps if best.config | step.depth in carried_configs), None)

    def _list_warm_start_configs(self) -> list[Values]:
        if (source := self.writer.metadata.progress.warm_start) is None:
            return []
        configs = convert_configs(self.space, source.configs, source.searched_names, self.seed)
        self.runner.add_note(
            f"Warm start: the search begins with the best configurations of {source.location}."
            if configs
            else f"The warm start has no effect: {source.location} searched none of these hyperparameters, "
            "or the constraint excludes its best configurations."
        )
        return configs

    def _make_proposal(self, values: Values, origin: Origin, stage_epochs: float) -> Proposal:
        epochs = self.space.get_epochs(values, stage_epochs)
        return Proposal(values=values, origin=origin, seed=self.seed, epochs=epochs)

    def _make_searcher(self, space: SearchSpace[Any]) -> Searcher:
        return Searcher(name=self.experiment.searcher, space=space, seed=self.seed)
