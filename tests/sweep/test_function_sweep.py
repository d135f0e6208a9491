"""A function with a dict space, checkpoints, output files and a test function, on Ray."""

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

import raysweep
from raysweep import SweepError, uniform
from raysweep.tasks.loop.held_out_scores import build_test_sample, decode_test_metrics, encode_test_result


def train(config, trial):
    checkpoint = trial.get_checkpoint()
    start = int((checkpoint / "epoch").read_text()) if checkpoint else 0
    for epoch in range(start + 1, trial.epochs + 1):
        print("epoch", epoch, flush=True)
        crash_marker = Path(config["directory"], "crashed")
        if epoch == 5 and not crash_marker.exists():
            crash_marker.write_text(str(trial.id))
            os.kill(os.getpid(), signal.SIGKILL)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "epoch").write_text(str(epoch))
            trial.report(accuracy=config["x"] - 0.1 / epoch, checkpoint=directory)
    (trial.output_directory / f"trial-{trial.id}").mkdir()
    (trial.output_directory / f"trial-{trial.id}" / "x").write_text(str(config["x"]))


def score_examples(config, directory):
    (file,) = directory.glob("*/x")
    Path(config["directory"], f"tested-{file.parent.name}").touch()
    return {"accuracy": np.linspace(0, 1, 200) < float(file.read_text()), "size": 3}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("function")
    sizes = {"trials": 9, "epochs": 9, "seeds": 2, "max_concurrent_trials": 1}
    space = {"x": uniform(0.2, 1), "directory": str(directory)}
    return {
        "space": space,
        "defaults": {"x": 0.2},
        "metric": "accuracy",
        "mode": "max",
        "out": directory / "run",
    } | sizes


@pytest.fixture(scope="module")
def run(private_ray, options):
    """The first test function fails, and the corrected one reuses the trials."""
    with pytest.raises(SweepError, match=r"test function failed.*ZeroDivisionError.*logs/\d+\.log"):
        raysweep.run(train, test=lambda config, directory: 1 / 0, **options)
    records = raysweep.load(options["out"]).records
    run = raysweep.run(train, test=score_examples, **options)
    assert run.records == records
    return run


def test_trials_are_paused_and_promoted_without_repeating_an_epoch(run, options):
    search = run.trials.query("stage == 'search'")
    assert search.epochs.value_counts().to_dict() == {1: 6, 3: 2, 9: 1}
    crashed_trial = int((options["out"].parent / "crashed").read_text())
    assert run.records[crashed_trial].status == "completed"
    assert len(run.records[crashed_trial].segments) > 1
    epochs = [int(line.split()[1]) for line in (options["out"] / f"logs/{crashed_trial}.log").read_text().splitlines()]
    # The last checkpoint before the crash can be from any epoch since the last pause.
    assert (epochs.count(1), epochs.count(5), sorted(set(epochs))) == (1, 2, list(range(1, 10)))


def test_only_the_winners_files_are_exported_and_few_others_remain(run, options):
    best, model_directory = run.summary["best"], options["out"] / "model"
    assert sorted(path.name for path in model_directory.iterdir()) == ["README.md", f"trial-{best['trial']}"]
    assert float((model_directory / f"trial-{best['trial']}/x").read_text()) == best["config"]["x"]
    assert len(list(options["out"].glob("checkpoints/*.zip"))) == 2


def test_only_the_winner_and_the_defaults_are_tested_and_the_verdict_has_an_interval(run, options):
    summary = run.summary
    candidates = [c for c in summary["confirmation"] if c["name"] in (summary["winner"], "defaults")]
    tested = {int(path.name.rpartition("-")[2]) for path in options["out"].parent.glob("tested-*")}
    assert tested == {trial for candidate in candidates for trial in candidate["trials"]}
    assert summary["verdict"].startswith("Tuning beat the defaults")
    assert (summary["headline"]["split"], summary["headline"]["example_count"]) == ("test", 200)
    assert summary["best"]["test"] == {"accuracy": pytest.approx(summary["best"]["config"]["x"], abs=0.01), "size": 3}


def test_a_single_test_score_has_no_sampling_error():
    outputs = encode_test_result(np.float32(0.5), "loss")
    assert decode_test_metrics(outputs) == {"loss": 0.5}
    assert build_test_sample([outputs, outputs]).example_scores is None


@pytest.mark.parametrize("result", [None, float("nan"), {"accuracy": 1}, np.ones((2, 2)), []])
def test_an_invalid_test_result_is_named(result):
    with pytest.raises(SweepError, match="must return loss as a finite number"):
        encode_test_result(result, "loss")


def test_a_dict_searches_the_length_and_the_search_trials_files_are_tested(private_ray, tmp_path):
    def train_epochs(config, trial):
        assert trial.epochs == config["epochs"]
        for epoch in range(1, trial.epochs + 1):
            trial.report(accuracy=epoch / 10 + trial.seed / 1e6)
        (trial.output_directory / "epochs").write_text(str(trial.epochs))

    def score_files(config, directory):
        return np.arange(100) < 10 * int((directory / "epochs").read_text())

    spaces = {"space": {"epochs": (2, 3, 6)}, "defaults": {"epochs": 2}, "prune": False}
    run = raysweep.run(train_epochs, test=score_files, metric="accuracy", mode="max", out=tmp_path, **spaces)
    assert run.trials.max_epochs.tolist() == run.trials["config/epochs"].tolist()
    rows = [(row["epochs"], len(row["trials"]), row["test"]["scores"]) for row in run.summary["confirmation"]]
    assert rows == [(6, 2, [0.6] * 3), (2, 2, [0.2] * 3)]
    assert run.summary["verdict"].startswith("Tuning beat") and run.summary["best"]["averaged_trials"] == []
