"""Measure a trial's peak GPU memory at the largest configuration in the search space."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from raysweep.config.depth import DepthPolicy
from raysweep.config.domains import Choice, Domain, Scalar
from raysweep.config.objective import Objective
from raysweep.config.space import SearchSpace, Values, ValuesKey, get_values_key
from raysweep.data.device_cache import DEVICE_CACHE_FRACTION, clear_device_cache, get_device_cache_bytes
from raysweep.tasks.interface import LoadedTask
from raysweep.training.device import CUDA_CONTEXT_BYTES

MEMORY_SAFETY_FACTOR = 1.2
"""Covers fragmentation, and batches that need more memory than the measured ones."""
MAX_TRIALS_PER_GPU = 8
RANDOM_SAMPLE_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class PeakMemory:
    trial_bytes: float
    """Infinite if the trial runs out of memory on a whole device."""
    device_bytes: int

    @property
    def max_trials_per_gpu(self) -> int:
        process_bytes = MEMORY_SAFETY_FACTOR * self.trial_bytes / (1 - DEVICE_CACHE_FRACTION) + CUDA_CONTEXT_BYTES
        return min(max(math.floor(self.device_bytes / process_bytes), 1), MAX_TRIALS_PER_GPU)


def measure_peak_memory(
    loaded_task: LoadedTask[Any],
    space: SearchSpace[Any],
    objective: Objective,
    defaults: Values,
    depth_policy: DepthPolicy,
    device: torch.device,
) -> PeakMemory | None:
    """Run on a worker that has a whole GPU. Return None if `device` is not CUDA or every configuration fails."""
    if device.type != "cuda":
        return None

    def list_deeper_values(values: Values) -> list[Values]:
        return [values | step.depth for step in depth_policy.list_steps(values)]

    def measure_bytes(values: Values) -> float:
        clear_device_cache()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            loaded_task.run_memory_probe(objective, space.build_config(values), device)
        except torch.OutOfMemoryError:
            return math.inf
        except Exception:  # The trial with this configuration reports the error.
            return 0
        # PeakMemory reserves DEVICE_CACHE_FRACTION for the cached arrays.
        return torch.cuda.max_memory_reserved() - get_device_cache_bytes()

    trial_bytes = find_max_bytes(space, defaults, list_deeper_values, measure_bytes)
    return PeakMemory(trial_bytes=trial_bytes, device_bytes=torch.cuda.mem_get_info()[1]) if trial_bytes else None


def find_max_bytes(
    space: SearchSpace[Any],
    defaults: Values,
    list_deeper_values: Callable[[Values], list[Values]],
    measure_bytes: Callable[[Values], float],
) -> float:
    """Maximize `measure_bytes` over `space` and over all depths.

    The direction in which a hyperparameter increases memory is unknown, so this does one pass of coordinate ascent
    over the extreme values of each domain.
    """

    @cache
    def measure_key(key: ValuesKey) -> float:
        return measure_bytes(dict(key))

    def measure_values(values: Values) -> float:
        return measure_key(get_values_key(values))

    def measure_point(point: Values) -> float:
        values = space.complete_values(point)
        return measure_values(values) if space.is_allowed(values) else 0

    generator = np.random.default_rng(0)
    upper_bounds = {name: _list_extreme_values(domain)[-1] for name, domain in space.domains.items()}
    samples = [space.from_unit(generator.random(len(space.domains)).tolist()) for _ in range(RANDOM_SAMPLE_COUNT)]
    largest = max([upper_bounds, *samples], key=measure_point)
    # An inactive conditional value stays at its upper bound, so that the choice that activates it is measured there.
    largest = {
        name: largest[name] if space.is_active(name, space.complete_values(largest)) else upper_bound
        for name, upper_bound in upper_bounds.items()
    }
    for name, domain in space.domains.items():
        candidates = [largest | {name: value} for value in _list_extreme_values(domain)]
        largest = max([largest, *candidates], key=measure_point)

    visited: list[Values] = []
    pending = [defaults, *filter(space.is_allowed, [space.complete_values(largest)])]
    while pending:
        if (values := pending.pop()) not in visited:
            visited.append(values)
            pending += list_deeper_values(values)
    return max(map(measure_values, visited))


def _list_extreme_values(domain: Domain) -> list[Scalar]:
    return domain.get_grid_values() if isinstance(domain, Choice) else [domain.from_unit(0), domain.from_unit(1)]
