"""The base class of the tasks that raysweep's own trainer runs."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.objective import Objective, get_function_metric_name
from raysweep.data.cache import compute_digest
from raysweep.data.device_cache import CPU
from raysweep.models.serialization import Weights, update_settings
from raysweep.storage.checkpoints import SplitOutputs, get_weights_name
from raysweep.storage.store import Store
from raysweep.storage.summary import BaselineScores
from raysweep.targets.baselines import score_trivial_baseline
from raysweep.targets.objective import (
    add_adjustment_search,
    check_metric_is_defined,
    get_default_adjustment,
    infer_mode,
    select_default_metric,
)
from raysweep.tasks.code_digests import compute_code_digests
from raysweep.tasks.interface import LoadedTask, SavedTrial
from raysweep.training.calibration import fit_temperature, scale_logits
from raysweep.training.cost import TrialCost
from raysweep.training.error_analysis import analyze_errors
from raysweep.training.module import TrainingModule
from raysweep.training.profiling import profile_configs, run_memory_probe
from raysweep.training.seed_average import average_weights
from raysweep.training.state import attach_temperature, deserialize_weights, serialize_state
from raysweep.training.trainer import Trainer, predict_split, preserve_generators
from raysweep.training.trial_runner import wrap_storage_errors
from raysweep.training.workers import Workers

C = TypeVar("C")

METRIC_DIGEST_NAME = "the metric function"
MAX_SCALING_ERROR = 0.02
"""The tolerated relative error of scaled logits. It allows for bfloat16 rounding."""


class TrainableTask(LoadedTask[C], TrainingModule[C]):
    """Implements `LoadedTask` on top of the `TrainingModule` methods and `write_model`."""

    can_pause = True
    can_profile = True
    can_calibrate = True
    """Whether `export_weights` may modify the model's output layer."""
    can_adjust_logits = True
    """Whether `compute_loss` applies `get_logit_adjustment`."""

    @abstractmethod
    def get_targets(self, split: str) -> np.ndarray:
        """Return the encoded targets of `split`."""

    @abstractmethod
    def write_model(self, config: C, weights: Weights, directory: Path) -> None:
        """Write `weights` and the settings that inference needs to `directory`."""

    def adapt_experiment(self, experiment: Experiment[C]) -> Experiment[C]:
        metric, mode = experiment.metric, experiment.mode
        notes: list[str] = []
        if metric is None:
            metric, notes = select_default_metric(self.target_spec, self.get_targets("validation"))
        elif callable(metric):
            mode = mode or infer_mode(self.target_spec, metric, self.get_targets("validation"))
            digest = compute_digest(compute_code_digests({"metric": metric}))
            self.input_digests = {**self.input_digests, METRIC_DIGEST_NAME: digest}
        else:
            check_metric_is_defined(self.target_spec, metric, self._get_targets_by_split())
        experiment = replace(experiment, metric=metric, mode=mode)
        name = experiment.objective.metric
        if callable(metric):
            notes.append(f"{'Maximizing' if mode == 'max' else 'Minimizing'} the metric function {name!r}.")
        self.target_spec = self.target_spec.add_metric(metric)
        if adjustment := self.set_default_adjustment(name):
            experiment, adjustment_notes = add_adjustment_search(experiment, adjustment)
            notes += adjustment_notes
        self.summary = replace(self.summary, notes=[*self.summary.notes, *notes])
        return experiment

    def set_default_adjustment(self, metric_name: str) -> float:
        """Set and return the logit adjustment of the configurations that have none, given the objective's metric."""
        if self.can_adjust_logits:
            self.default_logit_adjustment = get_default_adjustment(self.target_spec, metric_name)
        return self.default_logit_adjustment

    def merge_splits(self) -> "TrainableTask[C]":
        """Return a task whose training split is every labeled example, including those of validation and test."""
        raise SweepError(f"{type(self).__name__} can't be refitted, because it doesn't implement merge_splits.")

    def get_example(self, split: str, index: int) -> tuple[str, np.ndarray | None]:
        """Return the name of an example and, if it is an image, its pixels."""
        return f"{split} example {index}", None

    def get_warmup(self, config: C) -> float:
        return self.get_training_config(config).warmup

    def profile_configs(
        self, objective: Objective, configs: Sequence[C], device: torch.device
    ) -> list[TrialCost | None]:
        return profile_configs(self, objective, configs, device)

    def run_memory_probe(self, objective: Objective, config: C, device: torch.device) -> None:
        run_memory_probe(self, config, objective, device)

    def needs_retraining(self, store: Store, checkpoint_key: str) -> bool:
        return not store.has_entry(get_weights_name(checkpoint_key))

    def predict_trials(self, trials: Sequence[SavedTrial], split: str, workers: Workers) -> Iterable[SplitOutputs]:
        arrays = list({array for trial in trials for array in self.get_cached_arrays(trial.config)})
        return workers.map_items(partial(self._predict_trial, split), trials, arrays)

    def _predict_trial(self, split: str, trial: SavedTrial, device: torch.device) -> SplitOutputs:
        """Return the outputs of the model as it is exported, which is calibrated."""
        model, (weights, temperature) = self.build_model(trial.config), _read_weights(trial)
        model.load_state_dict(weights)
        outputs, targets = predict_split(self, trial.config, model.to(device), split, device)
        return SplitOutputs(outputs / temperature, targets)

    def average_trials(
        self, trials: Sequence[SavedTrial], checkpoint_key: str, objective: Objective, workers: Workers
    ) -> dict[str, float] | None:
        average = partial(self._average_trials, checkpoint_key, objective)
        with preserve_generators():  # `workers` may be the caller's process, in which a `Trainer` would seed them.
            (metrics,) = workers.map_items(average, [trials], self.get_cached_arrays(trials[0].config))
        return metrics

    def _average_trials(
        self, checkpoint_key: str, objective: Objective, trials: Sequence[SavedTrial], device: torch.device
    ) -> dict[str, float] | None:
        config, store, _ = trials[0]
        if (weights := average_weights(_read_weights(trial)[0] for trial in trials)) is None:
            return None
        trainer = Trainer(self, config, objective=objective, epochs=1, seed=0, device=device)
        trainer.model.load_state_dict(weights)
        weights = trainer.compute_evaluation_weights()  # This recomputes BatchNorm's statistics in `trainer.model`.
        outputs, targets = predict_split(self, config, trainer.model, "validation", device)
        if not np.isfinite(outputs).all():
            return None
        try:
            metrics = self.target_spec.compute_metrics(outputs, targets)
            content = attach_temperature(weights, self.fit_temperature(outputs, targets))
        except SweepError:  # A user's metric can be undefined for the constant outputs of a degenerate average.
            return None
        with wrap_storage_errors(store):
            store.write_bytes(get_weights_name(checkpoint_key), serialize_state(content))
        return metrics

    def analyze_errors(self, split: str, outputs: SplitOutputs) -> dict[str, Any]:
        return analyze_errors(self.target_spec, self.get_example, split, *outputs)

    def score_baselines(self) -> BaselineScores:
        return score_trivial_baseline(self.target_spec, self._get_targets_by_split())

    def _get_targets_by_split(self) -> dict[str, np.ndarray]:
        return {split: self.get_targets(split) for split in self.summary.sizes}

    def export_trial(self, trial: SavedTrial, directory: Path) -> None:
        self.export_weights(trial.config, *_read_weights(trial), directory)

    def fit_temperature(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        if not self.can_calibrate or not self.summary.classes:
            return 1.0
        temperature = fit_temperature(outputs, targets)
        # A user's metric may apply a threshold to the probabilities, and the trial was selected for its score.
        for name in [get_function_metric_name(item) for item in self.target_spec.extra_metrics if callable(item)]:
            metric = self.target_spec.get_metric(name)
            if not math.isclose(metric(outputs / temperature, targets), metric(outputs, targets)):
                return 1.0
        return temperature

    def export_weights(self, config: C, weights: Weights, temperature: float, directory: Path) -> None:
        """Call `write_model` with `temperature` folded into the output layer, and record it in the settings."""
        calibrated = None if temperature == 1 else self.fold_temperature(config, weights, temperature)
        self.write_model(config, calibrated or weights, directory)
        if calibrated:
            update_settings(directory, {"temperature": temperature})

    def fold_temperature(self, config: C, weights: Weights, temperature: float) -> Weights | None:
        """Return None if the logits don't scale with the output layer, as with an unknown architecture's two heads."""
        model = self.build_model(config)
        model.load_state_dict(weights)
        original, _ = predict_split(self, config, model, "validation", CPU, max_examples=2)
        scale_logits(model, len(self.summary.classes), 1 / temperature)
        scaled, _ = predict_split(self, config, model, "validation", CPU, max_examples=2)
        error = np.abs(scaled * temperature - original).max()
        return model.state_dict() if error <= MAX_SCALING_ERROR * np.abs(original).max() else None


def _read_weights(trial: SavedTrial) -> tuple[Weights, float]:
    return deserialize_weights(trial.store.read_bytes(get_weights_name(trial.checkpoint_key)))
