from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from tiny import load_task, make_table, predict_validation, train_model

import raysweep
from raysweep import SweepError, TabularConfig
from raysweep.data.device_cache import CPU
from raysweep.experiments import table, transformer_diabetes
from raysweep.storage.checkpoints import SplitOutputs
from raysweep.tasks.tabular import linear_model
from raysweep.training.trainer import predict_split

CONFIG = TabularConfig(learning_rate_mult=5.0)
FEATURES = make_table().drop(columns="y")
IS_FAR = FEATURES["a"].abs() > 1
"""No linear model of `a` predicts this."""
IS_HIGH = FEATURES["b"] > FEATURES["b"].median()
TARGETS = {
    "binary": np.where(IS_FAR, "far", "near"),
    "multiclass": np.where(IS_FAR, "far", np.where(IS_HIGH, "high", "low")),
    "multilabel": IS_FAR.map({True: "far;", False: ""}) + IS_HIGH.map({True: "high", False: ""}),
    "regression": make_table()["y"],
}

pytestmark = pytest.mark.usefixtures("single_thread")


@pytest.fixture
def load_experiment(tmp_path):
    def write_and_load(targets, features=FEATURES, **changes):
        features.assign(target=targets).to_csv(tmp_path / "table.csv", index=False)
        task = load_task(table.experiment.task, tmp_path / "table.csv", CONFIG)
        return task, task.adapt_experiment(replace(table.experiment, **changes))

    return write_and_load


@pytest.mark.parametrize("name", TARGETS)
def test_training_starts_at_the_linear_model_and_the_export_predicts_the_same(load_experiment, tmp_path, name):
    task, experiment = load_experiment(TARGETS[name])
    spec, objective = task.target_spec, experiment.objective
    _, linear_scores, boosting_scores = (splits["validation"] for splits in task.score_baselines().values())
    initial_outputs, targets = predict_split(task, CONFIG, task.build_model(CONFIG), "validation", CPU)
    assert spec.compute_metrics(initial_outputs, targets) == pytest.approx(linear_scores)

    trainer = train_model(task, CONFIG, epochs=12, objective=objective)
    loss_name = "mse" if spec.is_regression else "loss"
    assert max(trainer.best_metrics[loss_name], boosting_scores[loss_name]) < 0.6 * linear_scores[loss_name]

    (directory := tmp_path / "model").mkdir()
    task.write_model(CONFIG, trainer.model.state_dict(), directory)
    predictor, rows = raysweep.Predictor(directory), FEATURES.iloc[task.data.splits["validation"]]
    outputs = predict_validation(trainer)
    if spec.is_regression:
        np.testing.assert_allclose(predictor.predict(rows)["value"], outputs, rtol=0, atol=1e-4)
    else:
        probabilities = predictor.predict_proba(rows).select_dtypes("number")
        np.testing.assert_allclose(probabilities, spec.compute_probabilities(outputs), atol=1e-4)


@pytest.mark.parametrize("name", ["binary", "multiclass"])
def test_the_linear_baseline_matches_scikit_learn_on_the_training_rows(load_experiment, monkeypatch, name):
    monkeypatch.setattr(linear_model, "LOGISTIC_PENALTIES", [2.0])
    task, _ = load_experiment(TARGETS[name], FEATURES[["b", "kind"]])
    train_rows, test_rows = task.data.splits["train"], task.data.splits["test"]
    numbers = (FEATURES["b"] - FEATURES["b"][train_rows].mean()) / FEATURES["b"][train_rows].std(ddof=0)
    matrix = pd.concat([numbers, pd.get_dummies(FEATURES["kind"])], axis=1).to_numpy(float)
    expected = LogisticRegression(C=0.5).fit(matrix[train_rows], TARGETS[name][train_rows])
    logits = task.predict_compared_baselines("test")["logistic regression"]
    np.testing.assert_allclose(softmax(logits, axis=1), expected.predict_proba(matrix[test_rows]), atol=1e-4)


def test_imbalance_is_compensated_in_the_model_and_in_both_baselines(load_experiment):
    generator = np.random.default_rng(0)
    is_rare = np.arange(2000) % 20 == 0
    features = pd.DataFrame({"signal": generator.normal(1.2 * is_rare)})
    task, experiment = load_experiment(is_rare, features)
    assert experiment.objective.metric == "balanced_accuracy"
    assert "logit_adjustment" in experiment.search_space.domains
    scores = {name: splits["test"]["balanced_accuracy"] for name, splits in task.score_baselines().items()}
    assert min(scores["logistic regression"], scores["gradient boosting"]) > 0.58

    def score_model(config):
        return train_model(task, config, epochs=1, objective=experiment.objective).best_metrics["balanced_accuracy"]

    assert score_model(CONFIG) > 0.62 > score_model(replace(CONFIG, logit_adjustment=0.0))


def test_single_row_classes_and_hundreds_of_categories_are_fitted(load_experiment):
    codes = np.arange(1500) % 300
    features = pd.DataFrame({"town": [f"town {code}" for code in codes], "size": np.sin(np.arange(1500))})
    task, _ = load_experiment(["only", *np.where(features["size"][1:] > 0, "yes", "no")], features, metric="accuracy")
    assert len(task.data.features[1].categories) > 255
    assert task.score_baselines()["gradient boosting"]["test"]["accuracy"] > 0.9
    assert task.score_baselines()["logistic regression"]["test"]["accuracy"] > 0.9


def test_a_baseline_for_which_the_metric_function_is_undefined_is_omitted(load_experiment):
    def compute_correlation(targets, outputs):
        return np.corrcoef(targets, outputs)[0, 1] if np.ptp(outputs) else np.nan

    task, _ = load_experiment(TARGETS["regression"][:30], FEATURES[:30], metric=compute_correlation, mode="max")
    assert list(task.score_baselines()) == ["mean predictor", "ridge regression"]
    assert list(task.predict_compared_baselines("test")) == ["ridge regression"]


def test_merging_the_splits_refits_the_encoding_and_the_linear_model(load_experiment):
    task, _ = load_experiment(TARGETS["multiclass"], metric="macro_f1")
    merged = task.merge_splits()
    assert merged.summary.class_counts["train"] == np.unique(TARGETS["multiclass"], return_counts=True)[1].tolist()
    assert merged.data.features[0].mean == pytest.approx(FEATURES["a"].mean()) != task.data.features[0].mean
    assert not np.allclose(merged.linear_model.number_weights, task.linear_model.number_weights)
    assert merged.target_spec.metric_names == task.target_spec.metric_names


def test_transformer_diabetes_regresses_integer_classes_without_gradient_boosting(tmp_path):
    FEATURES.assign(target=np.arange(400) % 3).to_csv(tmp_path / "table.csv", index=False)
    task = load_task(transformer_diabetes.experiment.task, tmp_path / "table.csv", CONFIG)
    assert list(task.score_baselines()) == ["mean predictor", "ridge regression"]
    assert task.predict_compared_baselines("test") == {}
    assert "raysweep run table" in task.describe_training(CONFIG)


def test_gradient_boosting_accepts_a_column_that_is_empty_in_train(load_experiment):
    test_row = load_experiment(TARGETS["binary"])[0].data.splits["test"][0]
    task, _ = load_experiment(TARGETS["binary"], FEATURES.assign(dose=pd.Series({test_row: 2.5})))
    assert "dose" in [feature.column.name for feature in task.data.features]
    assert task.score_baselines()["gradient boosting"]["test"]["accuracy"] > 0.9


def test_a_class_averaged_metric_is_not_used_on_a_split_with_one_class(load_experiment):
    targets = np.where(np.arange(400) == 7, "yes", "no")
    task, experiment = load_experiment(targets)
    assert (experiment.objective.metric, task.default_logit_adjustment) == ("accuracy", 0)
    assert "Every validation example has the class 'no'" in task.summary.notes[-1]
    with pytest.raises(SweepError, match="'roc_auc' needs two classes, but every validation example"):
        task.adapt_experiment(replace(table.experiment, metric="roc_auc"))


@pytest.mark.parametrize("name", ["multiclass", "multilabel"])
def test_merging_the_splits_keeps_the_penalties(load_experiment, monkeypatch, name):
    monkeypatch.setattr(linear_model, "LOGISTIC_PENALTIES", [1.0])
    task, _ = load_experiment(TARGETS[name])
    monkeypatch.setattr(linear_model, "LOGISTIC_PENALTIES", [1e6])
    original, merged = (np.abs(each.linear_model.number_weights).max() for each in (task, task.merge_splits()))
    assert merged == pytest.approx(original, rel=0.3)


def test_a_misclassified_row_is_named_by_its_file_and_line(load_experiment, tmp_path):
    task, _ = load_experiment(["", *TARGETS["binary"][1:]])  # The row on line 2 is dropped.
    targets = task.get_targets("test")
    logits = np.eye(2)[targets]
    logits[5] = logits[5, ::-1]
    (error,) = task.analyze_errors("test", SplitOutputs(logits, targets))["mistakes"]
    assert error["name"] == f"{tmp_path / 'table.csv'}:{task.data.splits['test'][5] + 3}"
