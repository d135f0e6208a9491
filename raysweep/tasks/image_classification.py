"""The base class of the image tasks."""

import copy
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.config.task import Precision
from raysweep.data.device_cache import copy_to_device, load_rows
from raysweep.data.images.dataset import ImageData
from raysweep.data.merged_splits import merge_splits
from raysweep.tasks.trainable import TrainableTask

C = TypeVar("C")


class ImageClassificationTask(TrainableTask[C]):
    def __init__(self, images: ImageData, precision: Precision) -> None:
        self.images, self.precision = images, precision
        self.summary, self.target_spec = images.summary, images.target_spec
        self.mixed_precision_devices = ("cpu", "cuda") if precision == "mixed" else ()

    def get_targets(self, split: str) -> np.ndarray:
        return self.images.labels[self.images.splits[split]]

    def merge_splits(self) -> Self:
        task = copy.copy(self)
        splits, task.summary = merge_splits(self.images.splits, self.summary)
        task.images = replace(self.images, splits=splits, summary=task.summary)
        return task

    def load_labels(self, rows: np.ndarray, device: torch.device) -> Tensor:
        return copy_to_device(self.images.labels[rows], device)

    def load_pixels(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return uint8 images of shape [batch, height, width, 3]."""
        return load_rows(self.images.pixels, rows, device)

    def reshape_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A regression model is trained to predict standardized values. Convert them to the target's units."""
        spec = self.target_spec
        return spec.mean + spec.scale * outputs[:, 0].double() if spec.is_regression else outputs

    def fold_target_scale(self, model: nn.Module) -> None:
        """Change a regression model in place to predict the target's units, as an exported model does."""
        if self.target_spec.is_regression:
            *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == 1)
            self.target_spec.fold_scale(head)

    def get_model_settings(self) -> dict[str, Any]:
        """Return the settings that every exported image model has."""
        spec = self.target_spec
        # 16 bits would round a predicted value to two or three digits.
        settings = spec.to_settings() | {"precision": "float32" if spec.is_regression else self.precision}
        if spec.problem_type != "classification":
            settings["format_version"] = 2  # A reader of format 1 would apply a softmax.
        if self.images.intensity_range:
            # A reader of format 1 would ignore the range and predict from different pixels.
            settings |= {"format_version": 2, "intensity_range": self.images.intensity_range}
        return settings

    def get_example(self, split: str, index: int) -> tuple[str, np.ndarray]:
        row = self.images.splits[split][index]
        return self.images.names[row], self.images.pixels.open_memmap()[row]
