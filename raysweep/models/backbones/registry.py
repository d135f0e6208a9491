"""The supported architectures, and the selection of an adapter for a model."""

from typing import Any

import transformers

from raysweep.models.backbones.adapters.convnext import ConvNextBackbone
from raysweep.models.backbones.adapters.dinov2 import Dinov2Backbone, Dinov2ClassTokenBackbone
from raysweep.models.backbones.adapters.generic import GenericBackbone
from raysweep.models.backbones.adapters.resnet import ResNetBackbone
from raysweep.models.backbones.adapters.swin import SwinBackbone
from raysweep.models.backbones.adapters.timm_sequential import TimmSequentialBackbone
from raysweep.models.backbones.adapters.vit import DeiTBackbone, ViTBackbone
from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.loading import load_model
from raysweep.models.backbones.preprocessing import Preprocessing

Adapters = dict[str, type[Backbone]]
"""Adapters by the `model_type` in config.json. Any other type, except timm's, uses `GenericBackbone`."""

FORMAT_1_BACKBONES: Adapters = {"vit": ViTBackbone, "dinov2": Dinov2Backbone, "resnet": ResNetBackbone}
"""The adapters with which runs of format 1 were trained, and with which they are resumed and extended."""

BACKBONES: Adapters = {
    "vit": ViTBackbone,
    "deit": DeiTBackbone,
    "dinov2": Dinov2Backbone,
    "dinov2_with_registers": Dinov2Backbone,
    "convnext": ConvNextBackbone,
    "convnextv2": ConvNextBackbone,
    "swin": SwinBackbone,
    "resnet": ResNetBackbone,
}
"""These are exact for any classifier weights."""

TRAINING_BACKBONES: Adapters = BACKBONES | dict.fromkeys(["dinov2", "dinov2_with_registers"], Dinov2ClassTokenBackbone)
"""These may restrict a new classifier to the features that are cheap to compute."""


def make_backbone(model: Any, preprocessing: Preprocessing, adapters: Adapters) -> Backbone:
    """Return the adapter for the transformers classifier `model`."""
    if model.config.model_type == "timm_wrapper":
        # Importing timm takes seconds, and other models do not need it.
        from raysweep.models.backbones.adapters.timm_vit import TimmViTBackbone

        is_vit = TimmViTBackbone.supports_model(model.timm_model)
        backbone = TimmViTBackbone(model, preprocessing) if is_vit else TimmSequentialBackbone(model, preprocessing)
        return backbone if backbone.list_block_paths() else GenericBackbone(model.config, preprocessing)
    adapter = adapters.get(model.config.model_type, GenericBackbone)
    is_expected_class = adapter.model_class_name in (None, type(model).__name__)
    return (adapter if is_expected_class else GenericBackbone)(model.config, preprocessing)


def load_backbone(directory: str, preprocessing: Preprocessing) -> tuple[Backbone, Any]:
    """Return the adapter and the float32 transformers classifier of an exported model."""
    model = load_model(transformers.AutoModelForImageClassification, directory)
    return make_backbone(model, preprocessing, BACKBONES), model
