"""How often a gain is claimed between equally good classifiers, for metrics that aren't means over examples.

The models are deterministic, so seeds add no width to an interval. That is the case with the most false claims.
"""

from dataclasses import replace

import numpy as np
import pytest

from raysweep.config.objective import CLASS_AVERAGED_METRICS, Objective
from raysweep.report.intervals import build_score_sample, compute_gain, compute_score_interval
from raysweep.report.verdict import classify_gain
from raysweep.targets.metrics import METRICS

MARGIN = 1.5
"""The mean logit of the true class, in standard deviations of the noise."""


def compute_binary_metric(name, logits, labels):
    """Equals the built-in metric. scikit-learn's input validation would make the simulation 50 times slower."""
    margins = logits[:, 1] - logits[:, 0]
    if name in ("roc_auc", "average_precision"):
        is_positive = labels[np.argsort(-margins)] == 1
        hits = is_positive.cumsum()
        if name == "roc_auc":
            return hits[~is_positive].mean() / hits[-1]
        return (hits[is_positive] / (1 + np.flatnonzero(is_positive))).mean()
    counts = np.bincount(2 * labels + (margins > 0), minlength=4).reshape(2, 2).astype(float)
    correct, actual, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
    if name == "matthews_corrcoef":
        return (correct.prod() - counts[0, 1] * counts[1, 0]) / max((actual * predicted).prod() ** 0.5, 1)
    return (correct / actual if name == "balanced_accuracy" else 2 * correct / (actual + predicted)).mean()


def sample_logits(generator, labels):
    """Return the logits of two models, which share half of the variance of their noise."""
    signal = MARGIN * np.eye(2)[labels]
    return signal + (generator.normal(size=signal.shape) + generator.normal(size=(2, *signal.shape))) / 2**0.5


def measure_rates(name, class_counts, case_count):
    """Return the rate of claims in either direction, and the fraction of score intervals with the true score."""
    generator, objective = np.random.default_rng(0), Objective(metric=name, mode="max")
    labels = np.repeat([0, 1], class_counts)
    population = labels.repeat(500)
    population_logits = sample_logits(generator, population)[0]
    true_score = METRICS["classification"][name](population_logits, population)
    assert compute_binary_metric(name, population_logits, population) == pytest.approx(true_score)
    claim_count = covered_count = 0
    for _ in range(case_count):
        samples = [
            build_score_sample([logits], labels, name, lambda *arrays: compute_binary_metric(name, *arrays))
            for logits in sample_logits(generator, labels)
        ]
        first, second = (replace(sample, seed_scores=sample.seed_scores * 2) for sample in samples)
        claim_count += classify_gain(compute_gain(first, second, objective)) in ("positive", "negative")
        low, high = compute_score_interval(first, objective)
        covered_count += low <= true_score <= high
    return claim_count / case_count, covered_count / case_count


@pytest.mark.parametrize("name", CLASS_AVERAGED_METRICS)
def test_false_claim_rate_is_at_most_5_percent(name):
    claim_rate, coverage = measure_rates(name, (40, 10), 100)
    print(f"{name}: false claims {claim_rate:.3f}, coverage {coverage:.3f}")
    assert claim_rate <= 0.05
    assert coverage >= 0.93
