from dataclasses import replace

import pytest
import torch
from tiny import ACCURACY, load_task, make_trainer

from raysweep import ResNetConfig, ResNetTask, ViTConfig, ViTTask
from raysweep.data.device_cache import CPU
from raysweep.storage.checkpoints import get_state_name, get_weights_name
from raysweep.storage.store import Store
from raysweep.training.state import deserialize_weights
from raysweep.training.trainer import predict_split
from raysweep.training.trial_runner import TrialRunner, TrialSettings

SMALL_TASK = ResNetTask(depth=8, image_size=8, shift=1)
CONFIG = ResNetConfig(batch_size=10)


@pytest.fixture(scope="module")
def resnet(shapes):
    return load_task(SMALL_TASK, shapes, CONFIG)


def make_runner(loaded_task, config, directory, *, epochs=3, patience=None, **options):
    settings = TrialSettings(
        objective=ACCURACY, rungs=(1 / 9, 1 / 3, 1), patience=patience, store=Store.from_location(directory), **options
    )
    return TrialRunner(loaded_task, config, settings, key="key", epochs=epochs, seed=0, device=CPU)


def run_to_end(runner):
    reports = [runner.run_until_report()]
    while "outcome" not in reports[-1]:
        reports.append(runner.run_until_report())
    return reports


def test_a_rung_can_be_within_an_epoch(resnet, tmp_path):
    reports = run_to_end(make_runner(resnet, CONFIG, tmp_path))
    assert [report["examples"] for report in reports] == [20, 48, 96, 144]
    assert list(reports[0]["metrics"]) == ["accuracy", "loss", "precision", "recall", "f1"]
    assert reports[-1]["outcome"] == "completed"


@pytest.mark.parametrize("batch_size", [2, 10, 47, 48, 500])
def test_every_example_is_seen_once_per_epoch(resnet, batch_size, monkeypatch):
    batches, get_batch = [], resnet.get_batch
    monkeypatch.setattr(resnet, "get_batch", lambda *args: batches.append(args[2].tolist()) or get_batch(*args))
    trainer = make_trainer(resnet, replace(CONFIG, batch_size=batch_size))
    trainer.train_until(trainer.total_steps)
    seen = [index for batch in batches for index in batch]
    assert sorted(seen[:48]) == sorted(seen[48:]) == list(range(48))
    assert seen[:48] != seen[48:]
    assert min(map(len, batches)) > 1


@pytest.mark.parametrize("case", ["momentum", "adam", "rmsprop", "vit"])
def test_a_resumed_trial_ends_exactly_like_an_uninterrupted_one(case, resnet, shapes, tiny_vit, tmp_path):
    config = ViTConfig(learning_rate=1e-3) if case == "vit" else replace(CONFIG, optimizer=case, learning_rate=0.01)
    loaded_task = load_task(ViTTask(checkpoint=tiny_vit), shapes, config) if case == "vit" else resnet
    uninterrupted = make_runner(loaded_task, config, tmp_path / "uninterrupted")
    expected, reports = run_to_end(uninterrupted), [{}]
    while "outcome" not in reports[-1]:  # Resume from the checkpoint after every step.
        resumed = make_runner(loaded_task, config, tmp_path / "resumed", checkpoint_seconds=0)
        reports.append(resumed.run_until_report())
        resumed.save_state()
    assert [report for report in reports if "metrics" in report] == expected
    torch.testing.assert_close(resumed.trainer.best_weights, uninterrupted.trainer.best_weights, atol=0, rtol=0)


def test_a_corrupt_checkpoint_restarts_the_trial(resnet, tmp_path):
    first = make_runner(resnet, CONFIG, tmp_path)
    expected = first.run_until_report()
    first.save_state()
    file = tmp_path / get_state_name("key")
    file.write_bytes(file.read_bytes()[:-100])
    assert make_runner(resnet, CONFIG, tmp_path).run_until_report() == expected


def test_the_saved_weights_are_those_of_the_best_evaluation(resnet, tmp_path):
    runner = make_runner(resnet, CONFIG, tmp_path)
    early_metrics = [runner.run_until_report()["metrics"] for _ in range(3)]
    runner.trainer.peak_learning_rates = [-0.3, -0.3]  # Gradient ascent makes the last epoch worse.
    last_metrics = runner.run_until_report()["metrics"]
    runner.save_weights()
    model = resnet.build_model(CONFIG)
    model.load_state_dict(deserialize_weights((tmp_path / get_weights_name("key")).read_bytes())[0])
    scores = resnet.target_spec.compute_metrics(*predict_split(resnet, CONFIG, model, "validation", CPU))
    assert scores == min(early_metrics, key=ACCURACY.get_sort_key) != last_metrics


@pytest.mark.parametrize("learning_rate", [1e4, 1e30])
def test_a_diverging_trial_stops_immediately(resnet, learning_rate, tmp_path):
    (report,) = run_to_end(make_runner(resnet, replace(CONFIG, learning_rate=learning_rate), tmp_path, epochs=90))
    assert report["outcome"] == "diverged"
    assert report["examples"] <= 100


def test_early_stopping_completes_a_trial_that_does_not_improve(shapes, tiny_vit, tmp_path):
    config = ViTConfig(learning_rate=1e-30, warmup=0)
    reports = run_to_end(
        make_runner(load_task(ViTTask(checkpoint=tiny_vit), shapes, config), config, tmp_path, epochs=90, patience=2)
    )
    assert reports[-1]["outcome"] == "completed"
    assert reports[-1]["epochs"] < 10
