import json

import numpy as np
import pandas as pd
import pytest
from tiny import MSE, TABLE_OFFSET, load_table_task, load_task, make_table, predict_validation, train_model

from raysweep import Predictor, SweepError, TabularConfig, TabularTask, predict


@pytest.fixture(scope="module")
def frame():
    return make_table()


@pytest.fixture(scope="module")
def trainer(frame, tmp_path_factory):
    loaded_task = load_table_task(frame, tmp_path_factory.mktemp("table"))
    return train_model(loaded_task, TabularConfig(learning_rate_mult=5.0), epochs=15, objective=MSE)


@pytest.fixture(scope="module")
def predict_with_export(trainer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    trainer.module.write_model(trainer.config, trainer.best_weights, directory)
    return lambda *inputs: predict(directory, *inputs)


def test_the_export_reproduces_the_validation_outputs(trainer, predict_with_export, frame, tmp_path):
    rows = frame.iloc[trainer.module.data.splits["validation"]]
    assert rows["a"].isna().any()
    path = tmp_path / "new.csv"
    rows[["kind", "b", "a"]].rename(columns=str.upper).to_csv(path, index=False)
    result = predict_with_export(str(path), rows, rows[:1])
    expected = predict_validation(trainer)
    np.testing.assert_allclose(result["value"], [*expected, *expected, expected[0]], rtol=0, atol=1e-4)
    assert result["input"][[0, len(rows)]].tolist() == [f"{path}:2", str(rows.index[0])]


def test_unseen_categories_get_equal_predictions_within_the_range_of_known_ones(predict_with_export):
    rows = pd.DataFrame({"a": 1.0, "b": TABLE_OFFSET, "kind": ["new", "other", "X", "y"]}, index=[0] * 4)
    with pytest.warns(UserWarning, match="2 rows with the category \"unknown\" in column 'kind' .*: 'new', 'other'"):
        new, other, x, y = predict_with_export(rows)["value"] - TABLE_OFFSET
    assert new == pytest.approx(other, abs=1e-5)
    assert (x, y) == pytest.approx((1, 3), abs=0.6)
    assert x - 0.5 < new < y


def test_an_ambiguous_file_uses_the_decimal_mark_of_a_training_file_with_the_same_delimiter(
    predict_with_export, tmp_path
):
    (tmp_path / "semicolon.csv").write_text("a;b;kind\n1,250;1000000000;x\n")
    (tmp_path / "comma.csv").write_text("a,b,kind\n1.250,1000000000,x\n")
    frame = pd.DataFrame({"a": [1.25], "b": TABLE_OFFSET, "kind": "x"})
    assert (
        predict_with_export(str(tmp_path / "semicolon.csv"), str(tmp_path / "comma.csv"), frame)["value"].nunique() == 1
    )


def test_arrays_and_dicts_are_predicted_like_a_dataframe(predict_with_export, frame):
    rows = frame[["a", "b", "kind"]][:3]
    expected = predict_with_export(rows)
    array = rows.to_numpy()
    for inputs in (array, array.tolist(), rows.to_records(index=False), rows.to_dict("records"), rows.to_dict("list")):
        pd.testing.assert_frame_equal(predict_with_export(inputs), expected)
    for inputs in (array[1], rows.iloc[1], rows.iloc[1].to_dict()):
        assert predict_with_export(inputs)["value"].tolist() == pytest.approx([expected["value"][1]], abs=1e-4)
    with pytest.raises(SweepError, match=r"shape \(3, 2\), but the model takes 3 columns in this order: 'a', 'b'"):
        predict_with_export(array[:, :2])


def test_invalid_inputs_raise_specific_errors(predict_with_export, frame):
    with pytest.raises(SweepError, match="lacks 'b', 'kind', which the model uses"):
        predict_with_export(frame[["a"]])
    with pytest.raises(SweepError, match="'high' in column 'a' isn't a number"):
        predict_with_export(frame.assign(a="high"))
    with pytest.raises(SweepError, match="has no rows"):
        predict_with_export(frame[:0])


def test_every_input_row_has_an_output_row(predict_with_export, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("condition,a,b,kind\nGood,1,1e9,x\n,,,\n\nAverage,1,1e9,x\n,,,\n")
    with pytest.warns(UserWarning, match="unknown"):
        result = predict_with_export(str(path))
    assert result["input"].tolist() == [f"{path}:{line}" for line in (2, 3, 5)]
    assert result["value"][0] == pytest.approx(result["value"][2], abs=1e-5)

    path.write_text("a,b,kind\n1,1e9,x\n2,1e9,x\nTotal,2e9,\n")
    with pytest.warns(UserWarning, match=r"empty for the summary of the preceding rows: \S*new.csv:4"):
        assert predict_with_export(str(path))["value"].isna().tolist() == [False, False, True]


def test_a_far_value_is_clipped_with_a_warning(predict_with_export):
    rows = pd.DataFrame({"a": [1e6, 1e9], "b": TABLE_OFFSET, "kind": "x"})
    with pytest.warns(UserWarning, match="Clipped 2 values in column 'a'"):
        first, second = predict_with_export(rows)["value"] - TABLE_OFFSET
    assert first == pytest.approx(second, abs=1e-5)
    assert abs(first) < 20


def export_untrained_model(frame, directory):
    """Export the ridge fit of `frame`, and return the model's settings."""
    frame.to_csv(directory / "table.csv", index=False)
    task = load_task(TabularTask(categorical="code"), directory / "table.csv", TabularConfig())
    task.write_model(TabularConfig(), task.build_model(TabularConfig()).state_dict(), directory)
    return json.loads((directory / "raysweep.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("codes", [("007", "012"), ("1.50", "2.25"), ("None", "Some")])
def test_a_dataframe_is_predicted_like_the_file_that_pandas_read_it_from(tmp_path, codes):
    frame = pd.DataFrame({"code": codes * 20, "target": np.arange(40) % 2 * 100 + np.arange(40) / 40})
    settings = export_untrained_model(frame, tmp_path)
    assert settings["format_version"] == 2
    converted = pd.read_csv(tmp_path / "table.csv")
    np.testing.assert_allclose(predict(tmp_path, converted)["value"], frame["target"], atol=1)

    del settings["features"][0]["recovers_categories"]  # As in format 1.
    (tmp_path / "raysweep.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="unknown"):
        assert predict(tmp_path, converted)["value"][0] == pytest.approx(50, abs=10)


def test_a_number_that_matches_several_categories_is_rejected(tmp_path):
    export_untrained_model(pd.DataFrame({"code": ["07", "007"] * 20, "target": range(40)}), tmp_path)
    with pytest.raises(SweepError, match=r"'7' in column 'code' .* any of the categories '007', '07'"):
        predict(tmp_path, pd.DataFrame({"code": [7]}))


def test_a_damaged_model_error_names_the_file(tmp_path):
    frame = pd.DataFrame({"code": ["a", "b"] * 20, "target": range(40)})
    settings = export_untrained_model(frame, tmp_path)
    (tmp_path / "raysweep.json").write_text(json.dumps(settings | {"features": [{}]}))
    with pytest.raises(SweepError, match=r"^\S*raysweep.json is damaged: it lacks the key 'column'.*$"):
        Predictor(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:200])
    with pytest.raises(SweepError, match=r"^\S*model.safetensors is missing or damaged .*$"):
        Predictor(tmp_path)
