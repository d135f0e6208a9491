"""Checks that training on a device gives the expected losses and outputs. They need no Ray."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpu_checks.cases import Case
from gpu_checks.errors import require_condition
from raysweep.data.device_cache import CPU
from raysweep.training.state import deserialize_state, serialize_state
from raysweep.training.trainer import Trainer, predict_split

PAUSE_STEP = 3
CPU_TOLERANCE = 0.05
"""The largest relative difference from float32 training on the CPU. Rounding errors grow with each step."""
MIN_REPEAT_TOLERANCE = 1e-6
REPEAT_NOISE_FACTOR = 3
"""Runs that should be equal may differ by this multiple of the difference between two identical runs."""


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    losses: np.ndarray
    output_changes: np.ndarray
    """The validation outputs minus those of the untrained model, which would hide an error in the updates."""

    def compute_difference(self, expected: "TrainingResult") -> float:
        """Return the larger of the relative L2 errors of the losses and the outputs."""
        pairs = (self.losses, expected.losses), (self.output_changes, expected.output_changes)
        return float(np.max([np.linalg.norm(actual - target) / np.linalg.norm(target) for actual, target in pairs]))


def train_case(case: Case, device: torch.device, *, pause_step: int | None = None) -> TrainingResult:
    trainer = case.create_trainer(device)
    initial_outputs = _predict_validation(trainer)
    if pause_step is not None:
        trainer.train_until(pause_step)
        checkpoint = serialize_state(trainer.state_dict())
        trainer = case.create_trainer(device)
        trainer.load_state_dict(deserialize_state(checkpoint))
    trainer.train_until(trainer.total_steps)
    losses = torch.stack(trainer.losses).double().cpu().numpy()
    trainer.evaluate_model()
    return TrainingResult(losses=losses, output_changes=_predict_validation(trainer) - initial_outputs)


def _predict_validation(trainer: Trainer[Any]) -> np.ndarray:
    return predict_split(trainer.module, trainer.config, trainer.model, "validation", trainer.device)[0]


def _train_reference(case: Case, device: torch.device) -> tuple[TrainingResult, float]:
    """Return the expected result, and a tolerance that allows for the device's nondeterministic kernels."""
    expected = train_case(case, device)
    repeat_difference = train_case(case, device).compute_difference(expected)
    return expected, max(REPEAT_NOISE_FACTOR * repeat_difference, MIN_REPEAT_TOLERANCE)


def _compare_results(name: str, result: TrainingResult, expected: TrainingResult, tolerance: float) -> str:
    difference = result.compute_difference(expected)
    require_condition(difference <= tolerance, f"the {name} run differs by {difference:.2g}, above {tolerance:.2g}")
    return f"{name} {difference:.2g}"


def check_training(case: Case, device: torch.device) -> str:
    """Compare training on `device` with a resumed run, and with float32 training on the CPU."""
    expected, tolerance = _train_reference(case, device)
    details = [_compare_results("resumed", train_case(case, device, pause_step=PAUSE_STEP), expected, tolerance)]
    if not case.has_dropout:
        details.append(_compare_results("CPU", train_case(case.with_float32(), CPU), expected, CPU_TOLERANCE))
    return f"relative differences: {', '.join(details)}"


def check_memory_recovery(case: Case, device: torch.device) -> str:
    """Run out of memory in the first or second step, then train again in the same process, as a worker does."""
    expected, tolerance = _train_reference(case, device)
    details = []
    for step in (1, 2):
        trainer = case.create_trainer(device)
        trainer.train_until(step - 1)
        trainer.model.register_forward_hook(lambda *_: allocate_gpu_memory(device, fraction=2))
        with suppress(torch.OutOfMemoryError):
            trainer.train_until(step)
        require_condition(trainer.step < step, f"step {step} allocated twice the GPU's memory without an error")
        details.append(_compare_results("recovered", train_case(case, device), expected, tolerance))
    return f"relative differences: {', '.join(details)}"


def allocate_gpu_memory(device: torch.device, *, fraction: float) -> None:
    """Allocate `fraction` of the GPU's memory. On the CPU, which has no cap, simulate the failure."""
    if device == CPU:
        raise torch.OutOfMemoryError("simulated on the CPU")
    byte_count = int(fraction * torch.cuda.get_device_properties(device).total_memory)
    torch.empty(byte_count, dtype=torch.uint8, device=device)
