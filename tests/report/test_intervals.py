"""The intervals of a score and of a gain, against known values."""

import itertools

import numpy as np
import pytest
from scipy import stats

from raysweep.config.objective import Objective
from raysweep.report.intervals import (
    ScoreSample,
    build_score_sample,
    compute_gain,
    compute_score_interval,
    compute_sign_flip_p_value,
)
from raysweep.targets.spec import TargetSpec

ACCURACY = Objective(metric="accuracy", mode="max")
MSE = Objective(metric="mse", mode="min")


def build_sample(example_scores, seed_count=2):
    """Return the sample of a deterministic model."""
    scores = np.array(example_scores, dtype=float)
    return ScoreSample(seed_scores=[scores.mean()] * seed_count, example_scores=scores, example_count=len(scores))


def compare_classifiers(win_count, loss_count, example_count):
    agreements = [1] * (example_count - win_count - loss_count)
    first, second = ([value] * win_count + [1 - value] * loss_count + agreements for value in (1, 0))
    return compute_gain(build_sample(first), build_sample(second), ACCURACY)


@pytest.mark.parametrize(("win_count", "loss_count"), [(4, 0), (0, 6), (13, 4), (5, 5), (530, 470)])
def test_sign_flip_test_of_correctness_is_mcnemar_exact_test(win_count, loss_count):
    differences = np.array([1] * win_count + [-1] * loss_count + [0] * 10)
    expected = stats.binomtest(win_count, win_count + loss_count).pvalue
    assert compute_sign_flip_p_value(differences) == pytest.approx(expected)


def test_sign_flip_test_matches_enumeration():
    thirds = np.array([3, 3, 2, -1, 1, 0, 2, -2, 3])
    sums = np.array(list(itertools.product((-1, 1), repeat=len(thirds)))) @ thirds
    assert compute_sign_flip_p_value(thirds / 3) == pytest.approx(np.mean(np.abs(sums) >= thirds.sum()))


@pytest.mark.parametrize("example_count", [12, 20, 100, 10_000])
def test_interval_excludes_zero_only_if_mcnemar_exact_test_rejects(example_count):
    for win_count, loss_count in itertools.product(range(1, 16), range(6)):
        if (
            win_count + loss_count <= example_count
            and compare_classifiers(win_count, loss_count, example_count).low > 0
        ):
            assert stats.binomtest(win_count, win_count + loss_count).pvalue <= 0.05
    assert compare_classifiers(4, 0, example_count).low < 0 < compare_classifiers(7, 0, example_count).low


def test_interval_has_width_when_classifiers_agree_on_every_example():
    gain = compare_classifiers(0, 0, 20)
    assert (gain.gain, gain.high) == (0, pytest.approx(stats.t.ppf(0.975, 19) * 2**0.5 / 20))


def test_gain_of_deterministic_regressors_has_paired_t_interval():
    first, second = np.random.default_rng(0).normal([[10], [11]], size=(2, 100))
    samples = [
        build_score_sample([errors] * 2, np.zeros(100), "mse", lambda values, _: values.mean())
        for errors in (first, second)
    ]
    gain = compute_gain(*samples, MSE)
    assert (gain.low, gain.high) == pytest.approx(stats.ttest_rel(second, first).confidence_interval())


@pytest.mark.parametrize(
    "sample", [ScoreSample(seed_scores=[0.9, 0.9]), build_sample([1, 0], seed_count=1), build_sample([1])]
)
def test_gain_needs_two_seeds_and_two_test_examples_for_an_interval(sample):
    gain = compute_gain(sample, sample, ACCURACY)
    assert (gain.low, gain.high) == (None, None)


@pytest.mark.parametrize("correct_count", [0, 14, 18])
def test_score_interval_contains_exact_binomial_interval(correct_count):
    sample = build_sample([1] * correct_count + [0] * (18 - correct_count))
    expected = stats.binomtest(correct_count, 18).proportion_ci()
    low, high = compute_score_interval(sample, ACCURACY)
    assert low == pytest.approx(expected.low)
    assert expected.high - 1e-9 <= high <= min(expected.high + 0.06, 1)


def test_score_interval_is_unknown_without_examples():
    assert compute_score_interval(ScoreSample(seed_scores=[0.7, 0.8]), ACCURACY) is None


BINARY = TargetSpec(problem_type="classification", classes=("common", "rare"))


def build_class_sample(predictions, labels, metric_name, spec=BINARY):
    """Return the sample of a deterministic classifier."""
    logits = np.eye(2)[predictions]
    return build_score_sample([logits] * 2, np.array(labels), metric_name, spec.get_metric(metric_name))


@pytest.mark.parametrize("metric_name", ["balanced_accuracy", "macro_f1", "matthews_corrcoef", "roc_auc"])
def test_gain_on_a_rare_class_needs_enough_of_its_examples(metric_name):
    def compute_low(rare_count):
        labels = [0] * 10 + [1] * rare_count
        perfect, majority = (build_class_sample(values, labels, metric_name) for values in (labels, [0] * len(labels)))
        return compute_gain(perfect, majority, Objective(metric=metric_name, mode="max")).low

    assert compute_low(3) <= 0 < compute_low(8)


@pytest.mark.parametrize("metric_name", ["balanced_accuracy", "matthews_corrcoef"])
def test_interval_of_perfect_score_reflects_the_rare_class(metric_name):
    labels = [0] * 98 + [1] * 2
    sample = build_class_sample(labels, labels, metric_name)
    low, high = compute_score_interval(sample, Objective(metric=metric_name, mode="max"))
    assert (low < 0.7, high) == (True, 1)


def test_function_that_is_undefined_on_a_subset_has_no_interval():
    def rare_recall(targets, probabilities):
        return int(probabilities[targets == 1].argmax(1).sum()) / int(targets.sum())

    sample = build_class_sample([0, 0, 1], [0, 0, 1], "rare_recall", BINARY.add_metric(rare_recall))
    assert sample.seed_scores == [1, 1]
    assert compute_score_interval(sample, Objective(metric="rare_recall", mode="max")) is None
