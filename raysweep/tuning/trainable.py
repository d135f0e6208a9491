"""The Tune trainable that runs raysweep's Trainer, and the messages that all trainables exchange with the driver."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import ray
import torch
from ray import tune

from raysweep.config.space import SearchSpace
from raysweep.data.device_cache import evict_device_cache
from raysweep.search.schedule import AshaSchedule
from raysweep.storage.records import TrialRecord, TrialReport
from raysweep.storage.trial_log import TrialLog, append_log_location
from raysweep.storage.writer import is_disk_full
from raysweep.tasks.interface import LoadedTask
from raysweep.training.device import configure_device
from raysweep.training.resources import TrialResources
from raysweep.training.trial_runner import (
    StorageError,
    TrialRunner,
    TrialSettings,
    describe_trial_error,
    wrap_storage_errors,
)
from raysweep.tuning.compat import make_empty_save_result
from raysweep.tuning.node_cache import NodeCache, make_missing_array_error

if TYPE_CHECKING:  # A worker of a user's loop does not need this module's slow imports.
    from raysweep.tasks.trainable import TrainableTask

T = TypeVar("T", bound=LoadedTask[Any])

METADATA_KEY = "raysweep"
"""The key of raysweep's internal entry in Tune's configs and results. The other entries are for users' callbacks."""


@dataclass(frozen=True, kw_only=True)
class TrialContext(Generic[T]):
    """What the trials of a stage share. Each worker receives it once per stage."""

    loaded_task: T
    space: SearchSpace[Any]
    settings: TrialSettings
    schedule: AshaSchedule
    resources: TrialResources
    node_cache: NodeCache
    working_directory: Path = field(default_factory=Path.cwd)

    def prepare_trial(self, tune_config: Mapping[str, Any]) -> Any:
        """Enter the driver's working directory, fetch the trial's cached arrays, and return its configuration."""
        if self.working_directory.is_dir():  # Tune changes to a temporary directory, which breaks relative paths.
            os.chdir(self.working_directory)
        config = self.space.build_config({name: tune_config[name] for name in self.space.base})
        arrays = self.loaded_task.get_cached_arrays(config)
        self.node_cache.fetch_arrays(arrays)
        for array in arrays:
            if not array.is_ready:
                raise make_missing_array_error(array.path)
        return config

    def get_trial_settings(self, tune_config: Mapping[str, Any]) -> TrialSettings:
        return replace(self.settings, rungs=self.schedule.get_trial_rungs(tune_config))

    @contextmanager
    def open_log(self, trial_id: int) -> Iterator[TrialLog]:
        with ExitStack() as stack:
            with wrap_storage_errors(self.settings.store):
                log = stack.enter_context(TrialLog(self.settings.store, trial_id))
            yield log


def build_tune_config(record: TrialRecord) -> dict[str, Any]:
    metadata = {
        "trial": record.trial,
        "stage": record.stage,
        "key": record.checkpoint_key,
        "seed": record.seed,
        "epochs": record.max_epochs,
    }
    return record.display_config | record.config | {METADATA_KEY: metadata}


def build_tune_result(report: TrialReport, start_time: float) -> dict[str, Any]:
    runtime_context = ray.get_runtime_context()
    worker = {
        "node": runtime_context.get_node_id()[:8],
        "pid": os.getpid(),
        "gpus": runtime_context.get_accelerator_ids().get("GPU", []),
    }
    progress = {name: value for name, value in report.items() if name in ("epochs", "train_loss")}
    full_report = {**report, "seconds": time.perf_counter() - start_time, "worker": worker}
    # The report is in a list because Tune flattens nested dicts before the scheduler receives them.
    return {**report.get("metrics", {}), **progress, METADATA_KEY: [full_report]}


def build_failure_report(error: BaseException, context: TrialContext[Any], log: TrialLog, trial_id: int) -> TrialReport:
    """Report an error that the trial caused. Storage and device errors are re-raised for the scheduler to handle."""
    # An AcceleratorError corrupts the CUDA context, and raising it causes the worker to be replaced.
    if isinstance(error, StorageError | torch.AcceleratorError) or is_disk_full(error):
        raise error
    log.write_traceback(error)
    message = describe_trial_error(error, context.resources)
    return {"outcome": "failed", "error": append_log_location(message, log.store, trial_id)}


class TrainerTrainable(tune.Trainable):
    """Tune reuses an instance for the trials of a stage. Only the context persists between them."""

    def setup(self, config: dict[str, Any], context: "TrialContext[TrainableTask[Any]]") -> None:
        self.context = context
        self.runner: TrialRunner | None = None
        self.last_save_time = time.monotonic()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.runner, self.last_save_time = None, time.monotonic()
        return True

    def step(self) -> dict[str, Any]:
        with self.context.open_log(self.config[METADATA_KEY]["trial"]) as log:
            return self._run_step(log)

    def _run_step(self, log: TrialLog) -> dict[str, Any]:
        start_time = time.perf_counter()
        context, metadata = self.context, self.config[METADATA_KEY]
        config = context.prepare_trial(self.config) if self.runner is None else None
        try:
            if self.runner is None:
                self.runner = TrialRunner(
                    context.loaded_task,
                    config,
                    context.get_trial_settings(self.config),
                    key=metadata["key"],
                    epochs=metadata["epochs"],
                    seed=metadata["seed"],
                    device=configure_device(context.resources),
                )
            report = self.runner.run_until_report()
        except (Exception, SystemExit) as error:
            if not (isinstance(error, torch.OutOfMemoryError) and evict_device_cache()):
                return build_tune_result(build_failure_report(error, context, log, metadata["trial"]), start_time)
            self.runner = None  # The next step resumes the trial from its last checkpoint.
            return build_tune_result({}, start_time)
        if report.get("outcome") == "completed":
            self.runner.save_weights()
        is_checkpoint_due = time.monotonic() - self.last_save_time >= context.settings.checkpoint_seconds
        return build_tune_result(report, start_time) | {
            "should_checkpoint": is_checkpoint_due and "outcome" not in report,
            # Tune resets its own count after a pause, and loggers such as MLflow's use it as the step.
            "training_iteration": self.runner.trainer.step,
        }

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Write the state to the run directory, where any later Tuner finds it. Tune stores no checkpoint."""
        if self.runner is not None:
            self.runner.save_state()
        self.last_save_time = time.monotonic()
        return make_empty_save_result()
