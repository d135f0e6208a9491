"""Stage durations, computed from trial costs."""

import bisect
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raysweep.search.schedule import AshaSchedule
from raysweep.storage.records import TrialRecord
from raysweep.training.cost import TrialCost

MAX_TRIALS = 10_000


@dataclass(frozen=True, kw_only=True)
class DurationModel:
    slot_count: int
    """The number of concurrent trials."""
    startup_seconds: float
    """The delay before a stage's first trial starts."""

    def estimate_makespan(self, trial_seconds: Iterable[float]) -> float:
        """Return the seconds for unpruned trials, each assigned to the first free worker."""
        end_times = [0.0] * self.slot_count
        for seconds in trial_seconds:
            heapq.heapreplace(end_times, end_times[0] + seconds)
        return self.startup_seconds + max(end_times) if max(end_times) else 0.0

    def estimate_asha_seconds(
        self,
        trial_count: int,
        epochs: float,
        schedule: AshaSchedule,
        cost: TrialCost,
        arrivals: Sequence[float] = (),
    ) -> float:
        """Return the remaining seconds of an ASHA stage in which `arrivals[k]` trials have reached rung k."""
        rungs = schedule.expected_rungs
        bounds = zip([0, *rungs], rungs, strict=False)
        rung_seconds = [cost.estimate_interval(start * epochs, end * epochs) for start, end in bounds]
        counts = schedule.count_trials(trial_count)
        remaining = [max(count - past, 0) for count, past in zip(counts, arrivals or [0] * len(rungs), strict=True)]
        total = sum(count * seconds for count, seconds in zip(remaining, rung_seconds, strict=True))
        # The last promoted trial passes all remaining rungs sequentially, while other workers are partly idle.
        critical_path = sum(min(count, 1) * seconds for count, seconds in zip(remaining, rung_seconds, strict=True))
        parallel = total / self.slot_count + 0.5 * critical_path * (1 - 1 / self.slot_count)
        return (0 if arrivals else self.startup_seconds) + max(parallel, critical_path)

    def find_max_trial_count(
        self, seconds: float, epochs: float, schedule: AshaSchedule, cost: TrialCost, records: Sequence[TrialRecord]
    ) -> int:
        """Return the largest total trial count with which a stage that has `records` ends within `seconds`."""
        arrivals = _count_arrivals(records, schedule) if records else []
        return bisect.bisect_right(
            range(1, MAX_TRIALS + 1),
            seconds,
            key=lambda count: self.estimate_asha_seconds(count, epochs, schedule, cost, arrivals),
        )


def count_asha_epochs(trial_count: int, epochs: float, schedule: AshaSchedule) -> float:
    rungs = schedule.expected_rungs
    intervals = zip(schedule.count_trials(trial_count), [0, *rungs], rungs, strict=False)
    return epochs * sum(count * (end - start) for count, start, end in intervals)


def _count_arrivals(records: Sequence[TrialRecord], schedule: AshaSchedule) -> list[float]:
    """Return the trials that have reached each rung. A running trial counts fractionally towards its next rung."""
    arrivals = [0.0] * len(schedule.rungs)
    for record in records:
        for rung in range(record.rung + 1):
            if rung < record.rung or record.status != "running":
                arrivals[rung] += 1
            else:
                rungs = schedule.get_trial_rungs(record.config)
                start = rungs[rung - 1] if rung else 0
                arrivals[rung] += max(record.epochs / record.max_epochs - start, 0) / (rungs[rung] - start)
    return arrivals


def measure_cost(records: Iterable[TrialRecord]) -> TrialCost | None:
    """Return the observed cost per epoch, evaluation included. An early-stopped trial counts all its `max_epochs`."""
    seconds = epochs = 0.0
    for record in records:
        if record.history and not record.has_error and record.stage != "select":
            seconds += record.seconds
            epochs += record.max_epochs if record.status == "completed" else record.epochs
    return TrialCost(epoch_seconds=seconds / epochs) if epochs else None
