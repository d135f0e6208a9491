"""Loading a pretrained checkpoint for training, and verifying its adapter with one forward pass."""

import copy
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.device_cache import CPU
from raysweep.models.backbones.adapters.timm_wrapper import resize_timm_model
from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.conversion import ENCODER_CLASS_NAMES, compute_pooled_output, convert_encoder
from raysweep.models.backbones.loading import load_model, load_pretrained
from raysweep.models.backbones.preprocessing import make_preprocessing
from raysweep.models.backbones.registry import TRAINING_BACKBONES, make_backbone
from raysweep.models.serialization import Weights

MAX_RELATIVE_ERROR = 0.01
"""Rounding the trunk's output to float16 causes about a tenth of this."""


def load_pretrained_backbone(checkpoint: str, image_size: int | None) -> tuple[Backbone, Weights]:
    """Return the adapter and its weights, or raise `SweepError` if they don't reproduce the checkpoint's output."""
    config = load_pretrained(transformers.AutoConfig, checkpoint)
    processor = load_pretrained(transformers.AutoImageProcessor, checkpoint)
    try:
        model = _load_source_model(checkpoint, config)
        with torch.no_grad():
            return _adapt_model(model, processor, image_size)
    except SweepError:
        raise
    except Exception as error:  # Each architecture and processor fails in its own way on input it doesn't support.
        size_text = "" if image_size is None else f" with image_size={image_size}"
        reason = get_first_line(error).rstrip(".")
        raise SweepError(
            f"Can't use the checkpoint {checkpoint!r} ({config.model_type}){size_text}: {reason}."
        ) from error


def _load_source_model(checkpoint: str, config: Any) -> Any:
    if class_name := ENCODER_CLASS_NAMES.get(config.model_type):
        return load_model(getattr(transformers, class_name), checkpoint)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ValueError("transformers has no image classifier for this architecture")
    adapter = TRAINING_BACKBONES.get(config.model_type, Backbone)
    model_class = getattr(transformers, adapter.model_class_name or "AutoModelForImageClassification")
    options = {} if config.num_labels else {"num_labels": 2}  # Without labels, the classifier would be the identity.
    return load_model(model_class, checkpoint, **options)


def _adapt_model(model: Any, processor: Any, image_size: int | None) -> tuple[Backbone, Weights]:
    preprocessing = make_preprocessing(copy.deepcopy(processor), image_size)
    resize = preprocessing.make_resize()
    patch_size = getattr(model.config, "patch_size", None)
    if isinstance(patch_size, int) and min(resize.height, resize.width) < patch_size:
        raise SweepError(f"image_size must be at least the checkpoint's patch size, {patch_size}.")
    # NaFlex's own processor preserves the aspect ratio, so it agrees with a fixed size only on a square image.
    is_naflex = hasattr(processor, "max_num_patches")
    image = _make_test_image(resize.width if is_naflex else 3 * resize.width // 2, resize.height)
    pixel_values = preprocessing.processor(images=image, return_tensors="pt")["pixel_values"]
    inputs = preprocessing.normalize_pixels(torch.from_numpy(resize.apply(image)).permute(2, 0, 1)[None])
    _require_close(inputs, pixel_values, "pixel values")

    expected = None
    if model.config.model_type in ENCODER_CLASS_NAMES:
        source_processor = processor if is_naflex else preprocessing.processor
        expected = compute_pooled_output(model, source_processor, image, resize.height, resize.width)
        model = convert_encoder(model, resize.height, resize.width)
    elif model.config.model_type == "timm_wrapper":
        resize_timm_model(model, resize.height, resize.width)
    backbone = make_backbone(model, preprocessing, TRAINING_BACKBONES)
    if expected is None:
        expected = backbone.compute_reference_features(model, pixel_values)
    weights = backbone.adapt_weights(model, resize.height, resize.width)
    _require_close(_compute_features(backbone, weights, inputs), expected, "features")
    return backbone, weights


def _make_test_image(width: int, height: int) -> Image.Image:
    colors = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize((width, height))


def _compute_features(backbone: Backbone, weights: Weights, inputs: Tensor) -> Tensor:
    """Run the code path of a trial: the trunk, and then the trainable layers."""
    model, depth = backbone.build_model(weights), backbone.count_frozen_blocks(1)
    if depth:
        (inputs,) = backbone.build_trunk(model, CPU, None)(inputs, [depth])
    return backbone.build_trainable_model(model, frozen_blocks=depth, keep_tokens=None).eval().compute_features(inputs)


def _require_close(actual: Tensor, expected: Tensor, description: str) -> None:
    if not expected.isfinite().all():
        raise ValueError(f"its {description} are not finite")
    if actual.shape != expected.shape or not (actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():
        raise ValueError(f"raysweep computes different {description} than transformers does")
