"""DINOv2 with and without registers, whose classifier reads the class token and the mean of the patch tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.one_query import attend_from_class_token
from raysweep.models.backbones.preprocessing import Preprocessing
from raysweep.models.backbones.trunk import MlpPaths


class Dinov2Backbone(Backbone):
    """Computes both halves of the classifier's input, so it is exact for any classifier weights."""

    mlp_paths = MlpPaths(linear="mlp.fc1", activation="mlp.activation_fn")

    def __init__(self, config: Any, preprocessing: Preprocessing) -> None:
        super().__init__(config, preprocessing)
        has_registers = config.model_type == "dinov2_with_registers"
        self.prefix_token_count = 1 + (config.num_register_tokens if has_registers else 0)

    def list_block_paths(self) -> list[str]:
        return [f"encoder.layer.{index}" for index in range(self.config.num_hidden_layers)]

    def pool_features(self, last_block: nn.Module, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        tokens = super().pool_features(last_block, pooling, hidden)
        return torch.cat([tokens[:, 0], tokens[:, self.prefix_token_count :].mean(1)], dim=1)


class Dinov2ClassTokenBackbone(Dinov2Backbone):
    """Keeps the classifier's weights for the patch mean at zero, so the last block needs only one query."""

    @property
    def feature_count(self) -> int:
        return int(self.config.hidden_size)

    def pool_features(self, last_block: Any, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        attended = attend_from_class_token(last_block.attention, last_block.norm1, hidden)
        token = hidden[:, 0].float() + last_block.drop_path(last_block.layer_scale1(attended))
        token = token + last_block.drop_path(last_block.layer_scale2(last_block.mlp(last_block.norm2(token))))
        (layer_norm,) = pooling
        features: Tensor = layer_norm(token)
        return features
