"""A pretrained checkpoint, loaded once on the driver and shared with workers through the array cache."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from raysweep.config.progress import ignore_progress
from raysweep.data.cache import CachedArray, fill_arrays
from raysweep.models.backbones.adapters.generic import GenericBackbone
from raysweep.models.backbones.base import Backbone
from raysweep.models.backbones.pretrained import load_pretrained_backbone
from raysweep.models.backbones.registry import FORMAT_1_BACKBONES
from raysweep.models.serialization import Weights


@dataclass(frozen=True, kw_only=True, eq=False)
class CachedCheckpoint:
    """A backbone with its weights in one cached array, so that workers need neither the Hub nor a private copy."""

    backbone: Backbone
    weights: CachedArray
    shapes: dict[str, tuple[int, ...]]
    """The name and shape of each tensor in `weights`, in order."""

    @property
    def name(self) -> str:
        """Identifies the checkpoint by its content, not by its path, and by which of its layers a trial trains."""
        name = f"{self.backbone.config.model_type} {self.weights.name}"
        return name if self.make_format_1_version() is None else f"{name} (adapter 2)"

    def make_format_1_version(self) -> "CachedCheckpoint | None":
        """Return the checkpoint as runs of format 1 train it, or None if they have no other adapter for it."""
        config = self.backbone.config
        adapter = FORMAT_1_BACKBONES.get(config.model_type, GenericBackbone)
        if type(self.backbone) is adapter or config.model_type == "timm_wrapper":
            return None
        return replace(self, backbone=adapter(config, self.backbone.preprocessing))

    def with_labels(
        self, names: Sequence[str], problem_type: str = "single_label_classification"
    ) -> "CachedCheckpoint":
        """Return a copy whose classifier has one output per name. `problem_type` is that of transformers."""
        backbone = copy.copy(self.backbone)
        backbone.config = config = copy.deepcopy(backbone.config)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: label for label, name in enumerate(names)}
        config.problem_type, config.name_or_path = problem_type, ""
        for attribute in ("label_names", "label_descriptions"):  # timm's labels would take precedence in the export.
            vars(config).pop(attribute, None)
        return replace(self, backbone=backbone)

    def build_classifier(self) -> Any:
        """Return a transformers classifier with a zero head. Its weights are memory-mapped: copy them to train."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        flat_tensors = torch.from_numpy(self.weights.open_memmap()[0]).split(sizes)
        named_shapes = zip(self.shapes.items(), flat_tensors, strict=True)
        return self.backbone.build_model({name: tensor.view(shape) for (name, shape), tensor in named_shapes})


@lru_cache(maxsize=1)
def get_shared_classifier(checkpoint: CachedCheckpoint) -> Any:
    """Return this process's read-only result of `checkpoint.build_classifier`."""
    return checkpoint.build_classifier()


def load_checkpoint(checkpoint: str, image_size: int | None = None) -> CachedCheckpoint:
    """Load and verify a Hub id or a directory, and cache its weights. Call `with_labels` on the result."""
    backbone, weights = load_pretrained_backbone(checkpoint, image_size)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    return CachedCheckpoint(backbone=backbone, weights=_cache_weights(weights), shapes=shapes)


def _cache_weights(weights: Weights) -> CachedArray:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.contiguous().numpy().data)
    element_count = sum(tensor.numel() for tensor in weights.values())
    array = CachedArray(name=f"weights-{digest.hexdigest()[:24]}", shape=(1, element_count), dtype="float32")

    def flatten_weights(_: list[slice]) -> list[list[np.ndarray]]:
        return [[torch.cat([tensor.float().flatten() for tensor in weights.values()]).numpy()]]

    fill_arrays([array], flatten_weights, chunk_rows=1, label="Caching the checkpoint", progress=ignore_progress)
    return array
