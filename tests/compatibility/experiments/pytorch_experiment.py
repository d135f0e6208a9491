"""A TorchTask sweep with a refine stage, so that its confirmation has every kind of candidate."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from raysweep import Experiment, Splits, TorchTask, loguniform, ordered


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 1e-3
    batch_size: int = 16
    width: int = 8


def read_dataset(path: str) -> TensorDataset:
    table = pd.read_csv(path)
    features = torch.tensor(table[["width", "height"]].to_numpy(), dtype=torch.float32)
    return TensorDataset(features, torch.tensor((table["price"] > table["price"].median()).to_numpy()).long())


def load_splits(path: str) -> Splits:
    return Splits(train=read_dataset(path), classes=["cheap", "expensive"])


def build_model(config: Config) -> nn.Module:
    width = config.width
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 2))


def compute_logits(model_directory: Path, path: str) -> pd.DataFrame:
    """Load an export as docs/own-task.md describes, since `raysweep.predict` does not support a TorchTask."""
    settings = json.loads((model_directory / "raysweep.json").read_text())
    model = build_model(Config(**settings["config"])).eval()
    model.load_state_dict(load_file(model_directory / "model.safetensors"))
    with torch.no_grad():
        return pd.DataFrame(model(read_dataset(path).tensors[0]).tolist(), columns=settings["classes"])


experiment = Experiment(
    name="pytorch",
    task=TorchTask(data=load_splits, model=build_model, precision="float32"),
    space=Config(learning_rate=loguniform(3e-3, 0.1), width=ordered(4, 8, 16)),
)
