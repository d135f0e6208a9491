"""The StageScheduler's decisions as a Tune scheduler and searcher.

Tune would select the next trial long before a worker is free. Here selection is deferred until one is, so that it
uses the latest results.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_duration
from raysweep.search.stage import StageScheduler
from raysweep.storage.records import Segment, TrialRecord, TrialReport
from raysweep.storage.store import Store
from raysweep.storage.trial_log import append_log_location, get_log_name
from raysweep.storage.writer import is_disk_full
from raysweep.tuning.compat import TuneControllerAdapter
from raysweep.tuning.resource_manager import WorkerResourceManager
from raysweep.tuning.stalls import TIMEOUT_VARIABLE, StallDetector
from raysweep.tuning.trainable import METADATA_KEY, build_tune_config
from raysweep.tuning.worker_group import MAX_RETRIES, describe_worker_error
from raysweep.tuning.workers import WorkerPool

TUNE_DECISIONS = {"continue": TrialScheduler.CONTINUE, "pause": TrialScheduler.PAUSE, "stop": TrialScheduler.STOP}


class StageFinished(Exception):
    """Terminates `Tuner.fit`, which on a normal return writes a snapshot of every trial and reads it back."""


class _NotPickled:
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Tuner pickles its scheduler and searcher for `Tuner.restore`, which raysweep never calls."""
        return dict, ()


class AshaScheduler(_NotPickled, FIFOScheduler):
    """Trials are keyed by `TrialRecord.trial`. A segment is the interval in which a trial occupies one worker."""

    def __init__(
        self,
        stage_scheduler: StageScheduler,
        pool: WorkerPool,
        stall_detector: StallDetector,
        *,
        store: Store,
        get_elapsed_seconds: Callable[[], float],
        on_segment_end: Callable[[TrialRecord], None],
    ) -> None:
        """`on_segment_end` is called after a trial has left its worker, when all of its files are written."""
        super().__init__()
        self.stage_scheduler, self.pool, self.stall_detector = stage_scheduler, pool, stall_detector
        self.get_elapsed_seconds, self.on_segment_end = get_elapsed_seconds, on_segment_end
        self.store = store
        self.is_iterative = stage_scheduler.can_pause or any(len(r.history) > 1 for r in stage_scheduler.run_records)
        """Whether a trial is known to report more than once. Until then, a first report may be a final score."""
        self.resumable_trials: set[int] = set()
        """Trials of a user's loop that have reported a checkpoint."""
        self.records: dict[int, TrialRecord] = {}
        self.tune_trials: dict[int, Trial] = {}
        """Tune's counterpart of each trial that is running or paused."""
        self.dispatched_trials: set[int] = set()
        """Trials that occupy a slot."""
        self.started_trials: set[int] = set()
        """Dispatched trials that a worker has started."""
        self.unreported_trials: set[int] = set()
        """Trials that have not reported since they were last dispatched."""
        self.next_record: TrialRecord | None = None
        self.is_waiting_for_results = False
        """Whether no result has arrived and no segment has ended since `select_next_trial` returned None."""
        self.worker_loss_counts: Counter[int] = Counter()
        """Workers that each trial has lost since its `max_reported_epochs` last increased."""
        self.stalled_seconds: dict[int, float] = {}
        """The time without a report of each trial whose worker is being killed for that reason."""
        self.retried_stalls: set[int] = set()
        """Trials that were retried after a stall since their `max_reported_epochs` last increased."""
        self.max_reported_epochs: dict[int, float] = {}
        self.start_failure_count = 0
        """Workers lost before they started their trial, since any trial last reported."""
        self.controller: TuneControllerAdapter | None = None

    def poll_next_trial(self) -> TrialRecord | None:
        """Process the segments that have ended, and return the trial to run next if a slot is free for it."""
        for trial_number in list(self.dispatched_trials):
            status = self.tune_trials[trial_number].status if trial_number in self.tune_trials else Trial.PENDING
            if status == Trial.RUNNING:
                self.started_trials.add(trial_number)
                self.stall_detector.add_trial(self.records[trial_number])
            elif status != Trial.PENDING:
                self._end_segment(self.records[trial_number])
        for trial_number, seconds in self.stall_detector.poll_stalled_trials().items():
            assert self.controller is not None
            self.stalled_seconds[trial_number] = seconds
            self.controller.kill_trial_actor(self.tune_trials[trial_number])
        if (
            self.next_record is None
            and not self.is_waiting_for_results
            and len(self.dispatched_trials) < self.pool.slot_count
        ):
            self.next_record = self.stage_scheduler.select_next_trial()
            self.is_waiting_for_results = self.next_record is None
        # A trial can be promoted while it is still saving the checkpoint for its pause.
        if self.next_record is None or self.next_record.trial in self.dispatched_trials:
            return None
        return self.next_record

    def dispatch_next_trial(self) -> TrialRecord:
        record, self.next_record = self.next_record, None
        assert record is not None
        self.records[record.trial] = record
        self.dispatched_trials.add(record.trial)
        self.unreported_trials.add(record.trial)
        return record

    def release_paused_trial(self, record: TrialRecord) -> None:
        """Stop Tune's counterpart of a trial that was pruned while paused."""
        if record.trial in self.tune_trials and record.trial not in self.dispatched_trials:
            self._remove_tune_trial(record.trial)

    def kill_live_actors(self) -> None:
        if self.controller is not None:
            self.controller.kill_live_actors()

    def _remove_tune_trial(self, trial_number: int) -> None:
        assert self.controller is not None
        trial = self.tune_trials.pop(trial_number)
        if trial.status == Trial.PAUSED:
            self.controller.stop_trial(trial)

    def _end_segment(self, record: TrialRecord) -> None:
        """Handle every way in which a segment ends. Tune calls no hook when actor reuse fails."""
        assert self.controller is not None
        trial = self.tune_trials[record.trial]
        error = self.controller.errors.pop(trial, None)
        if error is not None and (isinstance(error, SweepError) or is_disk_full(error)):
            raise error
        self.dispatched_trials.remove(record.trial)
        self.stall_detector.remove_trial(record)
        stalled_seconds = self.stalled_seconds.pop(record.trial, None)
        self.is_waiting_for_results = False
        if trial.status != Trial.PAUSED or record.is_finished:
            self._remove_tune_trial(record.trial)
        if trial.status != Trial.PAUSED and record.status == "running" and record is not self.next_record:
            if stalled_seconds is not None:
                self._retry_stalled_trial(record, stalled_seconds)
            else:
                cause = describe_worker_error(error) if error else "The trial ended without a result."
                self._retry_trial(record, cause)
        self.started_trials.discard(record.trial)
        self.on_segment_end(record)

    def _retry_trial(self, record: TrialRecord, cause: str) -> None:
        if record.trial in self.started_trials:
            self.worker_loss_counts[record.trial] += 1
        else:  # Tune detects the death of an idle worker only when it assigns a trial to it.
            self.start_failure_count += 1
        if self.start_failure_count > MAX_RETRIES * max(self.pool.slot_count, 2):
            raise SweepError(f"{self.start_failure_count} consecutive Ray workers failed to start a trial: {cause}")
        if self.worker_loss_counts[record.trial] <= MAX_RETRIES:
            self.stage_scheduler.interrupted.append(record)
        else:
            self._fail_trial(record, f"The worker was lost {MAX_RETRIES + 1} times without progress: {cause}")

    def _retry_stalled_trial(self, record: TrialRecord, stalled_seconds: float) -> None:
        """Retry a trial once if it has checkpoints to resume from."""
        duration = format_duration(stalled_seconds)
        can_resume = self.stage_scheduler.can_pause or record.trial in self.resumable_trials
        if can_resume and record.trial not in self.retried_stalls:
            self.stall_detector.log_message(f"Restarting trial {record.trial}, which did not report for {duration}.")
            self.retried_stalls.add(record.trial)
            self.stage_scheduler.interrupted.append(record)
        else:
            self._fail_trial(record, f"Stopped after {duration} without a report. {TIMEOUT_VARIABLE} sets the timeout.")

    def _fail_trial(self, record: TrialRecord, error: str) -> None:
        if self.store.get_size(get_log_name(record.trial)):
            error = append_log_location(error, self.store, record.trial)
        report: TrialReport = {"outcome": "failed", "error": error}
        self.stage_scheduler.process_report(record, report, clock=self.get_elapsed_seconds())

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if self.controller is None:
            self.controller = TuneControllerAdapter(tune_controller, WorkerResourceManager(self.pool.worker_group))
        self.controller.set_cached_actor_limit(trial, self.pool.slot_count)
        self.tune_trials[get_trial_number(trial)] = trial

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        record = self.poll_next_trial()
        if record is None or record.trial not in self.tune_trials:
            return None
        return self.tune_trials[self.dispatch_next_trial().trial]

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        record, (report,) = self.records[get_trial_number(trial)], result[METADATA_KEY]
        elapsed_seconds = self.get_elapsed_seconds()
        if record.trial in self.unreported_trials:
            self.unreported_trials.remove(record.trial)
            start_seconds = elapsed_seconds - report["seconds"]
            record.segments.append(Segment(start=start_seconds, end=elapsed_seconds, **report["worker"]))
        record.segments[-1].end = elapsed_seconds
        record.seconds += report["seconds"]
        self.stall_detector.record_report(record, report["seconds"])
        self.is_waiting_for_results, self.start_failure_count = False, 0
        if report.get("epochs", 0) > self.max_reported_epochs.get(record.trial, 0):
            self.max_reported_epochs[record.trial] = report["epochs"]
            del self.worker_loss_counts[record.trial]
            self.retried_stalls.discard(record.trial)
        if report.get("can_pause"):
            self.resumable_trials.add(record.trial)
        if "metrics" in report and (record.history or report.get("can_pause")):
            self.is_iterative = True
        if not self.is_iterative:
            report["can_prune"] = False
        decision = self.stage_scheduler.process_report(record, report, clock=elapsed_seconds)
        if record.has_error:
            assert self.controller is not None
            self.controller.reported_errors[trial] = f"Trial {record.trial} {record.status}: {record.error}"
        return str(TUNE_DECISIONS[decision])


class SchedulerSearcher(_NotPickled, Searcher):
    """Suggests the scheduler's next trial whenever that has no counterpart in Tune yet."""

    def __init__(self, scheduler: AshaScheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        scheduler = self.scheduler
        record = scheduler.poll_next_trial()
        if record is not None:
            return None if record.trial in scheduler.tune_trials else build_tune_config(scheduler.dispatch_next_trial())
        if scheduler.dispatched_trials:
            return None
        raise StageFinished

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """The scheduler has already recorded the result."""


def get_trial_number(trial: Trial) -> int:
    """Return the `TrialRecord.trial` of a Tune trial."""
    return int(trial.config[METADATA_KEY]["trial"])
