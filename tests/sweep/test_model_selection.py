"""The select step on Ray, with tiny checkpoints."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from tiny import make_checkpoint

import raysweep
from raysweep import choice
from raysweep.config.discovery import find_experiment
from raysweep.config.options import Options
from raysweep.report.comparison import list_comparability_warnings
from raysweep.storage.store import Store
from raysweep.storage.writer import open_run_writer
from raysweep.sweep import model_selector, probe_fitter
from raysweep.sweep.loading import load_task
from raysweep.sweep.planning import planner, run_plan
from raysweep.sweep.run_metadata import build_metadata, get_default_directory
from raysweep.tasks import image
from raysweep.tasks.image import catalog, checkpoint_loader
from raysweep.tasks.image.auto_checkpoints import PinnedCheckpoint
from raysweep.tasks.model_catalog import FeatureSpeed

pytestmark = pytest.mark.usefixtures("private_ray")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A preferred checkpoint whose features ignore the image, a missing one, and one with another resize."""
    directory = tmp_path_factory.mktemp("checkpoints")
    constant = make_checkpoint(directory / "constant", "vit")
    model = transformers.ViTModel.from_pretrained(constant)
    torch.nn.init.zeros_(model.embeddings.patch_embeddings.projection.weight)
    model.save_pretrained(constant)
    return constant, str(directory / "missing"), make_checkpoint(directory / "dinov2", "dinov2")


@pytest.fixture(scope="module")
def auto_checkpoints(checkpoints):
    """Replace the built-in list. Its first entry is also the published checkpoint."""
    pinned = dict.fromkeys(checkpoints, PinnedCheckpoint(revision="main", download_bytes=10**6))
    with pytest.MonkeyPatch.context() as patch:
        for module in (image, catalog, checkpoint_loader):
            patch.setattr(module, "AUTO_CHECKPOINTS", pinned)
        patch.setattr(catalog, "PUBLISHED_CHECKPOINT", checkpoints[0])
        patch.setattr(checkpoint_loader, "fetch_pinned_checkpoint", str)
        patch.setattr(image, "find_download_bytes", lambda name, is_pinned: None)
        yield checkpoints


@pytest.fixture(scope="module")
def auto_options(shapes):
    return {
        "data": shapes,
        "trials": 2,
        "epochs": 0.25,
        "seeds": 2,
        "max_concurrent_trials": 1,
        "set": {"trainable_blocks": 1},
    }


@pytest.fixture(scope="module")
def auto_run(private_ray, auto_checkpoints, auto_options, tmp_path_factory):
    return raysweep.run("vit", out=tmp_path_factory.mktemp("auto"), **auto_options)


def compute_pipeline_accuracy(model_directory, files):
    predictions = transformers.pipeline("image-classification", model=str(model_directory))(list(map(str, files)))
    return sum(top["label"] == file.parent.name for (top, *_), file in zip(predictions, files, strict=True)) / len(
        files
    )


def test_the_better_backbone_is_selected_and_tuned_and_a_missing_one_is_named(auto_run, checkpoints):
    constant, missing, informative = checkpoints
    assert auto_run.summary["best"]["config"]["checkpoint"] == informative
    assert auto_run.trials.query("stage != 'select'").checkpoint.unique().tolist() == [informative]
    assert "no such directory" in auto_run.metadata.progress.selection.get_entry(missing).skip_reason
    report = Path(auto_run.location, "report.html").read_text()
    assert all(text in report for text in ('id="backbone-scores"', constant, missing, "apache-2.0", " ms<"))


def test_the_probe_is_exported_if_tuning_is_worse(auto_run, shapes):
    summary = auto_run.summary
    assert (summary["winner"], summary["best"]["config"]["trainable_blocks"]) == ("linear probe", 0)
    assert "did not beat the linear probe" in summary["verdict"]
    files = sorted(shapes.glob("test/*/*.jpg"))
    assert compute_pipeline_accuracy(f"{auto_run.location}/model", files) == summary["best"]["test"]["accuracy"] > 0.8


def test_the_gain_from_the_backbone_is_measured_against_the_published_defaults(auto_run, checkpoints):
    reference = auto_run.trials.query("stage == 'select' and origin == 'defaults'")
    assert (reference.checkpoint.tolist(), reference.seed.tolist()) == ([checkpoints[0]] * 2, [1000, 1001])
    (defaults,) = (row for row in auto_run.summary["confirmation"] if row["kind"] == "defaults")
    assert auto_run.summary["backbone_gain"]["gain"] == pytest.approx(defaults["test"]["mean"] - 1 / 3)
    assert f"over {checkpoints[0]}" in auto_run.summary["verdict"]


def test_a_probe_is_refitted_on_all_examples(auto_run, shapes, tmp_path):
    raysweep.refit(directory := shutil.copytree(auto_run.location, tmp_path / "run"))
    assert compute_pipeline_accuracy(directory / "refit", sorted(shapes.glob("test/*/*.jpg"))) > 0.8


def test_a_finished_selection_is_not_repeated(auto_run, auto_options, tmp_path, capsys):
    directory = shutil.copytree(auto_run.location, tmp_path / "run")
    (directory / "summary.json").unlink()
    run = raysweep.run("vit", out=directory, **auto_options)
    assert run.trials.equals(auto_run.trials)
    assert run.summary["verdict"] == auto_run.summary["verdict"]
    assert "Comparing" not in capsys.readouterr().out


def test_a_dry_run_of_an_extension_plans_with_the_selected_backbone(auto_run, auto_options, checkpoints, monkeypatch):
    monkeypatch.setattr(run_plan, "BudgetPlanner", constructor := Mock(wraps=planner.BudgetPlanner))
    raysweep.forecast("vit", out=auto_run.location, **auto_options | {"trials": 3})
    experiment, costs, _ = constructor.call_args.args
    assert experiment.default_values["checkpoint"] == checkpoints[2]
    assert costs.task.backbone.config.model_type == "dinov2"


def test_a_run_that_is_interrupted_after_the_early_probe_exports_it(
    auto_checkpoints, auto_options, shapes, tmp_path, monkeypatch
):
    fit_probe = probe_fitter.ProbeFitter._fit_probe

    def fit_and_interrupt(fitter, counts):
        fit_probe(fitter, counts)
        raise KeyboardInterrupt

    monkeypatch.setattr(probe_fitter, "MIN_EARLY_FIT_SECONDS", -1)
    monkeypatch.setattr(probe_fitter.ProbeFitter, "_fit_probe", fit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        raysweep.run("vit", out=tmp_path, **auto_options)
    assert compute_pipeline_accuracy(tmp_path / "model", sorted(shapes.glob("test/*/*.jpg"))) > 0.8


def test_a_small_budget_gives_a_probe_and_a_larger_one_extends_it(tiny_vit, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(cache := tmp_path / "cache"))
    options = {
        "data": shapes,
        "out": tmp_path / "run",
        "seeds": 0,
        "max_concurrent_trials": 1,
        "set": {"checkpoint": tiny_vit, "trainable_blocks": 1},
    }
    with monkeypatch.context() as patch:
        # No sweep fits, and the budget pays for 38 of the 96 images.
        patch.setattr(planner.BudgetPlanner, "_estimate_total", lambda *_: 1e9)
        patch.setattr(
            catalog.FrozenBackbone, "measure_speed", lambda *_: FeatureSpeed(latency_seconds=1, feature_seconds=1)
        )
        patch.setattr(probe_fitter, "get_available_seconds", lambda *_: 38)
        run = raysweep.run("vit", budget="1h", **options)
    assert "16 of 48 training, 3 of 24 validation and 19 of 24 test examples" in run.summary["verdict"]
    assert (run.summary["finished"], run.summary["headline"]["example_count"], len(run.trials)) == (True, 19, 1)
    assert len(raysweep.predict(run.location, shapes / "test")) == 24
    assert {file.stat().st_size // 8 for file in cache.glob("trunk-*.rows")} == {38}
    assert '"train": 16' in Path(run.location, "model", "README.md").read_text()

    sampled_run, run = run, raysweep.run("vit", trials=1, **options)
    (warning,) = list_comparability_warnings([sampled_run, run])
    assert "3 validation, 19 test in" in warning
    assert run.history.query("stage == 'select'").examples.tolist() == [48]
    assert run.summary["headline"]["example_count"] == 24
    assert "search" in set(run.trials.stage)


def test_a_backbone_that_raises_on_a_worker_is_skipped_and_named(checkpoints, tiny_vit, shapes, tmp_path, monkeypatch):
    compute_features = catalog.FrozenBackbone.compute_features

    def fail_after_comparison(model, counts, configs, workers, progress):
        if model.name == tiny_vit and "validation" in counts:
            list(workers.map_items(divmod, [0], []))
        return compute_features(model, counts, configs, workers, progress)

    monkeypatch.setattr(catalog.FrozenBackbone, "compute_features", fail_after_comparison)
    monkeypatch.setattr(model_selector, "MIN_SWEEP_SECONDS", 1e9)
    experiment = replace(find_experiment("vit"), task=raysweep.ViTTask(checkpoint=choice(tiny_vit, checkpoints[0])))
    run = raysweep.run(experiment, data=shapes, out=tmp_path, budget="1h", max_concurrent_trials=1)
    assert run.summary["best"]["config"]["checkpoint"] == checkpoints[0]
    assert "failed: TypeError" in run.metadata.progress.selection.get_entry(tiny_vit).skip_reason


def test_a_choice_in_a_space_is_forecast_as_a_select_step(checkpoints, shapes, tmp_path):
    experiment = find_experiment("vit")
    experiment = replace(experiment, space=replace(experiment.space, checkpoint=choice(*checkpoints[::2])))
    forecast = raysweep.forecast(experiment, data=shapes, out=tmp_path / "run", max_concurrent_trials=1)
    assert forecast.stages[0][:2] == (
        "select",
        "compare 2 models on up to 48 examples; fit a linear probe on 48 of 48 training examples",
    )


def test_a_run_from_another_default_checkpoint_keeps_it(auto_checkpoints, tiny_vit, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_metadata(experiment, **arguments):
        options = Options(**{"data": shapes} | arguments)
        experiment, task = load_task(options.apply_to(experiment), options, Mock(), target="vit")
        return build_metadata(experiment, options, task, target="vit", start_time=0)

    experiment = find_experiment("vit")
    earlier = load_metadata(replace(experiment, task=raysweep.ViTTask(checkpoint=tiny_vit)))
    location = get_default_directory(earlier)
    with open_run_writer(Store.from_location(location), earlier, dry_run=False) as writer:
        writer.save_metadata()
    Path(f"{location}.zip").touch()
    for arguments in ({}, {"trials": 50}, {"out": location}):
        assert load_metadata(experiment, **arguments).identity == earlier.identity
    for arguments in ({"set": {"checkpoint": "auto"}}, {"set": {"warmup": 0.5}}, {"seed": 1}, {"out": "new"}):
        assert load_metadata(experiment, **arguments).identity["the model"] == "auto"
