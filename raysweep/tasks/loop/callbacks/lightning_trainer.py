"""The trial callback of Lightning's `Trainer`."""

import importlib
import shutil
from typing import Any

from raysweep.tasks.loop.trial import TrialHandle

CHECKPOINT_FILE = "model.ckpt"


def connect_lightning_trainer(trainer: Any, trial: TrialHandle, package: str) -> None:
    """`package` is the one that `trainer` is from. Lightning is published as two, whose classes are distinct."""
    # Lightning calls the hooks of a Checkpoint last, when the module has logged its metrics of the epoch.
    base_class: Any = importlib.import_module(f"{package}.callbacks").Checkpoint
    fit, checkpoint, directory = trainer.fit, trial.get_checkpoint(), trial.workspace.create_scratch_directory()

    class TrialCallback(base_class):
        is_validated = False

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            self.is_validated = not trainer.sanity_checking

        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            if trainer.enable_validation and not self.is_validated:
                return
            self.is_validated, metrics = False, dict(trainer.callback_metrics)
            trainer.save_checkpoint(directory / CHECKPOINT_FILE, weights_only=False)
            if trial.is_improvement(metrics):
                shutil.copy(directory / CHECKPOINT_FILE, trial.output_directory)
            trial.report(metrics, epoch=trainer.current_epoch + 1, checkpoint=directory)

    def resume_fit(*args: Any, **kwargs: Any) -> Any:
        # The trial wrote this checkpoint itself, and its hyperparameters may be any objects.
        resume_options = {"ckpt_path": checkpoint / CHECKPOINT_FILE, "weights_only": False} if checkpoint else {}
        return fit(*args, **kwargs | resume_options)

    trainer.fit = resume_fit
    trainer.callbacks.append(TrialCallback())
