import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from tiny import CLASSES, load_task, train_model

import raysweep
from raysweep import Predictor, ResNetConfig, ResNetTask, SweepError
from raysweep.cli import main


@pytest.fixture(scope="module")
def model_directory(shapes, tmp_path_factory):
    config, directory = ResNetConfig(batch_size=10), tmp_path_factory.mktemp("model")
    loaded_task = load_task(ResNetTask(depth=8, image_size=8, shift=1, precision="float32"), shapes, config)
    loaded_task.write_model(config, train_model(loaded_task, config).best_weights, directory)
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return Predictor(model_directory, batch_size=2)


@pytest.fixture(scope="module")
def files(shapes, tmp_path_factory):
    """PNG files, because a large JPEG file is decoded at a reduced size."""
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(open_lazily(sorted((shapes / "test").rglob("*.jpg"))[::5])):
        image.save(directory / f"{index}.png")
    return sorted(directory.iterdir())


def open_lazily(files):
    for file in files:
        with Image.open(file) as image:
            yield image


def test_every_input_type_gives_the_probabilities_of_its_file(predictor, files):
    expected = predictor.predict_proba(files)
    assert (expected.index.tolist(), expected.columns.tolist()) == (list(map(str, files)), CLASSES)
    np.testing.assert_allclose(expected.sum(axis=1), 1)
    pixels = np.stack([np.asarray(image) for image in open_lazily(files)])
    for inputs in (
        open_lazily(files),
        pixels,
        list(pixels),
        pixels / 255,
        pixels.astype(np.int64),
        pixels.astype(np.uint16) * 257,
        torch.from_numpy(pixels).permute(0, 3, 1, 2),
        np.array(list(map(str, files))),
        pd.DataFrame({"Path": files, "label": "x"}),
        [files[0], Image.fromarray(pixels[1]), pixels[2:]],
    ):
        np.testing.assert_allclose(predictor.predict_proba(inputs), expected, atol=1e-6)
    assert predictor.predict([files[0], pixels[1]])["input"].tolist() == [str(files[0]), "1"]
    assert predictor.predict([]).columns.tolist() == ["input", "label", "probability"]


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16"])
def test_an_open_image_is_oriented_and_converted_like_its_file(predictor, tmp_path, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (10, 20, 4), dtype=np.uint8))
    image = Image.fromarray(np.asarray(image, np.uint16)[..., 0] * 200) if mode == "I;16" else image.convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(path := tmp_path / "image.png", exif=exif)
    with Image.open(path) as opened:
        from_file, from_image, unrotated = predictor.predict_proba([path, opened, image]).to_numpy()
    assert from_image == pytest.approx(from_file, abs=1e-6)
    assert unrotated != pytest.approx(from_file, abs=1e-6)


def test_the_model_is_read_once(model_directory, files, tmp_path):
    predictor = Predictor(shutil.copytree(model_directory, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    pd.testing.assert_frame_equal(predictor.predict(files), raysweep.predict(model_directory, *files))


def test_all_probabilities_adds_a_column_per_class(predictor, model_directory, files, tmp_path):
    output = tmp_path / "labels.csv"
    assert main(["predict", str(model_directory), *map(str, files), "--all-probabilities", "--out", str(output)]) == 0
    table = pd.read_csv(output)
    assert table.columns.tolist() == ["input", "label", "probability", *(f"probability_{name}" for name in CLASSES)]
    np.testing.assert_allclose(table.iloc[:, 3:], predictor.predict_proba(files), atol=1e-5)
    assert table["probability"].equals(table.iloc[:, 3:].max(axis=1))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros((5, 8, 8)), r"shape \(5, 8, 8\) is not an image"),
        (np.full((8, 8, 3), -0.5), "negative values"),
        (pd.DataFrame({"a": [1], "b": [2]}), "has the columns 'a', 'b'"),
        ([None], "not None"),
        ("missing.jpg", "No such directory or file"),
    ],
)
def test_an_invalid_input_is_named(predictor, inputs, message):
    with pytest.raises(SweepError, match=message):
        predictor.predict(inputs)


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"batch_size": 0}])
def test_an_invalid_option_is_named(model_directory, options):
    with pytest.raises(SweepError, match=f"^{next(iter(options))} must be"):
        Predictor(model_directory, **options)


def test_multilabel_probabilities_are_independent(model_directory, files, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    settings = json.loads((directory / "raysweep.json").read_text())
    (directory / "raysweep.json").write_text(json.dumps(settings | {"problem_type": "multilabel"}))
    predictor = Predictor(directory)
    probabilities = predictor.predict_proba(files)
    assert not np.allclose(probabilities.sum(axis=1), 1)
    expected = [";".join(row.index[row > 0.5]) for _, row in probabilities.iterrows()]
    assert predictor.predict(files)["label"].tolist() == expected
