"""The wording of the verdict, the headline and the baseline warning."""

import pytest

from raysweep.config.objective import Objective
from raysweep.report.confirmation import summarize_scores
from raysweep.report.formatting import format_headline_uncertainty, format_score_summary
from raysweep.report.intervals import ScoreSample, compute_gain
from raysweep.report.verdict import format_baseline_warning, format_verdict
from raysweep.storage.summary import Gain, Headline

ACCURACY = Objective(metric="accuracy", mode="max")
MSE = Objective(metric="mse", mode="min")


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((0.01, 0.05), "Tuning beat the defaults: +3.00 points of test accuracy (95% interval +1.00 to +5.00)."),
        ((-0.01, 0.01), "no measurable gain"),
        ((-0.0054, 0.2276), "inconclusive"),
        ((0.0, 0.2), "inconclusive"),
        ((-0.05, -0.01), "worse than the defaults"),
    ],
)
def test_verdict_depends_on_interval(bounds, expected):
    gain = Gain(gain=sum(bounds) / 2, low=bounds[0], high=bounds[1], negligible_gain=0.02)
    assert expected in format_verdict(gain, ACCURACY, "test")


def test_verdict_without_interval():
    assert "Too few seeds" in format_verdict(Gain(gain=0.1, low=None, high=None), ACCURACY, "test")


def test_lower_error_is_positive_gain():
    verdict = format_verdict(Gain(gain=10, low=7.5, high=12.5), MSE, "test")
    assert "beat the defaults: 10 lower test mse (95% interval of the gain +7.5 to" in verdict


def test_accuracy_in_percent_is_not_scaled_again():
    gain = compute_gain(ScoreSample(seed_scores=[95, 96]), ScoreSample(seed_scores=[93, 94]), ACCURACY)
    assert "+2 in validation accuracy" in format_verdict(gain, ACCURACY, "validation")
    assert format_score_summary(summarize_scores([95, 95.5, 96]), ACCURACY) == "95.5 ± 0.5"
    assert format_score_summary(summarize_scores([0.95, 0.955, 0.96]), ACCURACY) == "95.50% ± 0.50"


def test_headline_without_interval_states_that_sampling_error_is_unknown():
    headline = Headline(split="test", mean=0.75, spread=0.07, scores=[0.7, 0.8])
    assert format_headline_uncertainty(headline, ACCURACY) == "seeds from 70.00% to 80.00%; sampling error unknown"


@pytest.mark.parametrize(
    ("baseline", "expected"), [(0.95, "no better"), (0.9, "no better"), (0.85, "not measurably better"), (0.5, None)]
)
def test_baseline_warning_depends_on_headline_interval(baseline, expected):
    headline = Headline(split="test", mean=0.9, spread=None, scores=[0.9], low=0.8, high=0.96)
    warning = format_baseline_warning(headline, {"majority class": {"test": {"accuracy": baseline}}}, ACCURACY)
    assert warning == (
        expected
        and f"The model is {expected} than always predicting the majority class: test accuracy 90.00% against "
        f"{baseline:.2%}."
    )
