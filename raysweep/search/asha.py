"""Asynchronous successive halving (ASHA) with promotion, as pure functions of trial records.

A trial pauses at each rung, and a rung promotes its best paused trials. The schedule fixes the number of promotions, so
the total compute is independent of the order in which trials arrive.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raysweep.config.objective import Objective
from raysweep.search.schedule import AshaSchedule
from raysweep.storage.records import EPOCH_TOLERANCE, TrialRecord, rank_trials

MIN_FIRST_RUNG_TRIALS, MIN_UNTRUSTED_FIRST_RUNG_TRIALS = 9, 5
"""The first rung promotes no trial before this many have arrived, unless no more will."""
PRIOR_AGREEMENT, PRIOR_AGREEMENT_TRIALS = 0.5, 4
"""The expected Kendall's tau between a rung and later scores, and the number of trials that it counts as."""
MIN_AGREEMENT = 0.3
MAX_AGREEMENT_TRIALS = 100


@dataclass(kw_only=True)
class Asha:
    objective: Objective
    schedule: AshaSchedule
    _sort_keys: dict[tuple[int, int], tuple[float, ...]] = field(default_factory=dict)
    _surplus_promotions: Counter[int] = field(default_factory=Counter)

    @property
    def pruning_rungs(self) -> range:
        return range(len(self.schedule.rungs) - 1)

    def is_at_rung(self, record: TrialRecord) -> bool:
        """Return whether `record` needs a decision. Pruning a trial at its last epoch would save no compute."""
        rungs = self.schedule.get_trial_rungs(record.config)
        return record.has_reached(rungs[record.rung]) and not record.has_reached(1.0)

    def find_promotable_trial(self, records: Sequence[TrialRecord], trial_count: int) -> TrialRecord | None:
        """Return the paused trial to promote now, if any. `trial_count` is the planned size of the stage."""
        expects_arrivals = len(records) < trial_count
        planned_counts = self.schedule.count_competing_trials(max(trial_count, len(records)))
        selected = None
        for rung in self.pruning_rungs:
            running_count = sum(record.rung == rung and record.status == "running" for record in records)
            expects_arrivals = expects_arrivals or running_count > 0
            if not (paused := self.rank_paused(records, rung)):
                continue
            arrival_count = self._count_entered_trials(records, rung) - running_count
            factor, is_trusted = self.schedule.get_reduction_factor(rung), rung not in self.schedule.untrusted_rungs
            min_count = MIN_FIRST_RUNG_TRIALS if is_trusted else MIN_UNTRUSTED_FIRST_RUNG_TRIALS
            if not expects_arrivals:
                quota = math.ceil(arrival_count / factor)
            elif rung == 0 and arrival_count < min_count:
                quota = 0
            elif is_trusted:
                quota = arrival_count // factor
            else:  # Promotions are made ahead of their quota, but the last is reserved for the last arrival.
                is_leading = self._count_better_trials(records, paused[0], rung) == 0
                quota = min(arrival_count if is_leading else arrival_count // factor + 1, planned_counts[rung + 1] - 1)
            if self._count_entered_trials(records, rung + 1) < quota:
                selected, expects_arrivals = paused[0], True
        return selected

    def find_prunable_trials(self, records: Sequence[TrialRecord], trial_count: int) -> list[TrialRecord]:
        """Return the paused trials that rank below the number of promotions remaining at their rung."""
        counts = self.schedule.count_competing_trials(max(trial_count, len(records)))
        prunable: list[TrialRecord] = []
        for rung in self.pruning_rungs:
            remaining_count = max(counts[rung + 1] - self._count_entered_trials(records, rung + 1), 0)
            prunable += self.rank_paused(records, rung)[remaining_count:]
        return prunable

    def exclude_surplus_promotions(self, records: Sequence[TrialRecord]) -> None:
        """Exclude from the quotas the promotions in `records` that exceed this schedule's.

        An earlier invocation may have trusted fewer rungs. Its promotions would leave none for the new trials.
        """
        for rung in self.pruning_rungs:
            quota = math.ceil(self._count_entered_trials(records, rung) / self.schedule.get_reduction_factor(rung))
            if rung not in self.schedule.untrusted_rungs:
                self._surplus_promotions[rung] = max(_count_promoted(records, rung) - quota, 0)

    def should_continue(self, records: Sequence[TrialRecord], record: TrialRecord) -> bool:
        """For a trial that cannot pause, return whether it is in the top fraction of its rung's arrivals so far."""
        rung = record.rung
        arrival_count = sum(self._has_score(other, rung) for other in records)
        quota = math.ceil(arrival_count / self.schedule.get_reduction_factor(rung))
        return self._count_better_trials(records, record, rung) < quota

    def rank_paused(self, records: Sequence[TrialRecord], rung: int) -> list[TrialRecord]:
        """Return the trials that are paused at `rung`, best first."""
        paused = (record for record in records if record.status == "paused" and record.rung == rung)
        return sorted(paused, key=lambda record: self._get_sort_key(record, rung))

    def rank_trials(self, records: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the trials that have a score at the first rung, best first, and then those with an error.

        The trials that reached a later rung exchange their ranks according to their scores there. A promotion
        therefore doesn't raise a trial above a better one that arrived after it.
        """
        if not self.pruning_rungs:  # A running trial would otherwise be unknown to the searcher until it completes.
            return rank_trials(records, self.objective)
        ranking = [record for record in records if not record.has_error and self._has_score(record, 0)]
        indices: Sequence[int] = range(len(ranking))
        for rung in range(len(self.schedule.rungs)):
            indices = [index for index in indices if not rung or self._has_score(ranking[index], rung)]
            arrivals = sorted((ranking[index] for index in indices), key=lambda r: self._get_sort_key(r, rung))
            for index, record in zip(indices, arrivals, strict=True):
                ranking[index] = record
        return ranking + [record for record in records if record.has_error]

    def adapt_schedule(self, initial: AshaSchedule, records: Sequence[TrialRecord], trial_count: int) -> None:
        """Set the schedule to `initial`, without trust in the rungs that have been misleading so far."""
        counts = initial.count_competing_trials(trial_count)
        # If trusting a rung again left it no promotion, it would prune every later arrival.
        exhausted = {r for r in self.schedule.untrusted_rungs if _count_promoted(records, r) >= counts[r + 1]}
        untrusted_rungs = initial.untrusted_rungs | exhausted | self._find_misleading_rungs(records)
        self.schedule = replace(initial, untrusted_rungs=untrusted_rungs)

    def _find_misleading_rungs(self, records: Sequence[TrialRecord]) -> set[int]:
        """Return the rungs at which the promoted trials' order agrees poorly with their later order."""
        ranking, misleading = self.rank_trials(records), set()
        for rung in self.pruning_rungs:
            promoted = [record for record in ranking if not record.has_error and self._has_score(record, rung + 1)]
            promoted = promoted[:: len(promoted) // MAX_AGREEMENT_TRIALS + 1]
            if (count := len(promoted)) > 1:
                order = np.array(sorted(range(count), key=lambda index: self._get_sort_key(promoted[index], rung)))
                tau = np.triu(np.sign(order - order[:, None])).sum() / math.comb(count, 2)
                weights = [count - 1, PRIOR_AGREEMENT_TRIALS]
                if np.average([tau, PRIOR_AGREEMENT], weights=weights) < MIN_AGREEMENT:
                    misleading.add(rung)
        return misleading

    def _has_score(self, record: TrialRecord, rung: int) -> bool:
        """An early-stopped trial has its final score at the rungs that it didn't reach."""
        if not record.history or record.status == "completed":
            return bool(record.history)
        if rung != record.rung or rung == len(self.schedule.rungs) - 1:
            return rung < record.rung
        rung_epochs = self.schedule.get_trial_rungs(record.config)[rung] * record.max_epochs
        return record.history[-1].epochs >= rung_epochs - EPOCH_TOLERANCE

    def _count_entered_trials(self, records: Sequence[TrialRecord], rung: int) -> int:
        """Return the number of trials that have started towards `rung`, without the surplus promotions."""
        surplus = 0 if rung - 1 in self.schedule.untrusted_rungs else self._surplus_promotions[rung - 1]
        return sum(record.rung >= rung for record in records) - surplus

    def _count_better_trials(self, records: Sequence[TrialRecord], record: TrialRecord, rung: int) -> int:
        key = self._get_sort_key(record, rung)
        return sum(self._has_score(other, rung) and self._get_sort_key(other, rung) < key for other in records)

    def _get_sort_key(self, record: TrialRecord, rung: int) -> tuple[float, ...]:
        if (record.trial, rung) not in self._sort_keys:
            metrics = record.get_best_metrics(self.objective, self.schedule.get_trial_rungs(record.config)[rung])
            self._sort_keys[record.trial, rung] = (*self.objective.get_sort_key(metrics), record.trial)
        return self._sort_keys[record.trial, rung]


def _count_promoted(records: Sequence[TrialRecord], rung: int) -> int:
    return sum(record.rung > rung for record in records)
