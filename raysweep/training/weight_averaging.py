"""Weight averaging and BatchNorm recalibration for the intermediate evaluations of a trial.

At a high learning rate the weights are noisy, and BatchNorm's running statistics lag behind them. Both effects vanish
as the learning rate decays, so evaluating the raw weights would prune the learning rates with the best final scores.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_swa_multi_avg_fn

from raysweep.training.state import restore_layout

WINDOW_FRACTION = 0.2
"""The length of the averaging window, as a fraction of the steps trained so far."""
MAX_SNAPSHOTS = 8


def get_snapshot_steps(previous_evaluation_step: int, evaluation_step: int) -> range:
    """Return the steps after `previous_evaluation_step` whose weights are averaged at `evaluation_step`."""
    window = min(int(WINDOW_FRACTION * evaluation_step), evaluation_step - previous_evaluation_step)
    return range(evaluation_step, evaluation_step - window, -max(window // MAX_SNAPSHOTS, 1))[:MAX_SNAPSHOTS]


class WeightAverage:
    """The running mean of weight snapshots. Each evaluation resets it, so checkpoints at rungs do not contain it."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.means: list[Tensor] = []
        self.snapshot_count = 0

    @torch.no_grad()
    def add_snapshot(self) -> None:
        if self.snapshot_count:
            get_swa_multi_avg_fn()(self.means, self.parameters, self.snapshot_count)
        else:
            self.means = [parameter.clone() for parameter in self.parameters]
        self.snapshot_count += 1

    @contextmanager
    def apply_to_model(self) -> Iterator[None]:
        """Replace the model's weights with the average, if any. On exit, restore them and reset the average."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()
            self.means, self.snapshot_count = [], 0

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for index, mean in enumerate(self.means):
            self.means[index] = self.parameters[index].clone()
            self.parameters[index].copy_(mean)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means, "count": self.snapshot_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pairs = zip(self.parameters, state["means"], strict=False)
        self.means = [restore_layout(mean, parameter) for parameter, mean in pairs]
        self.snapshot_count = state["count"]


def find_trainable_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers that are configured to update their running statistics in training mode."""
    model.train()
    norms = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    return [layer for layer in norms if layer.training and layer.track_running_stats and layer.momentum != 0]


@torch.no_grad()
def refresh_batch_norm_statistics(model: nn.Module, batches: Iterable[tuple[Any, ...]]) -> None:
    """Set the running statistics of each trainable BatchNorm layer to their mean over `batches`.

    Unlike torch's `update_bn`, this does not reset them first, so a layer that `forward` freezes or skips is unchanged.
    """
    momenta = {layer: layer.momentum for layer in find_trainable_batch_norms(model)}
    model.eval()  # Dropout would increase the variance of the layers' inputs.
    for batch_count, inputs in enumerate(batches, 1):
        for layer in momenta:
            layer.train().momentum = 1 / batch_count
        model(*inputs)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
