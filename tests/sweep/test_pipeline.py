"""Real sweeps on Ray, at a tiny size."""

import json
import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
import transformers
from ray import tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import CLASSES

import raysweep
from raysweep import Experiment, LoopTask, Refine, ResNetConfig, SweepError, choice, integer, loguniform, uniform
from raysweep.cli import main
from raysweep.config.discovery import find_experiment
from raysweep.storage.records import SEARCH_GROUP, TrialGroup

pytestmark = pytest.mark.usefixtures("private_ray")
EXAMPLES = Path(__file__).parents[2] / "experiments"


@pytest.fixture(scope="module")
def vit_options(shapes, tiny_vit):
    return {"data": shapes, "trials": 10, "epochs": 3, "seeds": 2, "set": {"checkpoint": tiny_vit}}


@pytest.fixture(scope="module")
def vit_run(private_ray, vit_options, tmp_path_factory):
    return raysweep.run("vit", out=tmp_path_factory.mktemp("a run"), **vit_options)


def test_the_run_directory_holds_the_documented_files_and_columns(vit_run):
    directory, trials = Path(vit_run.location), vit_run.trials
    assert {"run.json", "trials.csv", "summary.json", "model", "report.html", "tensorboard"} <= {
        p.name for p in directory.iterdir()
    }
    assert list(trials)[:7] == ["trial", "stage", "status", "epochs", "seconds", "seed", "learning_rate"]
    pd.testing.assert_frame_equal(
        pd.read_csv(directory / "trials.csv")[["status", "accuracy"]], trials[["status", "accuracy"]]
    )
    search = trials[trials.stage == "search"]
    assert search.status.value_counts().to_dict() == {"pruned": 6, "completed": 4}
    assert search.loc[0, ["origin", "learning_rate", "batch_size", "trainable_blocks"]].tolist() == [
        "defaults",
        5e-5,
        8,
        1,
    ]
    assert vit_run.history.groupby("trial").accuracy.max().tolist() == trials.accuracy.tolist()
    assert len(list(directory.glob("checkpoints/*.state.*"))) == 0


def test_workers_are_reused_across_pauses(vit_run):
    segments = [segment for record in vit_run.get_group_records(SEARCH_GROUP) for segment in record.segments]
    assert len(segments) > 10
    assert len({segment.pid for segment in segments}) <= 2


def test_a_depth_step_runs_by_default(vit_run):
    group = TrialGroup(kind="deepen", depth=(("trainable_blocks", 2),))
    assert [record.config["trainable_blocks"] for record in vit_run.get_group_records(group)] == [2, 2]


def test_the_winner_is_confirmed_on_new_seeds_and_exported(vit_run, shapes):
    summary, trials = vit_run.summary, vit_run.trials.set_index("trial")
    rows = {row["name"]: row for row in summary["confirmation"]}
    winner = rows[summary["winner"]]
    assert winner["validation"]["mean"] == max(row["validation"]["mean"] for row in rows.values())
    assert summary["best"]["trial"] == winner["trials"][0]
    assert trials.seed[winner["trials"]].tolist() == [1000, 1001]
    assert set(summary["best"]["averaged_trials"]) in (set(), set(winner["trials"]))
    assert summary["headline"]["mean"] == winner["test"]["mean"]
    assert {name for name, row in rows.items() if row["test"]} <= {summary["winner"], "defaults", "defaults as given"}

    files = sorted(shapes.glob("validation/*/*.jpg"))
    predictions = transformers.pipeline("image-classification", model=f"{vit_run.location}/model")(
        list(map(str, files))
    )
    is_correct = [
        prediction[0]["label"] == file.parent.name for prediction, file in zip(predictions, files, strict=True)
    ]
    assert sum(is_correct) / len(is_correct) == pytest.approx(summary["best"]["validation"]["accuracy"], abs=0.05)


def test_summary_has_majority_class_baseline(vit_run):
    counts = vit_run.metadata.data.class_counts["test"]
    assert vit_run.summary["baselines"]["majority class"]["test"]["accuracy"] == max(counts) / sum(counts)


def test_tensorboard_gets_scalars_and_hparams(vit_run):
    events = EventAccumulator(f"{vit_run.location}/tensorboard/trial-0000").Reload()
    assert [event.value for event in events.Scalars("validation/accuracy")] == pytest.approx(
        vit_run.history.query("trial == 0").accuracy.tolist()
    )
    assert b"learning_rate" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.parametrize(
    ("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("json", pd.read_json)]
)
def test_export_writes_both_tables(vit_run, tmp_path, suffix, read):
    for flags, table in (([], vit_run.trials), (["--history"], vit_run.history)):
        assert main(["export", vit_run.location, str(tmp_path / f"table.{suffix}"), *flags]) == 0
        assert read(tmp_path / f"table.{suffix}").accuracy.tolist() == pytest.approx(table.accuracy.tolist())


def test_predict_works_from_a_copied_model_and_keeps_names_as_text(vit_run, shapes, tmp_path):
    model = shutil.copytree(f"{vit_run.location}/model", tmp_path / "copy")
    assert main(["predict", str(model), str(shapes / "test"), "--out", str(tmp_path / "labels.csv")]) == 0
    table = pd.read_csv(tmp_path / "labels.csv")
    assert list(table) == ["input", "label", "probability"]
    assert set(table.label) == {"<script>x<script>", "'=1+1", "hot dog"}
    assert raysweep.load(vit_run.location).metadata.data.classes == CLASSES
    assert "raysweep run vit --data" in (model / "README.md").read_text()


def test_the_same_command_again_trains_nothing_even_after_a_move(vit_run, vit_options, tmp_path, capsys):
    moved = shutil.copytree(vit_run.location, tmp_path / "moved")
    pd.testing.assert_frame_equal(raysweep.run("vit", out=moved, **vit_options).trials, vit_run.trials)
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"), [({"seed": 1}, "the seed was 0, now 1"), ({"epochs": 4}, "epochs was 3, now 4")]
)
def test_a_different_sweep_is_refused_and_overwrites_nothing(vit_run, vit_options, change, message):
    def read_json_files():
        return {file: file.read_bytes() for file in Path(vit_run.location).rglob("*.json")}

    before = read_json_files()
    with pytest.raises(SweepError, match=message):
        raysweep.run("vit", out=vit_run.location, **vit_options | change)
    assert read_json_files() == before


def test_a_dry_run_prints_the_plan_and_writes_no_run(vit_options, tmp_path, capsys):
    forecast = raysweep.forecast("vit", out=tmp_path / "run", **vit_options)
    assert [stage[0] for stage in forecast.stages][-4:] == ["search", "deepen", "confirm", "export"]
    assert "rungs: 10 to 1, 4 to 3 epochs" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_an_insufficient_budget_is_refused_with_the_minimum(vit_options, tmp_path):
    with pytest.raises(SweepError, match=r"minimum is --budget \d+[sm]"):
        raysweep.run("vit", out=tmp_path / "run", budget="1s", **vit_options)
    assert not (tmp_path / "run").exists()


def test_changing_the_test_labels_changes_no_selection(shapes, tmp_path):
    relabeled = shutil.copytree(shapes, tmp_path / "relabeled")
    for old, new in pairwise(["temporary", *CLASSES, "temporary"]):
        (relabeled / "test" / new).rename(relabeled / "test" / old)
    experiment = replace(
        find_experiment("resnet_digits"), trials=4, epochs=3, seeds=2, refine=Refine(trials=2, epochs=5)
    )
    # With one concurrent trial, the order of results is repeatable too.
    first, second = (
        raysweep.run(experiment, data=data, out=tmp_path / f"run of {data.name}", cpus_per_trial=2)
        for data in (shapes, relabeled)
    )

    pd.testing.assert_frame_equal(first.trials.drop(columns="seconds"), second.trials.drop(columns="seconds"))
    assert first.summary["best"]["trial"] == second.summary["best"]["trial"]
    assert first.store.read_bytes("model/model.safetensors") == second.store.read_bytes("model/model.safetensors")
    assert first.summary["best"]["test"]["accuracy"] > 0.6 > second.summary["best"]["test"]["accuracy"]

    coarse = first.trials.query("stage == 'search' and status == 'completed'").sort_values(
        ["accuracy", "loss"], ascending=[False, True]
    )
    refined = first.trials.query("stage == 'refine'")
    assert refined.learning_rate.iloc[0] == coarse.learning_rate.iloc[0]
    assert set(refined.optimizer) == {coarse.optimizer.iloc[0]}
    assert refined.epochs.max() == 5


def test_a_searched_length_is_planned_confirmed_and_extended(shapes, tmp_path, capsys):
    space = ResNetConfig(learning_rate=loguniform(0.01, 0.1), epochs=integer(2, 9))
    experiment = replace(find_experiment("resnet_digits"), space=space, defaults=None, epochs=1, trials=4, prune=False)
    options = {"data": shapes, "out": tmp_path, "epochs": 5, "max_concurrent_trials": 1}
    run = raysweep.run(experiment, **options)
    assert "4 trials of 2 to 5 epochs" in capsys.readouterr().out
    lengths, rows = run.trials["config/epochs"].tolist(), {row["name"]: row for row in run.summary["confirmation"]}
    assert lengths == run.trials.epochs.tolist() and lengths[0] == 1 and len(set(lengths)) > 2
    winner = rows[run.summary["winner"]]
    assert run.summary["best"]["epochs"] == winner["config"]["epochs"] == lengths[winner["reused_trial"]] > 1
    assert (rows["defaults"]["epochs"], rows["defaults"]["reused_trial"]) == (1, 0)
    assert [len(winner[split]["scores"]) for split in ("validation", "test")] == [2, 3]

    extended = raysweep.run(experiment, refine_trials=2, refine_epochs=7.0, **options)
    assert [r for r in extended.records if r.stage == "search"] == run.records[:4]
    assert extended.trials["config/epochs"].tolist() == extended.trials.epochs.tolist()
    assert extended.trials.query("stage == 'refine'").epochs.tolist() == [7, 7]


def test_a_searched_warmup_delays_the_first_evaluation_of_its_trial(shapes, tiny_vit, tmp_path):
    space = raysweep.ViTConfig(warmup=raysweep.ordered(0.0, 0.75), batch_size=1)
    experiment = Experiment(task=raysweep.ViTTask(checkpoint=tiny_vit), space=space, trials=3, epochs=1, seeds=0)
    run = raysweep.run(experiment, data=shapes, out=tmp_path, set={"trainable_blocks": 1})
    first_epochs = {record.config["warmup"]: record.history[0].epochs for record in run.records}
    assert first_epochs == pytest.approx({0.0: 1 / 3, 0.1: 1 / 3, 0.75: 1 / 2}, abs=0.03)


@dataclass(frozen=True, kw_only=True)
class Config:
    x: float = 0.9
    label: str = "=1+1"


def report_parabola(config, trial):
    for epoch in range(1, trial.epochs + 1):
        trial.report(error_rate=float("nan") if config.x < 0.25 else (config.x - 0.5) ** 2 + 1 / epoch)


class RecordingCallback(tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if "error_rate" in result:
            self.results.append((trial.config["x"], result["error_rate"]))


def test_a_loop_task_is_pruned_but_never_paused_and_can_be_extended(tmp_path):
    callback = RecordingCallback()
    experiment = Experiment(
        task=LoopTask(train=report_parabola, metric="error_rate", mode="min"),
        space=Config(x=uniform(0, 1), label=choice("=1+1", "<b>")),
        epochs=9,
        seeds=0,
        callbacks=[callback],
    )
    run = raysweep.run(experiment, out=tmp_path, trials=16)
    assert {len(record.segments) for record in run.records} == {1}
    assert set(run.trials.status) == {"completed", "pruned", "diverged"}
    assert set(run.trials.query("x < 0.25").status) == {"diverged"}
    assert run.summary["best"]["validation"]["error_rate"] == run.trials.query("status == 'completed'").error_rate.min()
    assert "optimistic" in run.summary["verdict"]
    assert sorted(callback.results) == sorted(zip(run.history.x, run.history.error_rate, strict=True))
    assert run.trials.label[0] == "=1+1"
    assert pd.read_csv(tmp_path / "trials.csv").label[0] == "'=1+1"

    wider = replace(experiment, space=Config(x=uniform(0, 2), label=choice("=1+1", "<b>")))
    extended = raysweep.run(wider, out=tmp_path, trials=20)
    assert len(extended.records) == 20
    assert extended.records[:16] == run.records


def test_when_every_trial_fails_the_first_cause_is_shown_with_the_users_line(tmp_path, capsys):
    file = tmp_path / "failing.py"
    (tmp_path / "sibling.py").write_text("def ratio(x):\n    return x / 0\n")
    file.write_text(
        "from sibling import ratio\nfrom test_pipeline import Config, Experiment, LoopTask, uniform\n"
        "task = LoopTask(train=lambda config, trial: trial.report(loss=ratio(config.x)), metric='loss', mode='min')\n"
        "experiment = Experiment(task=task, space=Config(x=uniform(0, 1)))\n"
    )
    assert main(["run", str(file), "--trials", "3", "--out", str(tmp_path / "run")]) == 1
    error = capsys.readouterr().err
    assert error.count("\n") == 1
    assert "Trial 0 failed: ZeroDivisionError" in error
    assert "sibling.py:2: return x / 0" in error
    assert pd.read_csv(tmp_path / "run" / "trials.csv").status.tolist() == ["failed"] * 3


@pytest.mark.parametrize("name", ["own_images", "own_model", "own_lightning", "snacks_as_published"])
def test_the_examples_run(name, shapes, tiny_vit, tmp_path):
    images = ["--data", str(shapes), "--set", f"checkpoint={tiny_vit}"]
    extra = {"own_images": [*images, "trainable_blocks=1"], "snacks_as_published": images}.get(name, [])
    sizes = ["--trials", "3", "--epochs", "1", "--seeds", "0"]
    assert main(["run", str(EXAMPLES / f"{name}.py"), "--out", str(tmp_path), *sizes, *extra]) == 0
    statuses = raysweep.load(tmp_path).trials.status.tolist()
    assert set(statuses) <= ({"completed"} if name == "snacks_as_published" else {"completed", "pruned"})
    assert len(statuses) == 3
    assert json.loads((tmp_path / "summary.json").read_text())["finished"]


def test_the_own_model_example_is_short():
    assert len((EXAMPLES / "own_model.py").read_text().splitlines()) < 40
