"""timm's models that apply a sequence of modules, such as ResNet, EfficientNet, ConvNeXt, Swin and EVA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from raysweep.models.backbones.adapters.timm_wrapper import PartialModel, TimmBackbone
from raysweep.models.backbones.classifier import find_classifier
from raysweep.models.backbones.preprocessing import Preprocessing
from raysweep.models.backbones.tracing import TracedStep, is_deeply_equal, list_final_steps, trace_call


class TimmSequentialBackbone(TimmBackbone):
    """A module with several weight matrices is a block. Smaller ones, such as downsampling, join the next block."""

    can_pack_weights = False

    def __init__(self, model: Any, preprocessing: Preprocessing) -> None:
        """`list_block_paths` is empty if the model's `forward_features` doesn't end with a sequence of blocks."""
        super().__init__(model.config, preprocessing)
        timm_model, resize = model.timm_model, preprocessing.make_resize()
        call = trace_call(timm_model, timm_model.forward_features, torch.zeros(1, 3, resize.height, resize.width))
        self.steps = list_final_steps(call)
        if any(step.arguments or step.options for step in self.steps):
            # Arguments such as rotary position embeddings are stored, so they must not depend on the images.
            pixels = torch.ones(2, 3, resize.height, resize.width)
            other_steps = list_final_steps(trace_call(timm_model, timm_model.forward_features, pixels))
            self.steps = self.steps if is_deeply_equal(self.steps, other_steps) else []
        self.block_indices = [
            index for index, step in enumerate(self.steps) if _is_block(timm_model.get_submodule(step.path))
        ]
        head_calls = trace_call(timm_model, timm_model.forward_head, call.output[0]).children if call.output else []
        self.head_names = sorted({head_call.step.path.partition(".")[0] for head_call in head_calls})

    def list_block_paths(self) -> list[str]:
        return [self.steps[index].path for index in self.block_indices]

    def get_embeddings(self, model: Any) -> nn.Module:
        later_paths = [step.path for step in self.steps[self.block_indices[0] :]]
        return PartialModel(model.timm_model, "forward_features", [*later_paths, *self.head_names])

    def list_blocks(self, model: Any) -> list[nn.Module]:
        stops = [index + 1 for index in self.block_indices]
        starts = [self.block_indices[0], *stops[:-1]]
        return [
            StepSequence(model.timm_model, self.steps[start:stop]) for start, stop in zip(starts, stops, strict=True)
        ]

    def list_head_modules(self, model: Any) -> list[nn.Module]:
        timm_model, classifier = model.timm_model, find_classifier(model)
        classifier_path = next(path for path, module in timm_model.named_modules() if module is classifier)
        unused_names = [name for name, _ in timm_model.named_children() if name not in self.head_names]
        head = PartialModel(timm_model, "forward_head", [*unused_names, classifier_path])
        head.timm_model._parameters = {}  # The class token and the position embeddings belong to the embeddings.
        return [StepSequence(timm_model, self.steps[self.block_indices[-1] + 1 :]), head, classifier]


class StepSequence(nn.Module):
    def __init__(self, timm_model: nn.Module, steps: Sequence[TracedStep]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(timm_model.get_submodule(step.path) for step in steps)
        self.constants = [(step.arguments, step.options) for step in steps]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Move the tensors among the stored arguments together with the module."""
        self.constants = tree_map_only(Tensor, fn, self.constants)
        return super()._apply(fn, recurse)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer, (arguments, options) in zip(self.layers, self.constants, strict=True):
            hidden = layer(hidden, *arguments, **options)
        return hidden


def _is_block(module: nn.Module) -> bool:
    return sum(parameter.ndim > 1 for parameter in module.parameters()) > 1
