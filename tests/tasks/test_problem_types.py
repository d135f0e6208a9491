"""Training and exporting for each problem type, and for imbalanced classes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny import load_task, make_checkpoint, predict_validation, train_model
from torch import nn
from torch.utils.data import TensorDataset

import raysweep
from raysweep import Experiment, ResNetConfig, ResNetTask, Splits, SweepError, TorchTask, ViTConfig, ViTTask
from raysweep.config.options import Options
from raysweep.report.html.error_analysis import build_error_analysis_section
from raysweep.storage.checkpoints import SplitOutputs
from raysweep.storage.store import Store
from raysweep.storage.writer import open_run_writer
from raysweep.sweep.run_metadata import build_metadata, keep_stored_metric

CHANNELS = ["blue", "green", "red"]
POINTS = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 0.1
    batch_size: int = 32


def write_images(directory, format_label):
    """Write noise images with random channels raised. `format_label` maps the three flags to a label."""
    generator, rows = np.random.default_rng(0), []
    directory.mkdir()
    for index, flags in enumerate(generator.random((80, 3)) < 0.5):
        pixels = generator.integers(0, 120, (32, 32, 3)) + 100 * flags[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        rows.append({"file": f"{index}.png", "label": format_label(flags)})
    pd.DataFrame(rows).to_csv(directory / "labels.csv", index=False)
    return directory


def adapt_experiment(task, config, data=None, **options):
    experiment = Options(**options).apply_to(Experiment(task=task, space=config))
    loaded_task = load_task(experiment.task, data, config)
    return loaded_task.adapt_experiment(experiment), loaded_task


def train_defaults(experiment, loaded_task, epochs):
    config = experiment.search_space.build_config(experiment.default_values)
    return train_model(loaded_task, config, epochs=epochs, objective=experiment.objective)


def make_torch_task(items, width, **options):
    options.setdefault("model", lambda _: nn.Linear(3, width))
    return TorchTask(data=lambda: Splits(train=items), **options)


@pytest.mark.parametrize("architecture", ["vit", "resnet"])
@pytest.mark.parametrize("problem_type", ["multilabel", "regression"])
def test_image_model_learns_and_its_export_has_the_same_outputs(tmp_path, architecture, problem_type):
    is_regression = problem_type == "regression"
    data = write_images(
        tmp_path / "data",
        lambda flags: 1000.5 + flags @ [10, 20, 40] if is_regression else " ".join(np.compress(flags, CHANNELS)),
    )
    task, config = ResNetTask(depth=8, image_size=8, shift=1, precision="float32"), ResNetConfig(batch_size=16)
    if architecture == "vit":
        task = ViTTask(checkpoint=make_checkpoint(tmp_path / "checkpoint", "vit"), precision="float32")
        config = ViTConfig(learning_rate=0.02)
    experiment, loaded_task = adapt_experiment(task, config, data)
    assert experiment.objective.metric == ("mse" if is_regression else "macro_f1")
    trainer = train_defaults(experiment, loaded_task, epochs=12)
    assert trainer.best_metrics["r2" if is_regression else "macro_f1"] > 0.7

    (model_directory := tmp_path / "model").mkdir()
    loaded_task.write_model(trainer.config, trainer.best_weights, model_directory)
    outputs, targets = predict_validation(trainer), loaded_task.get_targets("validation")
    expected = outputs[:, None] if is_regression else loaded_task.target_spec.compute_probabilities(outputs)
    files = [str(data / loaded_task.images.names[row]) for row in loaded_task.images.splits["validation"]]
    predictor = raysweep.Predictor(model_directory)
    table = predictor.predict(files) if is_regression else predictor.predict_proba(files)
    np.testing.assert_allclose(table.select_dtypes("number"), expected, atol=0.3 if is_regression else 0.02)
    if architecture == "vit":
        import transformers

        results = transformers.pipeline("image-classification", str(model_directory))(files)
        scores = [[entry["score"] for entry in sorted(result, key=lambda entry: entry["label"])] for result in results]
        np.testing.assert_allclose(scores, expected, atol=0.3 if is_regression else 0.02)

    section = build_error_analysis_section(loaded_task.analyze_errors("validation", SplitOutputs(-outputs, targets)))
    assert section.chart.title == ("Predictions against targets" if is_regression else "Errors by label")
    assert len(section.errors) == len(section.thumbnails) > 0


def test_logit_adjustment_is_searched_only_for_class_averaged_metrics(tmp_path):
    data = write_images(tmp_path / "data", lambda flags: "rare" if flags.all() else "common")
    task, config = ResNetTask(depth=8, image_size=8), ResNetConfig()
    experiment, loaded_task = adapt_experiment(task, config, data)
    assert (experiment.objective.metric, experiment.default_values["logit_adjustment"]) == ("balanced_accuracy", 1)
    assert list(experiment.search_space.domains) == ["logit_adjustment"]
    assert "so the metric is balanced_accuracy" in " ".join(loaded_task.summary.notes)

    assert "logit_adjustment" not in adapt_experiment(task, config, data, metric="accuracy")[0].default_values
    pinned, _ = adapt_experiment(task, config, data, set={"logit_adjustment": "0"})
    assert (pinned.search_space.domains, pinned.default_values["logit_adjustment"]) == ({}, 0)


def test_existing_run_on_imbalanced_classes_keeps_accuracy(tmp_path):
    task, options = make_torch_task(TensorDataset(POINTS, (POINTS[:, 0] > 1.5).long()), 2), Options(out=tmp_path)
    experiment, loaded_task = adapt_experiment(task, Config(), metric="accuracy")
    without_metric = Experiment(task=task, space=Config())
    assert keep_stored_metric(without_metric, options, loaded_task).metric is None
    metadata = build_metadata(experiment, options, loaded_task, target=None, start_time=0)
    with open_run_writer(Store.from_location(tmp_path), metadata, dry_run=False) as writer:
        writer.save_metadata()
    assert keep_stored_metric(without_metric, options, loaded_task).metric == "accuracy"


def test_adjusted_weights_predict_the_rare_class():
    noise = torch.randn(len(POINTS), generator=torch.Generator().manual_seed(1))
    task = make_torch_task(TensorDataset(POINTS, (POINTS[:, 0] + noise > 1.8).long()), 2)
    recalls = []
    for options in ({"metric": "accuracy"}, {}):
        trainer = train_defaults(*adapt_experiment(task, Config(), **options), epochs=8)
        is_rare = trainer.module.get_targets("validation") == 1
        recalls.append(predict_validation(trainer)[is_rare].argmax(1).mean())
    assert recalls[1] > recalls[0] + 0.3


@pytest.mark.parametrize(
    ("targets", "width", "problem_type", "metric"),
    [
        (POINTS > 0, 3, "multilabel", "macro_f1"),
        (nn.functional.one_hot(POINTS.argmax(1)).float(), 3, "classification", "accuracy"),
        (POINTS.sum(1), 1, "regression", "r2"),
    ],
)
def test_torch_task_infers_the_problem_type(targets, width, problem_type, metric):
    experiment, loaded_task = adapt_experiment(make_torch_task(TensorDataset(POINTS, targets), width), Config())
    assert loaded_task.summary.notes[0].startswith(f"The problem type is {problem_type}")
    assert train_defaults(experiment, loaded_task, epochs=6).best_metrics[metric] > 0.9
    assert len(loaded_task.score_baselines()) == 1


def test_metric_function_is_reported_and_identifies_the_run():
    def error_rate(targets, probabilities):
        return np.mean(probabilities.argmax(1) != targets)

    task = make_torch_task(TensorDataset(POINTS, POINTS.argmax(1)), 3)
    experiment, loaded_task = adapt_experiment(task, Config(), metric=error_rate)
    assert (experiment.objective.metric, experiment.objective.mode) == ("error_rate", "min")
    metrics = train_defaults(experiment, loaded_task, epochs=1).best_metrics
    assert metrics["error_rate"] == pytest.approx(1 - metrics["accuracy"])
    assert "the metric function" in loaded_task.input_digests


def test_transformers_model_trains_on_dict_items():
    import transformers

    tokens = torch.randint(3, 9, (120, 4), generator=torch.Generator().manual_seed(0)).tolist()
    items = [
        {"text": "raw", "idx": index, "input_ids": ids, "attention_mask": [1] * 4, "label": ids[0] % 2}
        for index, ids in enumerate(tokens)
    ]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    task = make_torch_task(items, 2, model=lambda _: model)
    trainer = train_defaults(*adapt_experiment(task, Config(learning_rate=0.02, batch_size=8)), epochs=8)
    assert trainer.best_metrics["accuracy"] > 0.9
    model.load_state_dict(trainer.best_weights)


class DictModel(nn.Linear):
    def forward(self, batch):
        return {"logits": super().forward(batch["x"])}


@pytest.mark.parametrize("model_class", [nn.Linear, DictModel])
@pytest.mark.parametrize("make_item", [lambda x, y: {"x": x, "y": y}, lambda x, y: ({"x": x.numpy()}, int(y))])
def test_dict_items_give_the_same_result_as_tuples(model_class, make_item):
    dataset = TensorDataset(POINTS, POINTS.argmax(1))
    tasks = [
        make_torch_task(dataset, 3),
        make_torch_task([make_item(*item) for item in dataset], 3, model=lambda _: model_class(3, 3)),
    ]
    first, second = (train_defaults(*adapt_experiment(task, Config()), epochs=1).best_metrics for task in tasks)
    assert first == second


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"x": [0.5] * length, "y": length % 2} for length in range(1, 20)], {}, "'x' must have one shape"),
        ([{"x": [0.5], "answer": 1}], {}, "target under one of the keys"),
        (TensorDataset(POINTS, POINTS.argmax(1)), {"problem_type": "multilabel"}, "a 0 or 1 for each"),
        (TensorDataset(POINTS, POINTS > 0), {"problem_type": "classification"}, "a one-hot vector"),
    ],
)
def test_invalid_items_are_rejected(items, options, message):
    with pytest.raises(SweepError, match=message):
        adapt_experiment(make_torch_task(items, 3, **options), Config())


def test_metric_function_decides_a_sweep(private_ray, tmp_path):
    def mean_confidence(targets, probabilities):
        return probabilities[np.arange(len(targets)), targets].mean()

    dataset = TensorDataset(POINTS, POINTS.argmax(1))
    task = TorchTask(data=lambda: Splits(train=dataset), model=lambda _: nn.Linear(3, 3))
    space, defaults = Config(learning_rate=raysweep.ordered(0.001, 0.3)), Config(learning_rate=0.001)
    experiment = Experiment(task=task, space=space, defaults=defaults, trials=2, epochs=2, seeds=2)
    run = raysweep.run(experiment, metric=mean_confidence, out=tmp_path / "run")
    summary = run.summary
    assert (summary["metric"], summary["mode"]) == ("mean_confidence", "max")
    assert summary["verdict"].startswith("Tuning beat the defaults")
    baseline = summary["baselines"]["majority class"]["test"]["mean_confidence"]
    assert baseline < summary["headline"]["low"] < summary["headline"]["mean"] < summary["headline"]["high"]
    assert run.trials["mean_confidence"].notna().all()
    assert "metric=mean_confidence" in run.metadata.command
