"""Detecting trials that have stopped reporting."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_duration
from raysweep.storage.records import TrialRecord

TIMEOUT_VARIABLE = "RAYSWEEP_STALL_SECONDS"
MAX_POLL_GAP_SECONDS = 5.0
"""A longer gap between two polls means that the driver was suspended or busy, and could not receive reports."""


@dataclass(frozen=True, kw_only=True)
class Threshold:
    min_seconds: float
    interval_count: float

    def get_seconds(self, interval_seconds: float) -> float:
        return max(self.min_seconds, self.interval_count * interval_seconds)


WARNING_THRESHOLD = Threshold(min_seconds=60, interval_count=3)
TIMEOUT = Threshold(min_seconds=600, interval_count=20)
FIRST_REPORT_TIMEOUT = Threshold(min_seconds=3600, interval_count=100)
"""Until a trial reports, only other configurations' intervals are known, and it may still be copying its data."""


@dataclass(kw_only=True)
class _Wait:
    """The wait for a running trial's next report."""

    record: TrialRecord
    is_first_report: bool
    seconds: float = 0.0
    is_warning_logged: bool = False


class StallDetector:
    """Compares each running trial's time without a report with the longest interval between reports so far."""

    def __init__(
        self,
        interval_seconds: float | None,
        log_message: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`interval_seconds` is the longest interval known in advance. Without one, no trial times out."""
        self.interval_seconds, self.log_message, self.clock = interval_seconds, log_message, clock
        self.fixed_timeout_seconds = _read_fixed_timeout()
        self._waits: dict[int, _Wait] = {}
        self._poll_time = clock()

    def add_trial(self, record: TrialRecord) -> None:
        self._waits.setdefault(record.trial, _Wait(record=record, is_first_report=True))

    def remove_trial(self, record: TrialRecord) -> None:
        self._waits.pop(record.trial, None)

    def record_report(self, record: TrialRecord, interval_seconds: float) -> None:
        self.interval_seconds = max(self.interval_seconds or 0, interval_seconds)
        self._waits[record.trial] = _Wait(record=record, is_first_report=False)

    def poll_stalled_trials(self) -> dict[int, float]:
        """Warn about late reports. Remove the trials that have timed out, and return their seconds without one."""
        previous_time, self._poll_time = self._poll_time, self.clock()
        stalled = {}
        for trial_number, wait in list(self._waits.items()):
            wait.seconds += min(self._poll_time - previous_time, MAX_POLL_GAP_SECONDS)
            timeout_seconds = self._get_timeout_seconds(wait)
            if timeout_seconds is not None and wait.seconds >= timeout_seconds:
                stalled[trial_number] = self._waits.pop(trial_number).seconds
            elif not wait.is_warning_logged and wait.seconds >= WARNING_THRESHOLD.get_seconds(
                self.interval_seconds or 0
            ):
                wait.is_warning_logged = True
                limit = f" It is stopped after {format_duration(timeout_seconds)}." if timeout_seconds else ""
                self.log_message(f"Trial {trial_number} has not reported for {format_duration(wait.seconds)}.{limit}")
        return stalled

    def _get_timeout_seconds(self, wait: _Wait) -> float | None:
        if self.fixed_timeout_seconds is not None:
            return self.fixed_timeout_seconds or None
        if self.interval_seconds is None:
            return None
        threshold = FIRST_REPORT_TIMEOUT if wait.is_first_report else TIMEOUT
        # An evaluation sends no report, and on a large validation split it takes a fraction of the training time.
        return max(threshold.get_seconds(self.interval_seconds), wait.record.seconds)


def find_longest_interval(records: Iterable[TrialRecord]) -> float | None:
    """Return the most seconds that any trial took to reach its next evaluation, or None without evaluations."""
    times = ([0.0, *(evaluation.seconds for evaluation in record.history)] for record in records)
    return max((end - start for seconds in times for start, end in pairwise(seconds)), default=None)


def _read_fixed_timeout() -> float | None:
    text = os.environ.get(TIMEOUT_VARIABLE)
    if text and not text.isdecimal():
        raise SweepError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, or 0 for no timeout, not {text!r}.")
    return float(text) if text else None
