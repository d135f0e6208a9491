"""The training loop. Progress is counted in examples, so training can pause and resume within an epoch."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raysweep.config.domains import Scalar
from raysweep.config.objective import Objective
from raysweep.models.precision import get_half_dtype, make_autocast
from raysweep.models.serialization import Weights
from raysweep.training.low_rank import LowRankAdamW
from raysweep.training.module import TrainingModule
from raysweep.training.optimizers import get_learning_rate_factor
from raysweep.training.state import restore_layout
from raysweep.training.weight_averaging import (
    WeightAverage,
    find_trainable_batch_norms,
    get_snapshot_steps,
    refresh_batch_norm_statistics,
)

C = TypeVar("C")

GPU_LOSS_CHECK_STEPS = 32
"""The interval between divergence checks on a GPU, where reading a loss forces a synchronization."""
MIN_BATCH_NORM_EXAMPLES = 512
BATCH_NORM_FRACTION = 0.05
"""The fraction of the training examples from which BatchNorm statistics are recomputed before an evaluation."""


class DivergenceError(Exception):
    """The training loss exceeds `max_loss`, or the loss or the validation outputs are not finite."""


def seed_generators(device: torch.device, *entropy: int) -> None:
    """Seed Python, NumPy and torch from `entropy`. The trainer does so per step, so checkpoints need no RNG state."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def preserve_generators() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on the CPU after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_compute_dtype(module: TrainingModule[C], device: torch.device) -> torch.dtype | None:
    return get_half_dtype(device) if device.type in module.mixed_precision_devices else None


def predict_split(
    module: TrainingModule[C],
    config: C,
    model: nn.Module,
    split: str,
    device: torch.device,
    max_examples: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs of `model` and the targets for `split`, or for its first `max_examples` examples."""
    example_count = min(module.summary.sizes[split], max_examples or module.summary.sizes[split])
    outputs, targets = [], []
    model.eval()
    with torch.no_grad(), make_autocast(device, get_compute_dtype(module, device)):
        for start in range(0, example_count, module.evaluation_batch_size):
            indices = np.arange(start, min(start + module.evaluation_batch_size, example_count))
            inputs, batch_targets = module.get_batch(config, split, indices, device)
            output = module.reshape_outputs(model(*inputs), batch_targets)
            outputs.append(output.to(torch.promote_types(output.dtype, torch.float32)))
            targets.append(batch_targets)
    return torch.cat(outputs).cpu().numpy(), torch.cat(targets).cpu().numpy()


class Trainer(Generic[C]):
    """Trains one configuration of a `TrainingModule`, and keeps the weights of its best evaluation."""

    def __init__(
        self,
        module: TrainingModule[C],
        config: C,
        *,
        objective: Objective,
        epochs: float,
        seed: int,
        device: torch.device,
    ) -> None:
        self.module, self.config, self.objective = module, config, objective
        self.seed, self.device = seed, device
        self.training_config = module.get_training_config(config)
        self.train_size = module.summary.sizes["train"]
        self.batch_size = min(self.training_config.batch_size, self.train_size)
        # BatchNorm cannot train on a batch of one, so a single remaining example is added to the previous batch.
        has_single_remainder = self.batch_size > 1 and self.train_size % self.batch_size == 1
        self.steps_per_epoch = math.ceil((self.train_size - has_single_remainder) / self.batch_size)
        self.total_steps = self.get_step_at_epoch(epochs)
        self.step = 0

        seed_generators(device, seed, 0)
        self.model = module.build_model(config).to(device)
        self.optimizer = module.build_optimizer(self.model, config)
        self.peak_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.dtype = get_compute_dtype(module, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

        self.weight_average = WeightAverage(self.model)
        self.batch_norm_steps = self._count_batch_norm_steps()
        self.losses: list[Tensor] = []
        """The loss of each step since the last evaluation."""
        self.best_metrics: dict[str, float] | None = None
        self.best_weights: Weights = {}
        self.best_step = 0
        self.best_temperature = 1.0
        """The temperature that calibrates `best_weights` on the validation split."""
        self._permutation_epoch, self._permutation = -1, np.arange(0)

    def _count_batch_norm_steps(self) -> int:
        if not find_trainable_batch_norms(self.model):
            return 0
        example_count = max(MIN_BATCH_NORM_EXAMPLES, BATCH_NORM_FRACTION * self.train_size)
        return min(math.ceil(example_count / self.batch_size), self.train_size // self.batch_size)

    @property
    def examples_seen(self) -> int:
        epoch, batch_count = divmod(self.step, self.steps_per_epoch)
        return epoch * self.train_size + batch_count * self.batch_size

    @property
    def epochs(self) -> float:
        """The number of epochs trained so far."""
        return self.examples_seen / self.train_size

    def get_step_at_epoch(self, epochs: float) -> int:
        """Return the smallest step count that covers `epochs` epochs."""
        example_count = max(math.ceil(epochs * self.train_size - 1e-10 * self.train_size), 1)
        full_epochs, remainder = divmod(example_count, self.train_size)
        return full_epochs * self.steps_per_epoch + min(math.ceil(remainder / self.batch_size), self.steps_per_epoch)

    def train_until(self, until_step: int, *, timeout_seconds: float = math.inf, average_weights: bool = False) -> None:
        """Train to `until_step` or until the timeout. With `average_weights`, take snapshots for an evaluation."""
        deadline = time.monotonic() + timeout_seconds
        needs_average = average_weights and until_step < self.total_steps
        snapshot_steps = get_snapshot_steps(self.step - len(self.losses), until_step) if needs_average else ()
        self.model.train()
        while self.step < until_step:
            self._train_step()
            if self.step in snapshot_steps:
                self.weight_average.add_snapshot()
            if self.device.type == "cpu" or self.step % GPU_LOSS_CHECK_STEPS == 0 or self.step == until_step:
                loss = self.losses[-1].item()
                if not (math.isfinite(loss) and loss <= self.training_config.max_loss):
                    raise DivergenceError(f"training loss {loss:.3g} at step {self.step}")
            if time.monotonic() >= deadline:
                return

    def _train_step(self) -> None:
        seed_generators(self.device, self.seed, 1, self.step)
        inputs, targets = self.module.get_batch(self.config, "train", self._get_batch_indices(), self.device)
        factor = get_learning_rate_factor(self.step, self.total_steps, self.training_config.warmup)
        for group, peak_learning_rate in zip(self.optimizer.param_groups, self.peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * factor
        with make_autocast(self.device, self.dtype), self._factor_gradients():
            loss = self.module.compute_loss(self.config, self.model(*inputs), targets)
        self.scaler.scale(loss).backward()
        if self.training_config.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            self._clip_gradients(self.training_config.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())
        self.step += 1

    def _factor_gradients(self) -> AbstractContextManager[object]:
        return self.optimizer.factor_gradients() if isinstance(self.optimizer, LowRankAdamW) else nullcontext()

    def _clip_gradients(self, max_norm: float) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        factored_norms = self.optimizer.compute_factored_norms() if isinstance(self.optimizer, LowRankAdamW) else []
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm([*gradients, *factored_norms], foreach=True)
        if self.optimizer.defaults.get("fused") and not self.scaler.is_enabled():
            # Fused optimizers divide by `grad_scale` during the update, which saves a pass over the gradients.
            scale = ((norm + 1e-6) / max_norm).clamp(min=1).float()
            self.optimizer.grad_scale = scale  # type: ignore[attr-defined]
        else:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=True)

    def _get_batch_indices(self) -> np.ndarray:
        epoch, batch = divmod(self.step, self.steps_per_epoch)
        if self._permutation_epoch != epoch:
            self._permutation_epoch = epoch
            self._permutation = np.random.default_rng([self.seed, epoch]).permutation(self.train_size)
        end = self.train_size if batch == self.steps_per_epoch - 1 else (batch + 1) * self.batch_size
        return self._permutation[batch * self.batch_size : end]

    def evaluate_model(self) -> tuple[float, dict[str, float]]:
        """Return the mean training loss since the last call and the validation metrics, and update `best_weights`."""
        with self._use_evaluation_weights():
            outputs, targets = predict_split(self.module, self.config, self.model, "validation", self.device)
            if not np.isfinite(outputs).all():
                raise DivergenceError(f"validation outputs are not finite at step {self.step}")
            metrics = self.module.target_spec.compute_metrics(outputs, targets)
            get_sort_key = self.objective.get_sort_key
            if self.best_metrics is None or get_sort_key(metrics) < get_sort_key(self.best_metrics):
                self.best_metrics, self.best_weights, self.best_step = metrics, self._copy_weights(), self.step
                self.best_temperature = self.module.fit_temperature(outputs, targets)
        train_loss = torch.stack(self.losses).float().mean().item()
        self.losses = []
        return train_loss, metrics

    def compute_evaluation_weights(self) -> Weights:
        """Return the weights that `evaluate_model` would score at this step."""
        with self._use_evaluation_weights():
            return self._copy_weights()

    @contextmanager
    def _use_evaluation_weights(self) -> Iterator[None]:
        with self.weight_average.apply_to_model():
            if self.batch_norm_steps:
                with make_autocast(self.device, self.dtype):
                    refresh_batch_norm_statistics(self.model, self._iter_batch_norm_batches())
            yield

    def _iter_batch_norm_batches(self) -> Iterator[tuple[Any, ...]]:
        seed_generators(self.device, self.seed, 2)
        shape = (self.batch_norm_steps, self.batch_size)
        for indices in np.random.default_rng(self.seed).choice(self.train_size, shape, replace=False):
            yield self.module.get_batch(self.config, "train", indices, self.device)[0]

    def _copy_weights(self) -> Weights:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "weights": self._copy_weights(),
            "optimizer": self.optimizer.state_dict()["state"],
            # Optimizers such as Prodigy and schedule-free AdamW keep counters and estimates in their groups.
            "param_groups": [
                {name: value for name, value in group.items() if isinstance(value, Scalar | Tensor)}
                for group in self.optimizer.param_groups
            ],
            "scaler": self.scaler.state_dict(),
            "average": self.weight_average.state_dict(),
            "losses": torch.stack(self.losses) if self.losses else [],
            "best_metrics": self.best_metrics,
            "best_step": self.best_step,
            "best_weights": self.best_weights,
            "best_temperature": self.best_temperature,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.best_step = state["step"], state["best_step"]
        self.best_metrics, self.best_weights = state["best_metrics"], state["best_weights"]
        self.best_temperature = state.get("best_temperature", 1.0)
        self.losses = [loss.to(self.device) for loss in state["losses"]]
        self.model.load_state_dict(state["weights"])
        self.weight_average.load_state_dict(state["average"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        for group, saved in zip(self.optimizer.param_groups, state.get("param_groups", ()), strict=False):
            group |= {
                name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in saved.items()
            }
        # Fused kernels assume that each moment has the same strides as its parameter.
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.ndim > 1 and moment.shape == parameter.shape:
                    moments[name] = restore_layout(moment, parameter)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
