"""The average of the winner's seeds, from training to the exported files, without Ray."""

import json
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from report_runs import create_run
from safetensors.torch import load_file
from tiny import load_task
from torch import nn
from torch.utils.data import TensorDataset

from raysweep import Experiment, Splits, TorchTask
from raysweep.config.objective import Objective
from raysweep.data.device_cache import CPU
from raysweep.report.confirmation import CandidateResult
from raysweep.report.html import write_report
from raysweep.storage.checkpoints import get_weights_name
from raysweep.storage.metadata import Candidate, ConfirmationPlan, SeedAverage
from raysweep.storage.records import CONFIRM_GROUP, Evaluation, TrialRecord
from raysweep.storage.writer import RunWriter
from raysweep.sweep import finalize
from raysweep.sweep.refit import _read_temperature
from raysweep.sweep.seed_averaging import is_average_preferred, select_seed_average
from raysweep.sweep.selection import select_model
from raysweep.training.seed_average import average_weights
from raysweep.training.state import attach_temperature, deserialize_weights, serialize_state
from raysweep.training.trainer import predict_split, seed_generators
from raysweep.training.trial_runner import TrialRunner, TrialSettings
from raysweep.training.workers import InProcessWorkers

pytestmark = pytest.mark.usefixtures("single_thread")


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 0.05
    batch_size: int = 16


def load_data():
    points = torch.randn(900, 4)
    labels = (points[:, 0] * points[:, 1] > 0).long()
    train, validation, test = map(TensorDataset, points.split(300), labels.split(300))
    return Splits(train=train, validation=validation, test=test)


def build_random_model(config):
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def build_pretrained_model(config):
    torch.manual_seed(0)
    return build_random_model(config)


def train_seeds(directory, build_model):
    """Return a runner whose defaults have completed three seeds."""
    experiment = Experiment(task=TorchTask(data=load_data, model=build_model), space=Config(), metric="loss")
    task, values = load_task(experiment.task, None, Config()), experiment.default_values
    writer = RunWriter(**vars(create_run(directory, 0, metric="loss", mode="min", space={}, classes=[])))
    plan = ConfirmationPlan(seeds=[1, 2, 3], candidates=[Candidate(kind="defaults", values=values, epochs=1)])
    writer.metadata.progress.confirmation = plan
    writer.metadata.progress.stages = create_run(directory, 1).metadata.progress.stages
    writer.metadata.progress.set_stage(replace(writer.metadata.progress.stages.pop(), group=CONFIRM_GROUP))
    settings = TrialSettings(objective=writer.objective, rungs=(1.0,), patience=None, store=writer.store)
    for trial, seed in enumerate(plan.seeds):
        configs = dict.fromkeys(["config", "display_config"], values)
        record = TrialRecord(trial=trial, group=CONFIRM_GROUP, origin="defaults", seed=seed, max_epochs=1, **configs)
        trial_runner = TrialRunner(task, Config(), settings, key=record.checkpoint_key, epochs=1, seed=seed, device=CPU)
        metrics = trial_runner.run_until_report()["metrics"]
        trial_runner.save_weights()
        record.status, record.epochs = "completed", 1
        record.history = [Evaluation(epochs=1, examples=300, seconds=1, clock=1, train_loss=1, metrics=metrics)]
        writer.records.append(record)
    return SimpleNamespace(experiment=experiment, task=task, writer=writer)


def finish_run(runner):
    writer, workers = runner.writer, InProcessWorkers()
    writer.repair_run_directory()
    selection = select_seed_average(runner, select_model(writer), workers)
    outputs = finalize.score_held_out_split(runner, selection, workers)
    summary = finalize.export_selection(runner.experiment, runner.task, writer, selection, outputs, is_finished=True)
    finalize.delete_unneeded_weights(writer, selection)
    return summary


def score_exported_model(runner, directory, split):
    model = runner.task.build_model(Config())
    model.load_state_dict(load_file(directory / "model/model.safetensors"))
    return runner.task.target_spec.compute_metrics(*predict_split(runner.task, Config(), model, split, CPU))


def test_seeds_of_one_initialization_are_averaged_and_reported_with_their_own_scores(tmp_path):
    runner = train_seeds(tmp_path, build_pretrained_model)
    store, records = runner.writer.store, runner.writer.records
    seed_weights = [deserialize_weights(store.read_bytes(get_weights_name(r.checkpoint_key)))[0] for r in records]
    summary = finish_run(runner)
    best, exported = summary.best, load_file(tmp_path / "model/model.safetensors")

    assert best.averaged_trials == [0, 1, 2]
    means = {name: sum(weights[name] for weights in seed_weights) / 3 for name in ("0.weight", "1.running_var")}
    torch.testing.assert_close(exported["0.weight"], means["0.weight"])
    assert not torch.allclose(exported["1.running_var"], means["1.running_var"], rtol=1e-3)
    assert [best.validation, best.test] == [score_exported_model(runner, tmp_path, s) for s in ("validation", "test")]
    assert len(summary.headline.scores) == 3 and best.test["loss"] not in summary.headline.scores

    sentence = f"weight average of trials 0, 1 and 2, which validation preferred: test loss {best.test['loss']:.5g}."
    write_report(runner.writer)
    assert sentence in json.loads((tmp_path / "summary.json").read_text())["verdict"]
    assert all(sentence in (tmp_path / name).read_text() for name in ("model/README.md", "report.html"))

    # An extension with the same winner keeps the average, although the weights of two seeds are deleted.
    runner.task.average_trials = Mock(side_effect=AssertionError)
    assert finish_run(runner).best == best
    store.delete_file(get_weights_name(runner.writer.metadata.progress.seed_average.checkpoint_key))
    assert finish_run(runner).best.averaged_trials == []
    assert score_exported_model(runner, tmp_path, "validation") == records[0].history[0].metrics


def test_seeds_of_different_initializations_export_the_first_seed(tmp_path):
    runner = train_seeds(tmp_path, build_random_model)
    summary = finish_run(runner)
    assert runner.writer.metadata.progress.seed_average.trials == [0, 1, 2]
    assert summary.best.averaged_trials == [] and "average" not in summary.verdict
    assert summary.best.test["loss"] == summary.headline.scores[0]
    assert score_exported_model(runner, tmp_path, "test") == summary.best.test


def test_averaging_in_the_callers_process_keeps_its_random_state(tmp_path):
    def draw_numbers():
        return random.random(), np.random.random(), torch.rand(()).item()

    runner = train_seeds(tmp_path, build_random_model)
    seed_generators(CPU, 7)
    expected_numbers = draw_numbers()
    seed_generators(CPU, 7)
    select_seed_average(runner, select_model(runner.writer), InProcessWorkers())
    assert runner.writer.metadata.progress.seed_average is not None
    assert draw_numbers() == expected_numbers


@pytest.mark.parametrize(("accuracy", "loss", "expected"), [(0.9, 0.52, True), (0.7, 0.3, False), (0.9, 0.6, False)])
def test_an_average_needs_a_better_score_and_no_loss_barrier(accuracy, loss, expected):
    records = [Mock(get_best_metrics=lambda _, x=x: {"accuracy": 0.8, "loss": x}) for x in (0.4, 0.6)]
    winner = CandidateResult(candidate=None, records=records, error_count=0, search_record=None)
    average = SeedAverage(trials=[0, 1], checkpoint_key="", validation={"accuracy": accuracy, "loss": loss})
    assert is_average_preferred(average, winner, Objective(metric="accuracy", mode="max")) == expected


def test_averaging_keeps_masks_and_counters_and_rejects_other_shapes():
    models = [
        {"weight": torch.tensor([x]), "mask": torch.tensor([-torch.inf]), "count": torch.tensor(int(x))}
        for x in (1.0, 2.0, 6.0)
    ]
    assert {name: t.item() for name, t in average_weights(models).items()} == {
        "weight": 3,
        "mask": -torch.inf,
        "count": 1,
    }
    assert average_weights([models[0], models[1] | {"weight": torch.zeros(2)}]) is None


def test_a_refit_takes_the_temperature_of_one_seed(tmp_path):
    run = create_run(tmp_path, 1)
    run.store.write_json("model/raysweep.json", {"temperature": 0.5})
    run.store.write_bytes(get_weights_name(run.records[0].checkpoint_key), serialize_state(attach_temperature({}, 2.0)))
    assert [_read_temperature(run, run.records[0], is_averaged=flag) for flag in (False, True)] == [0.5, 2.0]
