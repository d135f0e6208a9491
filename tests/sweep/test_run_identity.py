"""Which edits resume a run, and which need a new one."""

from pathlib import Path

import pytest

from raysweep import SweepError
from raysweep.config.discovery import find_experiment
from raysweep.config.options import Options
from raysweep.config.progress import ignore_progress
from raysweep.storage.store import Store
from raysweep.storage.writer import find_existing_run, open_run_writer
from raysweep.sweep.run_metadata import build_metadata, get_default_directory

SOURCE = """
from dataclasses import dataclass
import torch
from raysweep import *

@dataclass(frozen=True)
class Config:
    learning_rate: float = 0.1
    batch_size: int = 4
    @property
    def width(self):
        return 3

class Net(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * 1.5  # Comment.

def compute_loss(outputs, targets, config):
    return 2.5 * torch.nn.functional.cross_entropy(outputs, targets)

def load_splits(path):
    return Splits(train=torch.utils.data.TensorDataset(torch.arange(40.0)[:, None], torch.arange(40) % 2))

def train(config, trial):
    trial.report(score=compute_loss(Net(1, 2)(torch.ones(1, 1)), torch.tensor([0]), config))

tasks = {
    "torch": TorchTask(data=load_splits, model=lambda config: Net(1, 2), loss=compute_loss),
    "loop": LoopTask(train=train, metric="score", mode="min"),
}
experiment = Experiment(task=tasks[KIND], space=Config(learning_rate=uniform(0.1, 0.2)), data="data", trials=7)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("data").mkdir()
    Path("data/table.csv").write_text("1\n")


def describe_run(kind, old="", new=""):
    assert old in SOURCE
    Path("experiment.py").write_text(SOURCE.replace("KIND", repr(kind)).replace(old, new))
    experiment = find_experiment("experiment.py")
    defaults = experiment.search_space.build_config(experiment.default_values)
    task = experiment.task.load(experiment.data, defaults=defaults, seed=0, progress=ignore_progress)
    return build_metadata(experiment, Options(), task, target="experiment.py", start_time=0)


def create_run(metadata, directory="run"):
    with open_run_writer(Store.from_location(directory), metadata, dry_run=False) as writer:
        writer.save_metadata()
    return writer.store


def assert_new_run(original, edited, name):
    assert get_default_directory(edited) != get_default_directory(original)
    with pytest.raises(SweepError, match=f"different sweep: {name} has changed. Choose"):
        find_existing_run(create_run(original), edited)


@pytest.mark.parametrize("kind", ["torch", "loop"])
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("1.5", "1.6", "Net.forward"), ("2.5", "2.6", "compute_loss"), ("return 3", "return 4", "Config.width")],
)
def test_edited_code_needs_a_new_run_and_is_named(kind, old, new, name):
    assert_new_run(describe_run(kind), describe_run(kind, old, new), name)


@pytest.mark.parametrize("kind", ["torch", "loop"])
@pytest.mark.parametrize(
    ("old", "new"), [("# Comment.", "\n\n# Edited."), ("0.1, 0.2", "0.1, 0.9"), ("trials=7", "trials=70")]
)
def test_an_edited_comment_range_or_size_resumes_the_run(kind, old, new):
    original, edited = describe_run(kind), describe_run(kind, old, new)
    assert get_default_directory(edited) == get_default_directory(original)
    assert find_existing_run(create_run(original), edited) is not None


def test_edited_data_of_a_loop_needs_a_new_run():
    original = describe_run("loop")
    Path("data/table.csv").write_text("2\n")
    assert_new_run(original, describe_run("loop"), "--data")


def test_a_run_directory_inside_the_data_directory_is_not_data():
    store = create_run(describe_run("loop"), "data/runs/first")
    assert find_existing_run(store, describe_run("loop")) is not None
