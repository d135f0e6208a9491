import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import transformers
from PIL import Image
from scipy.special import softmax
from tiny import load_task, make_table, predict_validation, train_model

from raysweep import Predictor, TabularConfig
from raysweep.cli import main
from raysweep.experiments import table
from raysweep.inference import onnx_export

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"


def extract_run(name, directory):
    """Return the directory of a stored run, and the path of its prediction input."""
    for stem in ("inputs", name):
        with tarfile.open(FIXTURES_DIRECTORY / f"{stem}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    manifest = json.loads((directory / "expected/manifest.json").read_text())
    return directory / manifest["run_directory"], directory / manifest["prediction_input"]


def export_session(model_directory, file):
    """Return an ONNX Runtime session of the exported model, with its classes and preprocessing."""
    assert main(["export", str(model_directory), str(file)]) == 0
    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    return session, json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])


@pytest.mark.parametrize("name", ["resnet_finished", "vit_finished"])
def test_the_onnx_file_alone_reproduces_the_probabilities_of_images(name, tmp_path):
    run_directory, images = extract_run(name, tmp_path)
    expected = Predictor(run_directory).predict_proba(images)
    session, classes, preprocessing = export_session(run_directory, tmp_path / "model.onnx")
    assert classes == expected.columns.tolist()
    assert session.get_inputs()[0].shape == ["batch", preprocessing["height"], preprocessing["width"], 3]
    size, resample = (preprocessing["width"], preprocessing["height"]), preprocessing["resize"]["resample"]
    pixels = np.stack([Image.open(file).convert("RGB").resize(size, resample) for file in expected.index])
    (probabilities,) = session.run(["probabilities"], {"pixels": pixels})
    np.testing.assert_allclose(probabilities, Predictor(run_directory).predict_proba(pixels), atol=1e-3)
    assert probabilities.argmax(1).tolist() == expected.to_numpy().argmax(1).tolist()
    assert str(Path(transformers.__file__).parents[1]).encode() not in (tmp_path / "model.onnx").read_bytes()


def encode_column(feature, cells):
    codes = cells.map(lambda cell: feature["codes"].get("" if pd.isna(cell) else str(cell).lower(), 0))
    if feature["kind"] == "category":
        return np.zeros(len(cells)), codes
    return ((cells.clip(*feature["clip_range"] or ()) - feature["mean"]) / feature["scale"]).fillna(0), codes


def encode_frame(preprocessing, frame):
    columns = [encode_column(feature, frame[feature["name"]]) for feature in preprocessing["features"]]
    numbers, codes = (np.stack(arrays, axis=1) for arrays in zip(*columns, strict=True))
    return {"numbers": numbers.astype(np.float32), "codes": codes}


def test_a_calibrated_tabular_classifier_has_the_same_probabilities_in_onnx(tmp_path):
    frame, config = make_table(), TabularConfig(layers=1)
    frame.assign(y=np.where(frame["a"] > 1, "high", frame["kind"])).to_csv(tmp_path / "table.csv", index=False)
    task = load_task(replace(table.experiment.task, target="y"), tmp_path / "table.csv", config)
    trainer = train_model(task, config, epochs=1)
    task.export_weights(config, trainer.best_weights, 4.0, tmp_path)
    session, classes, preprocessing = export_session(tmp_path, tmp_path / "model.onnx")
    rows, expected = frame.iloc[task.data.splits["validation"]], softmax(predict_validation(trainer) / 4, axis=1)
    np.testing.assert_allclose(session.run(None, encode_frame(preprocessing, rows))[0], expected, atol=1e-4)
    np.testing.assert_allclose(Predictor(tmp_path).predict_proba(rows)[classes], expected, atol=1e-4)


def test_the_onnx_file_alone_reproduces_the_values_of_a_table(tmp_path):
    run_directory, table_file = extract_run("tabular_finished", tmp_path)
    model_directory = shutil.move(run_directory / "model", tmp_path / "copy")
    (file := model_directory / "model.onnx").write_text("an earlier export")
    session, classes, preprocessing = export_session(model_directory, file)
    (values,) = session.run(["value"], encode_frame(preprocessing, pd.read_csv(table_file)))
    np.testing.assert_allclose(values, Predictor(model_directory).predict(table_file)["value"], rtol=1e-5)
    assert classes == []


def test_a_failed_check_keeps_the_existing_file(tmp_path, monkeypatch, capsys):
    run_directory, _ = extract_run("resnet_finished", tmp_path)
    trace_graph = onnx_export._trace_graph

    def trace_and_modify_graph(graph, output_name):
        model = trace_graph(graph, output_name)
        graph.module.network.head.weight.data.neg_()
        return model

    monkeypatch.setattr(onnx_export, "_trace_graph", trace_and_modify_graph)
    (file := tmp_path / "model.onnx").write_text("an earlier export")
    assert main(["export", str(run_directory), str(file)]) == 1
    assert "differ from PyTorch's" in capsys.readouterr().err
    assert file.read_text() == "an earlier export"


def test_a_missing_package_or_a_users_own_model_is_reported(tmp_path, monkeypatch, capsys):
    command = ["export", str(tmp_path), str(tmp_path / "model.onnx")]
    (tmp_path / "raysweep.json").write_text(json.dumps({"format_version": 1, "kind": "pytorch"}))
    assert main(command) == 1
    assert "holds your own model" in capsys.readouterr().err
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: None if name == "onnxscript" else name)
    assert main(command) == 1
    assert capsys.readouterr().err.endswith("pip install onnxscript\n")
