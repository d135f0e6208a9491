"""The interface through which the trainer gets a task's model, optimizer, batches and loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.storage.data_summary import DataSummary
from raysweep.targets.spec import TargetSpec

C = TypeVar("C")


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    batch_size: int
    warmup: float = 0.1
    """The fraction of all steps over which the learning rate increases."""
    max_grad_norm: float | None = None
    max_loss: float = math.inf
    """A training loss above this value counts as divergence, like NaN."""


class TrainingModule(ABC, Generic[C]):
    summary: DataSummary
    target_spec: TargetSpec
    default_logit_adjustment = 0.0
    """The adjustment for a configuration whose `logit_adjustment` is absent or None."""
    mixed_precision_devices: tuple[str, ...] = ("cuda",)
    """The device types on which this model uses 16-bit arithmetic."""
    evaluation_batch_size = 256

    @abstractmethod
    def get_training_config(self, config: C) -> TrainingConfig: ...

    @abstractmethod
    def build_model(self, config: C) -> nn.Module:
        """Return a new model. Checkpoints hold its `state_dict`, so it should not contain frozen layers."""

    @abstractmethod
    def build_optimizer(self, model: nn.Module, config: C) -> torch.optim.Optimizer: ...

    @abstractmethod
    def get_batch(
        self, config: C, split: str, indices: np.ndarray, device: torch.device
    ) -> tuple[tuple[Any, ...], Tensor]:
        """Return the model's arguments and the targets for the examples at `indices` within `split`."""

    def reshape_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a batch's `outputs` in the form that `TargetSpec` describes, with one row per target."""
        return outputs

    def compute_loss(self, config: C, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self.reshape_outputs(outputs, targets)
        return self.target_spec.compute_loss(outputs, targets, logit_adjustment=self.get_logit_adjustment(config))

    def get_logit_adjustment(self, config: C) -> float:
        adjustment = getattr(config, "logit_adjustment", None)
        return self.default_logit_adjustment if adjustment is None else float(adjustment)

    def fit_temperature(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """Return the divisor of the exported model's logits, given the outputs on the validation split."""
        return 1.0

    def make_profiling_copy(self, config: C) -> "TrainingModule[C]":
        """Return a module that trains `config` at its real speed before the shared data is prepared."""
        return self
