"""A run keeps the layers that it started with, although its architecture has a newer adapter."""

from unittest.mock import Mock

import pytest
from tiny import make_checkpoint

from raysweep import Experiment, ViTConfig, ViTTask, loguniform
from raysweep.config.options import Options
from raysweep.models.backbones import pretrained
from raysweep.models.backbones.registry import FORMAT_1_BACKBONES
from raysweep.storage.reader import load_run
from raysweep.storage.store import Store
from raysweep.storage.writer import open_run_writer
from raysweep.sweep.loading import load_task
from raysweep.sweep.run_metadata import build_metadata, get_default_directory
from raysweep.sweep.task_reloading import reload_task


def start_run(experiment, options):
    """Create or resume the run, and return its location and the shapes of the tensors that a trial saves."""
    experiment, task = load_task(experiment, options, Mock(), target=None)
    metadata = build_metadata(experiment, options, task, target=None, start_time=0)
    location = options.out or get_default_directory(metadata)
    with open_run_writer(Store.from_location(location), metadata, dry_run=False) as writer:
        writer.save_metadata()
    return location, get_trained_shapes(task)


def get_trained_shapes(task):
    return {name: tensor.shape for name, tensor in task.build_model(ViTConfig()).state_dict().items()}


@pytest.mark.parametrize(("family", "out"), [("convnext", None), ("dinov2", "run")])
def test_an_existing_run_keeps_its_trainable_layers(family, out, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = ViTTask(checkpoint=make_checkpoint(tmp_path / "checkpoint", family))
    experiment = Experiment(task=task, data=str(shapes), space=ViTConfig(learning_rate=loguniform(1e-4, 1e-3)))
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "TRAINING_BACKBONES", FORMAT_1_BACKBONES)
        location, expected_shapes = start_run(experiment, Options(out=out))

    assert start_run(experiment, Options(out=out)) == (location, expected_shapes)
    reloaded_task, _ = reload_task(load_run(location), {}, Mock(), data=None, source=None)
    assert get_trained_shapes(reloaded_task) == expected_shapes
    assert start_run(experiment, Options(out="new run"))[1] != expected_shapes
