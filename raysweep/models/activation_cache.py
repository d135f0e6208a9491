"""The outputs of a backbone's frozen blocks, computed once per dataset and shared by all trials."""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from raysweep.config.progress import ProgressCallback
from raysweep.config.task import Precision
from raysweep.data.cache import CachedArray, compute_digest, has_disk_space
from raysweep.data.device_cache import CPU, copy_to_device, get_device_array, load_rows
from raysweep.data.sparse_cache import fill_rows
from raysweep.models.backbones.checkpoint import CachedCheckpoint, get_shared_classifier
from raysweep.models.backbones.int8 import supports_int8
from raysweep.models.backbones.trunk import Trunk
from raysweep.models.precision import get_autocast_dtype

MapItems = Callable[[Callable[[Any, torch.device], Any], Sequence[Any], Sequence[CachedArray]], Iterable[Any]]
"""Calls a function on each item, on workers that have the given arrays, and yields the results in order."""

_trunks: WeakKeyDictionary[CachedCheckpoint, dict[tuple[torch.device, torch.dtype | None], Trunk]] = WeakKeyDictionary()
"""Workers outlive the trunk pass, so a trunk is freed together with the task that it was built for."""

CHUNK_IMAGES = 32
MAX_CPU_BATCH_PIXELS = 4 * 224 * 224
"""The activations of larger batches exceed the CPU cache."""


class ActivationCache:
    """One float16 array per depth (the number of frozen blocks), with one row per row of `pixels`."""

    def __init__(
        self,
        checkpoint: CachedCheckpoint,
        pixels: CachedArray,
        precision: Precision,
        int8_rows: np.ndarray | None = None,
    ) -> None:
        """`int8_rows` may be approximate. They are part of the key, so other splits never read them as held-out."""
        self.checkpoint, self.pixels, self.precision = checkpoint, pixels, precision
        self.backbone = checkpoint.backbone
        self.filled_depths: set[int] = set()
        self._image_count, self._height, self._width, _ = pixels.shape
        model = get_shared_classifier(checkpoint)
        self._shapes = self.backbone.compute_activation_shapes(model, self._height, self._width)
        settings = self.backbone.list_cache_key_settings()
        self._key = compute_digest(pixels.name, checkpoint.weights.name, settings, precision)
        self._is_int8_row = np.zeros(self._image_count, dtype=bool)
        if int8_rows is not None:
            self._key = compute_digest(self._key, "int8", int8_rows.tolist())
            self._is_int8_row[int8_rows] = True
        self._seconds_per_image: dict[int, float] = {}
        self._is_synthetic = False

    def get_array(self, depth: int) -> CachedArray:
        shape = (self._image_count, *self._shapes[depth])
        return CachedArray(name=f"trunk-{self._key}-{depth}", shape=shape, dtype="float16")

    def get_feature_array(self, depth: int, feature_count: int) -> CachedArray:
        """Return the array of the pooled features that the pretrained layers compute from `depth`."""
        shape = (self._image_count, feature_count)
        return CachedArray(name=f"features-{self._key}-{depth}x{feature_count}", shape=shape, dtype="float32")

    def list_required_arrays(self, depth: int) -> list[CachedArray]:
        """Return the arrays that a worker needs to train the layers after `depth` blocks."""
        return [self.checkpoint.weights, self.get_array(depth) if depth in self.filled_depths else self.pixels]

    def can_cache(self, depth: int) -> bool:
        return depth > 0 and has_disk_space([self.get_array(depth)])

    def fill_depths(self, depths: Iterable[int], map_items: MapItems, progress: ProgressCallback) -> list[int]:
        """Compute the missing rows of `depths` in one pass. Return the depths skipped for lack of disk space."""
        accepted: list[int] = []
        skipped: list[int] = []
        for depth in dict.fromkeys(depth for depth in depths if depth > 0):
            (accepted if has_disk_space(map(self.get_array, [*accepted, depth])) else skipped).append(depth)
        if missing := [depth for depth in accepted if not self.get_array(depth).is_ready]:
            compute_chunk = partial(self._compute_chunk, missing)
            fill_rows(
                [self.get_array(depth) for depth in missing],
                np.arange(self._image_count),
                lambda chunks: map_items(compute_chunk, chunks, [self.checkpoint.weights, self.pixels]),
                chunk_rows=CHUNK_IMAGES,
                label="Trunk pass",
                progress=progress,
            )
        self.filled_depths.update(accepted)
        return skipped

    def estimate_fill_seconds(self, depth: int, map_items: MapItems) -> float:
        """Return the time that one worker needs for the missing rows of `depth`. The first call times a batch."""
        if depth not in self._seconds_per_image:
            (self._seconds_per_image[depth],) = map_items(self._measure_trunk, [depth], [self.checkpoint.weights])
        array = self.get_array(depth)
        return self._seconds_per_image[depth] * array.missing_bytes / array.row_bytes

    def load_activations(self, depth: int, rows: np.ndarray, device: torch.device, keep_tokens: float | None) -> Tensor:
        """Return the activations of `rows` on `device`. They are computed on demand if `depth` is not filled."""
        if self._is_synthetic:
            source, indices = _get_synthetic_activations(self._shapes[depth]), rows % CHUNK_IMAGES
        elif depth in self.filled_depths:
            source, indices = get_device_array(self.get_array(depth), device), rows
        else:
            (source,) = self.compute_activations(load_rows(self.pixels, rows, device), [depth], device, rows)
            indices = np.arange(len(rows))
        return copy_to_device(self.backbone.gather_activations(source, torch.from_numpy(indices), keep_tokens), device)

    def make_synthetic_copy(self) -> "ActivationCache":
        """Return a cache that yields random activations, with which trials can be profiled before it is filled."""
        synthetic = copy.copy(self)
        synthetic._is_synthetic = True
        return synthetic

    def compute_activations(
        self, pixels: Tensor, depths: list[int], device: torch.device, rows: np.ndarray | None = None
    ) -> list[Tensor]:
        """Run the trunk on uint8 `pixels` of shape [batch, height, width, 3]. Without `rows`, it never uses int8."""
        dtype = get_autocast_dtype(self.precision, device)
        inputs = self.backbone.preprocessing.normalize_pixels(pixels.permute(0, 3, 1, 2))
        is_int8 = np.zeros(len(pixels), dtype=bool)
        if rows is not None and dtype is None and self.backbone.can_pack_weights and supports_int8(device):
            is_int8 = self._is_int8_row[rows]
        starts, outputs = [0, *(np.flatnonzero(np.diff(is_int8)) + 1).tolist()], []
        for start, images in zip(starts, inputs.tensor_split(starts[1:]), strict=True):
            trunk = _get_trunk(self.checkpoint, device, torch.int8 if is_int8[start] else dtype)
            outputs += [trunk(batch, depths) for batch in images.split(self.get_batch_size(device))]
        with torch.autocast(device.type, enabled=False):  # Under bfloat16 autocast, `cat` rejects float16.
            return [torch.cat(depth_outputs) for depth_outputs in zip(*outputs, strict=True)]

    def _compute_chunk(self, depths: list[int], rows: np.ndarray, device: torch.device) -> list[np.ndarray]:
        outputs = self.compute_activations(load_rows(self.pixels, rows, device), depths, device, rows)
        return [output.cpu().numpy() for output in outputs]

    def _measure_trunk(self, depth: int, device: torch.device) -> float:
        def run_trunk(pixels: Tensor) -> Tensor:
            return self.compute_activations(pixels, [depth], device)[0]

        return measure_seconds_per_image(run_trunk, self.make_timing_batch(device))[0]

    def make_timing_batch(self, device: torch.device) -> Tensor:
        """Return constant uint8 pixels, so that timing needs no decoded image."""
        return torch.full((self.get_batch_size(device), *self.pixels.shape[1:]), 100, dtype=torch.uint8, device=device)

    def get_batch_size(self, device: torch.device) -> int:
        if device != CPU:
            return CHUNK_IMAGES
        return min(max(MAX_CPU_BATCH_PIXELS // (self._height * self._width), 1), CHUNK_IMAGES)


def measure_seconds_per_image(function: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[float, Tensor]:
    """Return the time of `function` per image of `batch`, and its output."""
    # The first call also builds the modules and, on a GPU, selects the kernels for its shape.
    for inputs in (batch[:1] if batch.device == CPU else batch, batch):
        start_time = time.perf_counter()
        outputs = function(inputs)
        outputs.cpu()  # As when they are cached. It also synchronizes with a GPU.
    return (time.perf_counter() - start_time) / len(batch), outputs


def _get_trunk(checkpoint: CachedCheckpoint, device: torch.device, dtype: torch.dtype | None) -> Trunk:
    trunks = _trunks.setdefault(checkpoint, {})
    if (device, dtype) not in trunks:
        trunks[device, dtype] = checkpoint.backbone.build_trunk(checkpoint.build_classifier(), device, dtype)
    return trunks[device, dtype]


@lru_cache(maxsize=1)
def _get_synthetic_activations(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(CHUNK_IMAGES, *shape, generator=torch.Generator()).half()
