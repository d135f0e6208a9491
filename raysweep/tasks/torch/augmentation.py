"""Deterministic views of a dataset with random augmentation, for the held-out splits that are sampled from it."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn

from raysweep.data.device_cache import CPU
from raysweep.training.trainer import seed_generators

_DATASET_ATTRIBUTES = ("dataset", "datasets", "subset", "base", "base_dataset", "ds")
_AUGMENTATION_PREFIXES = ("Rand", "ColorJitter", "AutoAugment", "TrivialAugment", "AugMix", "Gaussian", "Elastic")


@dataclass(frozen=True)
class SeededDataset:
    """Seeds the global generators before each item, so that reading an item twice gives the same result."""

    dataset: Any
    has_seed_per_item: bool
    """If False, copies of an example are transformed identically."""

    def __getitem__(self, index: int) -> Any:
        seed_generators(CPU, index if self.has_seed_per_item else 0)
        return self.dataset[index]


def remove_augmentation(value: Any) -> Any:
    """Return a shallow copy of a dataset or transform without torchvision's random transforms."""
    if isinstance(value, list | tuple):
        return type(value)(map(remove_augmentation, value))
    class_name = type(value).__name__
    if type(value).__module__.startswith("torchvision.transforms") and class_name.startswith(_AUGMENTATION_PREFIXES):
        from torchvision import transforms  # Already imported by the user's code. Other datasets don't need it.

        if class_name == "RandomResizedCrop":
            return transforms.Compose([transforms.Resize(max(value.size)), transforms.CenterCrop(value.size)])
        return transforms.CenterCrop(value.size) if class_name == "RandomCrop" else nn.Identity()
    if type(value) is nn.Sequential:
        return nn.Sequential(*map(remove_augmentation, value))
    attributes = {
        name: remove_augmentation(attribute)
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name in _DATASET_ATTRIBUTES or "transform" in name or name in ("tf", "tfm", "tfms", "augment")
    }
    if not attributes:
        return value
    value = copy.copy(value)
    vars(value).update(attributes)
    return value
