"""Start the private Ray and its workers before the task is loaded, so that all processes import at the same time.

This module must not import torch or `ray.tune`, which take seconds.
"""

import sys
from contextlib import ExitStack
from typing import Any

import ray

from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.data.host_limits import get_available_memory_bytes
from raysweep.training.resources import TrialResources
from raysweep.tuning.capacity import FixedCapacity
from raysweep.tuning.compat import make_trial_actor_class
from raysweep.tuning.nodes import list_alive_nodes
from raysweep.tuning.placement import WorkerPlacement
from raysweep.tuning.runtime import ray_session
from raysweep.tuning.worker_actor import SweepWorker
from raysweep.tuning.worker_group import MAX_PROFILING_WORKERS, ReservedWorkers, start_worker

MEMORY_BYTES_PER_WORKER = 2 * 2**30
"""Limits the workers that start before the data is in memory. Any others start after loading."""


def enter_ray_session(stack: ExitStack, experiment: Experiment[Any], options: Options) -> None:
    """Connect to Ray until `stack` closes. Only the user's code, including callbacks, may use runtime environments."""
    allows_runtime_env = experiment.task.runs_user_code or bool(experiment.callbacks)
    stack.enter_context(ray_session(options.address, allows_runtime_env=allows_runtime_env))


def start_early_workers(stack: ExitStack, experiment: Experiment[Any], options: Options) -> ReservedWorkers:
    """Return workers for `create_worker_pool`, or none if they must or may as well start after loading."""
    module_name = experiment.task.loaded_module_name
    if module_name is None or module_name in sys.modules or options.address is not None or ray.is_initialized():
        return {}
    enter_ray_session(stack, experiment, options)
    (node,) = list_alive_nodes()
    has_gpus = node.gpus and sys.platform != "darwin"  # Ray counts Apple GPUs, which trials do not use.
    if options.gpus_per_trial or (has_gpus and options.gpus_per_trial is None):
        return {}  # A worker's share of a GPU is fixed when it starts, and depends on the model.
    resources = TrialResources(cpus=options.cpus_per_trial or 1)
    worker_count = min(
        node.count_slots(resources),
        MAX_PROFILING_WORKERS if options.dry_run else experiment.trials,
        options.max_concurrent_trials or experiment.trials,
        max(get_available_memory_bytes() // MEMORY_BYTES_PER_WORKER, 1),
    )
    placement = WorkerPlacement(resources, FixedCapacity(slot_count=worker_count))
    reservations = filter(None, (placement.acquire_slot() for _ in range(worker_count)))
    actor_class = make_trial_actor_class(SweepWorker)
    return {
        start_worker(actor_class, resources, reservation, [module_name]): reservation for reservation in reservations
    }
