import numpy as np
import pytest

from raysweep.config.objective import Objective
from raysweep.report.baseline_comparison import format_baseline_comparison
from raysweep.report.intervals import ScoreSample, compute_difference_standard_error

ACCURACY = Objective(metric="accuracy", mode="max")


def make_sample(error_rows):
    is_correct = ~np.isin(np.arange(100), error_rows)
    return ScoreSample(seed_scores=[is_correct.mean()], example_scores=is_correct.astype(float), example_count=100)


MODEL = make_sample(range(20))


def test_the_standard_error_is_paired_and_includes_the_seeds():
    assert compute_difference_standard_error(MODEL, make_sample(range(10))) == pytest.approx((0.09 / 99) ** 0.5)
    varying = ScoreSample(seed_scores=[0.79, 0.81], example_scores=MODEL.example_scores)
    assert compute_difference_standard_error(varying, MODEL) == pytest.approx(0.01)


def test_every_better_baseline_is_named_with_the_best_first():
    baselines = {"linear": make_sample(range(10, 28)), "trees": make_sample(range(10)), "worse": make_sample(range(30))}
    assert format_baseline_comparison(MODEL, baselines, ACCURACY, "test") == (
        "Trees is better than the tuned model, by more than one standard error: test accuracy 90.00% against 80.00%. "
        "Linear scored better than the tuned model, but within one standard error: test accuracy 82.00% against 80.00%."
    )


def test_equal_and_worse_baselines_are_not_called_better():
    text = format_baseline_comparison(MODEL, {"linear": MODEL, "trees": make_sample(range(30))}, ACCURACY, "test")
    assert text == "The tuned model's test accuracy is at least as good as that of linear and trees."
    assert format_baseline_comparison(MODEL, {}, ACCURACY, "test") is None


def test_a_minimized_validation_score_is_compared_without_a_standard_error():
    baselines = {"linear": ScoreSample(seed_scores=[3.0]), "trees": ScoreSample(seed_scores=[1.0])}
    text = format_baseline_comparison(
        ScoreSample(seed_scores=[2.0]), baselines, Objective(metric="mse", mode="min"), "validation"
    )
    assert text == "Trees scored better than the tuned model: validation mse 1 against 2."
