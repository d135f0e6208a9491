"""The Tune trainable that runs a user's loop, and the session through which `ray.tune`'s functions reach it."""

import gc
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import ray
from ray import tune

from raysweep.storage.records import TrialReport
from raysweep.tasks.loop.loaded import LoadedLoopTask
from raysweep.tasks.loop.runner import LoopRunner
from raysweep.tasks.loop.trial import TrialHandle
from raysweep.training.device import configure_device
from raysweep.tuning.compat import install_tune_session, make_empty_save_result
from raysweep.tuning.trainable import METADATA_KEY, TrialContext, build_failure_report, build_tune_result

MAX_UNCOLLECTED_SECONDS = 0.2
"""Garbage is collected once the used contexts took this long to deserialize, which is a proxy for their memory."""


class TuneSession:
    """What `tune.report`, `tune.get_checkpoint` and `tune.get_context` read of a function trainable's session."""

    world_rank = local_rank = node_rank = world_size = local_world_size = None

    def __init__(self, trial: TrialHandle, trainable: tune.Trainable) -> None:
        self.trial = trial
        self.trial_id, self.trial_name = str(trial.id), trainable.trial_name
        self.trial_resources = trainable.trial_resources
        self.experiment_name = trainable.config[METADATA_KEY]["stage"]

    @property
    def trial_dir(self) -> str:
        return str(self.trial.output_directory)

    @property
    def loaded_checkpoint(self) -> tune.Checkpoint | None:
        directory = self.trial.get_checkpoint()
        return None if directory is None else tune.Checkpoint.from_directory(directory)

    def report(self, metrics: Mapping[str, Any], checkpoint: tune.Checkpoint | None = None) -> None:
        with nullcontext() if checkpoint is None else checkpoint.as_directory() as directory:
            self.trial.report_iteration(metrics, directory)


class LoopTrainable(tune.Trainable):
    """Tune reuses an instance for the trials of a stage. A trial's loop and log stay open between its steps."""

    def setup(self, config: dict[str, Any], context_refs: list[ray.ObjectRef]) -> None:
        """The context's reference is in a list, because Tune would otherwise deserialize it only once."""
        (self.context_ref,) = context_refs
        self.uncollected_seconds = 0.0
        self._load_context()
        self.runner: LoopRunner | None = None
        self.trial_scope = ExitStack()
        self.is_reusable = True

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.trial_scope.close()
        return self.is_reusable

    def step(self) -> dict[str, Any]:
        start_time = time.perf_counter()
        if self.runner is None:
            self._start_trial()
        assert self.runner is not None
        report: TrialReport
        try:
            report = self.runner.run_until_report()
        except BaseException as error:
            report = build_failure_report(error, self.context, self.log, self.config[METADATA_KEY]["trial"])
        iteration = len(self.runner.trial.progress.scores)
        if "outcome" in report:
            self.trial_scope.close()
        return build_tune_result(report, start_time) | {"training_iteration": iteration}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Tune calls this only to pause. The state is written to the run directory, and Tune stores no checkpoint."""
        if self.runner is not None:
            self.runner.save_state()
        self.trial_scope.close()  # Another worker may resume the trial, and continue its log, as soon as this returns.
        return make_empty_save_result()

    def _load_context(self) -> None:
        start_time = time.perf_counter()
        self.context: TrialContext[LoadedLoopTask[Any]] = ray.get(self.context_ref)
        self.uncollected_seconds += time.perf_counter() - start_time
        self.is_context_used = False

    def _start_trial(self) -> None:
        # A trial must not continue training a model that an earlier one left in a global, a closure or the space.
        if self.is_context_used:
            del self.context
            if self.uncollected_seconds > MAX_UNCOLLECTED_SECONDS:
                gc.collect()  # Functions and their globals form reference cycles.
                self.uncollected_seconds = 0.0
            self._load_context()
        self.is_context_used = True
        context, metadata = self.context, self.config[METADATA_KEY]
        config = context.prepare_trial(self.config)
        if context.loaded_task.script_context:
            context.loaded_task.script_context.apply_to_process()
        self.log = self.trial_scope.enter_context(context.open_log(metadata["trial"]))
        self.runner = LoopRunner(
            context.loaded_task,
            config,
            context.settings,
            trial_id=metadata["trial"],
            key=metadata["key"],
            epochs=metadata["epochs"],
            seed=metadata["seed"],
            device=configure_device(context.resources),
            directory=Path(self.logdir, f"files-{os.getpid()}"),
        )
        install_tune_session(self.trial_scope, TuneSession(self.runner.trial, self))
        self.trial_scope.callback(self._stop_loop)

    def _stop_loop(self) -> None:
        runner, self.runner = self.runner, None
        self.is_reusable = self.is_reusable and (runner is None or runner.stop_loop())
