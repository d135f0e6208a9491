"""The trial callback of `transformers.Trainer`."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, IntervalStrategy, SaveStrategy

from raysweep.tasks.loop.trial import TrialHandle

TIMING_SUFFIXES = ("_runtime", "_per_second", "_preparation_time")


class TrialCallback(TrainerCallback):
    """Requests a checkpoint after each evaluation, and reports both once it is written."""

    def __init__(self, trainer: Any, trial: TrialHandle) -> None:
        self.trainer, self.trial = trainer, trial
        self.metrics: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.trial.progress.best_key is not None:  # A resumed trial has another directory.
            state.best_model_checkpoint = str(self.trial.output_directory)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if not self.trainer.is_in_train:  # An evaluation after training may be on test data.
            return
        prefix = "" if self.trial.objective.metric.startswith("eval_") else "eval_"
        for name, value in metrics.items():  # With several evaluation datasets, each has its own call.
            if name.startswith("eval_") and not name.endswith(TIMING_SUFFIXES):
                self.metrics[name.removeprefix(prefix)] = value
        control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics, self.metrics = self.metrics, {}
        checkpoint = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if metrics:
            if self.trial.is_improvement(metrics):
                state.best_model_checkpoint = str(self.trial.output_directory)  # For `load_best_model_at_end`.
                self.trainer.save_model(state.best_model_checkpoint, _internal_call=True)
            self.trial.report(metrics, epoch=state.epoch, checkpoint=checkpoint)
        shutil.rmtree(checkpoint)


def connect_transformers_trainer(trainer: Any, trial: TrialHandle) -> None:
    arguments, train, checkpoint = trainer.args, trainer.train, trial.get_checkpoint()
    # Concurrent trials would overwrite each other's checkpoints in the user's `output_dir`.
    arguments.output_dir = str(trial.workspace.create_scratch_directory())
    arguments.save_strategy, arguments.save_total_limit, arguments.save_only_model = SaveStrategy.NO, None, False
    if arguments.seed == TrainingArguments.seed:  # The Trainer has replaced the trial's seed with this default.
        arguments.seed = trial.seed
        set_seed(trial.seed)
    if arguments.eval_strategy == IntervalStrategy.NO:
        arguments.eval_strategy = IntervalStrategy.EPOCH

    def resume_training(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        return train(str(checkpoint) if checkpoint else resume_from_checkpoint, *args, **kwargs)

    trainer.train = resume_training
    trainer.add_callback(TrialCallback(trainer, trial))
