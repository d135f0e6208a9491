"""Killed, interrupted and extended sweeps. scripts/faults.py injects the same faults at random times."""

import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from fault_checks import EXPERIMENT_FILE, RunMonitor
from fault_machine import wait_until
from ray import tune

import raysweep
from raysweep import LoopTask, SweepError, loguniform, ordered
from raysweep.storage import checkpoints
from raysweep.tuning import stalls

pytestmark = pytest.mark.usefixtures("private_ray")


class ResultCallback(tune.Callback):
    """Calls `handler` on the driver with each Tune result."""

    def __init__(self, handler):
        self.handler = handler

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.handler(result)


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    monkeypatch.setenv("TINY_START_LOG", str(tmp_path / "trial_starts"))
    return RunMonitor(tmp_path / "run", tmp_path / "trial_starts")


def run_sweep(monitor, *, on_result=lambda result: None, changes=None, **options):
    callbacks = [
        *monitor.experiment.callbacks,
        ResultCallback(lambda result: (monitor.poll_records(), on_result(result))),
    ]
    experiment = replace(monitor.experiment, callbacks=callbacks, **changes or {})
    return raysweep.run(experiment, out=monitor.directory, **{"refine_trials": 0, "seeds": 0} | options)


def list_finished_records(monitor):
    monitor.poll_records()
    return [record for record in monitor.records.values() if record.is_finished]


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:-20])


def advance_clock(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + seconds)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_locked_run_is_rejected_and_a_killed_run_resumes_with_truncated_files(monitor):
    command = [sys.executable, "-m", "raysweep", "run", EXPERIMENT_FILE, "--out", monitor.directory]
    driver = psutil.Popen(command, env=os.environ | {"TINY_STEP_SECONDS": "0.1"}, stdout=subprocess.DEVNULL)
    try:
        assert wait_until(lambda: list_finished_records(monitor) or driver.poll() is not None, 600)
        driver.suspend()
        descendants = driver.children(recursive=True)
        with pytest.raises(SweepError, match="Another process is running"):
            run_sweep(monitor)
    finally:
        driver.kill()
        driver.wait()
    assert wait_until(lambda: all(map(has_exited, descendants)), 60)

    assert list_finished_records(monitor)
    records = sorted(monitor.directory.glob("trials/*.json"))
    for file in [
        monitor.directory / "run.json",
        *records,
        *sorted(monitor.directory.glob("checkpoints/*.state.*"))[::2],
    ]:
        truncate_file(file)
    (monitor.directory / f".{'0' * 32}.partial").touch()
    run_sweep(monitor)
    monitor.check_finished_run(search_trials=12, refine_trials=0)
    assert all(file.read_bytes() == (monitor.directory / "backup/trials" / file.name).read_bytes() for file in records)


def test_sigusr1_writes_the_trial_table_and_exports_the_best_completed_trial(monitor):
    def raise_interrupt(result):
        if any(record.status == "completed" for record in list_finished_records(monitor)):
            signal.raise_signal(signal.SIGUSR1)  # Tune would install its own handler for this one.

    with pytest.raises(KeyboardInterrupt):
        run_sweep(monitor, on_result=raise_interrupt)
    monitor.check_interrupted_run()
    run = raysweep.load(monitor.directory)
    assert {"completed", "interrupted"} <= set(run.trials.status)
    assert (run.summary["finished"], run.summary["best"]["test"]) == (False, None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_repeated_signals_to_every_process_save_the_run_without_a_terminal(monitor, tmp_path, number):
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "raysweep", "run", EXPERIMENT_FILE, "--out", monitor.directory]
    environment = os.environ | {"TINY_STEP_SECONDS": "0.05", "TERM": "xterm"}
    previous_handler = signal.signal(number, signal.SIG_DFL)  # Under nohup, the driver would inherit SIG_IGN.
    driver = psutil.Popen(command, env=environment, stdout=terminal, stderr=terminal)
    signal.signal(number, previous_handler)
    os.close(terminal)
    os.close(reader)

    def has_completed_trial():
        return any(record.status == "completed" for record in list_finished_records(monitor))

    def repeat_signal_until_saved():
        driver.send_signal(number)
        return (monitor.directory / "summary.json").exists()

    try:
        assert wait_until(lambda: has_completed_trial() or driver.poll() is not None, 600)
        descendants = driver.children(recursive=True)
        for process in [driver, *descendants]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert wait_until(repeat_signal_until_saved, 45)
        assert driver.wait(45) == 130
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.kill()
    assert wait_until(lambda: all(map(has_exited, descendants)), 60)
    monitor.check_interrupted_run()
    assert not any(record.has_error for record in raysweep.load(monitor.directory).records)


def test_the_deadline_stops_a_hung_trial_and_a_larger_budget_resumes(monitor, tmp_path, monkeypatch, capsys):
    hang_marker = tmp_path / "hang"

    def train(config, trial):
        trial.report(loss=config.dropout)
        while config.dropout and hang_marker.exists():
            time.sleep(0.1)

    class ClockCallback(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            advance_clock(monkeypatch, 3600)

    task = LoopTask(train=train, metric="loss", mode="min")
    experiment = replace(monitor.experiment, task=task, metric=None, prune=False, callbacks=[ClockCallback()])
    options = {"out": monitor.directory, "trials": 2, "refine_trials": 0, "seeds": 0}
    hang_marker.touch()
    for _ in range(2):  # The second invocation starts with a spent budget.
        run = raysweep.run(experiment, budget="1h", **options)
        assert "The budget of 60 min ran out before the run finished." in capsys.readouterr().out
        assert run.trials.status.tolist() == ["completed", "interrupted"]
        assert (run.summary["finished"], run.summary["best"]["trial"]) == (False, 0)
        monitor.check_saved_tables()
    hang_marker.unlink()
    run = raysweep.run(replace(experiment, callbacks=[]), budget="2h", **options)
    assert run.summary["finished"] and run.trials.status.tolist() == ["completed", "completed"]
    assert not any("ran out" in note for note in run.metadata.progress.notes)


def test_the_deadline_without_a_completed_trial_is_an_error(monitor, monkeypatch):
    def pass_deadline(result):
        advance_clock(monkeypatch, 3600)
        time.sleep(60)

    with pytest.raises(SweepError, match="60 min ran out before any trial completed"):
        run_sweep(monitor, on_result=pass_deadline, trials=3, budget="1h")
    monitor.check_saved_tables()


@pytest.mark.parametrize(("hang_count", "expected_status"), [(1, "completed"), (2, "failed")])
def test_a_stalled_trial_is_retried_once(monitor, tmp_path, monkeypatch, hang_count, expected_status):
    hang_log, original_loss, stopped_hangs = tmp_path / "hangs", monitor.experiment.task.loss, []
    start_log = monitor.start_log  # It is empty during profiling.
    hang_log.touch()

    def compute_loss(outputs, targets, config):
        if config.dropout == 0 and start_log.read_text() and hang_log.stat().st_size < hang_count:
            with hang_log.open("a") as file:
                file.write("x")
            time.sleep(600)
        return original_loss(outputs, targets, config)

    def get_timeout_seconds(detector, wait):
        if wait.record.trial == 0 and len(stopped_hangs) < len(hang_log.read_text()):
            stopped_hangs.append(wait)
            return 0
        return None

    monkeypatch.setattr(stalls.StallDetector, "_get_timeout_seconds", get_timeout_seconds)
    run = run_sweep(
        monitor, trials=2, changes={"task": replace(monitor.experiment.task, loss=compute_loss), "prune": False}
    )
    assert run.trials.status.tolist() == [expected_status, "completed"]
    assert len(stopped_hangs) == hang_count
    assert hang_count == 1 or "without a report" in run.records[0].error


def test_callbacks_receive_failed_and_diverged_trials_as_errors(monitor):
    events = {}

    class EventCallback(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            events.setdefault(trial.config["dropout"], []).append("complete")

        def on_trial_error(self, iteration, trials, trial, **info):
            events.setdefault(trial.config["dropout"], []).append(trial.status)

    def train(config, trial):
        trial.report(loss=math.nan if config.dropout == 0.5 else 1 / (config.dropout - 0.25))

    experiment = replace(
        monitor.experiment,
        task=LoopTask(train=train, metric="loss", mode="min"),
        space=replace(monitor.experiment.space, learning_rate=1e-3, dropout=ordered(0.0, 0.25, 0.5, 0.75)),
        metric=None,
        prune=False,
        callbacks=[EventCallback()],
    )
    run = raysweep.run(experiment, out=monitor.directory, trials=4, refine_trials=0, seeds=0)
    assert run.trials.sort_values("dropout").status.tolist() == ["completed", "failed", "diverged", "completed"]
    assert events == {0.0: ["complete"], 0.25: ["ERROR"], 0.5: ["ERROR"], 0.75: ["complete"]}


def test_a_lost_worker_and_a_full_disk_fail_no_trial(monitor, tmp_path):
    disk_full_marker, original_loss, killed = tmp_path / "full", monitor.experiment.task.loss, []

    def compute_loss(*arguments):
        if disk_full_marker.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_loss(*arguments)

    def inject_faults(result):
        if result["epochs"] == 2 and not killed:
            killed.append(result["pid"])
            psutil.Process(result["pid"]).kill()
        elif result["epochs"] == 5:
            disk_full_marker.touch()

    changes = {"task": replace(monitor.experiment.task, loss=compute_loss)}
    with pytest.raises(SweepError, match=r"No space left .* to resume"):
        run_sweep(monitor, on_result=inject_faults, changes=changes)
    assert killed
    disk_full_marker.unlink()
    run_sweep(monitor, changes=changes)
    monitor.check_finished_run(search_trials=12, refine_trials=0)


def test_a_loop_that_exits_repeatedly_fails_only_its_own_trial(monitor):
    def train(config, trial):
        trial.report(loss=config.dropout)
        if config.dropout == 0:
            os._exit(0)

    changes = {"task": LoopTask(train=train, metric="loss", mode="min"), "metric": None, "prune": False}
    run = run_sweep(monitor, changes=changes, trials=3)
    assert run.trials.status.tolist() == ["failed", "completed", "completed"]
    assert "lost 4 times" in run.records[0].error


def test_a_confirmed_run_resumes_in_a_new_directory_with_more_trials_and_a_wider_space(monitor):
    first = run_sweep(monitor, trials=3, seeds=1)
    monitor.poll_records()
    monitor.directory = Path(shutil.move(monitor.directory, monitor.directory.with_name("moved")))
    wider_space = replace(monitor.experiment.space, learning_rate=loguniform(1e-4, 0.3))
    extended = run_sweep(monitor, trials=12, seeds=1, changes={"space": wider_space})
    assert extended.records[: len(first.records)] == first.records
    monitor.check_finished_run(search_trials=12, refine_trials=0)
    assert extended.summary["request"] != first.metadata.request


def test_checkpoint_count_is_bounded_and_truncated_weights_are_retrained(monitor, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_PAUSED_BYTES", 0)
    checkpoint_counts = []
    run = run_sweep(
        monitor,
        trials=40,
        on_result=lambda result: checkpoint_counts.append(len(list(monitor.directory.glob("checkpoints/*")))),
    )
    # The extra files are the best weights and, per worker, a state file and its temporary replacement.
    assert checkpoints.MIN_PAUSED_STATES <= max(checkpoint_counts) <= checkpoints.MIN_PAUSED_STATES + 1 + 2 * 2
    monitor.check_finished_run(search_trials=40, refine_trials=0)

    best = next(record for record in run.records if record.trial == run.summary["best"]["trial"])
    checkpoint_names = {f"checkpoints/{name}" for name in run.store.list_names("checkpoints")}
    assert checkpoint_names == {
        checkpoints.get_weights_name(best.checkpoint_key),
        checkpoints.get_outputs_name(best.checkpoint_key),
    }

    model = run.store.read_bytes("model/model.safetensors")
    for name in [*checkpoint_names, "summary.json", "model/model.safetensors"]:
        truncate_file(monitor.directory / name)
    assert run_sweep(monitor, trials=40).store.read_bytes("model/model.safetensors") == model
