import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import CLASSES, load_task, predict_validation, train_model

import raysweep
from raysweep import ResNetConfig, ResNetTask
from raysweep.config.errors import SweepError


def test_a_resnet_export_reproduces_validation_outputs_in_any_batch(shapes, tmp_path):
    config = ResNetConfig(batch_size=10)
    loaded_task = load_task(ResNetTask(depth=8, image_size=8, shift=1, precision="float32"), shapes, config)
    trainer = train_model(loaded_task, config)
    loaded_task.write_model(config, trainer.best_weights, tmp_path)
    expected = torch.from_numpy(predict_validation(trainer)).softmax(1).max(1)
    predictions = raysweep.predict(tmp_path, shapes / "validation")
    assert predictions["label"].tolist() == [CLASSES[label] for label in expected.indices]
    assert predictions["probability"].tolist() == pytest.approx(expected.values.tolist(), abs=1e-5)
    (tmp_path / "broken.jpg").write_text("not an image")
    with pytest.warns(UserWarning, match="1 unreadable image: .*broken.jpg"):
        subset = raysweep.predict(tmp_path, tmp_path / "broken.jpg", predictions["input"][5])
    assert subset["label"].isna().tolist() == [True, False]
    assert subset["probability"][1] == pytest.approx(predictions["probability"][5], abs=1e-5)
    non_utf8_file = shutil.copy(predictions["input"][5], tmp_path / "caf\udce9.png")
    assert raysweep.predict(tmp_path, non_utf8_file)["input"].tolist() == [rf"{tmp_path}/caf\udce9.png"]


@pytest.fixture
def scan_export(tmp_path):
    """Export a model of 10-bit scans to tmp_path, and return its probabilities for the validation scans."""
    generator = np.random.default_rng(0)
    for index in range(24):
        path = tmp_path / ("train" if index < 20 else "validation") / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(400, 600 + 200 * (index % 2), (8, 8), dtype=np.uint16)).save(path)
    config = ResNetConfig(batch_size=4)
    loaded_task = load_task(ResNetTask(depth=8, image_size=8, shift=1, precision="float32"), tmp_path, config)
    trainer = train_model(loaded_task, config)
    loaded_task.write_model(config, trainer.best_weights, tmp_path)
    return torch.from_numpy(predict_validation(trainer)).softmax(1).max(1).values.tolist()


def test_prediction_uses_the_intensity_range_of_training(scan_export, tmp_path):
    assert json.loads((tmp_path / "raysweep.json").read_text())["format_version"] == 2
    predictions = raysweep.predict(tmp_path, tmp_path / "validation")
    assert predictions["probability"].tolist() == pytest.approx(scan_export, abs=1e-5)


@pytest.mark.parametrize("name", ["model.safetensors", "raysweep.json"])
def test_truncated_model_file_is_named(scan_export, tmp_path, name):
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SweepError, match=f"^{re.escape(str(path))} is .*damaged.*$"):
        raysweep.predict(tmp_path, tmp_path / "validation")
