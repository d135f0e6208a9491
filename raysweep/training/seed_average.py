"""The mean of the weights of several completed trials: a uniform model soup (Wortsman et al., 2022)."""

from collections.abc import Iterable

import torch

from raysweep.models.serialization import Weights


def average_weights(models: Iterable[Weights]) -> Weights | None:
    """Return the mean of `models`, or None if their tensors differ in name or shape. It holds two at a time.

    Integer tensors, such as counters, are those of the first model.
    """
    mean: Weights = {}
    for count, weights in enumerate(models, 1):
        if count == 1:
            mean = dict(weights)
        elif weights.keys() != mean.keys() or any(weights[name].shape != mean[name].shape for name in mean):
            return None
        for name, tensor in weights.items():
            # Equal tensors are skipped, because the difference of an attention mask's infinities is NaN.
            if (tensor.is_floating_point() or tensor.is_complex()) and not torch.equal(tensor, mean[name]):
                mean[name] = mean[name] + (tensor - mean[name]) / count
    return mean
