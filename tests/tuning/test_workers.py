"""The worker pool's lifecycle, on a Ray instance with two CPUs that outlives each run."""

import os
import signal
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch
from ray import tune
from torch.utils.data import TensorDataset

import raysweep
from raysweep import Experiment, LoopTask, Refine, Splits, SweepError, TorchTask, loguniform
from raysweep.sweep.scoring_workers import select_scoring_workers
from raysweep.tasks.loop import runner as loop_runner
from raysweep.training.resources import TrialResources
from raysweep.training.workers import InProcessWorkers
from raysweep.tuning import node_inventory, worker_group
from raysweep.tuning.capacity import MIN_TRIAL_MEMORY_BYTES, FixedCapacity
from raysweep.tuning.workers import WorkerPool

pytestmark = pytest.mark.usefixtures("private_ray")


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 0.01
    batch_size: int = 8


class PidRecorder(tune.Callback):
    def __init__(self):
        self.pids = set()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.pids.add(result["pid"])


class Interrupter(PidRecorder):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        super().on_trial_result(iteration, trials, trial, result)
        raise KeyboardInterrupt


class Undeserializable:
    def __reduce__(self):
        return __import__, ("no_such_module",)


def wait_until(predicate):
    deadline = time.monotonic() + 30
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.1)
    return predicate()


def assert_workers_released(pids):
    assert wait_until(lambda: ray.available_resources().get("CPU") == 2)
    assert wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def create_pool(*, slot_count=2, cpus=1, labels=(), log_message=print, **options):
    capacity = FixedCapacity(slot_count=slot_count, node_labels=dict(labels))
    return WorkerPool(resources=TrialResources(cpus=cpus), capacity=capacity, log_message=log_message, **options)


def get_worker_pids(pool):
    return set(pool.map_items(lambda *_: os.getpid(), range(pool.slot_count), []))


def get_pids_by_stage(run):
    stages = {record.stage for record in run.records}
    return {
        stage: {segment.pid for record in run.records if record.stage == stage for segment in record.segments}
        for stage in stages
    }


def make_loop_experiment(train, **changes):
    task = LoopTask(train=train, metric="loss", mode="min")
    experiment = Experiment(task=task, space=Config(learning_rate=loguniform(1e-3, 0.1)), trials=2, epochs=1, seeds=1)
    return replace(experiment, **changes)


def make_torch_experiment(build_model, **changes):
    def load_splits():
        train, validation, test = (TensorDataset(torch.randn(32, 4), torch.arange(32) % 2) for _ in range(3))
        return Splits(train=train, validation=validation, test=test)

    task = TorchTask(data=load_splits, model=build_model)
    experiment = Experiment(task=task, space=Config(learning_rate=loguniform(1e-3, 0.1)), trials=3, epochs=1, seeds=0)
    return replace(experiment, **changes)


def test_profiling_stages_and_scoring_share_one_process(tmp_path):
    pid_directory = tmp_path / "pids"
    pid_directory.mkdir()
    driver_pid = os.getpid()

    def build_model(config):
        (pid_directory / str(os.getpid())).touch()
        return torch.nn.Linear(4, 2)

    experiment = make_torch_experiment(build_model, refine=Refine(trials=2, epochs=2), seeds=1)
    run = raysweep.run(experiment, out=tmp_path / "run", cpus_per_trial=2)
    (worker_pid,) = {int(path.name) for path in pid_directory.iterdir()} - {driver_pid}
    assert get_pids_by_stage(run) == {stage: {worker_pid} for stage in ("search", "refine", "confirm")}
    assert_workers_released([worker_pid])


def test_max_concurrent_trials_limits_workers(tmp_path):
    experiment = make_loop_experiment(lambda config, trial: trial.report(loss=config.learning_rate), trials=4)
    run = raysweep.run(experiment, out=tmp_path, max_concurrent_trials=1)
    assert len(set.union(*get_pids_by_stage(run).values())) == 1


def test_measured_memory_limits_concurrency(tmp_path, monkeypatch, capsys):
    """Two workers fit at the assumed minimum, but not with the buffer that the model allocates."""

    def build_model(config):
        model = torch.nn.Linear(4, 2)
        model.unused_bytes = b"x" * (2 * MIN_TRIAL_MEMORY_BYTES)
        return model

    monkeypatch.setattr(node_inventory, "get_available_memory_bytes", lambda: 3 * MIN_TRIAL_MEMORY_BYTES)
    experiment = make_torch_experiment(build_model, trials=2)
    run = raysweep.run(experiment, out=tmp_path)
    output = capsys.readouterr().out
    assert "Memory limits the sweep to 1 concurrent trial instead of 2" in output
    assert "  1 concurrent trial," in output
    assert len(get_pids_by_stage(run)["search"]) == 1


def test_single_model_is_scored_in_driver(tmp_path, monkeypatch):
    scored_items = []
    map_items = InProcessWorkers.map_items

    def record_items(workers, function, items, arrays):
        scored_items.extend(items)
        return map_items(workers, function, items, arrays)

    monkeypatch.setattr(InProcessWorkers, "map_items", record_items)
    run = raysweep.run(make_torch_experiment(lambda config: torch.nn.Linear(4, 2), trials=1), out=tmp_path)
    assert len(scored_items) == 1
    assert "accuracy" in run.summary["best"]["test"]


@pytest.mark.parametrize(("model_count", "gpus", "is_local"), [(4, 0, True), (1, 0.5, True), (1, 0, False)])
def test_pool_scores_if_every_slot_has_a_model_or_with_gpus_or_on_a_cluster(model_count, gpus, is_local):
    pool = SimpleNamespace(resources=TrialResources(gpus=gpus), slot_count=4)
    with select_scoring_workers(pool, model_count, is_local=is_local) as workers:
        assert workers is pool


def test_user_loop_keeps_its_process_across_stages(tmp_path):
    recorder = PidRecorder()
    experiment = make_loop_experiment(
        lambda config, trial: trial.report(loss=-config.learning_rate), callbacks=[recorder]
    )
    run = raysweep.run(experiment, out=tmp_path, cpus_per_trial=2)
    assert len(recorder.pids) == 1
    assert get_pids_by_stage(run) == {"search": recorder.pids, "confirm": recorder.pids}


def test_process_whose_pruned_loop_is_still_running_is_not_reused(tmp_path):
    def train(config, trial):
        loop_runner.STOP_TIMEOUT_SECONDS = 0.1 if trial.id == 2 else 30  # This changes the worker's module.
        try:
            for _ in range(trial.epochs):
                trial.report(loss=trial.id)
        except SystemExit:
            if trial.id == 2:
                time.sleep(300)

    run = raysweep.run(make_loop_experiment(train, trials=9, epochs=9), out=tmp_path, cpus_per_trial=2)
    pids = [record.segments[-1].pid for record in run.records]
    assert run.records[2].status == "pruned"
    assert pids[2] in pids[:2] and pids[2] not in pids[3:]
    assert set(run.trials.status) == {"completed", "pruned"}


def test_interrupt_releases_workers(tmp_path):
    interrupter = Interrupter()
    experiment = make_loop_experiment(lambda config, trial: trial.report(loss=1.0), callbacks=[interrupter])
    with pytest.raises(KeyboardInterrupt):
        raysweep.run(experiment, out=tmp_path)
    assert_workers_released(interrupter.pids)


def test_map_preserves_order_and_reuses_workers_after_error_or_early_exit():
    with create_pool() as pool:
        pids = get_worker_pids(pool)
        assert len(pids) == 2
        assert list(pool.map_items(lambda item, _: -item, range(20), [])) == list(range(0, -20, -1))
        with pytest.raises(SweepError, match="ZeroDivisionError"):
            list(pool.map_items(lambda item, _: 1 / item, range(20), []))
        unfinished_results = pool.map_items(lambda item, _: item, range(20), [])
        assert next(unfinished_results) == 0
        assert get_worker_pids(pool) == pids
        assert list(unfinished_results) == list(range(1, 20))
    assert_workers_released(pids)


def test_map_replaces_workers_lost_while_idle_or_busy(tmp_path):
    def exit_once(item, device):
        if item == 3 and not (tmp_path / "exited").exists():
            (tmp_path / "exited").touch()
            os._exit(1)
        return item

    with create_pool(slot_count=1) as pool:
        (pid,) = get_worker_pids(pool)
        os.kill(pid, signal.SIGKILL)
        assert list(pool.map_items(exit_once, range(6), [])) == list(range(6))
    assert (tmp_path / "exited").exists()


def test_map_finishes_with_fewer_workers_than_slots(monkeypatch):
    monkeypatch.setattr(worker_group, "START_TIMEOUT_SECONDS", 0.1)
    with create_pool(slot_count=2, cpus=2) as pool:
        assert list(pool.map_items(lambda item, _: -item, range(12), [])) == list(range(0, -12, -1))
    assert_workers_released([])


def test_waiting_for_another_job_is_logged_once(monkeypatch):
    monkeypatch.setattr(worker_group, "RESOURCE_CHECK_SECONDS", 0.05)
    other_job = ray.util.placement_group([{"CPU": 2}])
    assert other_job.wait(60)
    messages = []

    def end_other_job(message):
        messages.append(message)
        ray.util.remove_placement_group(other_job)

    with create_pool(slot_count=1, log_message=end_other_job) as pool:
        assert len(get_worker_pids(pool)) == 1
    (message,) = messages
    assert message.startswith("Waiting for resources for 1 of 1 worker: another job holds them")


def test_map_never_cancels_tasks(monkeypatch):
    """Ray aborts the driver if a task is canceled just as it finishes."""
    canceled_tasks = []
    monkeypatch.setattr(ray, "cancel", canceled_tasks.append)
    with create_pool(slot_count=1) as pool:
        assert list(pool.map_items(lambda item, _: -item, range(5), [])) == [0, -1, -2, -3, -4]
    assert canceled_tasks == []


def test_workers_start_only_on_nodes_with_matching_labels():
    with create_pool(labels={"ray.io/node-id": "0" * 56}) as unmatched_pool:
        unmatched_pool.start_workers(2)
        with create_pool(slot_count=1, labels={"ray.io/node-id": ray.get_runtime_context().get_node_id()}) as pool:
            assert len(get_worker_pids(pool)) == 1
            assert ray.available_resources()["CPU"] == 1


def test_deserialization_errors_name_their_cause():
    with (
        create_pool(slot_count=1, preload=Undeserializable()) as pool,
        pytest.raises(SweepError, match=r"^A Ray worker failed to start: .*no_such_module'$"),
    ):
        get_worker_pids(pool)
    with create_pool(slot_count=1) as pool, pytest.raises(SweepError, match=r"^A Ray worker .*no_such_module'$"):
        list(pool.map_items(Undeserializable(), [0], []))
