"""The pooled features of a frozen backbone, computed for the rows that need them and cached with its activations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from raysweep.config.errors import ComputationError
from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import CachedArray, has_disk_space
from raysweep.data.device_cache import copy_to_device, load_rows
from raysweep.data.sparse_cache import fill_rows
from raysweep.models.activation_cache import CHUNK_IMAGES, ActivationCache, MapItems, measure_seconds_per_image
from raysweep.models.backbones.checkpoint import get_shared_classifier
from raysweep.models.backbones.layers import TrainableModel
from raysweep.models.precision import get_autocast_dtype, make_autocast

Chunk = tuple[np.ndarray, np.ndarray | None]
"""Row indices and, if the workers have no array to read them from, their pixels."""

SLOW_IMAGE_SECONDS, SLOW_CHUNK_IMAGES = 0.05, 8
"""Slow workers get small chunks, because the others are idle during the last chunk of a pass."""


class FeatureCache:
    """The features pass through the float16 activations at `depth`, as the inputs of a trial do."""

    def __init__(self, activations: ActivationCache, depth: int) -> None:
        self.activations, self.depth = activations, depth
        feature_count = _build_top(activations, activations.backbone.count_frozen_blocks(1)).classifier.in_features
        self.array = activations.get_feature_array(depth, feature_count)
        self._chunk_images = CHUNK_IMAGES

    @property
    def has_activations(self) -> bool:
        return self.depth > 0 and self.activations.get_array(self.depth).is_ready

    def measure_seconds(self, map_items: MapItems, worker_count: int) -> tuple[float, float]:
        """Return one worker's seconds per image for the whole backbone, and for the part that `fill_rows` runs."""
        extractor, arrays = _Extractor(self.activations, self.depth), [self.activations.checkpoint.weights]
        results = list(map_items(extractor.measure_seconds, range(worker_count), arrays))
        trunk_seconds, top_seconds = np.mean(results, axis=0).tolist()
        if trunk_seconds + top_seconds > SLOW_IMAGE_SECONDS:
            self._chunk_images = SLOW_CHUNK_IMAGES
        return trunk_seconds + top_seconds, top_seconds + (0 if self.has_activations else trunk_seconds)

    def fill_rows(
        self,
        rows: np.ndarray,
        depths: Iterable[int],
        map_items: MapItems,
        *,
        decode_rows: Callable[[np.ndarray], np.ndarray],
        label: str,
        progress: ProgressCallback,
    ) -> None:
        """Compute the features of `rows`. If the trunk runs, cache its output at the `depths` that fit on disk."""
        if not len(rows):
            return
        activations, reads_activations = self.activations, self.has_activations
        source = activations.get_array(self.depth) if reads_activations else activations.pixels
        stored_arrays: dict[int, CachedArray] = {}
        for depth in [] if reads_activations else [self.depth, *depths]:
            if depth > 0 and has_disk_space([*stored_arrays.values(), activations.get_array(depth)]):
                stored_arrays[depth] = activations.get_array(depth)
        extractor = _Extractor(activations, self.depth, list(stored_arrays), reads_activations)

        def compute_chunks(chunks: list[np.ndarray]) -> Iterable[list[np.ndarray]]:
            arrays = [activations.checkpoint.weights]
            if source.is_ready:
                return map_items(extractor.compute_chunk, [(chunk, None) for chunk in chunks], [*arrays, source])
            pixels = np.split(decode_rows(np.concatenate(chunks)), np.cumsum(list(map(len, chunks)))[:-1])
            return map_items(extractor.compute_chunk, list(zip(chunks, pixels, strict=True)), arrays)

        arrays = [self.array, *stored_arrays.values()]
        fill_rows(arrays, rows, compute_chunks, chunk_rows=self._chunk_images, label=label, progress=progress)


def _build_top(activations: ActivationCache, depth: int) -> TrainableModel:
    model = get_shared_classifier(activations.checkpoint)
    return activations.backbone.build_trainable_model(model, frozen_blocks=depth, keep_tokens=None).eval()


@dataclass
class _Extractor:
    """Runs on a worker, which keeps one instance for a whole pass."""

    activations: ActivationCache
    depth: int
    stored_depths: list[int] = field(default_factory=list)
    reads_activations: bool = False
    _top: TrainableModel | None = None

    def compute_chunk(self, chunk: Chunk, device: torch.device) -> list[np.ndarray]:
        """Return the features, and then the activations at each of `stored_depths`."""
        (rows, decoded), cache = chunk, self.activations
        if self.reads_activations:
            outputs = {self.depth: load_rows(cache.get_array(self.depth), rows, device)}
        else:
            pixels = load_rows(cache.pixels, rows, device) if decoded is None else torch.tensor(decoded)
            outputs = self._run_trunk(copy_to_device(pixels, device), device, rows)
        features = self._run_top(outputs[self.depth], device)
        if not features.isfinite().all():
            raise ComputationError("The checkpoint's output for an image is not finite.")
        return [output.cpu().numpy() for output in (features, *(outputs[depth] for depth in self.stored_depths))]

    def measure_seconds(self, _: int, device: torch.device) -> tuple[float, float]:
        """Return the seconds per image of the trunk and of the remaining layers."""
        trunk_seconds, inputs = measure_seconds_per_image(
            lambda pixels: self._run_trunk(pixels, device)[self.depth], self.activations.make_timing_batch(device)
        )
        top_seconds, _outputs = measure_seconds_per_image(partial(self._run_top, device=device), inputs)
        return trunk_seconds, top_seconds

    def _run_trunk(self, pixels: Tensor, device: torch.device, rows: np.ndarray | None = None) -> dict[int, Tensor]:
        """Return the inputs of the layers after each depth. At depth 0, they are the normalized pixels."""
        cache, outputs = self.activations, {}
        if depths := sorted({self.depth, *self.stored_depths} - {0}):
            outputs = dict(zip(depths, cache.compute_activations(pixels, depths, device, rows), strict=True))
        if not self.depth:
            outputs[0] = cache.backbone.preprocessing.normalize_pixels(pixels.permute(0, 3, 1, 2))
        return outputs

    @torch.no_grad()
    def _run_top(self, inputs: Tensor, device: torch.device) -> Tensor:
        if self._top is None:
            self._top = _build_top(self.activations, self.depth).to(device)
        with make_autocast(device, get_autocast_dtype(self.activations.precision, device)):
            batches = inputs.split(self.activations.get_batch_size(device))
            return torch.cat([self._top.compute_features(batch).float() for batch in batches])
