"""Run one stage on Ray Tune."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import ray
from ray import tune

from raysweep.config.errors import SweepError
from raysweep.search.stage import Stage, StageScheduler
from raysweep.storage.checkpoints import (
    PausedStateCache,
    get_model_name,
    get_state_archive_name,
    get_state_name,
    list_retained_trials,
)
from raysweep.storage.records import TrialRecord
from raysweep.storage.writer import RunWriter
from raysweep.tuning.compat import disable_tune_signal_handlers, reduce_trial_overhead
from raysweep.tuning.loop_trainable import LoopTrainable
from raysweep.tuning.processes import create_private_directory
from raysweep.tuning.scheduler import AshaScheduler, SchedulerSearcher, StageFinished, get_trial_number
from raysweep.tuning.stalls import StallDetector, find_longest_interval
from raysweep.tuning.trainable import TrainerTrainable, TrialContext
from raysweep.tuning.workers import WorkerPool

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}
LONG_HISTORY_LENGTH = 50
LONG_HISTORY_SAVE_SECONDS = 1.0
"""Each save rewrites the whole history, so a loop that reports every batch would take quadratic time."""


def run_stage(
    stage: Stage,
    context: TrialContext[Any],
    pool: WorkerPool,
    writer: RunWriter,
    *,
    callbacks: Sequence[Any],
    on_change: Callable[[TrialRecord, int], None],
    log_message: Callable[[str], None],
) -> None:
    """Run the stage's remaining trials. `on_change` receives each changed record and the planned trial count."""
    store, objective = writer.store, writer.objective
    save_times: dict[int, float] = {}

    def record_change(record: TrialRecord) -> None:
        # A trial with checkpoints is exempt, because a checkpoint must not be ahead of its record.
        can_resume = can_pause or record.trial in scheduler.resumable_trials
        if record.status == "running" and len(record.history) > LONG_HISTORY_LENGTH and not can_resume:
            if time.monotonic() < save_times.get(record.trial, -math.inf) + LONG_HISTORY_SAVE_SECONDS:
                return
            save_times[record.trial] = time.monotonic()
        if record.status != "running" or record.seconds > context.settings.checkpoint_seconds:
            writer.save_events(record)
        writer.save_record(record)  # Must precede every deletion and notification.
        if record.is_finished:
            scheduler.release_paused_trial(record)
            paused_states.update_trial(record)
        if record.status == "completed":
            stored_records = [*retained_records, record]
            retained_records[:] = list_retained_trials(stored_records, writer.metadata)
            for stored in stored_records:
                if stored not in retained_records:
                    store.delete_file(get_model_name(stored))
        on_change(record, stage_scheduler.planned_trial_count)

    can_pause = context.loaded_task.can_pause
    stage_scheduler = StageScheduler(stage, writer.records, objective, can_pause=can_pause, on_change=record_change)
    retained_records = list_retained_trials(stage_scheduler.records, writer.metadata)
    paused_states = PausedStateCache(
        store, stage_scheduler.rank_paused_trials, get_state_name if can_pause else get_state_archive_name
    )
    # raysweep's own trainer reports whenever a checkpoint is due.
    interval_seconds = context.settings.checkpoint_seconds if can_pause else find_longest_interval(writer.records)
    scheduler = AshaScheduler(
        stage_scheduler,
        pool,
        StallDetector(interval_seconds, log_message),
        store=store,
        get_elapsed_seconds=writer.get_elapsed_seconds,
        on_segment_end=paused_states.update_trial,
    )
    if scheduler.poll_next_trial() is not None:
        _run_tuner(scheduler, context, callbacks, name=f"{writer.metadata.experiment.name}-{stage.group.label}")
    stage_scheduler.prune_paused_trials()


def _run_tuner(scheduler: AshaScheduler, context: TrialContext[Any], callbacks: Sequence[Any], *, name: str) -> None:
    if scheduler.stage_scheduler.can_pause:
        trainable = tune.with_parameters(TrainerTrainable, context=context)
    else:
        trainable = tune.with_parameters(LoopTrainable, context_refs=[ray.put(context)])
    with _configure_tune(), create_private_directory() as storage_directory:
        tuner = tune.Tuner(
            tune.with_resources(trainable, {"cpu": context.resources.cpus, "gpu": context.resources.gpus}),
            tune_config=tune.TuneConfig(
                scheduler=scheduler,
                search_alg=SchedulerSearcher(scheduler),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: f"trial-{get_trial_number(trial):04d}",
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=name,
                storage_path=str(storage_directory),
                callbacks=list(callbacks),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        try:
            with suppress(StageFinished):
                tuner.fit()
        except tune.TuneError as error:
            # Tune wraps the scheduler's exceptions, sometimes twice.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, SweepError | OSError):
                cause = cause.__cause__ or cause.__context__
            raise (cause or error) from None
        finally:
            scheduler.kill_live_actors()


@contextmanager
def _configure_tune() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, TUNE_ENVIRONMENT))
        disable_tune_signal_handlers(stack)
        reduce_trial_overhead(stack)
        logger = logging.getLogger("ray.tune")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield
