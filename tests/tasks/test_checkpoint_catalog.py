"""A checkpoint's features, samples and cross-validation, without Ray."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny import load_task

from raysweep import ViTConfig, ViTTask
from raysweep.config.errors import ComputationError
from raysweep.config.progress import ignore_progress
from raysweep.models import activation_cache
from raysweep.models.backbones.layers import TrainableLayers
from raysweep.tasks.image import catalog
from raysweep.training.workers import InProcessWorkers

pytestmark = pytest.mark.usefixtures("single_thread")


def load_model(task):
    return task.build_model_catalog(0).load_model(task.loader.first_name)


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Noise images, 4 per patient. A quarter of the patients have the class "rare"."""
    directory, generator, rows = tmp_path_factory.mktemp("patients"), np.random.default_rng(0), []
    for index in range(160):
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(directory / f"{index}.png")
        patient = index // 4
        split = "train" if patient < 32 else "validation" if patient < 36 else "test"
        rows.append((f"{index}.png", "frequent" if patient % 4 else "rare", split, f"p{patient}"))
    pd.DataFrame(rows, columns=["file", "label", "split", "patient_id"]).to_csv(directory / "labels.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def patient_task(tiny_vit, patients):
    return load_task(ViTTask(checkpoint=tiny_vit), patients, ViTConfig(), prepare=False)


@pytest.fixture
def patient_features(patient_task, monkeypatch):
    """Each feature is the indicator of one patient, so it says nothing about another patient's class."""
    patient_ids = np.array([int(name.split(".")[0]) // 4 for name in patient_task.images.names])
    monkeypatch.setattr(catalog, "read_rows", lambda array, rows: np.eye(40, dtype=np.float32)[patient_ids[rows]])


@pytest.mark.usefixtures("patient_features")
def test_cross_validation_holds_out_whole_groups(patient_task, tiny_vit, patients):
    metrics, errors = load_model(patient_task).cross_validate(128, "accuracy")
    assert (metrics["accuracy"], len(errors)) == (0.75, 32)
    assert errors.mean() == pytest.approx(2 * 0.75 * 0.25, abs=0.005)
    ungrouped_task = load_task(ViTTask(checkpoint=tiny_vit, group=""), patients, ViTConfig(), prepare=False)
    metrics, errors = load_model(ungrouped_task).cross_validate(128, "accuracy")
    assert (metrics["accuracy"], len(errors)) == (1, 128)


@pytest.mark.usefixtures("patient_features")
def test_a_single_group_is_cross_validated_by_example(patient_task, monkeypatch):
    monkeypatch.setattr(patient_task, "images", replace(patient_task.images, groups=np.zeros(160, int)))
    metrics, errors = load_model(patient_task).cross_validate(128, "accuracy")
    assert (metrics["accuracy"], len(errors)) == (1, 128)


@pytest.mark.usefixtures("patient_features")
def test_a_class_averaged_metric_weights_the_classes_equally(patient_task):
    _, errors = load_model(patient_task).cross_validate(128, "balanced_accuracy")
    assert errors.mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.005)


def test_a_test_sample_is_stratified_and_its_labels_affect_no_other_sample(patient_task, monkeypatch):
    for seed in range(10):
        model = patient_task.build_model_catalog(seed).load_model(patient_task.loader.first_name)
        assert model.build_task({"train": 8, "validation": 2, "test": 2}).summary.class_counts["test"] == [1, 1]
    expected, images = load_model(patient_task).orders, patient_task.images
    labels = images.labels.copy()
    labels[images.splits["test"]] = np.roll(labels[images.splits["test"]], 2)
    monkeypatch.setattr(patient_task, "images", replace(images, labels=labels))
    orders = load_model(patient_task).orders
    assert [split for split in orders if (orders[split] != expected[split]).any()] == ["test"]


def test_features_that_are_not_finite_are_an_error_and_are_not_cached(patient_task, monkeypatch):
    model = load_model(patient_task)
    monkeypatch.setattr(TrainableLayers, "compute_features", lambda _, inputs: torch.full((len(inputs), 32), torch.nan))
    with pytest.raises(ComputationError, match="not finite"):
        model.compute_features({"test": 4}, [], InProcessWorkers(), ignore_progress)
    assert model.count_cached_examples()["test"] == 0


def test_both_caches_time_one_batch_after_a_warm_up(patient_task, monkeypatch):
    model, clock = load_model(patient_task), iter([0, 100, 164] * 3)
    monkeypatch.setattr(activation_cache, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    speed = model.measure_speed(InProcessWorkers(), 1)
    assert (speed.latency_seconds, speed.feature_seconds) == (4, 4)
    assert patient_task.estimate_preparation(ViTConfig(), InProcessWorkers()).seconds == 2 * 160
