"""The interface through which training, caching and inference use a pretrained architecture."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from raysweep.config.errors import SweepError
from raysweep.data.device_cache import gather_rows
from raysweep.models.backbones.classifier import (
    compute_classifier_input,
    find_classifier,
    get_pretrained_weights,
    initialize_head,
)
from raysweep.models.backbones.layers import TrainableLayers, TrainableModel
from raysweep.models.backbones.loading import silence_transformers
from raysweep.models.backbones.preprocessing import Preprocessing
from raysweep.models.backbones.tokens import gather_tokens
from raysweep.models.backbones.trunk import MlpPaths, Trunk
from raysweep.models.serialization import Weights


class Backbone(ABC):
    """Describes a transformers classifier as embeddings, blocks, pooling and a linear classifier, run in that order.

    An instance holds no weights, so it is cheap to send to workers. The `model` parameters are instances of
    the class named `model_class_name`, and the paths are module paths within their `base_model`.
    """

    model_class_name: ClassVar[str | None] = None
    """A class of transformers. None selects the class as `AutoModelForImageClassification` does."""
    embeddings_path: ClassVar[str] = "embeddings"
    pooling_paths: ClassVar[tuple[str, ...]] = ("layernorm",)
    """The modules between the last block and the classifier."""
    can_pack_weights: ClassVar[bool] = True
    """False if a block may read a linear layer's `weight` instead of calling the layer. That also rules out int8."""
    prefix_token_count: int | None = None
    """The number of tokens before the patch tokens, or None if tokens cannot be dropped from the activations."""
    mlp_paths: MlpPaths | None = None
    """The trunk fuses these two modules of each block if the activation function is a GELU."""

    def __init__(self, config: Any, preprocessing: Preprocessing) -> None:
        self.config, self.preprocessing = config, preprocessing

    @abstractmethod
    def list_block_paths(self) -> list[str]:
        """Return the paths of the blocks in execution order, or an empty list if the model cannot be split."""

    def get_embeddings(self, model: Any) -> nn.Module:
        """Return a module that maps pixels to the first block's input, and shares its weights with `model`."""
        embeddings: nn.Module = model.base_model.get_submodule(self.embeddings_path)
        return embeddings

    def list_blocks(self, model: Any) -> list[nn.Module]:
        """Return modules that map one tensor to one tensor, and share their weights with `model`."""
        return [model.base_model.get_submodule(path) for path in self.list_block_paths()]

    def list_head_modules(self, model: Any) -> list[nn.Module]:
        """Return the pooling modules, followed by the module that is or contains the final linear layer."""
        return [*map(model.base_model.get_submodule, self.pooling_paths), find_classifier(model)]

    @property
    def feature_count(self) -> int | None:
        """The number of the classifier's leading inputs that `pool_features` returns, or None for all of them."""
        return None

    @property
    def block_count(self) -> int:
        """A model that cannot be split counts as one block."""
        return len(self.list_block_paths()) or 1

    def count_frozen_blocks(self, trainable_blocks: int | Literal["all"]) -> int:
        if trainable_blocks == "all":
            return 0
        if trainable_blocks > self.block_count:
            raise SweepError(
                f"trainable_blocks is {trainable_blocks}, but the checkpoint has {self.block_count} blocks."
            )
        return self.block_count - trainable_blocks

    def describe_trainable_layers(self, frozen_blocks: int) -> str:
        if frozen_blocks:
            return f"the last {self.block_count - frozen_blocks} of {self.block_count} blocks"
        return f"all {self.block_count} blocks"

    def adapt_weights(self, model: Any, height: int, width: int) -> Weights:
        """Return the weights of `model.base_model` for inputs of this size, and update `config` to match them."""
        return get_pretrained_weights(model)

    def compute_reference_features(self, model: Any, pixel_values: Tensor) -> Tensor:
        """Return the classifier's input as the unmodified pretrained `model` computes it."""
        return compute_classifier_input(model, pixel_values=pixel_values)[:, : self.feature_count]

    def build_model(self, weights: Weights) -> Any:
        """Return a classifier with a zero head that uses `weights`, the result of `adapt_weights`, without a copy."""
        config = copy.deepcopy(self.config)
        # timm draws random numbers even here, which would change the seeded sequence of a worker's first trial.
        with no_init_weights(), torch.random.fork_rng(devices=[]):
            if self.model_class_name:
                model = getattr(transformers, self.model_class_name)._from_config(config)
            else:
                model = transformers.AutoModelForImageClassification.from_config(config)
        state = model.base_model.state_dict()
        tensors = {name: tensor.to(state[name].dtype) for name, tensor in weights.items()}
        model.base_model.load_state_dict(state | tensors, assign=True)
        initialize_head(model)
        return model.eval()

    def list_cache_key_settings(self) -> list[Any]:
        """Return the settings, other than weights and pixels, that affect the cached activations."""
        return [getattr(self.config, name, None) for name in ("hidden_act", "layer_norm_eps", "num_attention_heads")]

    @torch.no_grad()
    def compute_activation_shapes(self, model: Any, height: int, width: int) -> list[tuple[int, ...]]:
        """Return the shape of one image's activations after 0, 1, 2... blocks."""
        hidden = self.get_embeddings(model)(torch.zeros(1, 3, height, width))
        shapes = [tuple(hidden.shape[1:])]
        for block in self.list_blocks(model):
            if self.prefix_token_count is None:  # Blocks preserve the shape of a token sequence.
                hidden = block(hidden)
            shapes.append(tuple(hidden.shape[1:]))
        return shapes

    def gather_activations(self, activations: Tensor, rows: Tensor, keep_tokens: float | None) -> Tensor:
        """Return `activations[rows]`, with a random fraction `keep_tokens` of the patch tokens if there are any."""
        if self.prefix_token_count is None:
            return gather_rows(activations, rows)
        return gather_tokens(activations, rows, keep_tokens=keep_tokens, prefix_token_count=self.prefix_token_count)

    def pool_features(self, last_block: nn.Module, pooling: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        """Map the input of the last block to the input of the classifier. `pooling` follows `pooling_paths`."""
        hidden = last_block(hidden.float())
        for module in pooling:
            hidden = module(hidden)
        return hidden

    def build_trunk(self, model: Any, device: torch.device, dtype: torch.dtype | None) -> Trunk:
        """Convert the embeddings and all blocks but the last for inference. This modifies `model`."""
        return Trunk(
            self.get_embeddings(model),
            self.list_blocks(model)[:-1],
            device=device,
            dtype=dtype,
            gelu_paths=self.mlp_paths if getattr(self.config, "hidden_act", "gelu") == "gelu" else None,
            can_pack_weights=self.can_pack_weights,
        )

    def build_trainable_model(self, model: Any, *, frozen_blocks: int, keep_tokens: float | None) -> TrainableModel:
        """Copy the modules of `model` that follow the first `frozen_blocks` blocks, or all of them for 0."""
        return TrainableLayers(
            model,
            embeddings=None if frozen_blocks else self.get_embeddings(model),
            blocks=self.list_blocks(model)[frozen_blocks:],
            head_modules=self.list_head_modules(model),
            feature_count=self.feature_count,
            pool_features=self.pool_features,
            prefix_token_count=self.prefix_token_count,
            keep_tokens=keep_tokens,
        )

    def export_model(self, model: Any, directory: Path) -> None:
        """Write `model` and its image processor in the format that `transformers.pipeline` loads."""
        with silence_transformers():
            model.save_pretrained(directory)
            self.preprocessing.processor.save_pretrained(directory)
