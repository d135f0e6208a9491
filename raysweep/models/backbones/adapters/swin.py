"""The Swin Transformer. Activations have the shape [height, width, channels], from which blocks read the grid size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.trunk import MlpPaths


class SwinBackbone(Backbone):
    mlp_paths = MlpPaths(linear="layer.mlp.fc1", activation="layer.mlp.activation_fn")

    def list_block_paths(self) -> list[str]:
        return [
            f"encoder.layers.{stage}.blocks.{index}"
            for stage, layer_count in enumerate(self.config.depths)
            for index in range(layer_count)
        ]

    def get_embeddings(self, model: Any) -> nn.Module:
        return GridEmbeddings(super().get_embeddings(model))

    def list_blocks(self, model: Any) -> list[nn.Module]:
        stages = list(model.base_model.encoder.layers)
        patch_mergings = [None, *(stage.downsample for stage in stages[:-1])]
        return [
            GridBlock(patch_merging if index == 0 else None, layer)
            for stage, patch_merging in zip(stages, patch_mergings, strict=True)
            for index, layer in enumerate(stage.blocks)
        ]

    def pool_features(self, last_block: nn.Module, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        return super().pool_features(last_block, pooling, hidden).mean([1, 2])


class GridEmbeddings(nn.Module):
    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(self, pixels: Tensor) -> Tensor:
        tokens, grid_size = self.embeddings(pixels)
        grid: Tensor = tokens.unflatten(1, grid_size)
        return grid


class GridBlock(nn.Module):
    """A Swin layer, preceded by the previous stage's patch merging if it is the first of its stage."""

    def __init__(self, patch_merging: nn.Module | None, layer: nn.Module) -> None:
        super().__init__()
        self.patch_merging, self.layer = patch_merging, layer

    def forward(self, grid: Tensor) -> Tensor:
        tokens, (height, width) = grid.flatten(1, 2), grid.shape[1:3]
        if self.patch_merging is not None:
            tokens = self.patch_merging(tokens, (height, width)).float()
            height, width = (height + 1) // 2, (width + 1) // 2
        output: Tensor = self.layer(tokens, (height, width))[0].unflatten(1, (height, width))
        return output
