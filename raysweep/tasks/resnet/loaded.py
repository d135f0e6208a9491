"""The ResNet task with its data loaded."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.data.cache import CachedArray
from raysweep.data.device_cache import copy_to_device
from raysweep.data.images.dataset import ImageData
from raysweep.models.resnet import ResNet
from raysweep.models.serialization import Weights, save_model
from raysweep.tasks.image_classification import ImageClassificationTask
from raysweep.tasks.resnet import ResNetConfig, ResNetTask
from raysweep.training.module import TrainingConfig
from raysweep.training.optimizers import make_optimizer

MAX_NORMALIZATION_IMAGES = 2000
"""The maximum number of training images from which the channel statistics are computed."""
MAX_LOSS_FACTOR = 10
"""A trial has diverged if its loss exceeds that of uniform predictions by this factor."""
MAX_REGRESSION_LOSS = 1e4
"""In units of the target's variance. An outlier in a small batch can exceed a lower limit."""


def _reflect_indices(indices: Tensor, size: int) -> Tensor:
    return size - 1 - (size - 1 - indices.abs()).abs()


def shift_and_flip(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Pad, crop and flip a batch of [batch, height, width, 3] images with one gather.

    It uses reflection padding. Zero padding adds borders that no held-out image has, which slows early training.
    """
    batch_size, height, width, _ = pixels.shape
    top, left = torch.randint(-shift, shift + 1, (2, batch_size, 1))
    rows = _reflect_indices(top + torch.arange(height), height)
    columns = _reflect_indices(left + torch.arange(width), width)
    if flip:
        columns = torch.where(torch.rand(batch_size, 1) < 0.5, columns.flip(1), columns)
    flat_rows = copy_to_device(torch.arange(batch_size)[:, None] * height + rows, pixels.device)
    indices = flat_rows[:, :, None] * width + copy_to_device(columns, pixels.device)[:, None]
    return pixels.reshape(-1, 3).index_select(0, indices.flatten()).view(pixels.shape)


class LoadedResNetTask(ImageClassificationTask[ResNetConfig]):
    def __init__(self, task: ResNetTask, images: ImageData) -> None:
        super().__init__(images, task.precision)
        self.task = task
        self.model_name = f"ResNet-{task.depth}"
        train_rows = images.splits["train"]
        stride = math.ceil(len(train_rows) / MAX_NORMALIZATION_IMAGES)
        sample = images.pixels.open_memmap()[train_rows[::stride]].reshape(-1, 3)
        self.mean, self.std = sample.mean(0), np.maximum(sample.std(0), 1)

    def describe_training(self, config: ResNetConfig) -> str:
        return f"Training {self.model_name} from scratch at {self.task.image_size} pixels."

    def get_cached_arrays(self, config: ResNetConfig) -> list[CachedArray]:
        return [self.images.pixels]

    def get_training_config(self, config: ResNetConfig) -> TrainingConfig:
        if self.target_spec.is_regression:
            # Unlike that of cross-entropy, the gradient of the squared error is unbounded.
            return TrainingConfig(batch_size=config.batch_size, max_loss=MAX_REGRESSION_LOSS, max_grad_norm=1.0)
        # With BatchNorm a diverged loss stays finite, so a check for NaN alone would not stop the trial.
        max_loss = MAX_LOSS_FACTOR * math.log(max(len(self.summary.classes), 10))
        return TrainingConfig(batch_size=config.batch_size, max_loss=max_loss)

    def build_model(self, config: ResNetConfig) -> nn.Module:
        model = ResNet(depth=self.task.depth, class_count=self.target_spec.output_width)
        model.mean.copy_(torch.from_numpy(self.mean))
        model.spread.copy_(torch.from_numpy(self.std))
        return model

    def build_optimizer(self, model: nn.Module, config: ResNetConfig) -> torch.optim.Optimizer:
        return make_optimizer(
            config.optimizer,
            model,
            learning_rate=config.learning_rate,
            weight_decay=config.weight_decay,
            momentum=config.momentum,
        )

    def get_batch(
        self, config: ResNetConfig, split: str, indices: np.ndarray, device: torch.device
    ) -> tuple[tuple[Tensor], Tensor]:
        rows = self.images.splits[split][indices]
        pixels = self.load_pixels(rows, device)
        if split == "train":
            pixels = shift_and_flip(pixels, self.task.shift, self.task.flip)
        return (pixels,), self.load_labels(rows, device)

    def write_model(self, config: ResNetConfig, weights: Weights, directory: Path) -> None:
        settings = {"depth": self.task.depth, "image_size": self.task.image_size}
        model = self.build_model(config)
        model.load_state_dict(weights)
        self.fold_target_scale(model)
        save_model(directory, "resnet", model.state_dict(), settings | self.get_model_settings())
