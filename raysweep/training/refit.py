"""Training without a validation split."""

from typing import Any

from raysweep.config.progress import ProgressCallback
from raysweep.models.serialization import Weights
from raysweep.training.trainer import DivergenceError, Trainer

PROGRESS_INTERVAL_SECONDS = 0.5


def train_without_validation(trainer: Trainer[Any], stop_epochs: float, progress: ProgressCallback) -> Weights:
    """Follow the trainer's schedule for `stop_epochs`, and return the weights that an evaluation there would score."""
    stop_step = min(trainer.get_step_at_epoch(stop_epochs), trainer.total_steps)
    for target_step in (stop_step - trainer.steps_per_epoch, stop_step):
        trainer.losses.clear()  # As an evaluation does. It limits the weight average to the last epoch.
        while trainer.step < target_step:
            progress("Training steps", trainer.step, stop_step)
            trainer.train_until(
                target_step, timeout_seconds=PROGRESS_INTERVAL_SECONDS, average_weights=target_step == stop_step
            )
    progress("Training steps", stop_step, stop_step)
    weights = trainer.compute_evaluation_weights()
    if any(tensor.isnan().any() for tensor in weights.values()):
        raise DivergenceError(f"weights are NaN at step {stop_step}")
    return weights
