"""A checkpoint's image processor, split into resizing, whose uint8 output is cached, and normalization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from raysweep.config.errors import SweepError
from raysweep.data.cache import compute_digest
from raysweep.data.device_cache import copy_to_device
from raysweep.data.images.decode import Resize
from raysweep.models.backbones.loading import load_pretrained


@dataclass(frozen=True)
class Preprocessing:
    processor: Any

    def make_resize(self) -> Resize:
        shapes = {self.resize_image(Image.new("RGB", size)).shape for size in ((96, 64), (64, 96))}
        if len(shapes) > 1:
            raise SweepError(
                "The checkpoint's image processor preserves the aspect ratio. Only a fixed output size is supported."
            )
        height, width, _ = shapes.pop()
        key = compute_digest(self.processor.to_json_string())
        return Resize(key=key, height=height, width=width, apply=self.resize_image)

    @property
    def changes_aspect_ratio(self) -> bool:
        """Whether images are stretched to the input size instead of being cropped."""
        return bool(self.processor.size.get("height"))

    def resize_image(self, image: Image.Image) -> np.ndarray:
        """Return uint8 pixels of shape [height, width, 3]."""
        options = {"include_top": False} if hasattr(self.processor, "include_top") else {}
        batch = self.processor(images=image, do_rescale=False, do_normalize=False, return_tensors="pt", **options)
        pixels: np.ndarray = batch["pixel_values"][0].permute(1, 2, 0).to(torch.uint8).numpy()
        return pixels

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert [batch, 3, height, width] values in 0..255 to the model's input."""
        processor, values = self.processor, pixels.float()
        if processor.do_rescale:
            values = values * processor.rescale_factor
            if getattr(processor, "rescale_offset", False):
                values = values - 1
        if processor.do_normalize:
            values = _standardize(values, processor.image_mean, processor.image_std)
        if getattr(processor, "include_top", False):  # EfficientNet's processor divides a second time.
            values = _standardize(values, 0.0, processor.image_std)
        return values


@dataclass(frozen=True)
class TimmPreprocessing(Preprocessing):
    """timm's processor applies a sequence of torchvision transforms, which ends with the normalization."""

    @property
    def changes_aspect_ratio(self) -> bool:
        return bool(self.processor.data_config["crop_mode"] == "squash")

    def resize_image(self, image: Image.Image) -> np.ndarray:
        *resize_transforms, _convert_to_tensor, _normalize = self.processor.val_transforms.transforms
        for transform in resize_transforms:
            image = transform(image)
        return np.array(image)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        data_config = self.processor.data_config
        return _standardize(pixels.float() / 255, data_config["mean"], data_config["std"])


def load_preprocessing(checkpoint: str, image_size: int | None) -> Preprocessing:
    """Load the checkpoint's image processor, with its output scaled to `image_size` unless that is None."""
    return make_preprocessing(load_pretrained(transformers.AutoImageProcessor, checkpoint), image_size)


def make_preprocessing(processor: Any, image_size: int | None) -> Preprocessing:
    if hasattr(processor, "data_config"):
        if image_size is not None:
            data_config = processor.data_config | {"input_size": (3, image_size, image_size)}
            processor = type(processor)(data_config, processor.architecture)
        return TimmPreprocessing(processor)
    if hasattr(processor, "max_num_patches"):
        processor = _make_square_processor(processor)
    processor.do_convert_rgb = True
    if image_size is not None:
        settings = processor.to_dict()
        output_key = "crop_size" if settings.get("do_center_crop") else "size"
        scale = image_size / max(dict(settings[output_key]).values())
        for key in {"size", output_key}:
            settings[key] = {side: round(length * scale) for side, length in dict(settings[key]).items()}
        processor = type(processor).from_dict(settings)
    return Preprocessing(processor)


def _make_square_processor(naflex_processor: Any) -> Any:
    """Return a processor that resizes every image as SigLIP 2's NaFlex processor resizes a square one."""
    side = math.isqrt(naflex_processor.max_num_patches) * naflex_processor.patch_size
    names = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
    settings = {name: getattr(naflex_processor, name) for name in names}
    return transformers.SiglipImageProcessor(size={"height": side, "width": side}, **settings)


def _standardize(values: Tensor, mean: Sequence[float] | float, std: Sequence[float] | float) -> Tensor:
    means, stds = (copy_to_device(torch.tensor(statistic), values.device).view(-1, 1, 1) for statistic in (mean, std))
    return (values - means) / stds
