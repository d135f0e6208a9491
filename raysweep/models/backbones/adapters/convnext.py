"""ConvNeXt and ConvNeXt V2. Each layer of each stage is one block, and a stage's first includes its downsampling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone


class ConvNextBackbone(Backbone):
    def list_block_paths(self) -> list[str]:
        return [
            f"encoder.stages.{stage}.layers.{index}"
            for stage in range(self.config.num_stages)
            for index in range(self.config.depths[stage])
        ]

    def list_blocks(self, model: Any) -> list[nn.Module]:
        return [
            nn.Sequential(*stage.downsampling_layer, layer) if index == 0 else layer
            for stage in model.base_model.encoder.stages
            for index, layer in enumerate(stage.layers)
        ]

    def pool_features(self, last_block: nn.Module, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        (layer_norm,) = pooling
        features: Tensor = layer_norm(last_block(hidden.float()).mean([-2, -1]))
        return features
