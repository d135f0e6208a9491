"""Optimizers by name, and the learning-rate schedule."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from raysweep.training.eager_optimizer import make_eager_class
from raysweep.training.low_rank import LowRankAdamW


def make_optimizer(
    name: str, model: nn.Module, *, learning_rate: float, weight_decay: float, momentum: float = 0.9
) -> torch.optim.Optimizer:
    """`weight_decay` excludes biases and normalization weights. Only AdamW decouples it from the gradient."""
    factories: dict[str, Any] = {
        "adamw": partial(make_eager_class(torch.optim.AdamW), fused=True),
        "low_rank_adamw": LowRankAdamW,
        "adam": partial(make_eager_class(torch.optim.Adam), fused=True),
        "momentum": partial(make_eager_class(torch.optim.SGD), momentum=momentum, fused=True),
        "rmsprop": partial(make_eager_class(torch.optim.RMSprop), alpha=0.9, momentum=momentum, foreach=True),
        "adadelta": partial(make_eager_class(torch.optim.Adadelta), foreach=True),
        "adagrad": partial(make_eager_class(torch.optim.Adagrad), foreach=True),
        "adamax": partial(make_eager_class(torch.optim.Adamax), foreach=True),
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer: torch.optim.Optimizer = factories[name](groups, lr=learning_rate)
    return optimizer


def get_learning_rate_factor(step: int, total_steps: int, warmup: float) -> float:
    """Linear warm-up over the fraction `warmup` of `total_steps`, then linear decay to zero."""
    warmup_steps = min(math.ceil(warmup * total_steps), total_steps - 1)
    return step / warmup_steps if step < warmup_steps else (total_steps - step) / (total_steps - warmup_steps)
