"""The sentences that compare a run's model with simpler models that were fitted on the same data."""

import math
from collections.abc import Mapping

import numpy as np

from raysweep.config.objective import Objective
from raysweep.report.intervals import ScoreSample, compute_difference_standard_error

RELATIVE_TOLERANCE = 1e-6


def format_baseline_comparison(
    sample: ScoreSample, baseline_samples: Mapping[str, ScoreSample], objective: Objective, split: str
) -> str | None:
    """Name every baseline whose score is better than that of `sample`, the best first. No model is chosen by this."""
    if not baseline_samples:
        return None
    score = float(np.mean(sample.seed_scores))
    sentences = []
    for name, baseline in sorted(baseline_samples.items(), key=lambda item: -objective.sign * item[1].seed_scores[0]):
        baseline_score = baseline.seed_scores[0]
        lead = objective.sign * (baseline_score - score)
        if lead <= 0 or math.isclose(baseline_score, score, rel_tol=RELATIVE_TOLERANCE):
            continue
        standard_error = compute_difference_standard_error(sample, baseline)
        if standard_error is None:
            finding = "scored better than the tuned model"
        elif lead > standard_error * (1 + RELATIVE_TOLERANCE):
            finding = "is better than the tuned model, by more than one standard error"
        else:
            finding = "scored better than the tuned model, but within one standard error"
        scores = f"{objective.format_score(baseline_score)} against {objective.format_score(score)}"
        sentences.append(f"{name.capitalize()} {finding}: {split} {objective.metric} {scores}.")
    names = " and ".join(baseline_samples)
    return (
        " ".join(sentences) or f"The tuned model's {split} {objective.metric} is at least as good as that of {names}."
    )
