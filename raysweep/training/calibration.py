"""Temperature scaling (Guo et al., 2017). Dividing the logits by a positive number changes no predicted label."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import nn

MIN_EXAMPLE_COUNT = 20
MAX_LOGIT_COUNT = 2**20
"""A larger validation split is subsampled."""
MAX_TEMPERATURE = 100
MIN_LIKELIHOOD_RATIO_STATISTIC = 3.84
"""The 95th percentile of the chi-squared distribution with one degree of freedom."""


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the temperature with the lowest cross-entropy, or 1 unless that is significantly better than 1.

    `targets` are class indices or, for multi-label classification, 0 or 1 per logit.
    """
    if len(targets) < MIN_EXAMPLE_COUNT:
        return 1.0
    stride = math.ceil(logits.size / MAX_LOGIT_COUNT)
    logits, targets = logits[::stride].astype(np.float64), targets[::stride].astype(np.int64)
    if targets.ndim == 2:
        logits, targets = np.stack([np.zeros(logits.size), logits.ravel()], axis=1), targets.ravel()
    row_count, class_count = logits.shape

    def compute_loss(log_temperature: float, error_rate: float) -> float:
        losses = -log_softmax(logits / math.exp(log_temperature), axis=1)
        target_loss = losses[np.arange(row_count), targets].sum()
        return float((1 - error_rate) * target_loss + error_rate * (losses.sum() - target_loss) / (class_count - 1))

    # Platt's smoothed targets. Without them, the optimum for a split without errors is a temperature of 0.
    bound, error_rate = math.log(MAX_TEMPERATURE), 1 / (row_count + 2)
    optimum = minimize_scalar(compute_loss, bounds=(-bound, bound), args=(error_rate,), options={"xatol": 1e-3}).x
    is_significant = 2 * (compute_loss(0, 0) - compute_loss(optimum, 0)) > MIN_LIKELIHOOD_RATIO_STATISTIC
    return math.exp(optimum) if is_significant else 1.0


@torch.no_grad()
def scale_logits(model: nn.Module, class_count: int, factor: float) -> None:
    """Multiply the logits by `factor`, with the model's own `scale_outputs` or else in its last linear layer."""
    if callable(scale_outputs := getattr(model, "scale_outputs", None)):
        scale_outputs(factor)
        return
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == class_count]
    for layer in layers[-1:]:
        for parameter in layer.parameters():
            parameter.mul_(factor)
