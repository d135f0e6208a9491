"""The results of the confirmation stage, grouped by candidate."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from raysweep.config.objective import Objective
from raysweep.report.trials import find_score
from raysweep.storage.metadata import Candidate, ConfirmationPlan
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialRecord, exclude_confirmation
from raysweep.storage.summary import CandidateSummary, ScoreSummary


@dataclass(frozen=True, kw_only=True)
class CandidateResult:
    candidate: Candidate
    records: list[TrialRecord]
    """The candidate's completed trials on new seeds, sorted by seed."""
    error_count: int
    search_record: TrialRecord | None
    """The trial of an earlier stage with the same configuration and epochs."""
    reused_record: TrialRecord | None = None
    """`search_record`, if it replaces the last seed. It was selected on validation, so it counts only on test."""
    pending_seeds: Sequence[int] = ()
    """The seeds that have no finished trial."""
    has_last_seed: bool = False
    """Whether a trial on the plan's last seed was started."""

    @property
    def finished_count(self) -> int:
        return len(self.records) + self.error_count

    @property
    def tested_records(self) -> list[TrialRecord]:
        return [*self.records, *filter(None, [self.reused_record])]

    @property
    def is_deterministic(self) -> bool:
        """Whether two or more seeds completed, none had an error, and all have identical evaluations."""
        curves = [[(entry.epochs, entry.train_loss, entry.metrics) for entry in r.history] for r in self.records]
        return len(curves) > 1 and not self.error_count and all(curve == curves[0] for curve in curves)

    def compute_mean_metrics(self, objective: Objective) -> dict[str, float]:
        per_seed = [record.get_best_metrics(objective) for record in self.records]
        names = [name for name in per_seed[0] if all(name in metrics for metrics in per_seed)]
        return {name: fmean(metrics[name] for metrics in per_seed) for name in names}

    def build_summary(self, objective: Objective, test_scores: Sequence[float] = ()) -> CandidateSummary:
        records, search = self.records, self.search_record
        return CandidateSummary(
            name=self.candidate.label,
            kind=self.candidate.kind,
            trials=[record.trial for record in records],
            reused_trial=self.reused_record.trial if self.reused_record else None,
            broken=self.error_count,
            config=records[0].display_config if records else None,
            epochs=records[0].max_epochs if records else None,
            search=find_score(search, objective) if search else None,
            search_status=search.status if search else None,
            validation=summarize_scores([record.get_score(objective) for record in records]) if records else None,
            test=summarize_scores(test_scores) if test_scores else None,
            seconds=fmean(record.seconds for record in records) if records else None,
        )


def summarize_scores(scores: Sequence[float]) -> ScoreSummary:
    return ScoreSummary(mean=fmean(scores), spread=stdev(scores) if len(scores) > 1 else None, scores=list(scores))


def get_candidate_results(run: StoredRun) -> list[CandidateResult]:
    """Return the results so far of each candidate in the run's latest confirmation plan."""
    plan = run.metadata.progress.confirmation
    return [build_candidate_result(candidate, plan, run.records) for candidate in plan.candidates] if plan else []


def build_candidate_result(
    candidate: Candidate, plan: ConfirmationPlan, records: Sequence[TrialRecord]
) -> CandidateResult:
    matching = [r for r in records if (r.config, r.max_epochs) == (candidate.values, candidate.epochs)]
    trials = sorted((r for r in matching if r.stage == "confirm" and r.seed in plan.seeds), key=lambda r: r.seed)
    reused_record = next((record for record in matching if record.trial in plan.reused_trials), None)
    new_seeds = plan.seeds[:-1] if reused_record else plan.seeds
    finished_seeds = {record.seed for record in trials if record.is_finished}
    return CandidateResult(
        candidate=candidate,
        records=[record for record in trials if record.status == "completed"],
        error_count=sum(record.has_error for record in trials),
        search_record=max(
            exclude_confirmation(matching), key=lambda r: (r.status == "completed", r.epochs), default=None
        ),
        reused_record=reused_record,
        pending_seeds=[seed for seed in new_seeds if seed not in finished_seeds],
        has_last_seed=any(record.seed == plan.seeds[-1] for record in trials),
    )


def select_winner(results: Sequence[CandidateResult], objective: Objective) -> CandidateResult | None:
    """Return the candidate with the fewest errors and, among those, the best mean validation score."""
    return min(
        (result for result in results if result.records),
        key=lambda result: (result.error_count, objective.get_sort_key(result.compute_mean_metrics(objective))),
        default=None,
    )
