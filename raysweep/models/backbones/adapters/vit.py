"""The Vision Transformer and DeiT, whose classifiers read only the class token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.classifier import compute_classifier_input
from raysweep.models.backbones.one_query import attend_from_class_token
from raysweep.models.backbones.trunk import MlpPaths
from raysweep.models.serialization import Weights


class ViTBackbone(Backbone):
    prefix_token_count: int = 1
    mlp_paths = MlpPaths(linear="mlp.fc1", activation="mlp.activation_fn")

    def list_block_paths(self) -> list[str]:
        return [f"layers.{index}" for index in range(self.config.num_hidden_layers)]

    def adapt_weights(self, model: Any, height: int, width: int) -> Weights:
        """Interpolate the position embeddings. ViT rejects other input sizes, so the export must contain them."""
        weights, embeddings = super().adapt_weights(model, height, width), model.base_model.embeddings
        if (height, width) != tuple(embeddings.image_size):
            patch_count = (height // self.config.patch_size) * (width // self.config.patch_size)
            tokens = torch.empty(1, self.prefix_token_count + patch_count, self.config.hidden_size)
            positions = embeddings.interpolate_pos_encoding(tokens, height, width)
            weights["embeddings.position_embeddings"] = positions.detach()
            self.config.image_size = height if height == width else [height, width]
        return weights

    def compute_reference_features(self, model: Any, pixel_values: Tensor) -> Tensor:
        return compute_classifier_input(model, pixel_values=pixel_values, interpolate_pos_encoding=True)

    def pool_features(self, last_block: Any, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        """Compute the last block for the class token only."""
        attended = attend_from_class_token(last_block.attention, last_block.layernorm_before, hidden)
        token = hidden[:, 0].float() + last_block.dropout(attended)
        token = token + last_block.dropout(last_block.mlp(last_block.layernorm_after(token)))
        (layer_norm,) = pooling
        features: Tensor = layer_norm(token)
        return features


class DeiTBackbone(ViTBackbone):
    """The distillation token follows the class token. A distilled checkpoint's second classifier is discarded."""

    model_class_name = "DeiTForImageClassification"
    prefix_token_count = 2
