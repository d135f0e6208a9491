"""The confirmation stage: retraining the finalists and the defaults on new seeds, in rounds.

Each round is a function of the validation scores in the records, so the stage is resumable.
"""

from collections.abc import Sequence
from dataclasses import replace

from raysweep.config.size import MIN_NEW_SEEDS, SweepSize
from raysweep.report.confirmation import CandidateResult, build_candidate_result, get_candidate_results, select_winner
from raysweep.search.candidates import can_overtake_leader, list_confirmation_seeds
from raysweep.search.stage import Proposal, Stage
from raysweep.storage.checkpoints import get_outputs_name
from raysweep.storage.metadata import Candidate, ConfirmationPlan
from raysweep.storage.records import CONFIRM_GROUP, TrialRecord
from raysweep.sweep.finalize import has_model_files
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.sweep.stage_runner import StageRunner

SeedRequest = tuple[CandidateResult, int]
"""A candidate, and the number of its pending seeds to train in a round."""


class Confirmation:
    def __init__(self, runner: StageRunner, planner: BudgetPlanner) -> None:
        self.runner, self.planner, self.writer = runner, planner, runner.writer
        self.objective, self.progress = self.writer.objective, self.writer.metadata.progress

    def run(self) -> None:
        """Retrain the finalists and the defaults, unless the size or the budget allows no seeds."""
        size = self.planner.fit_confirmation() if self.planner.size.seeds else self.planner.size
        if changes := size.describe_changes(self.planner.size):
            self.runner.add_note(f"To meet the time limit, the confirmation was reduced: {changes}.")
        if not size.seeds:
            self.progress.confirmation = None
            return
        results = self._run_rounds(size)
        extended = self.planner.extend_confirmation(size)
        if extended and not all(result.is_deterministic for result in get_candidate_results(self.writer)):
            self.runner.add_note(
                f"Using the remaining budget to extend the confirmation: {extended.describe_changes(size)}."
            )
            results = self._run_rounds(extended)
        for result in results:
            if note := self._describe_skipped_seeds(result):
                self.runner.add_note(note)

    def _run_rounds(self, size: SweepSize) -> list[CandidateResult]:
        """Return the result of every candidate. The stored plan omits a finalist that was not retrained."""
        candidates = self.planner.select_candidates(size)
        seeds = list_confirmation_seeds(self.writer.metadata.seed, size.seeds)
        full_plan = ConfirmationPlan(seeds=seeds, candidates=candidates)
        if self.planner.estimator.can_reuse_search_trials(size):
            reused_records = filter(None, map(self._find_reusable_record, self._list_results(full_plan)))
            full_plan = replace(full_plan, reused_trials=[record.trial for record in reused_records])
        self._admit_candidates(full_plan, self._list_initial_candidates(full_plan))
        self._train_round(self._plan_round(full_plan, size))  # Even an empty round resumes the interrupted trials.
        while requests := self._plan_round(full_plan, size):
            self._train_round(requests)
        return self._list_results(full_plan)

    def _admit_candidates(self, full_plan: ConfirmationPlan, candidates: Sequence[Candidate]) -> None:
        self.progress.confirmation = replace(full_plan, candidates=[c for c in full_plan.candidates if c in candidates])
        self.runner.prepare_configs([candidate.values for candidate in candidates])

    def _list_results(self, plan: ConfirmationPlan) -> list[CandidateResult]:
        return [build_candidate_result(candidate, plan, self.writer.records) for candidate in plan.candidates]

    def _find_reusable_record(self, result: CandidateResult) -> TrialRecord | None:
        """Return the trial of the search that replaces the candidate's last seed, if it can be scored on test."""
        record, store = result.search_record, self.writer.store
        if record is None or record.status != "completed" or result.has_last_seed:
            return None
        is_scored = store.has_entry(get_outputs_name(record.checkpoint_key))
        return record if is_scored or has_model_files(self.runner.task, store, record) else None

    def _list_initial_candidates(self, plan: ConfirmationPlan) -> list[Candidate]:
        """Return the first finalist, the defaults and those already admitted, or all if one round trains them."""
        if len(plan.candidates) * len(plan.seeds) - len(plan.reused_trials) <= self.runner.pool.slot_count:
            return list(plan.candidates)
        stored = self.progress.confirmation.candidates if self.progress.confirmation else []
        stored_configs = [(candidate.values, candidate.epochs) for candidate in stored]
        return [
            candidate
            for index, candidate in enumerate(plan.candidates)
            if index == 0 or candidate.kind != "finalist" or (candidate.values, candidate.epochs) in stored_configs
        ]

    def _plan_round(self, full_plan: ConfirmationPlan, size: SweepSize) -> list[SeedRequest]:
        """Admit a further finalist if it can win and fits in the budget, and return the seeds to train next."""
        results = get_candidate_results(self.writer)
        admitted = [result.candidate for result in results]
        for result in self._list_results(full_plan) if _has_first_seeds(results) else []:
            candidates = [*admitted, result.candidate]
            is_challenger = result.candidate not in admitted and self._can_overtake_leader(result)
            if is_challenger and self.planner.can_confirm_candidates(candidates, size):
                self._admit_candidates(full_plan, candidates)
                break
        return self._list_seed_requests()

    def _list_seed_requests(self) -> list[SeedRequest]:
        """Return the seeds that the verdict needs or, if it has them, one per finalist that can still win."""
        results = get_candidate_results(self.writer)
        leader, has_first_seeds = select_winner(results, self.objective), _has_first_seeds(results)
        unfinished = [result for result in results if result.pending_seeds and not result.is_deterministic]

        def count_required_seeds(result: CandidateResult) -> int:
            is_tested = result.candidate.kind != "finalist" or (result is leader and has_first_seeds)
            # A user's loop may ignore its seed, which its first seeds reveal. raysweep's own trainer never does.
            if is_tested and (has_first_seeds or self.runner.task.can_pause):
                return len(result.pending_seeds)
            return min(MIN_NEW_SEEDS - result.finished_count, len(result.pending_seeds))

        required = [(result, count) for result in unfinished if (count := count_required_seeds(result)) > 0]
        return required or [(result, 1) for result in unfinished if self._can_overtake_leader(result)]

    def _can_overtake_leader(self, result: CandidateResult) -> bool:
        validation_count = self.writer.metadata.example_counts.get("validation")
        return can_overtake_leader(result, get_candidate_results(self.writer), self.objective, validation_count)

    def _train_round(self, requests: Sequence[SeedRequest]) -> None:
        """Train the requested seeds, and further ones of the same candidates on the workers that would be idle."""
        costs, records, slot_count = self.planner.costs, self.writer.records, self.runner.pool.slot_count
        trials = [(result.candidate, seed) for result, count in requests for seed in result.pending_seeds[:count]]
        extra_trials = [(result.candidate, seed) for result, count in requests for seed in result.pending_seeds[count:]]
        trials += sorted(extra_trials, key=lambda trial: trial[1])[: max(slot_count - len(trials), 0)]
        proposals = [
            Proposal(
                values=c.values, origin="carried" if c.kind == "finalist" else "defaults", seed=seed, epochs=c.epochs
            )
            for c, seed in trials
        ]
        # Longest first minimizes the makespan. With one worker, the order must not depend on timings.
        if slot_count > 1:
            proposals.sort(key=lambda p: -costs.estimate_cost(p.values, records).estimate_trial(p.epochs))
        assert self.progress.confirmation is not None
        epochs = max(candidate.epochs for candidate in self.progress.confirmation.candidates)
        space = self.runner.experiment.search_space
        self.runner.run_stage(Stage(group=CONFIRM_GROUP, space=space, epochs=epochs, required=proposals))

    def _describe_skipped_seeds(self, result: CandidateResult) -> str | None:
        if not result.pending_seeds:
            return None
        label = result.candidate.label
        if result.is_deterministic:
            return f"Skipping further seeds for {label}: two gave identical results."
        if self._can_overtake_leader(result):
            return f"The time limit does not allow retraining {label}. Raise --budget to confirm it."
        seeds = "further seeds" if result.finished_count else "new seeds"
        return f"Skipping {seeds} for {label}: it is unlikely to beat the leader by a meaningful margin."


def _has_first_seeds(results: Sequence[CandidateResult]) -> bool:
    """Return whether every candidate has enough finished seeds to be compared with the others."""
    return all(result.finished_count >= MIN_NEW_SEEDS or not result.pending_seeds for result in results)
