"""GPU sharing. Ray's GPUs are only declared, and PyTorch's memory counters are mocked."""

import math
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
from tiny import ACCURACY, load_task

import raysweep
from raysweep import Experiment, LoopTask, SweepError, choice, integer, only_if, ordered, uniform
from raysweep.config.depth import DepthPolicy
from raysweep.config.discovery import find_experiment
from raysweep.config.options import Options
from raysweep.config.space import parse_space
from raysweep.data.device_cache import CPU
from raysweep.storage.store import Store
from raysweep.training.device import CUDA_CONTEXT_BYTES, configure_device
from raysweep.training.resources import TrialResources
from raysweep.tuning import node_inventory, packing, resources
from raysweep.tuning.capacity import CapacityMonitor
from raysweep.tuning.gpu_probe import GpuProbe, probe_gpus
from raysweep.tuning.nodes import Node
from raysweep.tuning.packing import PeakMemory, find_max_bytes
from raysweep.tuning.placement import WorkerPlacement
from raysweep.tuning.resources import create_worker_pool
from raysweep.tuning.runtime import ray_session
from raysweep.tuning.workers import WorkerPool

GB = 2**30


@dataclass(frozen=True, kw_only=True)
class Config:
    x: float = 0.5
    kind: str = "small"
    width: int = 8
    patch: int = 16
    batch: int = 8
    blocks: int = 1


@pytest.fixture(scope="module")
def four_gpus(session_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "96,97,98,99")  # No machine has CUDA devices with these indices.
        patch.setattr(node_inventory, "get_available_memory_bytes", lambda: 64 * GB)
        with ray_session(cpus=16, gpus=4):
            yield


@pytest.fixture
def usable_gpus(four_gpus, monkeypatch):
    probe = GpuProbe(names=("Mock GPU",) * 4, min_memory_bytes=16 * GB)
    monkeypatch.setattr(node_inventory, "probe_gpus", lambda _: probe)


@pytest.fixture(scope="module")
def digits(session_cache):
    experiment = find_experiment("resnet_digits")
    defaults = experiment.search_space.build_config(experiment.default_values)
    return experiment, load_task(experiment.task, experiment.data, defaults)


def create_pool(digits, tmp_path, **options):
    """Return the pool and the messages that creating it logged."""
    messages = []
    pool = create_worker_pool(*digits, Options(**options), Store.from_location(tmp_path / "run"), messages.append)
    return pool, " ".join(messages)


def test_nine_concurrent_trials_are_spread_over_four_devices(four_gpus, tmp_path):
    def wait_for_all_trials(config, trial):
        Path(trial.data, f"{config.x}.started").touch()
        deadline = time.monotonic() + 300
        while len(list(Path(trial.data).glob("*.started"))) < 9 and time.monotonic() < deadline:
            time.sleep(0.2)
        trial.report(loss=config.x)

    task = LoopTask(train=wait_for_all_trials, metric="loss", mode="min")
    experiment = Experiment(task=task, space=Config(x=uniform(0, 1)), trials=9, epochs=1, seeds=0)
    run = raysweep.run(experiment, data=tmp_path, out=tmp_path / "run", gpus_per_trial=0.125)
    segments = [segment for record in run.records for segment in record.segments]
    assert sorted(Counter(gpu for segment in segments for gpu in segment.gpus).values()) == [2, 2, 2, 3]
    assert max(segment.start for segment in segments) < min(segment.end for segment in segments)


def test_workers_are_replaced_evenly_and_selected_from_distinct_devices(usable_gpus, digits, tmp_path):
    def get_devices():
        return list(pool.map_items(lambda *_: os.environ["CUDA_VISIBLE_DEVICES"], range(6), []))

    pool, messages = create_pool(digits, tmp_path, gpus_per_trial=0.5, max_concurrent_trials=6)
    assert messages == "Training on 4 GPUs that PyTorch can use: Mock GPU."
    with pool:
        assert sorted(Counter(get_devices()).values()) == [1, 1, 2, 2]
        pool.worker_group.kill_workers(keep_count=3)
        devices = get_devices()
    assert sorted(Counter(devices).values()) == [1, 1, 2, 2]
    assert sorted(devices[:4]) == ["96", "97", "98", "99"]


def test_infeasible_request_error_lists_node_resources(four_gpus, digits, tmp_path):
    with pytest.raises(SweepError, match=r"a trial with 17 CPUs and 0\.5 GPUs\. Nodes: 1 with 16 CPUs and 4 GPUs"):
        create_pool(digits, tmp_path, cpus_per_trial=17, gpus_per_trial=0.5)


@pytest.mark.parametrize("options", [{}, {"gpus_per_trial": 0.5}, {"address": "auto"}])
def test_gpus_that_torch_cannot_use_leave_every_core_at_work(four_gpus, digits, tmp_path, options):
    """With an address, the node is probed by a Ray task, as on a cluster."""
    pool, messages = create_pool(digits, tmp_path, **options)
    assert (pool.resources.gpus, pool.slot_count) == (0, 16)
    assert "Training on the CPU: PyTorch " in messages


def test_probe_task_sees_every_gpu_of_its_node(four_gpus, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(node_inventory, "probe_gpus", lambda _: GpuProbe(error=os.environ["CUDA_VISIBLE_DEVICES"]))
    _, messages = create_pool(digits, tmp_path, address="auto")
    assert messages.endswith("Training on the CPU: 96,97,98,99.")


def test_workers_avoid_node_with_unusable_gpus(four_gpus):
    inventory = SimpleNamespace(list_usable_nodes=lambda _: [], list_unusable_gpu_node_ids=lambda: excluded_ids)
    whole_gpu = TrialResources(gpus=1.0)
    monitor = CapacityMonitor(whole_gpu, inventory, target_slot_count=0, max_slot_count=None, log_message=print)
    placement = WorkerPlacement(whole_gpu, monitor)
    excluded_ids = [ray.get_runtime_context().get_node_id(), "0" * 56]
    excluded = placement.acquire_slot()
    excluded_ids = ["0" * 56]
    allowed = placement.acquire_slot()
    assert allowed.placement_group.wait(60)
    assert excluded.is_pending
    placement.release_slot(excluded)
    placement.release_slot(allowed)


@pytest.mark.parametrize(
    ("gigabytes", "max_concurrent_trials", "trials_per_gpu"),
    [(0.1, None, 4), (0.1, 8, 2), (2.6, None, 3), (9, None, 1), (math.inf, None, 1)],
)
def test_default_gpu_fraction_is_limited_by_peak_memory_cpus_and_concurrency(
    usable_gpus, digits, tmp_path, monkeypatch, gigabytes, max_concurrent_trials, trials_per_gpu
):
    peak = PeakMemory(trial_bytes=gigabytes * GB, device_bytes=16 * GB)
    monkeypatch.setattr(WorkerPool, "map_items", lambda *_: [peak])
    pool, messages = create_pool(digits, tmp_path, max_concurrent_trials=max_concurrent_trials)
    assert (pool.resources.gpus, pool.slot_count) == (1 / trials_per_gpu, 4 * trials_per_gpu)
    assert "largest configuration" in messages


def test_failed_measurement_gives_whole_gpus_and_releases_its_own(usable_gpus, digits, tmp_path):
    pool, messages = create_pool(digits, tmp_path)
    assert (pool.resources.gpus, pool.slot_count) == (1, 4)
    assert "could not be measured" in messages
    with pool:
        assert len(pool.worker_group.wait_for_workers(4)) == 4


def test_memory_is_measured_once_per_gpu_size(four_gpus, digits, tmp_path, monkeypatch):
    gigabytes_by_node = {"large": 80, "small": 40, "other": 80}
    nodes = [Node(id=name, cpus=16, gpus=1, memory_bytes=64 * GB) for name in gigabytes_by_node]
    probes = {name: GpuProbe(names=("A100",), min_memory_bytes=size * GB) for name, size in gigabytes_by_node.items()}
    inventory = SimpleNamespace(list_usable_nodes=lambda _: nodes, gpu_probes=probes)
    selectors = []

    def measure_on_large_gpu(pool, *_):
        selectors.extend(pool.capacity.get_node_labels().values())
        return [PeakMemory(trial_bytes=10 * GB, device_bytes=80 * GB)]

    monkeypatch.setattr(resources, "NodeInventory", lambda *_, **__: inventory)
    monkeypatch.setattr(WorkerPool, "map_items", measure_on_large_gpu)
    pool, _ = create_pool(digits, tmp_path)
    assert selectors == ["in(small)", "in(large,other)"]
    assert pool.resources.gpus == 1 / 2


@pytest.mark.parametrize(
    ("capabilities", "expected_error"),
    [([8, 9], None), ([8], "finds 1 of 2 GPUs"), ([8, 6], "no kernels for the GPU 6 (compute capability 6.0)")],
)
def test_probe_reports_missing_and_unsupported_gpus(monkeypatch, capabilities, expected_error):
    devices = [SimpleNamespace(name=f"GPU {n}", major=n, minor=0, total_memory=n * GB) for n in capabilities]
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    probe = probe_gpus(2)
    if expected_error:
        assert expected_error in probe.error
    else:
        assert probe == GpuProbe(names=("GPU 8", "GPU 9"), min_memory_bytes=8 * GB)


@pytest.mark.parametrize(("cpus", "expected"), [(9, [3, 2, 2, 2]), (2, [1, 1]), (64, [4, 4, 4, 4])])
def test_slots_are_divided_evenly_among_devices(cpus, expected):
    assert Node(cpus=cpus, gpus=4).list_device_slot_counts(TrialResources(gpus=0.25)) == expected


@pytest.mark.parametrize(("gpus", "slot_count"), [(0.6, 2), (0.34, 4), (0.3, 6), (1 / 3, 6), (1 / 7, 14), (0.01, 16)])
def test_gpu_fractions_pack_within_one_device(gpus, slot_count):
    assert Node(cpus=16, gpus=2).count_slots(TrialResources(gpus=gpus)) == slot_count


@pytest.mark.parametrize("gigabytes", [0.5, 2, 2.8, 4.4])
def test_memory_limit_exceeds_peak_and_all_processes_fit_on_device(gigabytes, monkeypatch):
    limits = []
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 16 * GB))
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda fraction: limits.append(fraction * 16 * GB)
    )
    assert configure_device(TrialResources(gpus=0)) == CPU
    trials_per_gpu = PeakMemory(trial_bytes=gigabytes * GB, device_bytes=16 * GB).max_trials_per_gpu
    configure_device(TrialResources(gpus=1 / trials_per_gpu))
    (limit_bytes,) = limits
    assert limit_bytes > gigabytes * GB
    assert trials_per_gpu * (limit_bytes + CUDA_CONTEXT_BYTES) == pytest.approx(16 * GB)


def test_max_bytes_is_found_for_increasing_and_decreasing_hyperparameters():
    declared_space = Config(
        kind=choice("wide", "small"),
        width=only_if(integer(8, 64), kind="wide"),
        patch=ordered(4, 8, 16),
        batch=ordered(8, 32, 128),
    )

    def measure_bytes(values):
        return values["width"] * values["batch"] * values["blocks"] / values["patch"]

    def list_doubled_depth(values):
        return [values | {"blocks": 2 * values["blocks"]}] if values["blocks"] < 8 else []

    def find_peak(constraint=None, list_deeper_values=lambda values: []):
        space = parse_space(declared_space, Config(), constraint)
        return find_max_bytes(space, space.base, list_deeper_values, measure_bytes)

    assert find_peak() == 64 * 128 / 4
    assert find_peak(list_deeper_values=list_doubled_depth) == 8 * 64 * 128 / 4
    assert find_peak(constraint=lambda config: config.patch > 4) <= 64 * 128 / 8


@pytest.mark.parametrize(("may_deepen", "max_depth"), [(True, "all"), (False, 1)])
def test_vit_is_measured_at_max_batch_size_and_max_depth(shapes, tiny_vit, monkeypatch, may_deepen, max_depth):
    experiment = find_experiment("vit").with_settings({"checkpoint": tiny_vit})
    space, defaults = experiment.search_space, experiment.default_values
    loaded_task = load_task(experiment.task, shapes, space.build_config(defaults), prepare=False)
    measured_configs, run_memory_probe = [], loaded_task.run_memory_probe

    def run_on_cpu(objective, config, device):
        run_memory_probe(objective, config, CPU)
        measured_configs.append(config)

    def get_reserved_bytes():
        config = measured_configs[-1]
        return config.batch_size * (3 if config.trainable_blocks == "all" else config.trainable_blocks)

    monkeypatch.setattr(loaded_task, "run_memory_probe", run_on_cpu)
    monkeypatch.setattr(packing, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", get_reserved_bytes)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, GB))
    depth_policy = loaded_task.depth_policy if may_deepen else DepthPolicy()
    peak = packing.measure_peak_memory(loaded_task, space, ACCURACY, defaults, depth_policy, torch.device("cuda"))
    max_batch_size = max(space.domains["batch_size"].get_grid_values())
    assert peak.trial_bytes == max_batch_size * (3 if may_deepen else 1)
    assert (max_batch_size, max_depth) in {(config.batch_size, config.trainable_blocks) for config in measured_configs}
