"""A sweep with trials of negligible cost, for scripts/faults.py and scripts/bench/scale.py."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray import tune
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from raysweep import Experiment, Refine, Splits, TorchTask, loguniform, uniform


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 1e-3
    dropout: float = 0.0
    batch_size: int = 32


def load_data() -> Splits:
    points = torch.randn(192, 4)
    labels = (points[:, 0] * points[:, 1] > 0).long()
    train, validation, test = map(TensorDataset, points.split(64), labels.split(64))
    return Splits(train=train, validation=validation, test=test)


def build_model(config: Config) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(config.dropout), nn.Linear(16, 2))


def compute_loss(outputs: Tensor, targets: Tensor, config: Config) -> Tensor:
    time.sleep(float(os.environ.get("TINY_STEP_SECONDS", 0)))  # Lets a fault occur during a trial.
    if torch.is_grad_enabled() and (hang_file := os.environ.get("TINY_HANG_FILE")):
        with suppress(FileNotFoundError):
            Path(hang_file).unlink()  # Only one trial succeeds in deleting it.
            time.sleep(3600)
    return functional.cross_entropy(outputs, targets)


class TrialStartLogger(tune.Callback):
    """Logs each start of a trial on a worker, independently of raysweep's records."""

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if path := os.environ.get("TINY_START_LOG"):
            with Path(path).open("a") as file:
                print(trial.config["raysweep"]["trial"], file=file)


experiment = Experiment(
    task=TorchTask(data=load_data, model=build_model, loss=compute_loss, precision="float32"),
    space=Config(learning_rate=loguniform(1e-3, 0.3), dropout=uniform(0.0, 0.5)),
    metric="loss",
    trials=12,
    epochs=9,
    refine=Refine(trials=5, epochs=12),
    seeds=2,
    callbacks=[TrialStartLogger()],
)
