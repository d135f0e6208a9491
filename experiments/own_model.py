"""Your own PyTorch model and dataset: raysweep run experiments/own_model.py"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from raysweep import Experiment, Splits, TorchTask, loguniform, ordered, uniform


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 1e-3
    batch_size: int = 64
    width: int = 128
    dropout: float = 0.0


def load_data() -> Splits:
    pixels, labels = load_digits(return_X_y=True)
    return Splits(train=TensorDataset(torch.tensor(pixels / 16), torch.tensor(labels)))


def build_model(config: Config) -> nn.Module:
    width = config.width
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(config.dropout), nn.Linear(width, 10))


experiment = Experiment(
    task=TorchTask(data=load_data, model=build_model),
    space=Config(learning_rate=loguniform(1e-4, 0.1), width=ordered(32, 64, 128, 256), dropout=uniform(0.0, 0.5)),
    epochs=20,
)
