"""Estimating a trial's time and memory from a few training steps."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch

from raysweep.config.objective import Objective
from raysweep.training.cost import STATE_COPIES, TrialCost
from raysweep.training.module import TrainingModule
from raysweep.training.trainer import Trainer, predict_split

TIMING_SECONDS = 0.25
"""The time limit for the timed training steps of one configuration."""
MAX_TIMED_STEPS = 30
MEMORY_PROBE_STEPS = 3
PROFILING_TIMEOUT_SECONDS = 5.0
"""The time after which `profile_configs` starts no further configuration."""


def profile_configs(
    module: TrainingModule[Any], objective: Objective, configs: Sequence[Any], device: torch.device
) -> list[TrialCost | None]:
    """Return the costs of as many leading `configs` as fit in `PROFILING_TIMEOUT_SECONDS`.

    None marks a configuration that raised an exception. Its trial reports the error later.
    """
    start_time = time.perf_counter()
    costs: list[TrialCost | None] = []
    for config in configs:
        cost = None
        with suppress(Exception):
            cost = _profile_config(module.make_profiling_copy(config), config, objective, device)
        costs.append(cost)
        if time.perf_counter() - start_time > PROFILING_TIMEOUT_SECONDS:
            break
    return costs


def run_memory_probe(module: TrainingModule[Any], config: Any, objective: Objective, device: torch.device) -> None:
    """Train a few steps and evaluate one batch. Unprepared shared data is computed too, so the peak includes it."""
    trainer = _make_profiling_trainer(module, config, objective, device)
    trainer.train_until(1)  # Lazy layers allocate their weights in the first step.
    trainer.weight_average.add_snapshot()
    trainer.train_until(MEMORY_PROBE_STEPS)
    predict_split(module, config, trainer.model, "validation", device, module.evaluation_batch_size)


def _make_profiling_trainer(
    module: TrainingModule[Any], config: Any, objective: Objective, device: torch.device
) -> Trainer[Any]:
    # With this many epochs, every profiled step is early in the warm-up, where no learning rate diverges.
    return Trainer(module, config, objective=objective, epochs=1e6, seed=0, device=device)


def _profile_config(module: TrainingModule[Any], config: Any, objective: Objective, device: torch.device) -> TrialCost:
    start_time = time.perf_counter()
    trainer = _make_profiling_trainer(module, config, objective, device)
    setup_seconds = time.perf_counter() - start_time

    trainer.train_until(1)
    start_time = time.perf_counter()
    trainer.train_until(MAX_TIMED_STEPS, timeout_seconds=TIMING_SECONDS)
    trainer.losses[-1].item()  # Synchronizes with the GPU.
    step_seconds = (time.perf_counter() - start_time) / (trainer.step - 1)

    start_time = time.perf_counter()
    max_examples = module.evaluation_batch_size * (1 if step_seconds > TIMING_SECONDS else 3)
    outputs, _ = predict_split(module, config, trainer.model, "validation", device, max_examples)
    example_count = module.summary.sizes["validation"] + trainer.batch_norm_steps * trainer.batch_size
    evaluation_seconds = (time.perf_counter() - start_time) * example_count / len(outputs)

    memory = psutil.Process().memory_info()
    state_bytes = STATE_COPIES * sum(tensor.nbytes for tensor in trainer.model.state_dict().values())
    return TrialCost(
        setup_seconds=setup_seconds,
        epoch_seconds=step_seconds * trainer.steps_per_epoch,
        evaluation_seconds=evaluation_seconds,
        memory_bytes=memory.rss - getattr(memory, "shared", 0),
        state_bytes=state_bytes,
    )
