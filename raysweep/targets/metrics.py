"""The built-in metrics of each problem type. Classifiers output logits; regressors output values."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import log_softmax
from sklearn import metrics

from raysweep.config.objective import ProblemType

Metric = Callable[[np.ndarray, np.ndarray], float]
"""Maps outputs and targets to a score."""


def _score_decisions(
    score_function: Callable[..., float], average: str, logits: np.ndarray, targets: np.ndarray
) -> float:
    decisions = logits.argmax(1) if targets.ndim == 1 else logits > 0
    return score_function(targets, decisions, average=average, zero_division=0)


def _compute_balanced_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    """Equals `balanced_accuracy_score`, without its warning about predicted classes that `labels` lacks."""
    return metrics.recall_score(labels, logits.argmax(1), labels=np.unique(labels), average="macro")


def _compute_matthews_corrcoef(logits: np.ndarray, labels: np.ndarray) -> float:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A single class scores 0.
        return metrics.matthews_corrcoef(labels, logits.argmax(1))


def _score_rankings(score_function: Callable[..., float], logits: np.ndarray, targets: np.ndarray) -> float:
    """Average one-vs-rest scores over the classes that have both positive and negative examples. 0.5 if none has."""
    scores, indicators = logits.astype(np.float64), targets > 0
    if targets.ndim == 1:
        indicators = targets[:, None] == np.arange(logits.shape[1])
        if logits.shape[1] == 2:
            scores, indicators = np.diff(scores), indicators[:, 1:]
        else:
            scores = log_softmax(scores, axis=1)
    columns = np.flatnonzero(indicators.any(0) & ~indicators.all(0))
    return float(np.mean([score_function(indicators[:, column], scores[:, column]) for column in columns] or [0.5]))


def _compute_cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float(-log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean())


def _compute_binary_cross_entropy(logits: np.ndarray, indicators: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(indicators > 0, -logits, logits).astype(np.float64)).mean())


def _compute_residuals(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return values.reshape(targets.shape).astype(np.float64) - targets


def _compute_mean_squared_error(values: np.ndarray, targets: np.ndarray) -> float:
    return float(np.square(_compute_residuals(values, targets)).mean())


def _compute_r2(values: np.ndarray, targets: np.ndarray) -> float:
    return metrics.r2_score(targets, values.reshape(targets.shape)) if len(targets) > 1 else 0.0


_SHARED_CLASS_METRICS: dict[str, Metric] = {
    "precision": partial(_score_decisions, metrics.precision_score, "weighted"),
    "recall": partial(_score_decisions, metrics.recall_score, "weighted"),
    "f1": partial(_score_decisions, metrics.f1_score, "weighted"),
    "macro_f1": partial(_score_decisions, metrics.f1_score, "macro"),
    "roc_auc": partial(_score_rankings, metrics.roc_auc_score),
    "average_precision": partial(_score_rankings, metrics.average_precision_score),
}
METRICS: dict[ProblemType, dict[str, Metric]] = {
    "classification": {
        "accuracy": lambda logits, labels: (logits.argmax(1) == labels).mean(),
        "balanced_accuracy": _compute_balanced_accuracy,
        "loss": _compute_cross_entropy,
        "matthews_corrcoef": _compute_matthews_corrcoef,
        **_SHARED_CLASS_METRICS,
    },
    "multilabel": {
        "accuracy": lambda logits, indicators: ((logits > 0) == (indicators > 0)).all(1).mean(),
        "loss": _compute_binary_cross_entropy,
        "micro_f1": partial(_score_decisions, metrics.f1_score, "micro"),
        **_SHARED_CLASS_METRICS,
    },
    "regression": {
        "mse": _compute_mean_squared_error,
        "rmse": lambda values, targets: _compute_mean_squared_error(values, targets) ** 0.5,
        "mae": lambda values, targets: np.abs(_compute_residuals(values, targets)).mean(),
        "r2": _compute_r2,
    },
}
