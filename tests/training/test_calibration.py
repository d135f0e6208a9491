import json

import numpy as np
import pytest
import torch
import transformers
from scipy.special import expit, softmax
from tiny import ACCURACY, CLASSES, load_task, make_checkpoint, predict_validation, train_model

from raysweep import Experiment, Predictor, ResNetConfig, ResNetTask, ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.data.device_cache import CPU
from raysweep.data.sparse_cache import read_rows
from raysweep.storage.checkpoints import get_weights_name
from raysweep.storage.store import Store
from raysweep.tasks import trainable
from raysweep.tasks.interface import SavedTrial
from raysweep.training.calibration import fit_temperature
from raysweep.training.linear_probe import predict_outputs
from raysweep.training.state import attach_temperature, serialize_state
from raysweep.training.trial_runner import TrialRunner, TrialSettings
from raysweep.training.workers import InProcessWorkers


def sample_calibrated_logits(row_count, seed=0):
    generator = np.random.default_rng(seed)
    logits = 2 * generator.normal(size=(row_count, 4))
    return logits, (logits + generator.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("temperature", [0.1, 3])
def test_the_true_temperature_is_recovered(temperature):
    logits, labels = sample_calibrated_logits(3000)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.07)
    indicators = np.random.default_rng(1).random(logits.shape) < expit(logits)
    assert fit_temperature(logits * temperature, indicators) == pytest.approx(temperature, rel=0.07)


def test_a_calibrated_model_is_rarely_changed_by_a_small_split():
    assert np.mean([fit_temperature(*sample_calibrated_logits(25, seed)) != 1 for seed in range(100)]) <= 0.1


def test_a_tiny_split_is_not_used():
    logits, labels = sample_calibrated_logits(6)
    assert fit_temperature(50 * logits, labels) == 1


def test_a_split_without_errors_gives_only_the_confidence_that_its_size_supports():
    labels = np.arange(30) % 3
    logits = np.eye(3)[labels]
    assert softmax(logits / fit_temperature(logits, labels), axis=1).max() == pytest.approx(31 / 32, abs=1e-3)
    assert fit_temperature(10 * logits, labels) == 1


def test_a_resumed_trial_exports_the_temperature_of_its_best_evaluation(tiny_vit, shapes, tmp_path):
    config, store = ViTConfig(learning_rate=1e-3), Store.from_location(tmp_path)
    task = load_task(ViTTask(checkpoint=tiny_vit, precision="float32"), shapes, config)
    settings = TrialSettings(objective=ACCURACY, rungs=(1,), patience=None, store=store)
    first, resumed = (TrialRunner(task, config, settings, key="key", epochs=1, seed=0, device=CPU) for _ in range(2))
    first.run_until_report()
    resumed.trainer.load_state_dict(first.trainer.state_dict())
    resumed.save_weights()
    task.export_trial(SavedTrial(config, store, "key"), tmp_path)

    temperature = json.loads((tmp_path / "raysweep.json").read_text())["temperature"]
    assert temperature == first.trainer.best_temperature < 0.5
    expected = softmax(predict_validation(first.trainer) / temperature, axis=1)
    probabilities = Predictor(tmp_path).predict_proba(shapes / "validation")
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    (scored,) = task.predict_trials([SavedTrial(config, store, "key")], "validation", InProcessWorkers())
    np.testing.assert_allclose(softmax(scored.outputs, axis=1), expected, atol=1e-3)
    results = transformers.pipeline("image-classification", model=str(tmp_path))(probabilities.index.tolist())
    scores = [{entry["label"]: entry["score"] for entry in result} for result in results]
    np.testing.assert_allclose([[row[name] for name in CLASSES] for row in scores], expected, atol=1e-3)


@pytest.mark.parametrize("architecture", [None, "siglip", "timm resnet", "efficientnet"])
def test_the_temperature_is_folded_into_each_architecture(architecture, shapes, tmp_path):
    task, config = ResNetTask(depth=8, image_size=8, precision="float32"), ResNetConfig(batch_size=16)
    if architecture:
        checkpoint = make_checkpoint(tmp_path / "checkpoint", architecture)
        task, config = ViTTask(checkpoint=checkpoint, precision="float32"), ViTConfig(learning_rate=1e-2)
    trainer = train_model(load_task(task, shapes, config), config, epochs=1)
    trainer.module.export_weights(config, trainer.best_weights, 0.25, tmp_path)
    expected = softmax(4 * predict_validation(trainer), axis=1)
    np.testing.assert_allclose(Predictor(tmp_path).predict_proba(shapes / "validation"), expected, atol=1e-3)


def test_a_linear_probe_is_calibrated(tiny_vit, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(trainable, "fit_temperature", lambda *_: 4.0)
    task = load_task(ViTTask(checkpoint=tiny_vit, precision="float32"), shapes, ViTConfig())
    catalog = task.build_model_catalog(0)
    model, counts = catalog.load_model(catalog.names[0]), task.summary.sizes
    model.compute_features(counts, [], InProcessWorkers(), ignore_progress)
    probe, task = model.fit_probe(counts), model.build_task(counts)
    task.export_weights(ViTConfig(**probe.values), probe.weights, probe.temperature, tmp_path)
    features = read_rows(task.feature_array, task.images.splits["validation"])
    expected = softmax(predict_outputs(task.target_spec, probe.weights, features) / 4, axis=1)
    np.testing.assert_allclose(Predictor(tmp_path).predict_proba(shapes / "validation"), expected, atol=1e-3)
    trial = SavedTrial(ViTConfig(**probe.values), Store.from_location(tmp_path), "key")
    trial.store.write_bytes(get_weights_name("key"), serialize_state(attach_temperature(probe.weights, 4.0)))
    (scored,) = task.predict_trials([trial], "validation", InProcessWorkers())
    np.testing.assert_allclose(softmax(scored.outputs, axis=1), expected, atol=1e-6)


def test_a_model_whose_logits_do_not_scale_is_exported_unchanged(shapes, tmp_path, monkeypatch):
    config = ResNetConfig(batch_size=16)
    task = load_task(ResNetTask(depth=8, image_size=8, precision="float32"), shapes, config)
    trainer = train_model(task, config, epochs=1)
    monkeypatch.setattr(trainable, "scale_logits", lambda model, *_: torch.nn.init.zeros_(model.head.bias))
    task.export_weights(config, trainer.best_weights, 0.25, tmp_path)
    assert "temperature" not in json.loads((tmp_path / "raysweep.json").read_text())
    expected = softmax(predict_validation(trainer), axis=1)
    np.testing.assert_allclose(Predictor(tmp_path).predict_proba(shapes / "validation"), expected, atol=1e-5)


@pytest.mark.parametrize(("threshold", "expected_temperature"), [(0, 3), (0.4, 1)])
def test_calibration_does_not_change_the_score_of_a_metric_function(shapes, threshold, expected_temperature):
    def confident_accuracy(targets, probabilities):
        return np.mean((probabilities.argmax(1) == targets) & (probabilities.max(1) > threshold))

    experiment = Experiment(task=ResNetTask(depth=8, image_size=8), space=ResNetConfig(), metric=confident_accuracy)
    task = load_task(experiment.task, shapes, experiment.space)
    task.adapt_experiment(experiment)
    logits, labels = sample_calibrated_logits(3000)
    assert task.fit_temperature(3 * logits, labels) == pytest.approx(expected_temperature, rel=0.07)
