"""What works in a plain script works in a trial. One sweep runs every case, because each sweep starts a worker."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune

import raysweep
from raysweep import SweepError
from raysweep.storage.writer import RunWriter

pytestmark = pytest.mark.usefixtures("private_ray")

HELPER_SOURCE = """
import os, threading
LOG, LOCK = open(os.path.join(os.path.dirname(__file__), "progress.log"), "a"), threading.Lock()
class Model: pass
def write_note(text):
    with LOCK:
        print(text, file=LOG, flush=True)
def get_unsent_value():
    return 1
"""
EXPERIMENT_SOURCE = """
import argparse, functools, multiprocessing, os, pickle, signal, sys
from dataclasses import dataclass
from user_code_helper import Model, write_note
from raysweep import Experiment, LoopTask, choice

argparse.ArgumentParser().parse_args()

@dataclass(frozen=True)
class Config:
    case: str

def square(x):
    return x * x

@functools.cache
def compute_factorial(n):
    return n * compute_factorial(n - 1) if n else 1

def train(config, trial):
    print("printed by", config.case)
    if config.case == "argparse":
        argparse.ArgumentParser().parse_args()
    elif config.case == "required_argument":
        parser = argparse.ArgumentParser()
        parser.add_argument("depth")
        parser.parse_args()
    elif config.case == "open_log":
        write_note("note")
    elif config.case == "pickle":
        assert list(map(type, pickle.loads(pickle.dumps([config, Model()])))) == [Config, Model]
        from user_code_helper import get_unsent_value
    elif config.case in ("fork", "spawn"):
        for _ in range(25 if config.case == "fork" else 1):
            with multiprocessing.get_context(config.case).Pool(4 if config.case == "fork" else 1) as pool:
                assert pool.map(square, [2, 3]) == [4, 9]
    elif config.case == "cache":
        assert (compute_factorial(3), compute_factorial.cache_info().currsize) == (6, 4)
    elif config.case == "input":
        input()
    trial.report(score=1)

cases = choice("argparse", "required_argument", "open_log", "pickle", "fork", "spawn", "cache", "input")
experiment = Experiment(task=LoopTask(train=train, metric="score", mode="max"), space=Config(case=cases), seeds=0)
"""


@pytest.fixture(scope="module")
def run(private_ray, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user-code")
    (directory / "user_code_helper.py").write_text(HELPER_SOURCE)
    (directory / "sweep.py").write_text(EXPERIMENT_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["raysweep", "run", "sweep.py"])
        return raysweep.run(directory / "sweep.py", out=directory / "run", max_concurrent_trials=1)


def get_case(run, case):
    (record,) = (record for record in run.records if record.config["case"] == case)
    return record, Path(run.location, f"logs/{record.trial}.log")


@pytest.mark.parametrize("case", ["argparse", "open_log", "pickle", "fork", "spawn", "cache"])
def test_an_idiom_of_plain_scripts_completes_and_its_output_is_logged(run, case):
    record, log_file = get_case(run, case)
    assert (record.status, record.error) == ("completed", None)
    assert log_file.read_text() == f"printed by {case}\n"


def test_a_siblings_open_log_receives_the_trials_lines(run):
    assert Path(run.location).with_name("progress.log").read_text() == "note\n"


@pytest.mark.parametrize(
    ("case", "error_type", "logged_text"),
    [("required_argument", "SystemExit", "arguments are required: depth"), ("input", "EOFError", "    input()")],
)
def test_a_failure_names_the_users_line_and_the_log_with_its_traceback(run, case, error_type, logged_text):
    record, log_file = get_case(run, case)
    assert record.error.startswith(error_type)
    assert "sweep.py:" in record.error
    assert record.error.endswith(f"See {log_file}")
    assert "Traceback" in log_file.read_text()
    assert logged_text in log_file.read_text()


def test_a_loop_that_reports_once_is_never_pruned_and_has_no_baseline_without_defaults(run):
    assert set(run.trials.status) == {"completed", "failed"}
    assert set(run.trials.origin) == {"initial"}
    assert run.is_one_shot
    assert "no baseline" in run.summary["verdict"]


def test_a_trial_does_not_see_the_objects_that_an_earlier_one_modified(tmp_path):
    closure_model = [0]

    def train(config, parameter_model):
        models = [closure_model, parameter_model, config["model"].weights]
        for weights in models:
            weights[0] += 1
        return sum(weights[0] for weights in models)

    space = {"x": (1, 2, 3), "model": SimpleNamespace(weights=[0])}
    function = tune.with_parameters(train, parameter_model=[0])
    run = raysweep.run(function, space=space, mode="max", seeds=0, out=tmp_path, max_concurrent_trials=1)
    assert list(run.trials.value) == [3, 3, 3]


def test_a_loop_that_reports_every_batch_is_saved_less_often_and_loses_no_report(tmp_path, monkeypatch):
    def train(config):
        for step in range(120):
            tune.report({"loss": -step})

    saved_lengths, save_record = [], RunWriter.save_record

    def count_save(writer, record):
        saved_lengths.append(len(record.history))
        save_record(writer, record)

    monkeypatch.setattr(RunWriter, "save_record", count_save)
    monkeypatch.setattr("raysweep.tuning.tuner.LONG_HISTORY_SAVE_SECONDS", 1e6)
    run = raysweep.run(train, space={"x": 1}, metric="loss", mode="min", seeds=0, out=tmp_path)
    assert saved_lengths == [*range(52), 120]
    assert len(run.history) == 120


def test_a_value_that_cannot_be_pickled_is_named(tmp_path):
    batches = (index for index in range(3))
    with pytest.raises(SweepError, match=r"The variable batches, which <lambda>\(\) uses, cannot be sent"):
        raysweep.run(lambda config: next(batches), space={"x": (1, 2)}, mode="min", out=tmp_path)
