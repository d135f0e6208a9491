"""What all of timm's models have in common inside the `TimmWrapperForImageClassification` of transformers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from raysweep.models.backbones.base import Backbone


class TimmBackbone(Backbone):
    def list_cache_key_settings(self) -> list[Any]:
        return [self.config.architecture, self.config.model_args]


class PartialModel(nn.Module):
    """Calls a method of a timm model in which the modules at `removed_paths` are replaced by the identity.

    timm implements embeddings and heads in methods of the model, not as modules. The remaining weights are shared
    with `timm_model`, which is not modified.
    """

    def __init__(self, timm_model: nn.Module, method_name: str, removed_paths: Iterable[str]) -> None:
        super().__init__()
        self.method_name = method_name
        for path in removed_paths:
            timm_model = _copy_without_module(timm_model, path)
        self.timm_model = timm_model

    def forward(self, inputs: Tensor) -> Tensor:
        method: Callable[[Tensor], Tensor] = getattr(self.timm_model, self.method_name)
        return method(inputs)


class SkippedModule(nn.Module):
    def forward(self, inputs: Tensor, *_arguments: Any, **_options: Any) -> Tensor:
        return inputs


def _copy_without_module(module: nn.Module, path: str) -> nn.Module:
    name, _, remaining_path = path.partition(".")
    child = _copy_without_module(module.get_submodule(name), remaining_path) if remaining_path else SkippedModule()
    shallow_copy = copy.copy(module)
    shallow_copy._modules = module._modules | {name: child}
    return shallow_copy


def resize_timm_model(model: Any, height: int, width: int) -> None:
    """Adapt `model` and its configuration, which also describes its image processor, to the input size."""
    config = model.config
    pretrained_config = getattr(config, "pretrained_cfg", None)
    if pretrained_config is None or tuple(pretrained_config.get("input_size", ()))[1:] == (height, width):
        return
    config.pretrained_cfg = pretrained_config | {"input_size": [3, height, width]}
    if hasattr(model.timm_model, "set_input_size"):
        model.timm_model.set_input_size(img_size=(height, width))
        config.model_args = (config.model_args or {}) | {"img_size": [height, width]}
