"""A small instance of each built-in task, with each backbone family and optimizer kind."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from gpu_checks.synthetic_data import write_checkpoint, write_images
from raysweep import ResNetConfig, ResNetTask, Splits, TabularConfig, TabularTask, TorchTask, ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.config.task import Task
from raysweep.training.trainer import Trainer
from raysweep.training.workers import InProcessWorkers

EPOCH_COUNT = 2
IMAGE_SIZE = 32
TRAIN_IMAGE_COUNT = 44
"""At batch size 8, each epoch ends with a smaller batch."""


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    task: Task[Any]
    config: Any
    data: str | None = None
    has_dropout: bool = False
    """The CPU and the GPU draw different dropout masks from the same seed."""

    @cached_property
    def loaded_task(self) -> Any:
        return self.task.load(self.data, defaults=self.config, seed=0, progress=ignore_progress)

    def create_trainer(self, device: torch.device) -> Trainer[Any]:
        self.loaded_task.prepare_shared_data([self.config], InProcessWorkers(device), ignore_progress)
        objective = self.task.get_objective(None)
        return Trainer(self.loaded_task, self.config, objective=objective, epochs=EPOCH_COUNT, seed=0, device=device)

    def with_float32(self) -> "Case":
        changes: dict[str, Any] = {"precision": "float32"} if hasattr(self.task, "precision") else {}
        return replace(self, task=replace(self.task, **changes))


@dataclass(frozen=True, kw_only=True)
class PointConfig:
    learning_rate: float = 1e-2
    batch_size: int = 16


class HostRandomModel(nn.Linear):
    """A user's model whose forward pass depends on Python's random generator."""

    def __init__(self, config: PointConfig) -> None:
        super().__init__(2, 2)

    def forward(self, points: Tensor) -> Tensor:
        return super().forward(points * random.random() if self.training else points)


def create_point_splits() -> Splits:
    points = torch.randn(96, 2)
    train, validation = map(TensorDataset, points.split(64), (points[:, 0] > 0).long().split(64))
    return Splits(train=train, validation=validation)


def iter_cases(directory: Path) -> Iterator[Case]:
    images = write_images(directory / "images", train_count=TRAIN_IMAGE_COUNT, image_size=IMAGE_SIZE)
    yield from _iter_pretrained_cases(directory, images)
    for config in (
        ResNetConfig(optimizer="momentum", learning_rate=1e-2, batch_size=8),
        ResNetConfig(optimizer="rmsprop", learning_rate=1e-4, batch_size=8),
    ):
        yield Case(name=f"ResNet-8, {config.optimizer}", task=ResNetTask(depth=8), config=config, data=images)
    table = Case(name="Table", task=TabularTask(), config=TabularConfig(dropout=0.0), data="sklearn:diabetes")
    yield table
    yield replace(table, name="Table, dropout", config=TabularConfig(optimizer="adagrad"), has_dropout=True)
    yield Case(name="TorchTask", task=TorchTask(data=create_point_splits, model=HostRandomModel), config=PointConfig())


def _iter_pretrained_cases(directory: Path, images: str) -> Iterator[Case]:
    def create_case(name: str, model_config: Any, **settings: Any) -> Case:
        return Case(
            name=name,
            task=ViTTask(checkpoint=write_checkpoint(directory / name, model_config, image_size=IMAGE_SIZE)),
            config=ViTConfig(learning_rate=1e-3, weight_decay=0.1, **settings),
            data=images,
            has_dropout=getattr(model_config, "hidden_dropout_prob", 0) > 0,
        )

    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
    sizes["image_size"] = IMAGE_SIZE
    vit = transformers.ViTConfig(**sizes)
    vit_with_dropout = transformers.ViTConfig(**sizes, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    vit.intermediate_size = vit_with_dropout.intermediate_size = 128
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2])
    yield create_case("ViT, one block", vit)
    yield create_case("ViT, all blocks", vit, trainable_blocks="all")
    yield create_case("ViT, all blocks, half of the tokens", vit, trainable_blocks="all", keep_tokens=0.5)
    yield create_case("ViT, two blocks, dropout", vit_with_dropout, trainable_blocks=2)
    yield create_case("DINOv2, all blocks", transformers.Dinov2Config(**sizes), trainable_blocks="all")
    yield create_case("Pretrained ResNet, two blocks", resnet, trainable_blocks=2)
