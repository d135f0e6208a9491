"""The final linear layer of a transformers classifier."""

from typing import Any

import torch
from torch import Tensor, nn

from raysweep.models.serialization import Weights


def find_classifier(model: Any) -> nn.Linear:
    """Return the layer of `model` whose output is the logits."""
    head = model.timm_model.get_classifier() if hasattr(model, "timm_model") else model
    for module in reversed(list(head.modules()) if isinstance(head, nn.Module) else []):
        if isinstance(module, nn.Linear) and module.out_features == model.config.num_labels:
            return module
    raise ValueError("its classifier is not a single linear layer")


def compute_classifier_input(model: Any, **inputs: Any) -> Tensor:
    """Run `model` on `inputs`, and return the features that its final linear layer receives."""
    features: list[Tensor] = []
    with find_classifier(model).register_forward_pre_hook(lambda _, arguments: features.append(arguments[0])):
        model(**inputs)
    return features[-1]


def get_pretrained_weights(model: Any) -> Weights:
    """Return the weights of `model.base_model`, without those of the classifier, which timm stores there."""
    excluded_ids = set(map(id, find_classifier(model).parameters()))
    tensors = model.base_model.state_dict(keep_vars=True)
    return {name: tensor.detach() for name, tensor in tensors.items() if id(tensor) not in excluded_ids}


def initialize_head(model: Any) -> None:
    """Initialize the modules outside `model.base_model` deterministically, and set the output layers to zero."""
    base_modules = set(model.base_model.modules())
    head = [module for module in model.modules() if module not in base_modules and hasattr(module, "reset_parameters")]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module in head:
            module.reset_parameters()
    for module in [*head, find_classifier(model)]:
        if isinstance(module, nn.Linear) and module.out_features == model.config.num_labels:
            for parameter in module.parameters():
                nn.init.zeros_(parameter)
