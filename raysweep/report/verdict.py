"""The sentences that state what a run's scores show about tuning and about the model."""

from typing import Literal

from raysweep.config.objective import Objective
from raysweep.report.formatting import SELECTION_NOTE, format_exported_model
from raysweep.storage.summary import TRIVIAL_BASELINES, BaselineScores, BestTrial, Gain, Headline

SCORE_TOLERANCE = 1e-9
NO_VERDICT = "No verdict without a test split"

GainCategory = Literal["unknown", "positive", "negative", "insignificant", "inconclusive"]
FINDINGS: dict[GainCategory, str] = {
    "unknown": "Too few seeds or examples to determine whether tuning helped",
    "positive": "Tuning beat the defaults",
    "negative": "The tuned configuration was worse than the defaults",
    "insignificant": "Tuning gave no measurable gain over the defaults",
    "inconclusive": "The comparison with the defaults is inconclusive",
}
CONSTANT_PREDICTIONS = {
    TRIVIAL_BASELINES["classification"]: "the majority class",
    TRIVIAL_BASELINES["multilabel"]: "the same labels",
    TRIVIAL_BASELINES["regression"]: "the mean",
}


def classify_gain(gain: Gain | None) -> GainCategory:
    """Return the position of the gain's confidence interval relative to zero and to `gain.negligible_gain`."""
    if gain is None or gain.low is None or gain.high is None:
        return "unknown"
    if gain.low > 0 or gain.high < 0:
        return "positive" if gain.low > 0 else "negative"
    return "inconclusive" if gain.negligible_gain is not None and gain.high > gain.negligible_gain else "insignificant"


def format_gain(gain: Gain, objective: Objective, split: str) -> str:
    is_in_points = objective.is_fraction and gain.of_fractions

    def format_difference(value: float) -> str:
        return f"{100 * value:+.2f}" if is_in_points else f"{value:+.4g}"

    if objective.mode == "min":
        change = f"{abs(gain.gain):.4g} {'lower' if gain.gain >= 0 else 'higher'}"
        interval_label = "95% interval of the gain"
    else:
        change = f"{format_difference(gain.gain)} {'points of' if is_in_points else 'in'}"
        interval_label = "95% interval"
    qualifier = "no interval" if split == "test" else f"optimistic, as validation was {SELECTION_NOTE}"
    if gain.low is not None and gain.high is not None:
        qualifier = f"{interval_label} {format_difference(gain.low)} to {format_difference(gain.high)}"
    return f"{change} {split} {objective.metric} ({qualifier})"


def format_verdict(gain: Gain, objective: Objective, split: str) -> str:
    """Return one sentence that compares the tuned configuration with the defaults."""
    difference = format_gain(gain, objective, split)
    if split != "test":
        return f"{NO_VERDICT}: against the defaults, the winner had {difference}."
    return f"{FINDINGS[classify_gain(gain)]}: {difference}."


def describe_seed_average(best: BestTrial, objective: Objective) -> str | None:
    """Return a sentence with the exported model's own score, if it is an average and so none of the scored seeds."""
    if not best.averaged_trials:
        return None
    split, score = "test" if best.test else "validation", (best.test or best.validation)[objective.metric]
    return (
        f"The exported model is the {format_exported_model(best)}, which validation preferred: "
        f"{split} {objective.metric} {objective.format_score(score)}."
    )


def find_trivial_score(baselines: BaselineScores, split: str, metric: str) -> tuple[str, float] | None:
    """Return the name and score of the baseline that ignores the input, if there is one."""
    for name in TRIVIAL_BASELINES.values():
        if (score := baselines.get(name, {}).get(split, {}).get(metric)) is not None:
            return name, score
    return None


def format_baseline_warning(headline: Headline, baselines: BaselineScores, objective: Objective) -> str | None:
    """Return a sentence unless the headline is measurably better than the trivial baseline, if there is one."""
    if (trivial_score := find_trivial_score(baselines, headline.split, objective.metric)) is None:
        return None
    name, baseline = trivial_score
    worst_bound = headline.low if objective.mode == "max" else headline.high
    if objective.sign * (headline.mean - baseline) <= SCORE_TOLERANCE:
        comparison = "no better"
    elif worst_bound is not None and objective.sign * (worst_bound - baseline) <= 0:
        comparison = "not measurably better"
    else:
        return None
    return (
        f"The model is {comparison} than always predicting {CONSTANT_PREDICTIONS[name]}: {headline.split} "
        f"{objective.metric} {objective.format_score(headline.mean)} against {objective.format_score(baseline)}."
    )
