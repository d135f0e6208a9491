"""95% confidence intervals of a mean score and of a gain, over the sampling of both seeds and test examples."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv, stdtrit

from raysweep.config.errors import SweepError
from raysweep.config.objective import MINIMIZED_METRICS, Objective
from raysweep.report.resampling import ScoredOutputs, compute_swap_effects
from raysweep.storage.summary import Gain

ALPHA = 0.05
MEAN_METRICS = ("accuracy", "loss", "mse", "rmse", "mae", "r2")
"""These rank models by a mean over examples, so differences of pseudo-values are symmetric if the models are equal."""
SIGN_FLIP_RESOLUTION = 60
"""The sign-flip test rounds each difference to this many levels, which represents up to 6 seeds exactly."""
NEGLIGIBLE_FRACTION_GAIN = 0.02
NEGLIGIBLE_RELATIVE_GAIN = 0.05

VarianceComponent = tuple[float, int]
"""The variance of a mean, and its degrees of freedom."""


@dataclass(frozen=True, kw_only=True)
class ScoreSample:
    """The scores of one configuration on one split."""

    seed_scores: Sequence[float]
    example_scores: np.ndarray | None = None
    """The result of `ScoredOutputs.compute_example_scores`, if the outputs are known."""
    example_count: float | None = None
    """The effective number of independent examples."""
    outputs: ScoredOutputs | None = None
    is_last_seed_selected: bool = False
    """Whether the last score is of a trial that the search selected. Part of its luck on validation carries over."""

    @property
    def unselected_scores(self) -> Sequence[float]:
        return self.seed_scores[:-1] if self.is_last_seed_selected else self.seed_scores

    @property
    def selection_offset(self) -> float:
        """The unbiased mean, which is that of `unselected_scores`, minus the mean of all. Intervals span both."""
        return float(np.mean(self.unselected_scores) - np.mean(self.seed_scores))


def build_score_sample(
    seed_outputs: Sequence[np.ndarray],
    targets: np.ndarray,
    metric_name: str,
    metric: Callable[[np.ndarray, np.ndarray], float],
    example_groups: Sequence[int] | None = None,
) -> ScoreSample:
    outputs = ScoredOutputs(
        seed_outputs=seed_outputs,
        targets=targets,
        metric_name=metric_name,
        metric=metric,
        example_groups=example_groups,
    )
    example_scores = None
    with suppress(SweepError):  # A user's metric can be undefined on a subset, such as one that lacks a class.
        example_scores = outputs.compute_example_scores()
    return ScoreSample(
        seed_scores=[float(metric(seed_output, targets)) for seed_output in seed_outputs],
        example_scores=example_scores,
        example_count=outputs.count_independent_examples(),
        outputs=outputs,
    )


def are_fractions(scores: Sequence[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def compute_score_interval(sample: ScoreSample, objective: Objective) -> tuple[float, float] | None:
    """Return the interval of the mean score, or None if the sampling error of the examples is unknown."""
    mean = float(np.mean(sample.seed_scores))
    bounds: list[float] = []
    if sample.example_scores is not None and len(sample.example_scores) > 1:
        margin = _compute_margin([_estimate_variance(sample.example_scores), *_list_seed_variances(sample)])
        bounds += [center + side * margin for center in (mean, mean + sample.selection_offset) for side in (-1, 1)]
    if objective.is_fraction and sample.example_count and are_fractions(sample.seed_scores):
        # A t interval is too narrow near 0 and 1, and has no width at a perfect score.
        bounds += _compute_clopper_pearson_interval(mean, sample.example_count)
    elif objective.metric == "matthews_corrcoef" and sample.example_count:
        bounds += [2 * bound - 1 for bound in _compute_clopper_pearson_interval((mean + 1) / 2, sample.example_count)]
    if not bounds or min(bounds) == max(bounds):
        return None
    minimum, maximum = _get_score_range(objective)
    return max(min(bounds), minimum), min(max(bounds), maximum)


def compute_gain(first: ScoreSample, second: ScoreSample, objective: Objective) -> Gain:
    """Return the gain of `first` over `second`. It has an interval only with two seeds and two test examples."""
    reference_score = float(np.mean(second.seed_scores))
    gain = Gain(
        gain=objective.sign * (float(np.mean(first.seed_scores)) - reference_score),
        low=None,
        high=None,
        of_fractions=are_fractions([*first.seed_scores, *second.seed_scores]),
        negligible_gain=compute_negligible_gain(reference_score, objective),
    )
    if first.example_scores is None or second.example_scores is None:
        return gain
    differences = first.example_scores - second.example_scores
    if min(map(len, [first.seed_scores, second.seed_scores, differences])) < 2:
        return gain
    components = [*_list_seed_variances(first, second), _estimate_variance(differences)]
    minimum, maximum = _get_score_range(objective)
    if math.isfinite(maximum - minimum) and first.example_count:
        # Add one disagreement in each direction. Observing none on few examples does not show that there are none.
        components[-1] = (components[-1][0] + 2 * ((maximum - minimum) / first.example_count) ** 2, components[-1][1])
    margin, limit = _compute_margin(components), maximum - minimum
    centers = gain.gain, gain.gain + objective.sign * (first.selection_offset - second.selection_offset)
    low, high = max(min(centers) - margin, -limit), min(max(centers) + margin, limit)
    if (low > 0 or high < 0) and _compute_paired_p_value(first, second, differences) > ALPHA:
        low, high = min(low, 0.0), max(high, 0.0)
    return replace(gain, low=low, high=high)


def _compute_paired_p_value(first: ScoreSample, second: ScoreSample, differences: np.ndarray) -> float:
    if first.outputs is None or second.outputs is None or first.outputs.metric_name in MEAN_METRICS:
        return compute_sign_flip_p_value(differences)
    try:
        return compute_sign_flip_p_value(compute_swap_effects(first.outputs, second.outputs))
    except SweepError:
        return 1.0


def compute_difference_standard_error(first: ScoreSample, second: ScoreSample) -> float | None:
    """Return the standard error of the difference of the mean scores, paired by example. None if it is unknown."""
    if first.example_scores is None or second.example_scores is None or len(first.example_scores) < 2:
        return None
    components = [
        *_list_seed_variances(first, second),
        _estimate_variance(first.example_scores - second.example_scores),
    ]
    return math.sqrt(sum(variance for variance, _ in components))


def compute_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the exact two-sided p-value for paired `differences` being symmetric about zero.

    If each difference is -1, 0 or 1, this is McNemar's exact test.
    """
    largest = np.abs(differences).max()
    if largest == 0:
        return 1.0
    levels = np.rint(differences / largest * SIGN_FLIP_RESOLUTION).astype(int)
    levels //= np.gcd.reduce(levels)
    total = int(np.abs(levels).sum())
    # Under random signs, the sum of the positive levels is a sum of scaled binomials. Convolve them by FFT.
    frequencies = np.fft.rfftfreq(total + 1)
    spectrum = np.ones(len(frequencies), dtype=complex)
    for level, count in zip(*np.unique(np.abs(levels), return_counts=True), strict=True):
        spectrum *= ((1 + np.exp(-2j * np.pi * frequencies * level)) / 2) ** count
    smaller_sum = (total - abs(int(levels.sum()))) // 2
    return min(1.0, 2 * float(np.fft.irfft(spectrum, total + 1)[: smaller_sum + 1].sum()))


def _get_score_range(objective: Objective) -> tuple[float, float]:
    if objective.is_fraction:
        return 0.0, 1.0
    if objective.metric in MINIMIZED_METRICS:
        return 0.0, math.inf
    return {"r2": (-math.inf, 1.0), "matthews_corrcoef": (-1.0, 1.0)}.get(objective.metric, (-math.inf, math.inf))


def compute_negligible_gain(reference_score: float, objective: Objective) -> float:
    if objective.is_fraction or objective.metric == "matthews_corrcoef":
        return NEGLIGIBLE_FRACTION_GAIN
    return NEGLIGIBLE_RELATIVE_GAIN * abs(1 - reference_score if objective.metric == "r2" else reference_score)


def _estimate_variance(values: Sequence[float] | np.ndarray) -> VarianceComponent:
    return float(np.var(values, ddof=1)) / len(values), len(values) - 1


def _list_seed_variances(*samples: ScoreSample) -> list[VarianceComponent]:
    """Return a component per sample with several seeds. A selected seed adds a degree of freedom, but no precision."""
    return [
        (float(np.var(sample.seed_scores, ddof=1)) / len(sample.unselected_scores), len(sample.seed_scores) - 1)
        for sample in samples
        if len(sample.seed_scores) > 1
    ]


def _compute_margin(components: Sequence[VarianceComponent]) -> float:
    """Return the half-width of a t interval, with Welch-Satterthwaite degrees of freedom."""
    total_variance = sum(variance for variance, _ in components)
    if total_variance == 0:
        return 0.0
    degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / degrees for variance, degrees in components)
    return float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2)) * math.sqrt(total_variance)


def _compute_clopper_pearson_interval(fraction: float, example_count: float) -> tuple[float, float]:
    successes, failures = fraction * example_count, (1 - fraction) * example_count
    low = betaincinv(successes, failures + 1, ALPHA / 2) if successes else 0.0
    high = betaincinv(successes + 1, failures, 1 - ALPHA / 2) if failures else 1.0
    return float(low), float(high)
