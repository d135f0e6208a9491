"""Random images and checkpoints, so that the checks download nothing."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from raysweep.models.backbones.loading import silence_transformers

CLASS_COUNT = 3
HELD_OUT_IMAGE_COUNT = 12


def write_images(directory: Path, *, train_count: int, image_size: int) -> str:
    """Write smooth random images as SPLIT/CLASS/INDEX.jpg. Each class is brighter in one channel."""
    generator = np.random.default_rng(0)
    for split, count in {"train": train_count, "validation": HELD_OUT_IMAGE_COUNT}.items():
        for index in range(count):
            label = index % CLASS_COUNT
            pixels = generator.integers(0, 200, (16, 16, 3), dtype=np.uint8)
            pixels[..., label] += 50
            path = directory / split / str(label) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((image_size, image_size)).save(path)
    return str(directory)


def write_checkpoint(directory: Path, model_config: Any, *, image_size: int) -> str:
    torch.manual_seed(0)
    with silence_transformers():
        transformers.AutoModel.from_config(model_config).save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": image_size, "width": image_size}).save_pretrained(directory)
    return str(directory)
