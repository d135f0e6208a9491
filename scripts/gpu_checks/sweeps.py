"""Checks of whole sweeps through Ray, with several trials on one GPU."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import raysweep
from gpu_checks.cases import PointConfig, create_point_splits
from gpu_checks.errors import require_condition
from gpu_checks.training import allocate_gpu_memory
from raysweep import Experiment, TorchTask, choice, ordered
from raysweep.data.device_cache import CPU
from raysweep.report.run import Run

GPU_FRACTION = 0.25
MIN_DIGITS_ACCURACY = 0.5


@dataclass(frozen=True, kw_only=True)
class AllocatingConfig(PointConfig):
    exceeds_cap: bool = False


class AllocatingModel(nn.Linear):
    """With `exceeds_cap`, a training step allocates more than its trial may use, but less than the GPU has."""

    def __init__(self, config: AllocatingConfig) -> None:
        super().__init__(2, 2)
        self.exceeds_cap = config.exceeds_cap

    def forward(self, points: Tensor) -> Tensor:
        if self.training and self.exceeds_cap:
            allocate_gpu_memory(points.device, fraction=GPU_FRACTION)
        return super().forward(points)


def check_memory_cap(directory: Path, device: torch.device) -> str:
    """Trials that exceed their fraction of the GPU fail with advice, and the other trials complete."""
    experiment = Experiment(
        task=TorchTask(data=create_point_splits, model=AllocatingModel),
        space=AllocatingConfig(learning_rate=ordered(0.01, 0.02, 0.04, 0.08), exceeds_cap=choice(False, True)),
        searcher="grid",
        prune=False,
        epochs=1,
    )
    gpu_fraction = 0 if device == CPU else GPU_FRACTION
    records = _run_sweep(experiment, out=directory / "memory-cap", gpus_per_trial=gpu_fraction).records
    expected_error = "--gpus-per-trial" if gpu_fraction else "OutOfMemoryError"
    for record in records:
        require_condition(
            expected_error in str(record.error) if record.config["exceeds_cap"] else record.status == "completed",
            f"the trial with {record.config} has status={record.status!r} and error={record.error!r}",
        )
    failed_count = sum(record.status == "failed" for record in records)
    return f"{failed_count} trials ran out of memory, and the other {len(records) - failed_count} completed"


def check_packed_sweep(directory: Path, device: torch.device, *, trial_count: int, epochs: int) -> str:
    """`resnet_digits` learns, with concurrent trials at the GPU fraction that raysweep chooses."""
    gpu_fraction = 0 if device == CPU else None
    run = _run_sweep(
        "resnet_digits", out=directory / "packed", trials=trial_count, epochs=epochs, gpus_per_trial=gpu_fraction
    )
    errors = [record.error for record in run.records if record.status == "failed"]
    require_condition(not errors, f"trials failed with {errors}")
    segments = [segment for record in run.records for segment in record.segments]
    if device != CPU:
        require_condition(all(segment.gpus for segment in segments), "some trials had no GPU")
        is_packed = any(
            first.gpus == second.gpus and first.pid != second.pid for first, second in combinations(segments, 2)
        )
        require_condition(is_packed, "no GPU had more than one worker")
    assert run.summary is not None
    accuracy = run.summary["best"]["test"]["accuracy"]
    require_condition(accuracy >= MIN_DIGITS_ACCURACY, f"the test accuracy is only {accuracy:.1%}")
    return f"{len({segment.pid for segment in segments})} workers, test accuracy {accuracy:.1%}"


def _run_sweep(experiment: Experiment[Any] | str, **options: Any) -> Run:
    with redirect_stdout(io.StringIO()):
        return raysweep.run(experiment, seeds=0, **options)
