"""A user-defined PyTorch task with its data loaded."""

import copy
import re
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.config.errors import SweepError
from raysweep.config.progress import ProgressCallback
from raysweep.config.settings import get_field_values
from raysweep.data.cache import compute_digest
from raysweep.data.device_cache import CPU
from raysweep.data.merged_splits import merge_split_counts
from raysweep.models.serialization import Weights, save_model
from raysweep.targets.spec import TargetSpec
from raysweep.tasks.code_digests import compute_code_digests
from raysweep.tasks.torch import TorchTask
from raysweep.tasks.torch.datasets import call_data_function, concatenate_subsets, prepare_subsets
from raysweep.tasks.torch.items import list_input_names
from raysweep.tasks.torch.model_calls import add_call_hooks
from raysweep.tasks.torch.targets import encode_batch_targets
from raysweep.tasks.trainable import TrainableTask
from raysweep.training.module import TrainingConfig
from raysweep.training.optimizers import make_optimizer
from raysweep.training.trainer import seed_generators

C = TypeVar("C")


class LoadedTorchTask(TrainableTask[C]):
    can_calibrate = False

    def __init__(
        self, task: TorchTask[C], data: str | None, *, defaults: C, seed: int, progress: ProgressCallback
    ) -> None:
        for name in ["batch_size"] if task.optimizer else ["batch_size", "learning_rate"]:
            if not hasattr(defaults, name):
                raise SweepError(f"{type(defaults).__name__} needs a {name} field for TorchTask.")
        # Storing `task` would serialize its data function, with its closure, for every worker.
        self.model_factory, self.optimizer_factory, self.loss_function = task.model, task.optimizer, task.loss
        self.can_adjust_logits = task.loss is None
        seed_generators(CPU, seed)  # Makes a `random_split` in the data function reproducible on resume.
        splits = call_data_function(task.data, data)
        # The data function is identified by the data that it returns. It may also set globals that the model reads.
        self.input_digests = compute_code_digests(
            {"model": task.model, "optimizer": task.optimizer, "loss": task.loss, "space": type(defaults)}
        )
        self.subsets, self.summary = prepare_subsets(
            splits, problem_type=task.declared_problem_type, seed=seed, progress=progress
        )
        self.input_names = list_input_names(splits.train[0])
        spec = TargetSpec(
            problem_type=self.summary.problem_type or "classification", classes=tuple(self.summary.classes)
        )
        self.regression = spec.is_regression
        # A user's model predicts the target's units, and its loss is not scaled.
        self.target_spec = spec if self.regression else spec.fit_statistics(self.get_targets("train"))
        # 16-bit outputs are fine for logits, but would round a predicted value to two or three digits.
        self.mixed_precision_devices = ("cuda",) if task.precision == "mixed" and not self.regression else ()
        model = self.build_model(defaults)
        self._check_outputs(model, defaults)
        self.model_name = f"{type(model).__name__} {compute_digest(re.sub('0x[0-9a-f]+', '', repr(model)))[:8]}"
        self.evaluation_batch_size = max(self.get_training_config(defaults).batch_size, 1)

    def get_targets(self, split: str) -> np.ndarray:
        return self.subsets[split].targets

    def _check_outputs(self, model: nn.Module, config: C) -> None:
        inputs, targets = self.get_batch(config, "train", np.arange(min(2, self.summary.sizes["train"])), CPU)
        with torch.no_grad():
            outputs = model.to(CPU).eval()(*inputs)
        expected_shape = tuple(targets.shape) if self.regression else (len(targets), len(self.summary.classes))
        if outputs.numel() != targets.numel() if self.regression else outputs.shape != expected_shape:
            unit = "target" if self.regression else "class"
            raise SweepError(
                f"The model must return one output per {unit}: "
                f"shape {expected_shape} for this batch, not {tuple(outputs.shape)}."
            )

    def merge_splits(self) -> Self:
        task = copy.copy(self)
        task.subsets = self.subsets | {"train": concatenate_subsets(self.subsets)}
        task.summary = merge_split_counts(self.summary)
        return task

    def get_training_config(self, config: Any) -> TrainingConfig:
        optional = {name: getattr(config, name) for name in ("warmup", "max_grad_norm") if hasattr(config, name)}
        return TrainingConfig(batch_size=config.batch_size, **optional)

    def build_model(self, config: C) -> nn.Module:
        # If the factory returns a shared module, its trained weights must not persist into the next trial.
        model = self.model_factory(config)
        # deepcopy rejects non-leaf tensors, which weight_norm and pruning hooks store and recompute in each pass.
        attributes = (value for layer in model.modules() for value in vars(layer).values())
        memo = {
            id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and not value.is_leaf
        }
        model = copy.deepcopy(model, memo)
        add_call_hooks(model, self.input_names)
        return model

    def build_optimizer(self, model: nn.Module, config: Any) -> torch.optim.Optimizer:
        if self.optimizer_factory is not None:
            return self.optimizer_factory(model, config)
        weight_decay = getattr(config, "weight_decay", 0.0)
        return make_optimizer("adamw", model, learning_rate=config.learning_rate, weight_decay=weight_decay)

    def get_batch(
        self, config: C, split: str, indices: np.ndarray, device: torch.device
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        # NumPy arrays default to float64, which a float32 model rejects.
        columns = (
            column.float() if column.dtype == torch.float64 else column
            for column in self.subsets[split].get_batch(indices)
        )
        *inputs, targets = (column.to(device, non_blocking=True) for column in columns)
        return tuple(inputs), encode_batch_targets(self.target_spec, targets)

    def reshape_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # `squeeze()` also removes a batch dimension of 1, and shapes [n, 1] and [n] would broadcast to [n, n].
        return outputs.reshape(targets.shape if self.regression else (len(targets), -1))

    def compute_loss(self, config: C, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.loss_function is not None:
            return self.loss_function(self.reshape_outputs(outputs, targets), targets, config)
        return super().compute_loss(config, outputs, targets)

    def write_model(self, config: C, weights: Weights, directory: Path) -> None:
        save_model(directory, "pytorch", weights, {"config": get_field_values(config)} | self.target_spec.to_settings())
