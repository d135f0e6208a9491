"""The trainable part of a pretrained classifier."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raysweep.models.backbones.attention import enable_fast_attention
from raysweep.models.backbones.classifier import find_classifier
from raysweep.models.backbones.tokens import gather_tokens
from raysweep.models.precision import make_autocast


class TrainableModel(nn.Module, ABC):
    """A copy of the modules that a trial trains. Its `state_dict` keys are part of the checkpoint format."""

    @property
    @abstractmethod
    def classifier(self) -> nn.Linear:
        """The final linear layer."""

    @abstractmethod
    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the input of `classifier`, of shape [batch, features]."""

    @abstractmethod
    def merge_into(self, model: Any) -> Any:
        """Return the complete transformers classifier, with frozen modules from `model`, which may be modified."""


class TrainableLayers(TrainableModel):
    """Maps the trunk's output to logits. With `embeddings`, its input is normalized pixels instead."""

    def __init__(
        self,
        model: Any,
        *,
        embeddings: nn.Module | None,
        blocks: Sequence[nn.Module],
        head_modules: Sequence[nn.Module],
        feature_count: int | None,
        pool_features: Callable[[nn.Module, Sequence[nn.Module], Tensor], Tensor],
        prefix_token_count: int | None,
        keep_tokens: float | None,
    ) -> None:
        """The modules share their weights with `model`. The classifier keeps its first `feature_count` inputs."""
        super().__init__()
        self.has_embeddings, self.block_count = embeddings is not None, len(blocks)
        self.pool_features = pool_features
        self.prefix_token_count, self.keep_tokens = prefix_token_count, keep_tokens
        parts = nn.ModuleList([*([] if embeddings is None else [embeddings]), *blocks, *head_modules])
        names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
        self.source_names = {name: names[id(tensor)] for name, tensor in parts.state_dict(keep_vars=True).items()}
        """Maps the name of each tensor in `parts` to its name in `model`."""
        self.parts = copy.deepcopy(parts)
        enable_fast_attention(self.parts)
        if feature_count is not None:
            self.classifier.weight = nn.Parameter(self.classifier.weight.detach()[:, :feature_count].clone())
            self.classifier.in_features = feature_count

    @property
    def classifier(self) -> nn.Linear:
        return next(module for module in self.parts[-1].modules() if isinstance(module, nn.Linear))

    def compute_features(self, inputs: Tensor) -> Tensor:
        *modules, _ = self.parts
        hidden = self._drop_tokens(modules.pop(0)(inputs).float()) if self.has_embeddings else inputs
        *blocks, last_block = modules[: self.block_count]
        for block in blocks:
            hidden = block(hidden.float())
        return self.pool_features(last_block, modules[self.block_count :], hidden).flatten(1).float()

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.compute_features(inputs)
        with make_autocast(features.device, None):  # 16-bit logits would cause ties between classes.
            logits: Tensor = self.classifier(features)
        return logits

    def _drop_tokens(self, tokens: Tensor) -> Tensor:
        if not self.training or self.keep_tokens is None or self.prefix_token_count is None:
            return tokens
        rows = torch.arange(len(tokens))
        return gather_tokens(tokens, rows, keep_tokens=self.keep_tokens, prefix_token_count=self.prefix_token_count)

    def merge_into(self, model: Any) -> Any:
        tensors = self.parts.state_dict(keep_vars=True)
        unused_count = find_classifier(model).in_features - self.classifier.in_features
        weights = {
            self.source_names[name]: functional.pad(tensor, (0, unused_count)).detach()
            if tensor is self.classifier.weight
            else tensor.detach()
            for name, tensor in tensors.items()
        }
        model.load_state_dict(model.state_dict() | weights, assign=True)
        return model
