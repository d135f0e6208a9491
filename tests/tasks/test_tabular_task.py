import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeCV
from tiny import MSE, TABLE_OFFSET, load_table_task, make_table, predict_validation, train_model

from raysweep import SweepError, TabularConfig, TabularTask
from raysweep.config.discovery import find_experiment
from raysweep.config.settings import get_derived_values
from raysweep.data.device_cache import CPU
from raysweep.experiments.transformer_diabetes import experiment
from raysweep.models.tabular_transformer import TabularTransformer
from raysweep.tasks.tabular.linear_model import ALPHAS
from raysweep.training.trainer import predict_split

DEFAULTS = TabularConfig()

pytestmark = pytest.mark.usefixtures("single_thread")


@pytest.fixture(scope="module")
def frame():
    return make_table()


@pytest.fixture(scope="module")
def loaded_task(frame, tmp_path_factory):
    return load_table_task(frame, tmp_path_factory.mktemp("table"))


def test_baselines_match_scikit_learn_on_the_training_rows(loaded_task, frame):
    splits, baselines = loaded_task.data.splits, loaded_task.score_baselines()
    numbers, targets = frame[["a", "b"]], frame["y"] - TABLE_OFFSET
    train_numbers = numbers.iloc[splits["train"]]
    scaled = ((numbers - train_numbers.mean()) / train_numbers.std(ddof=0)).fillna(0)
    design_matrix = pd.concat([scaled, frame["a"].isna(), pd.get_dummies(frame["kind"])], axis=1).to_numpy(float)
    ridge = RidgeCV(alphas=ALPHAS).fit(design_matrix[splits["train"]], targets[splits["train"]])
    for split in ("validation", "test"):
        rows = splits[split]
        assert baselines["ridge regression"][split]["mse"] == pytest.approx(
            np.square(ridge.predict(design_matrix[rows]) - targets[rows]).mean(), rel=1e-4
        )
        assert baselines["mean predictor"][split]["mae"] == pytest.approx(
            np.abs(targets[splits["train"]].mean() - targets[rows]).mean(), rel=1e-4
        )


def test_an_untrained_model_is_ridge_regression_on_diabetes():
    loaded_task = experiment.task.load(experiment.data, defaults=DEFAULTS, seed=0, progress=None)
    assert loaded_task.summary.sizes == {"train": 266, "validation": 88, "test": 88}
    outputs, targets = predict_split(loaded_task, DEFAULTS, loaded_task.build_model(DEFAULTS), "validation", CPU)
    ridge = loaded_task.score_baselines()["ridge regression"]["validation"]["mse"]
    assert 2000 < ridge < 4000
    assert np.square(outputs - targets).mean() == pytest.approx(ridge)


def test_training_outperforms_ridge_on_a_nonlinear_target(loaded_task):
    trainer = train_model(loaded_task, replace(DEFAULTS, learning_rate_mult=5.0), epochs=15, objective=MSE)
    assert trainer.best_metrics["mse"] < 0.25 * loaded_task.score_baselines()["ridge regression"]["validation"]["mse"]


def test_every_searched_parameter_changes_the_result(loaded_task):
    default_outputs = predict_validation(train_model(loaded_task, DEFAULTS, epochs=1, objective=MSE))
    changes = [{"optimizer": name} for name in ("adadelta", "adagrad", "adamax")]
    changes += [
        {name: next(value for value in domain.get_grid_values() if value != getattr(DEFAULTS, name))}
        for name, domain in experiment.search_space.domains.items()
    ]
    for change in changes:
        outputs = predict_validation(train_model(loaded_task, replace(DEFAULTS, **change), epochs=1, objective=MSE))
        assert np.abs(outputs - default_outputs).max() > 1e-5, change
    np.testing.assert_array_equal(
        predict_validation(train_model(loaded_task, DEFAULTS, epochs=1, objective=MSE)), default_outputs
    )


def test_derived_values_and_checks():
    config = TabularConfig(nhead=4, d_model_mult=8, dim_feedforward_mult=4, optimizer="adagrad", learning_rate_mult=0.7)
    assert get_derived_values(config) == {"d_model": 32, "dim_feedforward": 128, "learning_rate": 0.007}
    with pytest.raises(SweepError, match="nhead must be 1 or more"):
        experiment.with_settings({"nhead": "0"})
    task = experiment.with_settings({"target": "2024", "decimal": ",", "ignore": "a,b"}).task
    assert task == TabularTask(target="2024", decimal=",", ignore="a,b")


def test_the_largest_published_model_has_50_million_parameters():
    space = find_experiment(str(Path(__file__).parents[2] / "experiments/diabetes_as_published.py")).search_space
    with torch.device("meta"):
        model = TabularTransformer(
            space.build_config(space.from_unit([1] * len(space.domains))), feature_count=10, code_count=1
        )
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == 50


def test_declaring_the_experiment_imports_neither_torch_nor_pandas():
    code = "import sys, raysweep.experiments.transformer_diabetes; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_iterative_ridge_matches_the_exact_fit_on_many_categories(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    codes, effects = generator.integers(0, 50, (1000, 3)), generator.normal(size=50)
    frame = pd.DataFrame(codes).map("kind {}".format).assign(y=effects[codes].sum(1) + generator.normal(size=1000))
    exact_scores = load_table_task(frame, tmp_path).score_baselines()["ridge regression"]
    monkeypatch.setattr("raysweep.tasks.tabular.linear_model.MAX_DECOMPOSITION_COST", 0)
    monkeypatch.delattr("raysweep.tasks.tabular.linear_model.RidgeCV")
    scores = load_table_task(frame, tmp_path).score_baselines()["ridge regression"]
    assert scores["test"]["mse"] == pytest.approx(exact_scores["test"]["mse"], rel=0.05)


def test_the_group_setting_reaches_the_splitter(frame, tmp_path):
    frame.assign(clinic=np.arange(len(frame)) % 20).to_csv(tmp_path / "table.csv", index=False)
    task = experiment.with_settings({"target": "y", "group": "clinic"}).task
    splits = task.load(str(tmp_path / "table.csv"), defaults=DEFAULTS, seed=0, progress=None).data.splits
    assert sum(len(set(rows % 20)) for rows in splits.values()) == 20
    assert experiment.with_settings({"group": ""}).task.group == ""
