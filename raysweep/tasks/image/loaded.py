"""The ViT task with its data loaded."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.config.progress import ProgressCallback
from raysweep.data.cache import CachedArray, get_cache_directory
from raysweep.data.images.dataset import ImageData
from raysweep.data.sparse_cache import read_rows
from raysweep.models.activation_cache import ActivationCache
from raysweep.models.backbones.checkpoint import CachedCheckpoint, get_shared_classifier
from raysweep.models.backbones.layers import TrainableModel
from raysweep.models.serialization import Weights, save_settings
from raysweep.storage.checkpoints import SplitOutputs, get_weights_name
from raysweep.tasks.image import ViTConfig
from raysweep.tasks.image.augmentation import augment_images
from raysweep.tasks.image.auto_checkpoints import AUTO
from raysweep.tasks.image.checkpoint_loader import CheckpointLoader
from raysweep.tasks.image.depth import BlockDepthPolicy
from raysweep.tasks.image_classification import ImageClassificationTask
from raysweep.tasks.interface import PreparationCost, SavedTrial
from raysweep.tasks.model_catalog import ModelCatalog
from raysweep.training.linear_probe import predict_outputs
from raysweep.training.module import TrainingConfig
from raysweep.training.optimizers import make_optimizer
from raysweep.training.state import deserialize_weights
from raysweep.training.workers import Workers

PROBE_BLOCKS = 0
"""The `trainable_blocks` of a linear probe, whose weights are those of the classifier alone."""


class LoadedViTTask(ImageClassificationTask[ViTConfig]):
    """Trains the last blocks of a backbone on cached activations, or all of its layers on pixels."""

    evaluation_batch_size = 32

    def __init__(self, images: ImageData, checkpoint: CachedCheckpoint, loader: CheckpointLoader) -> None:
        super().__init__(images, loader.settings.precision)
        self.loader, self.augment = loader, loader.settings.augment
        self.example_pixels = images.pixels
        """Decoded by `load`. After `with_checkpoint`, `images.pixels` is decoded only if trials need it."""
        self.feature_array: CachedArray | None = None
        """The input of a linear probe."""
        self._set_checkpoint(checkpoint)
        if loader.is_unresolved:
            names = loader.list_names()
            self.model_name = AUTO if loader.is_pinned else f"one of {', '.join(names)}"

    def _set_checkpoint(self, checkpoint: CachedCheckpoint) -> None:
        spec = self.target_spec
        self.checkpoint = checkpoint.with_labels(spec.output_names, spec.transformers_problem_type)
        self.backbone, self.model_name = self.checkpoint.backbone, self.checkpoint.name
        self.depth_policy = BlockDepthPolicy(block_count=self.backbone.block_count)
        int8_rows = self.images.splits["train"] if self.loader.settings.trunk_quantization else None
        self.activation_cache = ActivationCache(self.checkpoint, self.images.pixels, self.precision, int8_rows)

    def with_checkpoint(self, checkpoint: CachedCheckpoint) -> "LoadedViTTask":
        task, resize = copy.copy(self), checkpoint.backbone.preprocessing.make_resize()
        task.images = replace(self.images, pixels=self.images.pixel_source.get_array(resize))
        task._set_checkpoint(checkpoint)
        return task

    def build_format_1_task(self) -> "LoadedViTTask | None":
        checkpoint = None if self.loader.is_unresolved else self.checkpoint.make_format_1_version()
        return self.with_checkpoint(checkpoint) if checkpoint else None

    def build_model_catalog(self, seed: int) -> ModelCatalog:
        from raysweep.tasks.image.catalog import CheckpointCatalog  # It imports this module.

        return CheckpointCatalog(self, seed)

    def get_example(self, split: str, index: int) -> tuple[str, np.ndarray]:
        row = self.images.splits[split][index]
        return self.images.names[row], self.example_pixels.open_memmap()[row]

    def count_frozen_blocks(self, config: ViTConfig) -> int:
        return self.backbone.count_frozen_blocks(config.trainable_blocks)

    def describe_training(self, config: ViTConfig) -> str:
        if self.loader.is_unresolved and config.checkpoint is None:
            return f"Backbones, in order of preference: {', '.join(self.loader.list_names())}."
        frozen_blocks = self.count_frozen_blocks(config)
        layers = self.backbone.describe_trainable_layers(frozen_blocks)
        if frozen_blocks:
            return f"Training {layers} on a shared trunk."
        return f"Training {layers}, {'with' if self.augment else 'without'} augmentation."

    def get_cached_arrays(self, config: ViTConfig) -> list[CachedArray]:
        return self.activation_cache.list_required_arrays(self.count_frozen_blocks(config))

    def estimate_preparation(self, config: ViTConfig, workers: Workers) -> PreparationCost:
        cache, depth = self.activation_cache, self.count_frozen_blocks(config)
        if not cache.can_cache(depth) or (array := cache.get_array(depth)).is_ready:
            return PreparationCost()
        seconds = cache.estimate_fill_seconds(depth, workers.map_items)
        return PreparationCost(seconds=seconds, disk_bytes=array.missing_bytes)

    def prepare_shared_data(
        self, configs: Sequence[ViTConfig], workers: Workers, progress: ProgressCallback
    ) -> list[str]:
        cache = self.activation_cache
        skipped_depths = cache.fill_depths(map(self.count_frozen_blocks, configs), workers.map_items, progress)
        return [
            f"The trunk cache for {self.backbone.block_count - depth} trainable blocks "
            f"({cache.get_array(depth).missing_bytes / 1e9:.1f} GB) doesn't fit in {get_cache_directory()}, "
            "so those trials run uncached, which is far slower."
            for depth in skipped_depths
        ]

    def make_profiling_copy(self, config: ViTConfig) -> "LoadedViTTask":
        if not self.activation_cache.can_cache(self.count_frozen_blocks(config)):
            return self
        task = copy.copy(self)
        task.activation_cache = self.activation_cache.make_synthetic_copy()
        return task

    def get_training_config(self, config: ViTConfig) -> TrainingConfig:
        return TrainingConfig(batch_size=config.batch_size, warmup=config.warmup, max_grad_norm=1.0)

    def build_model(self, config: ViTConfig) -> TrainableModel:
        return self.backbone.build_trainable_model(
            get_shared_classifier(self.checkpoint),
            frozen_blocks=self.count_frozen_blocks(config),
            keep_tokens=config.keep_tokens,
        )

    def build_optimizer(self, model: nn.Module, config: ViTConfig) -> torch.optim.Optimizer:
        return make_optimizer(
            "low_rank_adamw", model, learning_rate=config.learning_rate, weight_decay=config.weight_decay
        )

    def compute_loss(self, config: ViTConfig, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.target_spec.compute_loss(
            self.reshape_outputs(outputs, targets),
            targets,
            label_smoothing=config.label_smoothing,
            logit_adjustment=self.get_logit_adjustment(config),
        )

    def get_batch(
        self, config: ViTConfig, split: str, indices: np.ndarray, device: torch.device
    ) -> tuple[tuple[Tensor], Tensor]:
        rows = self.images.splits[split][indices]
        if depth := self.count_frozen_blocks(config):
            keep_tokens = config.keep_tokens if split == "train" else 1.0
            inputs = self.activation_cache.load_activations(depth, rows, device, keep_tokens)
        else:
            inputs = self._preprocess_images(rows, device, augment=self.augment and split == "train")
        return (inputs,), self.load_labels(rows, device)

    def _preprocess_images(self, rows: np.ndarray, device: torch.device, *, augment: bool) -> Tensor:
        preprocessing, pixels = self.backbone.preprocessing, self.load_pixels(rows, device).permute(0, 3, 1, 2)
        if augment:
            aspect_ratios = self.images.aspects[rows] if preprocessing.changes_aspect_ratio else np.ones(len(rows))
            pixels = augment_images(pixels, aspect_ratios)
        return preprocessing.normalize_pixels(pixels)

    def predict_trials(self, trials: Sequence[SavedTrial], split: str, workers: Workers) -> Iterator[SplitOutputs]:
        trained = [trial for trial in trials if trial.config.trainable_blocks != PROBE_BLOCKS]
        outputs = iter(super().predict_trials(trained, split, workers))
        for trial in trials:
            yield next(outputs) if trial in trained else self._predict_probe(trial, split)

    def _predict_probe(self, trial: SavedTrial, split: str) -> SplitOutputs:
        assert self.feature_array is not None
        weights, temperature = deserialize_weights(trial.store.read_bytes(get_weights_name(trial.checkpoint_key)))
        features = read_rows(self.feature_array, self.images.splits[split])
        return SplitOutputs(predict_outputs(self.target_spec, weights, features) / temperature, self.get_targets(split))

    def fold_temperature(self, config: ViTConfig, weights: Weights, temperature: float) -> Weights | None:
        if config.trainable_blocks == PROBE_BLOCKS:
            return {name: tensor / temperature for name, tensor in weights.items()}
        return super().fold_temperature(config, weights, temperature)

    def write_model(self, config: ViTConfig, weights: Weights, directory: Path) -> None:
        is_probe = config.trainable_blocks == PROBE_BLOCKS
        model = self.build_model(replace(config, trainable_blocks=1) if is_probe else config)
        (model.classifier if is_probe else model).load_state_dict(weights)
        self.fold_target_scale(model)
        self.backbone.export_model(model.merge_into(self.checkpoint.build_classifier()), directory)
        save_settings(directory, "transformers", self.get_model_settings())
