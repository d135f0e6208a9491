import math

import numpy as np
import pytest

from raysweep.targets.baselines import score_trivial_baseline
from raysweep.targets.spec import TargetSpec


def test_majority_class_is_the_best_constant_prediction():
    class_counts = {"train": [5, 5, 5], "validation": [1, 40, 0], "test": [2, 1, 1]}
    targets = {split: np.repeat(np.arange(3), counts) for split, counts in class_counts.items()}
    spec = TargetSpec(problem_type="classification", classes=("a", "b", "c")).add_metric("balanced_accuracy")
    scores = score_trivial_baseline(spec, targets)["majority class"]
    assert {split: metrics["accuracy"] for split, metrics in scores.items()} == {"validation": 40 / 41, "test": 0.5}
    assert scores["test"]["loss"] == pytest.approx(-math.log(0.5 * 0.5 * 0.25 * 0.25) / 4)
    assert scores["test"]["balanced_accuracy"] == pytest.approx(1 / 3)


def test_multilabel_baseline_for_f1_predicts_every_label():
    indicators = np.array([[1, 0], [0, 1], [0, 0], [0, 0]])
    spec = TargetSpec(problem_type="multilabel", classes=("a", "b"))
    scores = score_trivial_baseline(spec, {"train": indicators, "test": indicators})["constant labels"]["test"]
    assert (scores["macro_f1"], scores["accuracy"], scores["average_precision"]) == pytest.approx((0.4, 0.5, 0.25))


def test_metric_that_is_undefined_for_a_constant_is_omitted():
    spec = TargetSpec(problem_type="regression").add_metric(lambda targets, values: 1 / float(np.ptp(values)))
    scores = score_trivial_baseline(spec, {"train": np.arange(3.0), "test": np.arange(3.0)})
    assert list(scores["mean predictor"]["test"]) == ["mse", "mae", "r2"]


def test_regression_baseline_predicts_the_training_mean():
    targets = {"train": np.array([0.0, 2.0]), "test": np.array([2.0, 4.0])}
    assert score_trivial_baseline(TargetSpec(problem_type="regression"), targets)["mean predictor"]["test"]["mse"] == 5
