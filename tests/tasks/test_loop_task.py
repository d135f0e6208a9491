import asyncio
import itertools
import os
import signal
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from loop_runs import CHECKPOINT_KEY, list_scores, make_experiment, run_trial
from ray import tune
from synthetic import MAXIMIZE, make_stage_scheduler

from raysweep import Experiment, LoopTask, SweepError
from raysweep.config.objective import Objective
from raysweep.report.dataframes import build_trials_frame
from raysweep.storage.checkpoints import get_files_name, get_state_archive_name
from raysweep.storage.store import Store
from raysweep.tasks.loop.workspace import TrialWorkspace
from raysweep.training.trial_runner import StorageError


@dataclass(frozen=True)
class Config:
    x: float = 0.0


def run_loop(reports, directory):
    """Run a loop of 9 epochs that reports each `(epoch, score)`, and return its record."""

    def train(config, trial):
        for epoch, score in reports:
            trial.report(epoch=epoch, score=score)
        return 1000  # With a typed space, this is not a score.

    scheduler = make_stage_scheduler([], trials=1, can_pause=False)
    record = scheduler.select_next_trial()
    experiment = Experiment(task=LoopTask(train=train, metric="score", mode="max"), space=Config(), epochs=9)
    for report in run_trial(experiment, directory):
        scheduler.process_report(record, report, clock=0)
    return record


def read_stored_files(directory):
    with zipfile.ZipFile(directory / get_files_name(CHECKPOINT_KEY)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def run_function(function, directory, **options):
    """Return the record of one trial of a function with a dict space."""
    scheduler = make_stage_scheduler([], trials=1, can_pause=False)
    record = scheduler.select_next_trial()
    for report in run_trial(make_experiment(function, **options), directory):
        scheduler.process_report(record, report, clock=0)
    return record


@pytest.mark.parametrize(
    "report",
    [
        lambda trial, score, fold: trial.report(score, fold),
        lambda trial, score, fold: trial.report(score, step=fold),
        lambda trial, score, fold: trial.report(value=score, step=fold),
    ],
)
def test_the_score_of_an_optuna_objective_is_its_result_and_not_its_best_fold(report, tmp_path):
    def objective(trial):
        for fold, score in enumerate([1, 9, 2]):
            report(trial, score, fold)
        return np.float32(4)

    record = run_function(objective, tmp_path)
    assert (record.status, record.epochs, record.get_score(MAXIMIZE)) == ("completed", 3, 4)


@pytest.mark.parametrize(("result", "score"), [(1000, 0.5), (True, 0.5), ({"test": 1}, 0.5), ({"score": 0.75}, 0.75)])
def test_after_tunes_reports_only_a_returned_dict_with_the_metric_is_a_score(result, score, tmp_path):
    def train(config):
        tune.report({"score": 0.5})
        return result

    assert run_function(train, tmp_path).get_score(MAXIMIZE) == score


def test_reports_after_the_last_epoch_count_towards_the_score(tmp_path):
    assert run_loop([(None, step) for step in range(1, 37)], tmp_path).get_score(MAXIMIZE) == 36


@pytest.mark.parametrize("reports", [[(1, 0.5), (2, 0.6), (1, 0.5)], [(1, 0.5), (1, 0.9)]])
def test_an_epoch_that_is_reported_again_is_an_error(reports, tmp_path):
    with pytest.raises(SweepError, match=r"epoch=1, but epoch=\d was already reported"):
        run_loop(reports, tmp_path)


def test_a_final_evaluation_of_the_best_model_overwrites_no_report(tmp_path):
    record = run_loop([(0, 0.1), (1, 0.9), (2, 0.6), (2, 0.9)], tmp_path)
    assert [(entry.epochs, entry.metrics["score"]) for entry in record.history] == [(0, 0.1), (1, 0.9), (2, 0.6)]


def yield_score(config):
    yield {"score": config["x"]}


def report_and_exit(config, trial):
    trial.report(score=config["x"])
    sys.exit(0)


def run_optuna_objective(trial):
    trial.report(trial.params["x"], 0)
    trial.set_user_attr("number", trial.number)
    assert not trial.should_prune()
    return trial["x"]


@pytest.mark.parametrize(
    "function",
    [
        lambda config: config["x"],
        lambda config: np.float32(config["x"]),
        lambda config: {"score": torch.tensor(config["x"])},
        lambda config, data_directory=None: 0 if data_directory else config["x"],
        lambda config, trial: trial.report(score=config["x"]),
        lambda config, trial: trial.report({"score": config["x"]}),
        lambda config: tune.report({"score": config["x"]}),
        tune.with_parameters(lambda config, factor: factor * config["x"], factor=1),
        yield_score,
        report_and_exit,
        run_optuna_objective,
        lambda settings=None, trial=None: trial.report(score=settings["x"]),
        lambda trial, config: trial.report(score=config["x"]),
    ],
)
def test_each_way_to_give_a_score_completes_the_trial(function, tmp_path):
    reports = run_trial(make_experiment(function, {"x": 3}), tmp_path)
    assert set(list_scores(reports)) == {(1, 3)}
    assert reports[-1]["outcome"] == "completed"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda config: None, "returned no score"),
        (lambda config: {"loss": 1}, "gave loss, but the task's metric is score"),
        (lambda config: "high", "score must be a number, not 'high'"),
        (lambda config, trial: trial.report(score=1, checkpoint="missing"), "needs a directory as checkpoint"),
        (lambda config, trial: trial.report(score=1, checkpoint="."), "is the working directory"),
    ],
)
def test_an_invalid_result_is_named(function, message, tmp_path):
    with pytest.raises(SweepError, match=message):
        run_trial(make_experiment(function), tmp_path)


def test_a_metric_named_error_has_a_numeric_column(tmp_path):
    records = [run_function(function, tmp_path, metric="error") for function in (lambda c: 0.5, lambda c: np.nan)]
    trials = build_trials_frame(records, Objective(metric="error", mode="min"))
    assert (trials.error.min(), trials.error_message[1]) == (0.5, "error is nan")


def test_a_remaining_suggest_call_is_explained(tmp_path):
    with pytest.raises(AttributeError, match=r"'suggest_float'.*trial\.params"):
        run_trial(make_experiment(lambda trial: trial.suggest_float("x", 0, 1)), tmp_path)


def test_tunes_metrics_are_flattened_and_renamed_and_done_ends_the_trial(tmp_path):
    def train(config):
        tune.report({"score": 1, "x": 2, "note": "text", "by_class": {"cat": 3}, "curve": [1, 2], "done": True})
        raise AssertionError

    (report,) = run_trial(make_experiment(train), tmp_path)
    assert (report["metrics"], report["outcome"]) == ({"score": 1, "metric/x": 2, "by_class/cat": 3}, "completed")


def test_explicit_epochs_end_an_endless_tune_loop_but_let_a_finite_one_save_its_model(tmp_path):
    def train(config):
        for step in itertools.islice(itertools.count(), config["steps"]):
            tune.report({"score": step})
        Path(tune.get_context().get_trial_dir(), "model").write_text(tune.get_context().get_trial_id())

    endless = run_trial(make_experiment(train, {"steps": None}, epochs=2), tmp_path)
    assert (list_scores(endless), endless[-1]["has_files"]) == ([(1, 0), (2, 1)], False)
    assert run_trial(make_experiment(train, {"steps": 2}, epochs=2), tmp_path)[-1]["has_files"]
    assert read_stored_files(tmp_path) == {"model": "7"}


def test_only_a_loop_of_known_length_can_be_pruned(tmp_path):
    def can_prune(function, **options):
        return run_trial(make_experiment(function, **options), tmp_path)[0]["can_prune"]

    assert not can_prune(lambda config, trial: trial.report(score=1))
    assert can_prune(lambda config, trial: trial.report(score=1), epochs=9)
    assert can_prune(lambda config, trial: trial.report(score=trial.epochs))


def train_with_checkpoints(config):
    checkpoint = tune.get_checkpoint() if config["resumes"] else None
    start = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
    for epoch in range(start + 1, 5):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "epoch").write_text(str(epoch))
            tune.report({"score": [5, 9, 1, 2][epoch - 1]}, checkpoint=tune.Checkpoint.from_directory(directory))


def test_a_paused_loop_resumes_and_keeps_the_checkpoint_of_its_best_report(tmp_path):
    experiment = make_experiment(train_with_checkpoints, {"resumes": True}, epochs=4)
    first = run_trial(experiment, tmp_path, pause_epoch=3)
    assert all(report["can_pause"] for report in first)
    assert list_scores(first + run_trial(experiment, tmp_path)) == [(1, 5), (2, 9), (3, 1), (4, 2)]
    assert read_stored_files(tmp_path) == {"epoch": "2"}
    assert not list(tmp_path.glob("workspace-*"))


def test_a_loop_restarts_from_a_truncated_state(tmp_path):
    experiment = make_experiment(train_with_checkpoints, {"resumes": True}, epochs=4)
    run_trial(experiment, tmp_path, pause_epoch=3)
    os.truncate(tmp_path / get_state_archive_name(CHECKPOINT_KEY), 50)
    assert len(list_scores(run_trial(experiment, tmp_path))) == 4


def test_a_loop_that_never_loads_its_checkpoints_is_not_paused(tmp_path):
    reports = run_trial(make_experiment(train_with_checkpoints, {"resumes": False}, epochs=4), tmp_path)
    assert not any(report.get("can_pause") for report in reports)
    assert read_stored_files(tmp_path) == {"epoch": "2"}


@pytest.mark.parametrize(("checkpoint_epochs", "exported_epoch"), [({1, 3, 4}, "1"), ({4}, "4"), ({5}, "5")])
def test_the_best_of_tunes_checkpoints_is_exported_with_the_other_files(checkpoint_epochs, exported_epoch, tmp_path):
    def train(config):
        Path(tune.get_context().get_trial_dir(), "events").write_text("log")
        for epoch, score in enumerate([5, 9, 1, 2, 2], start=1):
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "epoch").write_text(str(epoch))
                checkpoint = tune.Checkpoint.from_directory(directory) if epoch in checkpoint_epochs else None
                tune.report({"score": score}, checkpoint=checkpoint)

    run_trial(make_experiment(train, epochs=4), tmp_path)
    assert read_stored_files(tmp_path) == {"epoch": exported_epoch, "events": "log"}


def test_only_concurrent_trials_cannot_share_a_checkpoint_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_model").mkdir()
    experiment = make_experiment(lambda config, trial: trial.report(score=1, checkpoint="my_model"))
    other_trial = TrialWorkspace(tmp_path / "other", Store.from_location(tmp_path), "0008-0123abcd")
    other_trial.lock_checkpoint("my_model")
    with pytest.raises(StorageError, match="overwrite each other's checkpoint in 'my_model'"):
        run_trial(experiment, tmp_path)
    other_trial.unlock_checkpoint()
    assert [run_trial(experiment, tmp_path)[-1]["outcome"] for _ in range(2)] == ["completed"] * 2


def test_early_stopping_keeps_the_files_written_so_far(tmp_path):
    def train(config, trial):
        (trial.output_directory / "nested").mkdir()
        (trial.output_directory / "nested/model").write_text(str(trial.id))
        while True:
            trial.report(score=1)

    assert len(run_trial(make_experiment(train, patience=2), tmp_path)) == 3
    assert read_stored_files(tmp_path) == {"nested/model": "7"}


def test_a_loop_can_use_the_main_threads_features_for_the_length_of_its_trial(tmp_path):
    def train(config):
        signal.signal(signal.SIGUSR2, print)
        assert signal.getsignal(signal.SIGUSR2) is print
        return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, result=4))

    original_handler = signal.getsignal(signal.SIGUSR2)
    assert list_scores(run_trial(make_experiment(train), tmp_path)) == [(1, 4)]
    assert signal.getsignal(signal.SIGUSR2) is original_handler


@pytest.mark.parametrize(("epochs", "report_count"), [(None, 6), (100, 6), (4, 4)])
def test_a_searched_length_allows_pruning_but_does_not_stop_a_tune_loop(tmp_path, epochs, report_count):
    def train(config):
        for step in range(2 * config["epochs"]):
            tune.report({"score": step})

    experiment = make_experiment(train, {"epochs": (3, 9)}, defaults={"epochs": 3}, epochs=epochs)
    reports = run_trial(experiment, tmp_path)
    assert (len(list_scores(reports)), reports[0]["can_prune"]) == (report_count, True)


def test_a_single_score_is_that_of_the_searched_length(tmp_path):
    experiment = make_experiment(lambda config: 0.5, {"epochs": (3, 9)}, defaults={"epochs": 9})
    assert list_scores(run_trial(experiment, tmp_path)) == [(9, 0.5)]
