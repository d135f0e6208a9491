"""Reporting, checkpointing and resuming for the trainers of other libraries, which are imported only when used."""

from typing import Any

from raysweep.config.errors import SweepError

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def add_trial_callback(trainer: Any) -> None:
    """Connect a `transformers.Trainer` or a Lightning `Trainer` to the current trial, before training starts.

    The trainer reports each evaluation with a checkpoint, resumes from the trial's last one, and writes its best
    model to `trial.output_directory`. Outside a trial, this does nothing.
    """
    from raysweep.tasks.loop.trial import TrialHandle

    modules = [base.__module__ for base in type(trainer).__mro__]
    package = next((name for name in LIGHTNING_PACKAGES if f"{name}.trainer.trainer" in modules), None)
    if package is None and "transformers.trainer" not in modules:
        raise SweepError(f"trainer must be a transformers or Lightning Trainer, not a {type(trainer).__name__}.")
    if (trial := TrialHandle.current) is None:
        return
    if package is None:
        from raysweep.tasks.loop.callbacks.transformers_trainer import connect_transformers_trainer

        connect_transformers_trainer(trainer, trial)
    else:
        from raysweep.tasks.loop.callbacks.lightning_trainer import connect_lightning_trainer

        connect_lightning_trainer(trainer, trial, package)
