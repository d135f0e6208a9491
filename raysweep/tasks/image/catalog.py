"""The image task's checkpoints as a `ModelCatalog`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from raysweep.config.objective import CLASS_AVERAGED_METRICS
from raysweep.config.progress import ProgressCallback
from raysweep.data.images.other_sizes import decode_all_rows, decode_rows
from raysweep.data.sampling import order_examples, restrict_summary
from raysweep.data.sparse_cache import list_missing_rows, read_rows
from raysweep.models.feature_cache import FeatureCache
from raysweep.models.serialization import Weights
from raysweep.storage.model_selection import CrossValidation, ModelEntry
from raysweep.tasks.image import ViTConfig
from raysweep.tasks.image.auto_checkpoints import AUTO_CHECKPOINTS, PUBLISHED_CHECKPOINT
from raysweep.tasks.image.loaded import PROBE_BLOCKS, LoadedViTTask
from raysweep.tasks.model_catalog import ExampleCounts, FeatureSpeed, FittedProbe, ModelCatalog, PretrainedModel
from raysweep.training.linear_probe import (
    Examples,
    compute_squared_errors,
    cross_validate_probe,
    fit_probe,
    predict_outputs,
    refit_probe,
)
from raysweep.training.workers import Workers

MAX_UNCACHED_PIXEL_BYTES = 2**29
"""If a pass needs more decoded pixels than this, all images are decoded into the cache instead of into memory."""


class CheckpointCatalog(ModelCatalog):
    field_name = "checkpoint"

    def __init__(self, task: LoadedViTTask, seed: int) -> None:
        self.task, self.loader, self.seed = task, task.loader, seed
        self.names = self.loader.list_names()
        self.is_searched = self.loader.is_unresolved
        self.reference_name = PUBLISHED_CHECKPOINT if PUBLISHED_CHECKPOINT in self.names else None

    @cached_property
    def orders(self) -> dict[str, np.ndarray]:
        """The indices within each split, in the order in which samples grow. Each depends only on its own split."""
        task, orders = self.task, {}
        for split, size in task.summary.sizes.items():
            strata = task.target_spec.get_strata(task.get_targets(split), np.arange(size))
            orders[split] = order_examples(size, strata, self.seed)
        return orders

    def load_model(self, name: str) -> "FrozenBackbone":
        task = self.task
        if name != self.loader.first_name:
            task = task.with_checkpoint(self.loader.load_checkpoint(name))
        return FrozenBackbone(name, task, self.orders)

    def list_names_by_size(self) -> list[str]:
        if not self.loader.is_pinned:
            return list(self.names)
        return sorted(self.names, key=lambda name: AUTO_CHECKPOINTS[name].download_bytes)


class FrozenBackbone(PretrainedModel):
    def __init__(self, name: str, task: LoadedViTTask, orders: dict[str, np.ndarray]) -> None:
        self.name, self.task, self.orders = name, task, orders
        self.loader, self.resize = task.loader, task.backbone.preprocessing.make_resize()
        self.features = FeatureCache(task.activation_cache, task.count_frozen_blocks(self.loader.defaults))

    def build_entry(self) -> ModelEntry:
        checkpoint = self.task.checkpoint
        return ModelEntry(
            name=self.name,
            digest=checkpoint.name,
            parameter_count=math.prod(checkpoint.weights.shape),
            license=self.loader.find_license(self.name),
        )

    def measure_speed(self, workers: Workers, worker_count: int) -> FeatureSpeed:
        latency_seconds, feature_seconds = self.features.measure_seconds(workers.map_items, worker_count)
        return FeatureSpeed(latency_seconds=latency_seconds, feature_seconds=feature_seconds)

    def count_cached_examples(self) -> ExampleCounts:
        counts = {}
        for split, size in self.task.summary.sizes.items():
            rows = self._get_rows(split, size)
            is_missing = np.isin(rows, list_missing_rows(self.features.array, rows))
            counts[split] = int(is_missing.argmax()) if is_missing.any() else size
        return counts

    def compute_features(
        self, counts: ExampleCounts, configs: Sequence[ViTConfig], workers: Workers, progress: ProgressCallback
    ) -> int:
        rows = np.concatenate([self._get_rows(split, count) for split, count in counts.items()])
        rows = list_missing_rows(self.features.array, rows)
        missing_bytes = len(rows) * self.task.images.pixels.row_bytes
        if missing_bytes > MAX_UNCACHED_PIXEL_BYTES and not self.features.has_activations:
            self.prepare_training(progress)
        self.features.fill_rows(
            rows,
            map(self.task.count_frozen_blocks, configs),
            workers.map_items,
            decode_rows=self._decode_rows,
            label=f"Embedding images with {self.name}",
            progress=progress,
        )
        return len(rows)

    def cross_validate(self, train_count: int, metric_name: str) -> CrossValidation:
        spec, (features, targets) = self.task.target_spec, self.read_examples("train", train_count)
        groups = np.unique(self.task.images.groups[self._get_rows("train", train_count)], return_inverse=True)[1]
        if not groups.any():  # A single group can't be held out.
            groups = np.arange(len(groups))
        adjustment = self.task.get_logit_adjustment(self.loader.defaults)
        outputs = cross_validate_probe(spec, (features, targets), adjustment, groups)
        errors = compute_squared_errors(spec, outputs, targets, is_class_averaged=metric_name in CLASS_AVERAGED_METRICS)
        return spec.compute_metrics(outputs, targets), np.bincount(groups, errors) / np.bincount(groups).mean()

    def fit_probe(self, counts: ExampleCounts) -> FittedProbe:
        spec, adjustment = self.task.target_spec, self.task.get_logit_adjustment(self.loader.defaults)
        train, validation = (self.read_examples(split, counts[split]) for split in ("train", "validation"))
        weights, penalty = fit_probe(spec, train, validation, adjustment)
        outputs = predict_outputs(spec, weights, validation[0])
        return FittedProbe(
            values={"trainable_blocks": PROBE_BLOCKS, "weight_decay": penalty},
            metrics=spec.compute_metrics(outputs, validation[1]),
            weights=weights,
            temperature=self.task.fit_temperature(outputs, validation[1]),
        )

    def refit_probe(self, config: ViTConfig) -> Weights:
        task, train = self.task, self.read_examples("train", self.task.summary.sizes["train"])
        return refit_probe(task.target_spec, train, config.weight_decay, task.get_logit_adjustment(config))

    def build_task(self, counts: ExampleCounts) -> LoadedViTTask:
        task, images = copy.copy(self.task), self.task.images
        indices = {split: np.sort(self.orders[split][:count]) for split, count in counts.items()}
        splits = {split: images.splits[split][indices[split]] for split in indices}
        summary = task.target_spec.update_summary(restrict_summary(task.summary, indices), images.labels, splits)
        task.images, task.summary = replace(images, splits=splits, summary=summary), summary
        task.feature_array = self.features.array
        return task

    def prepare_training(self, progress: ProgressCallback) -> None:
        if not self.task.images.pixels.is_ready:
            with self.loader.open_listing() as listing:
                decode_all_rows(listing, self.task.images.pixel_source, self.resize, progress)

    def _decode_rows(self, rows: np.ndarray) -> np.ndarray:
        with self.loader.open_listing() as listing:
            return decode_rows(listing, self.task.images.pixel_source, self.resize, rows)

    def _get_rows(self, split: str, count: int) -> np.ndarray:
        return np.asarray(self.task.images.splits[split][self.orders[split][:count]])

    def read_examples(self, split: str, count: int) -> Examples:
        rows = self._get_rows(split, count)
        return read_rows(self.features.array, rows), self.task.images.labels[rows]
