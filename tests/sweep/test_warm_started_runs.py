"""--warm-start in run directories, in submitted jobs and in real sweeps."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from report_runs import create_run, mark_failed, save_run

import raysweep
from raysweep import Experiment, LoopTask, SweepError, uniform
from raysweep.cluster.submit import _resolve_paths
from raysweep.config.options import Options
from raysweep.storage.store import Store
from raysweep.storage.writer import open_run_writer
from raysweep.sweep.run_metadata import format_command, get_default_directory
from raysweep.sweep.warm_start import attach_warm_start


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_with_warm_start(directory, warm_start, searcher="kriging"):
    metadata = create_run(directory, 0).metadata
    metadata = replace(metadata, experiment=replace(metadata.experiment, searcher=searcher))
    with open_run_writer(Store.from_location(directory), metadata, dry_run=False) as writer:
        attach_warm_start(writer, warm_start)
        writer.save_metadata()
        writer.save_record(create_run(directory, 1).records[0])
    return writer.metadata.progress.warm_start


def test_the_stored_configurations_survive_the_extension_and_deletion_of_the_earlier_run():
    save_run(create_run("earlier", 5))
    expected = open_with_warm_start("new", "earlier")
    save_run(create_run("earlier", 40))
    assert open_with_warm_start("other", "earlier") != expected
    assert open_with_warm_start("new", "earlier") == expected
    shutil.rmtree("earlier")
    for location in ("earlier", Path("earlier").absolute(), None):
        assert open_with_warm_start("new", location) == expected


def test_invalid_warm_starts_are_rejected_and_leave_no_directory():
    failed = create_run("failed", 1)
    mark_failed(failed.records[0])
    for run in (failed, create_run("earlier"), create_run("cold")):
        save_run(run)
    open_with_warm_start("warm", "earlier")
    for arguments, message in [
        (("new", "missing"), "--warm-start missing is not a raysweep run"),
        (("new", "failed"), "--warm-start failed has no search trial with a valid score"),
        (("new", "earlier", "grid"), "not grid"),
        (("earlier", "./earlier/"), "--warm-start and --out are both"),
        (("cold", "earlier"), "cold was started without --warm-start"),
        (("warm", "cold"), "warm was started with --warm-start earlier"),
    ]:
        with pytest.raises(SweepError, match=message):
            open_with_warm_start(*arguments)
    assert not Path("new").exists()
    with pytest.raises(SweepError, match="--warm-start must be a run"):
        Options(warm_start=True)


def test_a_warm_start_has_its_own_default_directory_and_is_in_the_command():
    metadata = create_run("run", 0).metadata
    cold, first, first_again, second = (get_default_directory(metadata, path) for path in (None, "a", "./a/", "b"))
    assert first == first_again and len({cold, first, second}) == 3
    assert format_command(Options(warm_start=Path("a")), "vit") == "raysweep run vit --warm-start a"


def test_a_submitted_job_gets_an_absolute_path_that_the_head_node_checks():
    Path("earlier").mkdir()
    earlier, deleted = (str(Path(name).absolute()) for name in ("earlier", "deleted"))
    assert _resolve_paths(Options(warm_start="earlier")) == (Options(warm_start=earlier), {"--warm-start": earlier})
    assert _resolve_paths(Options(warm_start="deleted")) == (Options(warm_start=deleted), {})
    assert _resolve_paths(Options(warm_start="s3://runs/a")) == (Options(warm_start="s3://runs/a"), {})


@pytest.mark.parametrize("name", ["vit_finished", "pytorch_interrupted_refine"])
def test_a_run_in_format_1_can_start_a_search(name):
    shutil.unpack_archive(Path(__file__).parents[1] / f"compatibility/format_1/{name}.tar.xz", "old", filter="data")
    earlier = min(Path("old").rglob("trials"), key=lambda path: len(path.parts)).parent
    warm_start = open_with_warm_start("new", earlier)
    assert "learning_rate" in warm_start.searched_names and "learning_rate" in warm_start.configs[0]


@dataclass(frozen=True)
class EarlierConfig:
    x: float = 0.0


@dataclass(frozen=True)
class LaterConfig:
    x: float = 0.0
    y: float = 0.5


def train_earlier(config, trial):
    trial.report(score=1000 - abs(config.x - 0.7))


def train_later(config, trial):
    trial.report(distance=abs(config.x - 0.7) + config.y / 100)


@pytest.mark.usefixtures("private_ray")
def test_a_sweep_retrains_the_earlier_winner_and_is_extended_without_the_earlier_run():
    options = {"epochs": 1, "seeds": 0}
    task = LoopTask(train=train_earlier, metric="score", mode="max")
    earlier = raysweep.run(Experiment(task=task, space=EarlierConfig(x=uniform(0, 1))), trials=7, **options)
    task = LoopTask(train=train_later, metric="distance", mode="min")
    later = Experiment(task=task, space=LaterConfig(x=uniform(0, 1), y=uniform(0, 1)))
    first = raysweep.run(later, warm_start=earlier, trials=2, **options)
    assert first.records[1].config == {"x": earlier.summary["best"]["config"]["x"], "y": 0.5}
    shutil.rmtree(earlier.location)
    extended = raysweep.run(later, warm_start=earlier.location, trials=3, **options)
    trials = extended.trials
    assert (extended.location, trials.origin.tolist()) == (first.location, ["defaults", "warm_start", "warm_start"])
    assert trials.x[2] in earlier.trials.x.tolist()
    assert (trials.distance < 1).all() and "score" not in trials
    assert b"This run is in progress" not in extended.store.read_bytes("report.html")
