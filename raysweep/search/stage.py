"""One stage of a sweep as a state machine over trial records."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raysweep.config.objective import Objective
from raysweep.config.space import SearchSpace, Values
from raysweep.search.asha import Asha
from raysweep.search.schedule import NO_PRUNING, AshaSchedule
from raysweep.search.searchers import Searcher
from raysweep.storage.records import Evaluation, Origin, TrialGroup, TrialRecord, TrialReport, rank_trials

Decision = Literal["continue", "pause", "stop"]
TrialCountEstimator = Callable[[Sequence[TrialRecord], AshaSchedule], int]
"""Given a stage's records and its current schedule, returns the total trial count that fits in the budget."""


@dataclass(frozen=True, kw_only=True)
class Proposal:
    values: Values
    origin: Origin
    seed: int
    epochs: float

    def matches_record(self, record: TrialRecord) -> bool:
        return (record.config, record.seed, record.max_epochs) == (self.values, self.seed, self.epochs)


@dataclass(frozen=True, kw_only=True)
class Stage:
    group: TrialGroup
    space: SearchSpace[Any]
    epochs: float
    schedule: AshaSchedule = NO_PRUNING
    required: Sequence[Proposal] = ()
    """Run first, even if they exceed `trial_count`."""
    searcher: Searcher | None = None
    """Its trials all use its seed, so that they differ only in their configuration."""
    trial_count: int = 0
    estimate_trial_count: TrialCountEstimator | None = None
    """If set, it overrides `trial_count` whenever a trial pauses or ends, and the schedule adapts to the results.

    Additional promotions then replace trials. With a fixed `trial_count`, they would add compute.
    """

    @property
    def rungs(self) -> tuple[float, ...]:
        return self.schedule.rungs


class StageScheduler:
    """Selects the trials to run, updates their records from reports, and calls `on_change` for each updated record."""

    def __init__(
        self,
        stage: Stage,
        run_records: list[TrialRecord],
        objective: Objective,
        *,
        can_pause: bool,
        on_change: Callable[[TrialRecord], None],
    ) -> None:
        self.stage, self.run_records = stage, run_records
        self.can_pause, self.on_change = can_pause, on_change
        self.asha = Asha(objective=objective, schedule=stage.schedule)
        self.records = [record for record in run_records if record.group == stage.group]
        for record in self.records:  # An earlier invocation's schedule may have had no exemption.
            if record.status == "paused" and record.origin == stage.schedule.exempt_origin:
                record.status, record.rung = "running", record.rung + 1
        self.interrupted = [record for record in self.records if record.status == "running"]
        self.required = [proposal for proposal in stage.required if not any(map(proposal.matches_record, self.records))]
        self.is_searcher_exhausted = stage.searcher is None
        self.planned_trial_count = 0
        self._update_trial_count()
        self.asha.exclude_surplus_promotions(self._get_asha_population()[0])

    def select_next_trial(self) -> TrialRecord | None:
        """Return the trial for a free worker, or None if there is none until a running trial reports."""
        if self.interrupted:
            return self.interrupted.pop(0)
        record = self._promote_trial() or self._create_trial()
        if record is None and self.is_searcher_exhausted:  # A lower trial count can round a promotion quota up.
            record = self._promote_trial()
        if record is None and not any(other.status == "running" for other in self.records):
            record = self._promote_fallback_trial()
        if record is not None:
            self.on_change(record)
        return record

    def process_report(self, record: TrialRecord, report: TrialReport, *, clock: float) -> Decision:
        record.epochs = report.get("epochs", record.epochs)
        if "metrics" in report:
            # A trial that restarts from an earlier checkpoint repeats its evaluations.
            record.history = [entry for entry in record.history if entry.epochs < record.epochs]
            record.history.append(
                Evaluation(
                    epochs=record.epochs,
                    examples=report.get("examples"),
                    seconds=record.seconds,
                    clock=clock,
                    train_loss=report.get("train_loss"),
                    metrics=report["metrics"],
                )
            )
        if "outcome" in report:
            record.status, record.error = report["outcome"], report.get("error")
            record.has_files = report.get("has_files", False)
            record.has_final_score = report.get("is_final_score", False)
            if record.status == "completed":
                rungs = self.stage.schedule.get_trial_rungs(record.config)
                record.rung = max(record.rung, sum(map(record.has_reached, rungs[:-1])))
        elif "metrics" in report:
            self._apply_rung_decisions(record, report)
        if record.status != "running":
            # Once the last trial has started, the budget can no longer pay for additional promotions.
            if self.stage.estimate_trial_count and len(self.records) < self.planned_trial_count:
                self.asha.adapt_schedule(self.stage.schedule, *self._get_asha_population())
            self._update_trial_count()
            for prunable in self.asha.find_prunable_trials(*self._get_asha_population()):
                prunable.status = "pruned"
                if prunable is not record:
                    self.on_change(prunable)
        self.on_change(record)
        return "continue" if record.status == "running" else "pause" if record.status == "paused" else "stop"

    def prune_paused_trials(self) -> None:
        for record in self.records:
            if record.status == "paused":
                record.status = "pruned"
                self.on_change(record)

    def rank_paused_trials(self) -> list[TrialRecord]:
        """Return the paused trials, the most likely to be promoted first."""
        rungs = reversed(self.asha.pruning_rungs)
        return [record for rung in rungs for record in self.asha.rank_paused(self.records, rung)]

    def _get_asha_population(self) -> tuple[list[TrialRecord], int]:
        """Return the records subject to pruning and their planned count."""
        records = [record for record in self.records if record.origin != self.stage.schedule.exempt_origin]
        return records, self.planned_trial_count - (len(self.records) - len(records))

    def _apply_rung_decisions(self, record: TrialRecord, report: TrialReport) -> None:
        while record.status == "running" and self.asha.is_at_rung(record):
            if record.origin == self.stage.schedule.exempt_origin or not report.get("can_prune", True):
                is_promoted = True
            elif report.get("can_pause", self.can_pause):
                record.status = "paused"
                is_promoted = self.asha.find_promotable_trial(*self._get_asha_population()) is record
            else:
                is_promoted = self.asha.should_continue(self._get_asha_population()[0], record)
                record.status = "pruned"
            if is_promoted:
                record.status, record.rung = "running", record.rung + 1

    def _promote_trial(self) -> TrialRecord | None:
        record = self.asha.find_promotable_trial(*self._get_asha_population())
        if record is not None:
            record.status, record.rung = "running", record.rung + 1
        return record

    def _promote_fallback_trial(self) -> TrialRecord | None:
        """If every promoted trial diverged or failed, promote the best remaining trial to the last rung."""
        records, _ = self._get_asha_population()
        if any(record.status == "completed" for record in records):
            return None
        record = next((record for record in rank_trials(records, self.asha.objective) if not record.has_error), None)
        if record is not None:
            record.status, record.rung = "running", len(self.stage.rungs) - 1
        return record

    def _create_trial(self) -> TrialRecord | None:
        proposal = self._get_next_proposal()
        if proposal is None:
            return None
        used_numbers = {record.trial for record in self.run_records}
        record = TrialRecord(
            trial=next(number for number in itertools.count() if number not in used_numbers),
            group=self.stage.group,
            origin=proposal.origin,
            config=proposal.values,
            display_config=self.stage.space.get_display_config(proposal.values),
            seed=proposal.seed,
            max_epochs=proposal.epochs,
        )
        self.records.append(record)
        self.run_records.append(record)
        return record

    def _get_next_proposal(self) -> Proposal | None:
        if self.required:
            return self.required.pop(0)
        if self.stage.searcher is None or len(self.records) >= self.planned_trial_count:
            return None
        proposed = self.stage.searcher.propose_config(self.records, self.asha.rank_trials)
        if proposed is None:
            self.is_searcher_exhausted = True
            self._update_trial_count()
            return None
        values, origin = proposed
        epochs = self.stage.space.get_epochs(values, self.stage.epochs)
        return Proposal(values=values, origin=origin, seed=self.stage.searcher.seed, epochs=epochs)

    def _update_trial_count(self) -> None:
        self.planned_trial_count = len(self.records) + len(self.required)
        if not self.is_searcher_exhausted:
            estimate = self.stage.estimate_trial_count
            target_count = estimate(self.records, self.asha.schedule) if estimate else self.stage.trial_count
            self.planned_trial_count = max(self.planned_trial_count, target_count)
