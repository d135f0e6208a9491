"""`TargetSpec`: everything about a task that depends on the problem type."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, logit, softmax

from raysweep.config.errors import SweepError, describe_exception
from raysweep.config.objective import MetricFunction, ProblemType, get_function_metric_name
from raysweep.config.task import REPORTED_METRICS
from raysweep.storage.data_summary import DataSummary

if TYPE_CHECKING:
    from torch import Tensor, device, nn

    from raysweep.targets.metrics import Metric

IMBALANCE_RATIO = 4
"""Classes are strongly imbalanced if one has this many times the training examples of another."""


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    """The problem type and its classes, with the statistics of the training targets.

    | Problem type   | Encoded targets          | Model outputs                     |
    |----------------|--------------------------|-----------------------------------|
    | classification | int64 [n], class indices | logits [n, classes]               |
    | multilabel     | 0 or 1 [n, classes]      | logits [n, classes]               |
    | regression     | floats [n]               | values [n], in the target's units |
    """

    problem_type: ProblemType
    classes: tuple[str, ...] = ()
    frequencies: tuple[float, ...] = ()
    """The fraction of the training examples that have each class."""
    mean: float = 0.0
    scale: float = 1.0
    """The standard deviation of a regression target in train."""
    extra_metrics: tuple[str | MetricFunction, ...] = ()
    """The metrics that trials report in addition to those of the problem type."""

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> "TargetSpec":
        """Return the spec of an exported model. Its statistics are not stored, because the weights include them."""
        classes = tuple(settings.get("classes", ()))
        problem_type = settings.get("problem_type", "classification" if classes else "regression")
        return TargetSpec(problem_type=problem_type, classes=classes)

    def to_settings(self) -> dict[str, Any]:
        return {"problem_type": self.problem_type, "classes": list(self.classes)}

    @property
    def is_regression(self) -> bool:
        return self.problem_type == "regression"

    @property
    def output_width(self) -> int:
        return len(self.classes) or 1

    @property
    def output_names(self) -> list[str]:
        return list(self.classes) or ["value"]

    @property
    def transformers_problem_type(self) -> str:
        names = {"classification": "single_label_classification", "multilabel": "multi_label_classification"}
        return names.get(self.problem_type, "regression")

    @property
    def imbalance_ratio(self) -> float:
        """The largest ratio of two classes' frequencies or, for multi-label, of a label's absence to its presence."""
        if not (present := [frequency for frequency in self.frequencies if frequency > 0]):
            return 1.0
        return (max(present) if self.problem_type == "classification" else 1 - min(present)) / min(present)

    @property
    def is_imbalanced(self) -> bool:
        return self.imbalance_ratio >= IMBALANCE_RATIO - 1e-9

    def fit_statistics(self, train_targets: np.ndarray) -> "TargetSpec":
        """Return the spec with the class frequencies, or the mean and scale, of `train_targets`."""
        if self.is_regression:
            return replace(self, mean=float(train_targets.mean()), scale=float(train_targets.std()) or 1.0)
        return replace(self, frequencies=tuple((self.count_classes(train_targets) / len(train_targets)).tolist()))

    def count_classes(self, targets: np.ndarray) -> np.ndarray:
        if self.problem_type == "multilabel":
            return np.count_nonzero(targets, axis=0)
        return np.bincount(targets, minlength=len(self.classes))

    def get_strata(self, targets: np.ndarray, train_rows: np.ndarray) -> np.ndarray | None:
        """Return the `labels` for `split_dataset`. A multi-label example's stratum is its rarest label in train."""
        if self.problem_type != "multilabel":
            return None if self.is_regression else targets
        counts = np.where(targets > 0, self.count_classes(targets[train_rows]), np.inf)
        return np.where(targets.any(axis=1), counts.argmin(axis=1), len(self.classes))

    def update_summary(
        self, summary: DataSummary, targets: np.ndarray, splits: Mapping[str, np.ndarray]
    ) -> DataSummary:
        """Return `summary` with this problem type, and with the counts of classes instead of those of strata."""
        counted_splits = {} if self.is_regression else splits
        class_counts = {name: self.count_classes(targets[rows]).tolist() for name, rows in counted_splits.items()}
        return replace(summary, problem_type=self.problem_type, classes=list(self.classes), class_counts=class_counts)

    def compute_loss(
        self, outputs: "Tensor", targets: "Tensor", *, label_smoothing: float = 0.0, logit_adjustment: float = 0.0
    ) -> "Tensor":
        """Return the training loss. For regression it is the mean squared error, in units of `scale`.

        `logit_adjustment` adds that multiple of the log prior to the logits (Menon et al., 2021). The model then
        doesn't learn that part of the prior, so its unmodified outputs favor rare classes.
        """
        from torch.nn import functional  # Deferred: the data readers import this module.

        if self.is_regression:
            return ((outputs.reshape(targets.shape) - targets) / self.scale).square().mean()
        if logit_adjustment:
            outputs = outputs + logit_adjustment * _get_log_prior(self.problem_type, self.frequencies, outputs.device)
        if self.problem_type == "classification":
            return functional.cross_entropy(outputs, targets, label_smoothing=label_smoothing)
        smoothed_targets = targets.float() * (1 - label_smoothing) + label_smoothing / 2
        return functional.binary_cross_entropy_with_logits(outputs.float(), smoothed_targets)

    def adjust_logits(self, logits: np.ndarray, logit_adjustment: float) -> np.ndarray:
        """Apply `logit_adjustment` to the outputs, or the bias, of a model that was fitted without it."""
        if not logit_adjustment or self.is_regression:
            return logits
        return np.asarray(logits - logit_adjustment * _compute_log_prior(self.problem_type, self.frequencies))

    def fold_scale(self, head: "nn.Linear") -> None:
        """Change `head` in place from predicting standardized values to predicting the target's units."""
        head.weight.data.mul_(self.scale)
        head.bias.data.mul_(self.scale).add_(self.mean)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.astype(np.float64)
        return np.asarray(expit(logits) if self.problem_type == "multilabel" else softmax(logits, axis=1))

    def predict_targets(self, outputs: np.ndarray) -> np.ndarray:
        """Return the predictions in the form of encoded targets. A label is present above a probability of 0.5."""
        if self.is_regression:
            return outputs
        return outputs > 0 if self.problem_type == "multilabel" else np.asarray(outputs.argmax(1))

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The metrics that trials report."""
        extra_names = (get_function_metric_name(item) if callable(item) else item for item in self.extra_metrics)
        return tuple(dict.fromkeys([*REPORTED_METRICS[self.problem_type], *extra_names]))

    def add_metric(self, metric: str | MetricFunction) -> "TargetSpec":
        """Return the spec with `metric` among those that trials report."""
        if isinstance(metric, str):
            self.get_metric(metric)
        return replace(self, extra_metrics=(*self.extra_metrics, metric))

    def get_metric(self, name: str) -> "Metric":
        from raysweep.targets.metrics import METRICS  # Deferred: scikit-learn takes a second to import.

        for function in self.extra_metrics:
            if callable(function) and get_function_metric_name(function) == name:
                return partial(self._call_metric_function, function)
        if (metric := METRICS[self.problem_type].get(name)) is None:
            raise SweepError(
                f"The metric {name!r} doesn't apply to problem_type={self.problem_type}. Choose "
                f"from: {', '.join(METRICS[self.problem_type])}."
            )
        is_binary = self.problem_type == "classification" and len(self.frequencies) == 2
        if name == "average_precision" and is_binary and self.is_imbalanced and self.frequencies[0] < 0.5:
            return lambda logits, labels: metric(logits[:, ::-1], 1 - labels)  # The rare class is the positive one.
        return metric

    def compute_metrics(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return {name: float(self.get_metric(name)(outputs, targets)) for name in self.metric_names}

    def _call_metric_function(self, function: MetricFunction, outputs: np.ndarray, targets: np.ndarray) -> float:
        predictions = (
            outputs.reshape(targets.shape).copy() if self.is_regression else self.compute_probabilities(outputs)
        )
        name = get_function_metric_name(function)
        try:
            score = function(targets.copy(), predictions)
        except Exception as error:
            raise SweepError(
                f"The metric function {name!r} is called as f(targets, outputs), with arrays of shapes {targets.shape} "
                f"and {predictions.shape}, and raised {describe_exception(error)}"
            ) from error
        with suppress(TypeError, ValueError):
            if math.isfinite(score):
                return float(score)
        raise SweepError(f"The metric function {name!r} must return a finite number, not {score!r:.60}.")


def compute_constant_logits(problem_type: ProblemType, frequencies: np.ndarray) -> np.ndarray:
    """Return finite logits whose probabilities are `frequencies`."""
    frequencies = np.clip(frequencies, 1e-12, 1 - 1e-12)
    return np.asarray(logit(frequencies) if problem_type == "multilabel" else np.log(frequencies))


def _compute_log_prior(problem_type: ProblemType, frequencies: tuple[float, ...]) -> np.ndarray:
    # An infinite offset would remove the gradient of a class that train lacks, whose logit could then be the largest.
    is_variable = [0 < frequency < 1 for frequency in frequencies]
    # Positive log odds would raise a frequent label's threshold above 0.5, where F1 never has its optimum.
    return np.where(is_variable, compute_constant_logits(problem_type, np.array(frequencies)).clip(max=0), 0)


@cache
def _get_log_prior(problem_type: ProblemType, frequencies: tuple[float, ...], target_device: "device") -> "Tensor":
    import torch

    return torch.tensor(_compute_log_prior(problem_type, frequencies), dtype=torch.float32, device=target_device)
