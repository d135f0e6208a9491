"""The fallback for architectures without an adapter: the whole model is trained, and no activations are cached."""

import copy
from typing import Any, Literal

from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.classifier import compute_classifier_input, find_classifier
from raysweep.models.backbones.layers import TrainableModel


class GenericBackbone(Backbone):
    def list_block_paths(self) -> list[str]:
        return []

    def count_frozen_blocks(self, trainable_blocks: int | Literal["all"]) -> int:
        return 0

    def describe_trainable_layers(self, frozen_blocks: int) -> str:
        return "the whole model, which has no shared trunk"

    def compute_activation_shapes(self, model: Any, height: int, width: int) -> list[tuple[int, ...]]:
        return []

    def build_trainable_model(self, model: Any, *, frozen_blocks: int, keep_tokens: float | None) -> TrainableModel:
        return WholeModel(model)


class WholeModel(TrainableModel):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    @property
    def classifier(self) -> nn.Linear:
        return find_classifier(self.model)

    def compute_features(self, inputs: Tensor) -> Tensor:
        return compute_classifier_input(self.model, pixel_values=inputs).float()

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixels).logits
        return logits

    def merge_into(self, model: Any) -> Any:
        return self.model
