"""Determine the resources per trial, validate the nodes, and create the worker pool."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.report.formatting import format_count
from raysweep.storage.store import Store
from raysweep.tasks.interface import LoadedTask
from raysweep.training.resources import TrialResources
from raysweep.tuning.capacity import CapacityMonitor, FixedCapacity
from raysweep.tuning.code_upload import get_experiment_file
from raysweep.tuning.gpu_probe import GpuProbe
from raysweep.tuning.node_checks import NodeValidator
from raysweep.tuning.node_inventory import NodeInventory
from raysweep.tuning.nodes import NODE_ID_LABEL, Node, wait_for_usable_nodes
from raysweep.tuning.packing import measure_peak_memory
from raysweep.tuning.worker_group import ReservedWorkers
from raysweep.tuning.workers import WorkerPool


def create_worker_pool(
    experiment: Experiment[Any],
    loaded_task: LoadedTask[Any],
    options: Options,
    store: Store,
    log_message: Callable[[str], None],
    early_workers: ReservedWorkers | None = None,
) -> WorkerPool:
    """Return a pool that has no workers other than `early_workers`. Use it as a context manager."""
    # One core per trial gives the highest CPU throughput.
    resources = TrialResources(cpus=options.cpus_per_trial or 1, gpus=options.gpus_per_trial or 0.0)
    wait_for_usable_nodes(resources, log_message)
    validator = NodeValidator(
        store=store,
        needs_write_access=not options.dry_run,
        experiment_file=get_experiment_file(),
        data_path=loaded_task.worker_data_path,
    )
    is_loop = not loaded_task.can_profile
    inventory = NodeInventory(
        validator,
        log_message,
        is_private=options.address is None,
        # A user's loop may use the GPU that it requests through another library.
        requires_cuda=not (is_loop and options.gpus_per_trial),
    )
    gpu_nodes = [] if options.gpus_per_trial == 0 else inventory.list_usable_nodes(replace(resources, gpus=1.0))
    log_message(_describe_device(options, gpu_nodes, inventory.gpu_probes))
    if not gpu_nodes:
        resources = replace(resources, gpus=0.0)
    elif options.gpus_per_trial is None:
        probes = {node: inventory.gpu_probes[node.id] for node in gpu_nodes}
        trials_per_gpu = _choose_trials_per_gpu(
            experiment, loaded_task, resources.cpus, options.max_concurrent_trials, probes, log_message
        )
        resources = replace(resources, gpus=1 / trials_per_gpu)
    monitor = CapacityMonitor(
        resources,
        inventory,
        target_slot_count=0 if options.dry_run else experiment.trials,
        max_slot_count=options.max_concurrent_trials,
        log_message=log_message,
    )
    pool = WorkerPool(resources=resources, capacity=monitor, log_message=log_message, preload=loaded_task)
    if early_workers:
        pool.worker_group.adopt_workers(early_workers)
    return pool


def _describe_device(options: Options, gpu_nodes: Sequence[Node], probes: Mapping[str, GpuProbe]) -> str:
    """Return the line that says which device trains, and why."""
    if gpu_nodes:
        description = f"Training on {format_count(sum(int(node.gpus) for node in gpu_nodes), 'GPU')}"
        if names := sorted({name for probe in probes.values() for name in probe.names}):
            return f"{description} that PyTorch can use: {', '.join(names)}."
        return f"{description}: --gpus-per-trial is {options.gpus_per_trial:g}."
    if options.gpus_per_trial == 0:
        return "Training on the CPU: --gpus-per-trial is 0."
    reason = next((probe.error for probe in probes.values()), "no GPU was found")
    return f"Training on the CPU: {reason}."


def _choose_trials_per_gpu(
    experiment: Experiment[Any],
    loaded_task: LoadedTask[Any],
    cpus_per_trial: int,
    max_concurrent_trials: int | None,
    probes: Mapping[Node, GpuProbe],
    log_message: Callable[[str], None],
) -> int:
    # More slots than can be used would only lower each trial's memory limit.
    slot_limit = max(math.ceil(node.cpus // cpus_per_trial / node.gpus) for node in probes)
    if max_concurrent_trials:
        slot_limit = min(slot_limit, math.ceil(max_concurrent_trials / sum(node.gpus for node in probes)))
    if slot_limit == 1:
        return 1
    fallback_message = "Each trial gets a whole GPU. To share GPUs, set --gpus-per-trial."
    if not loaded_task.can_profile:
        log_message(f"The GPU memory of a LoopTask cannot be measured in advance. {fallback_message}")
        return 1
    space, defaults = experiment.search_space, experiment.default_values
    default_config = space.build_config(defaults)
    depth_policy = loaded_task.depth_policy.restrict_to(experiment)
    measure = partial(measure_peak_memory, loaded_task, space, experiment.objective, defaults)
    peaks = []
    # Ray's accelerator label is the same for all memory sizes of a GPU model.
    for device_bytes in sorted({probe.min_memory_bytes for probe in probes.values()}):
        node_ids = [node.id for node, probe in probes.items() if probe.min_memory_bytes == device_bytes]
        # An actor's resources are fixed, so the measurement has its own worker with a whole GPU.
        with WorkerPool(
            resources=TrialResources(cpus=cpus_per_trial, gpus=1.0),
            capacity=FixedCapacity(slot_count=1, node_labels={NODE_ID_LABEL: f"in({','.join(node_ids)})"}),
            log_message=log_message,
        ) as pool:
            (peak,) = pool.map_items(measure, [depth_policy], loaded_task.get_cached_arrays(default_config))
        if peak is None:
            log_message(f"GPU memory could not be measured, because every configuration fails. {fallback_message}")
            return 1
        peaks.append(replace(peak, device_bytes=device_bytes))  # The worker may have had a larger GPU of its node.
    peak = min(peaks, key=lambda peak: peak.max_trials_per_gpu)
    trials_per_gpu, device_memory = min(peak.max_trials_per_gpu, slot_limit), f"{peak.device_bytes / 1e9:.1f} GB"
    if math.isinf(peak.trial_bytes):
        log_message(
            f"The largest configuration needs more than a GPU's {device_memory}, so some trials may fail. "
            "Each trial gets a whole GPU."
        )
    else:
        log_message(
            f"The largest configuration needs {peak.trial_bytes / 1e9:.1f} GB of a GPU's {device_memory}, "
            f"so each trial gets {f'1/{trials_per_gpu} of a' if trials_per_gpu > 1 else 'a whole'} GPU."
        )
    return trials_per_gpu
