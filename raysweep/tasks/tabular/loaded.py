"""The tabular task with its data loaded."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.config.errors import SweepError
from raysweep.config.settings import get_field_values
from raysweep.data.device_cache import copy_to_device
from raysweep.data.split_names import HELD_OUT_SPLITS
from raysweep.data.tables.dataset import TableData
from raysweep.data.tables.encoding import count_codes
from raysweep.models.serialization import Weights, save_model
from raysweep.models.tabular_transformer import TabularTransformer
from raysweep.report.formatting import format_count, format_list
from raysweep.storage.summary import BaselineScores
from raysweep.targets.encoding import MAX_INTEGER_CLASSES
from raysweep.tasks.tabular import TabularConfig
from raysweep.tasks.tabular.gradient_boosting import predict_with_gradient_boosting
from raysweep.tasks.tabular.linear_model import fit_linear_model
from raysweep.tasks.trainable import TrainableTask
from raysweep.training.module import TrainingConfig
from raysweep.training.optimizers import make_optimizer

MAX_LOSS = 1e4
"""The divergence threshold for the loss. A mean squared error is in units of the target's variance."""
MAX_ROC_AUC_CLASSES = 20
"""With more classes, ROC AUC is too slow to report after every epoch unless it is the objective."""


class LoadedTabularTask(TrainableTask[TabularConfig]):
    model_name = "tabular transformer"
    mixed_precision_devices = ()  # 16 bits would round a prediction to two or three digits.

    def __init__(self, load_data: Callable[..., TableData], *, compare_baselines: bool) -> None:
        self.load_data = load_data
        self.data = data = load_data()
        self.summary, self.target_spec = data.summary, data.target_spec
        if data.target_spec.problem_type == "classification" and data.target_spec.output_width <= MAX_ROC_AUC_CLASSES:
            self.target_spec = self.target_spec.add_metric("roc_auc")
        self.linear_model = fit_linear_model(data)
        # Fitting before the plan counts the time against the budget, and keeps it out of an interrupted run's exit.
        self.boosting_outputs = predict_with_gradient_boosting(data) if compare_baselines else {}

    def merge_splits(self) -> Self:
        task = copy.copy(self)
        task.data = data = self.load_data(trains_on_all_rows=True)
        # Other penalties would change the scale of the logits, for which the run's temperature was fitted.
        task.summary, task.linear_model = data.summary, fit_linear_model(data, self.linear_model.penalties)
        task.target_spec = replace(data.target_spec, extra_metrics=self.target_spec.extra_metrics)
        return task

    def get_targets(self, split: str) -> np.ndarray:
        return self.data.targets[self.data.splits[split]]

    def get_example(self, split: str, index: int) -> tuple[str, None]:
        return self.data.locations.iloc[self.data.splits[split][index]], None

    def describe_training(self, config: TabularConfig) -> str:
        columns = [feature.column for feature in self.data.features]
        kind_counts = Counter(column.kind for column in columns)
        counts = ", ".join(format_count(count, f"{kind} column") for kind, count in kind_counts.most_common())
        categorical_names = format_list(
            [repr(column.name) for column in columns if column.kind == "category"], limit=20
        )
        spec = self.target_spec
        problem: str = spec.problem_type
        if spec.classes:
            problem += f" with {len(spec.classes)} classes: {format_list(list(map(repr, spec.classes)), limit=10)}"
        sentences = [
            f"Predicting {self.data.target_name!r} ({problem}) from {counts}, starting from {self.linear_model.name}."
        ]
        if categorical_names:
            sentences.append(f"Read as categories: {categorical_names}.")
        if spec.is_regression and not self.boosting_outputs:
            values = np.unique(self.get_targets("train"))
            if len(values) <= MAX_INTEGER_CLASSES and (values == values.round()).all():
                sentences.append(f"If its {len(values)} integers are classes, use `raysweep run table`.")
        return " ".join(sentences)

    def get_training_config(self, config: TabularConfig) -> TrainingConfig:
        return TrainingConfig(batch_size=config.batch_size, max_loss=MAX_LOSS)

    def build_model(self, config: TabularConfig) -> nn.Module:
        features, linear_model = self.data.features, self.linear_model
        model = TabularTransformer(
            config,
            feature_count=len(features),
            code_count=count_codes(features),
            class_count=len(self.target_spec.classes),
        )
        model.number_weights.copy_(torch.tensor(linear_model.number_weights))
        model.code_weights.copy_(torch.tensor(linear_model.code_weights))
        # The loss adds the adjustment back, so training starts from the linear model's fit.
        intercept = self.target_spec.adjust_logits(linear_model.intercept, self.get_logit_adjustment(config))
        model.intercept.copy_(torch.tensor(intercept))
        model.target_scale.fill_(self.target_spec.scale)
        return model

    def build_optimizer(self, model: nn.Module, config: TabularConfig) -> torch.optim.Optimizer:
        # This decay is a fixed prior, whose weight decreases with the row count. If the linear model's residuals
        # are only noise, it prevents overfitting that a small validation split might otherwise select.
        weight_decay = 1 / self.summary.sizes["train"]
        return make_optimizer(config.optimizer, model, learning_rate=config.learning_rate, weight_decay=weight_decay)

    def get_batch(
        self, config: TabularConfig, split: str, indices: np.ndarray, device: torch.device
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        data, rows = self.data, self.data.splits[split][indices]
        numbers, codes, targets = (
            copy_to_device(array[rows], device) for array in (data.numbers, data.codes, data.targets)
        )
        return (numbers, codes), targets

    def _predict_baselines(self, split: str) -> dict[str, np.ndarray]:
        rows = self.data.splits[split]
        outputs = {
            self.linear_model.name: self.linear_model.predict_outputs(self.data.numbers[rows], self.data.codes[rows])
        }
        if self.boosting_outputs:
            outputs["gradient boosting"] = self.boosting_outputs[split]
        adjustment = self.default_logit_adjustment
        return {name: self.target_spec.adjust_logits(values, adjustment) for name, values in outputs.items()}

    def predict_compared_baselines(self, split: str) -> dict[str, np.ndarray]:
        outputs = self._predict_baselines(split) if self.boosting_outputs else {}
        return {name: outputs[name] for name in self._score_outputs(outputs, split)}

    def score_baselines(self) -> BaselineScores:
        scores = super().score_baselines()
        for split in filter(self.data.splits.__contains__, HELD_OUT_SPLITS):
            for name, metrics in self._score_outputs(self._predict_baselines(split), split).items():
                scores.setdefault(name, {})[split] = metrics
        return scores

    def _score_outputs(self, outputs_by_model: dict[str, np.ndarray], split: str) -> dict[str, dict[str, float]]:
        scores = {}
        for name, outputs in outputs_by_model.items():
            # Gradient boosting is constant on a few rows, and a user's metric can be undefined for a constant.
            with suppress(SweepError):
                scores[name] = self.target_spec.compute_metrics(outputs, self.get_targets(split))
        return scores

    def write_model(self, config: TabularConfig, weights: Weights, directory: Path) -> None:
        settings = {
            "format_version": 2,  # Readers of version 1 reject the keys for clipping and letter case.
            "config": get_field_values(config),
            "target": self.data.target_name,
            **self.target_spec.to_settings(),
            "features": [asdict(feature) for feature in self.data.features],
            "decimals": self.data.decimals,
        }
        save_model(directory, "tabular", weights, settings)
