"""The ResNet of transformers. Each residual layer of each stage is one block."""

from typing import Any

from torch import nn

from raysweep.models.backbones.base import Backbone


class ResNetBackbone(Backbone):
    embeddings_path = "embedder"
    pooling_paths = ("pooler",)

    def list_block_paths(self) -> list[str]:
        return [
            f"encoder.stages.{stage}.layers.{index}"
            for stage, layer_count in enumerate(self.config.depths)
            for index in range(layer_count)
        ]

    def list_head_modules(self, model: Any) -> list[nn.Module]:
        """The linear layer stays inside its `nn.Sequential`, which determines its keys in trial checkpoints."""
        return [*super().list_head_modules(model)[:-1], model.classifier]
