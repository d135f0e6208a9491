"""`raysweep refit` needs no Ray, so these tests use the stored runs of tests/compatibility."""

import json
import shutil
import tarfile
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tiny import load_task, make_trainer
from torch import nn
from torch.utils.data import TensorDataset

import raysweep
from raysweep import Experiment, ResNetConfig, ResNetTask, Splits, SweepError, TorchTask
from raysweep.cli import main
from raysweep.config.options import Options
from raysweep.config.progress import ignore_progress
from raysweep.storage.lock import lock_run
from raysweep.storage.store import Store
from raysweep.storage.writer import open_run_writer
from raysweep.sweep import loading
from raysweep.sweep.run_metadata import build_metadata
from raysweep.sweep.task_reloading import reload_task
from raysweep.training.refit import train_without_validation
from raysweep.training.trainer import Trainer

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"


@pytest.fixture
def extract_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def extract_archives(name):
        for stem in ("inputs", name):
            with tarfile.open(FIXTURES_DIRECTORY / f"{stem}.tar.xz") as archive:
                archive.extractall(tmp_path, filter="data")
        return raysweep.load(next(Path("runs").iterdir()))

    return extract_archives


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", ["resnet", "vit", "vit_all_blocks", "tabular", "pytorch"])
def test_refit_trains_on_every_example_and_changes_no_file_of_the_run(extract_run, monkeypatch, name):
    run = extract_run(f"{name}_finished")
    files, example_count = read_files(run.location), sum(run.metadata.data.sizes.values())
    trainers = []
    compute_weights = Trainer.compute_evaluation_weights
    monkeypatch.setattr(
        Trainer, "compute_evaluation_weights", lambda self: trainers.append(self) or compute_weights(self)
    )
    experiment_options = ["--experiment", run.metadata.command.split()[2]] if name == "pytorch" else []
    assert main(["refit", run.location, *experiment_options]) == 0

    (trainer,) = trainers
    assert trainer.train_size == example_count > run.metadata.data.sizes["train"]
    _, targets = trainer.module.get_batch(trainer.config, "train", np.arange(example_count), torch.device("cpu"))
    if class_counts := run.metadata.data.class_counts:
        assert Counter(targets.tolist()) == dict(enumerate(np.sum(list(class_counts.values()), axis=0)))
    refit_directory = Path(run.location, "refit")
    assert read_files(run.location) == files | read_files(refit_directory)
    assert run.store.list_names("refit") == run.store.list_names("model")
    assert run.store.read_bytes("refit/model.safetensors") != run.store.read_bytes("model/model.safetensors")
    assert "Its score is the sweep's estimate" in (refit_directory / "README.md").read_text()
    if name != "pytorch":
        inputs = json.loads(Path("expected/manifest.json").read_text())["prediction_input"]
        refitted, original = (raysweep.predict(model, inputs) for model in (refit_directory, run))
        assert refitted["input"].equals(original["input"])
        assert not refitted.isna().any(axis=None)


def test_moved_data_is_accepted_and_changed_data_is_not(extract_run):
    run = extract_run("vit_finished")
    moved = Path(shutil.move(run.metadata.experiment.data, "moved"))
    with pytest.raises(SweepError, match="pass its new location as --data"):
        raysweep.refit(run)
    settings = run.store.read_json("model/raysweep.json")
    run.store.write_json("model/raysweep.json", settings | {"temperature": 0.5})
    assert raysweep.refit(run, data=moved) == f"{run.location}/refit"
    assert run.store.read_json("refit/raysweep.json")["temperature"] == 0.5

    files = read_files(run.location)
    next(path for path in moved.rglob("*") if path.is_file()).unlink()
    with pytest.raises(SweepError, match="have changed since it ran: the data"):
        raysweep.refit(run, data=moved)
    assert read_files(run.location) == files


def test_the_file_in_the_stored_command_is_not_executed(extract_run):
    run = extract_run("pytorch_finished")
    Path(run.metadata.command.split()[2]).write_text("open('executed', 'w').close()")
    with pytest.raises(SweepError, match=r"--experiment FILE\.py"):
        raysweep.refit(run)
    assert not Path("executed").exists()


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    learning_rate: float
    widths: tuple[int, ...]
    batch_size: int = 8


def test_a_configuration_with_tuples_and_no_defaults_is_reloaded(tmp_path):
    points = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    task = TorchTask(
        data=lambda: Splits(train=TensorDataset(points, points.argmax(1))),
        model=lambda config: nn.Sequential(*starmap(nn.Linear, pairwise((3, *config.widths, 3)))),
    )
    space = LayerConfig(learning_rate=raysweep.loguniform(0.01, 0.1), widths=raysweep.choice((4,), (5, 6)))
    options = Options(set={"batch_size": "4"})
    experiment = Experiment(task=task, space=space)
    pinned, loaded_task = loading.load_task(options.apply_to(experiment), options, Mock(), target=None)
    metadata = build_metadata(pinned, options, loaded_task, target=None, start_time=0)
    expected = LayerConfig(learning_rate=0.02, widths=(5, 6), batch_size=4)
    with open_run_writer(Store.from_location(tmp_path), metadata, dry_run=False) as run:
        values = pinned.search_space.encode_config(expected)
        assert reload_task(run, values, Mock(), data=None, source=experiment)[1] == expected


@pytest.mark.parametrize(
    ("name", "message"), [("tabular_interrupted_search", "is not finished"), ("loop_finished", "own training loop")]
)
def test_a_run_without_a_trainable_winner_is_rejected(extract_run, name, message):
    with pytest.raises(SweepError, match=message):
        raysweep.refit(extract_run(name))


def test_a_running_sweep_is_rejected(extract_run):
    run = extract_run("tabular_finished")
    with lock_run(run.store), pytest.raises(SweepError, match="Another process"):
        raysweep.refit(run)


def test_training_without_validation_gives_the_weights_of_a_trial_at_the_same_epoch(shapes):
    config = ResNetConfig(batch_size=4)
    task = load_task(ResNetTask(depth=8, image_size=8, precision="float32"), shapes, config)
    trial = make_trainer(task, config, epochs=2)
    trial.train_until(trial.steps_per_epoch, average_weights=True)
    trial.evaluate_model()
    weights = train_without_validation(make_trainer(task, config, epochs=2), 1, ignore_progress)
    torch.testing.assert_close(weights, trial.best_weights, atol=0, rtol=0)
