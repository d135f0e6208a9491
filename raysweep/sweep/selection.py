"""Selecting the model to export, from validation scores alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from raysweep.report.confirmation import CandidateResult, get_candidate_results, select_winner
from raysweep.storage.metadata import Candidate, CandidateKind, SeedAverage
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialRecord, exclude_confirmation, find_probe, rank_completed


@dataclass(frozen=True, kw_only=True)
class Selection:
    """All decisions that depend on scores. The test split is read only after they are made."""

    best: TrialRecord
    winner: CandidateResult | None = None
    results: Sequence[CandidateResult] = ()
    average: SeedAverage | None = None
    """If set, it is exported in place of `best`."""

    @property
    def exported_key(self) -> str:
        """The checkpoint key of the exported model."""
        return (self.average or self.best).checkpoint_key

    def find_result(self, kind: CandidateKind) -> CandidateResult | None:
        """Return the first candidate of `kind` that has a completed trial."""
        return next((result for result in self.results if result.candidate.kind == kind and result.records), None)

    @property
    def tested_results(self) -> list[CandidateResult]:
        """The candidates that are scored on the test split: the winner and the defaults."""
        return list(filter(None, [self.winner, self.find_result("defaults"), self.find_result("initial_defaults")]))

    @property
    def tested_records(self) -> list[TrialRecord]:
        records = {record.trial: record for result in self.tested_results for record in result.tested_records}
        return list(records.values()) or [self.best]


def select_model(run: StoredRun) -> Selection | None:
    """Select the first seed of the confirmation's winner or, without one, the best searched trial.

    A linear probe is selected instead if it beats that seed or the winner's mean.
    """
    results, objective = get_candidate_results(run), run.objective
    if (winner := select_winner(results, objective)) is None:
        return select_searched_model(run)
    if probe := find_probe(run.records):
        candidate = Candidate(kind="probe", values=probe.config, epochs=probe.max_epochs)
        results.append(CandidateResult(candidate=candidate, records=[probe], error_count=0, search_record=None))
        tuned_metrics = [winner.compute_mean_metrics(objective), winner.records[0].get_best_metrics(objective)]
        if objective.get_sort_key(probe.get_best_metrics(objective)) < max(map(objective.get_sort_key, tuned_metrics)):
            winner = results[-1]
    return Selection(best=winner.records[0], winner=winner, results=results)


def select_searched_model(run: StoredRun) -> Selection | None:
    objective = run.objective
    records = [
        *rank_completed(exclude_confirmation(run.records), objective)[:1],
        *filter(None, [find_probe(run.records)]),
    ]
    best = min(records, key=lambda record: objective.get_sort_key(record.get_best_metrics(objective)), default=None)
    return Selection(best=best) if best else None
