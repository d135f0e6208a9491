"""The built-in metrics against scikit-learn, and functions as metrics."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from raysweep.config.errors import SweepError
from raysweep.config.objective import BUILT_IN_METRICS
from raysweep.targets.metrics import METRICS
from raysweep.targets.objective import infer_mode
from raysweep.targets.spec import TargetSpec

CLASSIFICATION = TargetSpec(problem_type="classification", classes=("a", "b", "c"))
GENERATOR = np.random.default_rng(0)
LABELS = GENERATOR.choice(3, 60, p=[0.7, 0.2, 0.1])
LOGITS = GENERATOR.normal(size=(60, 3)) + np.eye(3)[LABELS]


def test_every_built_in_name_has_an_implementation():
    assert {name for functions in METRICS.values() for name in functions} == set(BUILT_IN_METRICS)


def test_reported_classification_metrics_are_weighted_by_class_size():
    logits, labels = np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8], [0.2, 0.8]]), np.array([0, 0, 0, 1])
    assert CLASSIFICATION.compute_metrics(logits, labels) == pytest.approx(
        {"accuracy": 0.75, "loss": -np.log(0.8**3 * 0.2) / 4, "precision": 0.875, "recall": 0.75, "f1": 0.6 + 1 / 6}
    )


def test_classification_metrics_equal_scikit_learn():
    predictions, probabilities = LOGITS.argmax(1), softmax(LOGITS, axis=1)
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(LABELS, predictions),
        "macro_f1": metrics.f1_score(LABELS, predictions, average="macro"),
        "matthews_corrcoef": metrics.matthews_corrcoef(LABELS, predictions),
        "roc_auc": metrics.roc_auc_score(LABELS, probabilities, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(LABELS, probabilities),
    }
    assert {name: CLASSIFICATION.get_metric(name)(LOGITS, LABELS) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("frequencies", "positive"), [((0.4, 0.6), 1), ((0.9, 0.1), 1), ((0.1, 0.9), 0)])
def test_positive_class_of_binary_average_precision(frequencies, positive):
    spec = TargetSpec(problem_type="classification", classes=("a", "b"), frequencies=frequencies)
    logits, labels = LOGITS[:, :2], np.minimum(LABELS, 1)
    expected = metrics.average_precision_score(labels == positive, softmax(logits, axis=1)[:, positive])
    assert spec.get_metric("average_precision")(logits, labels) == pytest.approx(expected)


def test_multilabel_metrics_equal_scikit_learn():
    indicators = (LOGITS + np.random.default_rng(1).normal(size=LOGITS.shape) > 0.5).astype(np.uint8)
    spec = TargetSpec(problem_type="multilabel", classes=("a", "b", "c")).add_metric("roc_auc")
    assert spec.compute_metrics(LOGITS, indicators) == pytest.approx(
        {
            "macro_f1": metrics.f1_score(indicators, LOGITS > 0, average="macro"),
            "micro_f1": metrics.f1_score(indicators, LOGITS > 0, average="micro"),
            "loss": metrics.log_loss(indicators.ravel(), expit(LOGITS).ravel()),
            "average_precision": metrics.average_precision_score(indicators, LOGITS),
            "accuracy": metrics.accuracy_score(indicators, LOGITS > 0),
            "roc_auc": metrics.roc_auc_score(indicators, LOGITS),
        }
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", METRICS["classification"])
@pytest.mark.parametrize("class_count", [1, 2])
def test_metrics_are_finite_if_a_split_lacks_classes(name, class_count):
    labels = np.arange(6) % class_count
    assert np.isfinite(CLASSIFICATION.get_metric(name)(LOGITS[:6], labels))


def test_metric_of_another_problem_type_is_rejected():
    with pytest.raises(SweepError, match=r"'rmse' doesn't apply to problem_type=classification.*balanced_accuracy"):
        CLASSIFICATION.add_metric("rmse")


def test_function_receives_targets_and_probabilities():
    def accuracy(targets, probabilities):
        return probabilities[np.arange(len(targets)), targets].mean()

    scores = CLASSIFICATION.add_metric(accuracy).compute_metrics(LOGITS, LABELS)
    assert scores["custom_accuracy"] == pytest.approx(softmax(LOGITS, axis=1)[np.arange(60), LABELS].mean())
    assert scores["accuracy"] == np.mean(LOGITS.argmax(1) == LABELS)


def test_direction_of_function_is_inferred():
    assert infer_mode(CLASSIFICATION, metrics.log_loss, LABELS) == "min"
    assert infer_mode(CLASSIFICATION, metrics.top_k_accuracy_score, LABELS) == "max"
    assert infer_mode(TargetSpec(problem_type="regression"), metrics.median_absolute_error, LOGITS[:, 0]) == "min"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda targets, outputs: 1.0, "direction is unknown"),
        (lambda targets, outputs: outputs, "must return a finite number"),
        (lambda targets, outputs: np.nan, "must return a finite number"),
        (metrics.accuracy_score, r"called as f\(targets, outputs\).*\(60,\) and \(60, 3\)"),
    ],
)
def test_invalid_function_is_rejected(function, message):
    with pytest.raises(SweepError, match=message):
        infer_mode(CLASSIFICATION, function, LABELS)


def test_logit_adjustment_never_raises_the_threshold_of_a_frequent_label():
    spec = TargetSpec(problem_type="multilabel", classes=("rare", "frequent"), frequencies=(0.1, 0.9))
    assert expit(spec.adjust_logits(np.zeros(2), 0.5)) == pytest.approx([0.75, 0.5])
