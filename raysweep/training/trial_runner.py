"""Running one trial on a worker: evaluation points, early stopping and checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError

from raysweep.config.errors import SweepError, describe_exception
from raysweep.config.objective import Objective
from raysweep.storage.checkpoints import get_state_name, get_weights_name
from raysweep.storage.records import TrialReport
from raysweep.storage.store import Store
from raysweep.training.early_stopping import should_stop_early
from raysweep.training.module import TrainingModule
from raysweep.training.resources import TrialResources
from raysweep.training.state import attach_temperature, deserialize_state, serialize_state
from raysweep.training.trainer import DivergenceError, Trainer


class StorageError(SweepError):
    """A worker cannot read or write the run directory. This does not count as a failure of its trial."""


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    """The settings that all trials of a stage share."""

    objective: Objective
    rungs: tuple[float, ...]
    """The fractions of a trial's epochs at which trials are compared. The last is 1."""
    patience: int | None
    store: Store
    checkpoint_seconds: float = 60.0
    is_length_explicit: bool = True
    """Whether the user set the experiment's `epochs`."""
    overridden_epochs: float | None = None
    """The experiment's `epochs`, if a hyperparameter sets each trial's length instead."""


class TrialRunner:
    """Drives a `Trainer` from report to report. It resumes from the checkpoint named by `key`, if there is one."""

    def __init__(
        self,
        module: TrainingModule[Any],
        config: Any,
        settings: TrialSettings,
        *,
        key: str,
        epochs: float,
        seed: int,
        device: torch.device,
    ) -> None:
        self.settings, self.checkpoint_key = settings, key
        self.trainer = Trainer(module, config, objective=settings.objective, epochs=epochs, seed=seed, device=device)
        self.rung_steps = [self.trainer.get_step_at_epoch(rung * epochs) for rung in settings.rungs]
        # If the checkpoint is missing or corrupt, the trial restarts from step 0. Seeding reproduces its results.
        with wrap_storage_errors(settings.store), suppress(FileNotFoundError, SafetensorError):
            self.trainer.load_state_dict(deserialize_state(settings.store.read_bytes(get_state_name(key))))

    def run_until_report(self) -> TrialReport:
        """Train to the next rung or epoch end and evaluate, or until a checkpoint is due."""
        trainer = self.trainer
        epoch_end_step = (trainer.step // trainer.steps_per_epoch + 1) * trainer.steps_per_epoch
        target_step = min(step for step in [epoch_end_step, *self.rung_steps] if step > trainer.step)
        report: TrialReport = {}
        try:
            trainer.train_until(target_step, timeout_seconds=self.settings.checkpoint_seconds, average_weights=True)
            if trainer.step == target_step:
                report["train_loss"], report["metrics"] = trainer.evaluate_model()
                if trainer.step == trainer.total_steps or self._should_stop_early():
                    report["outcome"] = "completed"
        except DivergenceError as error:
            report = {"outcome": "diverged", "error": str(error)}
        return report | {"epochs": trainer.epochs, "examples": trainer.examples_seen}

    def _should_stop_early(self) -> bool:
        trainer = self.trainer
        # Scores are noisy during warm-up, so its steps do not count toward `patience`.
        start_step = max(trainer.best_step, trainer.training_config.warmup * trainer.total_steps)
        return should_stop_early(
            self.settings.patience, steps_since_best=trainer.step - start_step, steps_per_epoch=trainer.steps_per_epoch
        )

    def save_state(self) -> None:
        self._write_checkpoint(get_state_name(self.checkpoint_key), self.trainer.state_dict())

    def save_weights(self) -> None:
        content = attach_temperature(self.trainer.best_weights, self.trainer.best_temperature)
        self._write_checkpoint(get_weights_name(self.checkpoint_key), content)

    def _write_checkpoint(self, name: str, state: dict[str, Any]) -> None:
        with wrap_storage_errors(self.settings.store):
            self.settings.store.write_bytes(name, serialize_state(state))


@contextmanager
def wrap_storage_errors(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"A worker cannot access the run directory {store.location} "
            f"({describe_exception(error)}). Fix the error, then rerun the command to resume."
        ) from error


def describe_trial_error(error: BaseException, resources: TrialResources) -> str:
    """Return the message to record for a trial that raised `error`."""
    if isinstance(error, torch.OutOfMemoryError) and 0 < resources.gpus < 1:
        suggested_gpus = 1 / max(int(1 / resources.gpus) // 2, 1)
        return f"Out of GPU memory at {resources.gpus:.3g} of a device. Try --gpus-per-trial {suggested_gpus:.3g}."
    return describe_exception(error)
