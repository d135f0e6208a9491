"""The schema of summary.json. Field names are public: `Run.summary` exposes them as keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raysweep.config.objective import Mode, ProblemType
from raysweep.storage.metadata import CandidateKind
from raysweep.storage.records import Status
from raysweep.storage.serialization import Epochs

HeldOutSplit = Literal["validation", "test"]
BaselineScores = dict[str, dict[str, dict[str, float]]]
"""Scores by baseline model, split and metric."""
TRIVIAL_BASELINES: dict[ProblemType, str] = {
    "classification": "majority class",
    "multilabel": "constant labels",
    "regression": "mean predictor",
}
"""The name of the baseline that ignores the input."""


@dataclass(frozen=True, kw_only=True)
class ScoreSummary:
    """The scores of one configuration over several seeds."""

    mean: float
    spread: float | None
    """The sample standard deviation. None for a single score."""
    scores: list[float]


@dataclass(frozen=True, kw_only=True)
class Headline(ScoreSummary):
    split: HeldOutSplit
    low: float | None = None
    high: float | None = None
    """The 95% interval of `mean`, which includes the sampling error of the examples. None if that is unknown."""
    example_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Gain:
    """A difference of mean scores, positive if better, with its 95% interval. The bounds are None if unknown."""

    gain: float
    low: float | None
    high: float | None
    of_fractions: bool = True
    """False if a score is outside [0, 1], as when a `LoopTask` reports accuracy in percent."""
    negligible_gain: float | None = None
    """An interval that contains both zero and a larger gain than this is inconclusive."""


@dataclass(frozen=True, kw_only=True)
class ScalingGain(Gain):
    """The gain of the defaults from more depth or epochs alone."""

    sentence: str


@dataclass(frozen=True, kw_only=True)
class BestTrial:
    """The exported model. `trial` and `seed` are those of the first of `averaged_trials`, if it has any."""

    trial: int
    config: dict[str, Any]
    epochs: Epochs
    seed: int
    validation: dict[str, float]
    test: dict[str, float] | None
    is_probe: bool = False
    averaged_trials: list[int] = field(default_factory=list)
    """The trials whose mean weights the model has. Empty if it has the weights of `trial`."""


@dataclass(frozen=True, kw_only=True)
class CandidateSummary:
    """One row of the confirmation table."""

    name: str
    kind: CandidateKind
    trials: list[int]
    """The candidate's completed trials on new seeds."""
    reused_trial: int | None = None
    """The trial of an earlier stage that gives the last of the `test` scores. It is not part of `validation`."""
    broken: int
    """The number of its trials that diverged or failed."""
    config: dict[str, Any] | None
    epochs: Epochs | None
    search: float | None
    """The score of the same configuration before the confirmation."""
    search_status: Status | None
    validation: ScoreSummary | None
    test: ScoreSummary | None
    seconds: float | None
    """The mean duration of its completed trials."""


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    metric: str
    mode: Mode
    finished: bool
    verdict: str
    headline: Headline
    gain: Gain | None
    """None without a test split, or if no finalist was compared with the defaults."""
    scaling_gain: ScalingGain | None
    backbone_gain: Gain | None = None
    """The gain of the defaults from the selected backbone over the published one, if the budget allowed that run."""
    best: BestTrial
    winner: str | None
    """The `name` of `winning_candidate`."""
    confirmation: list[CandidateSummary]
    baselines: BaselineScores
    seconds: float
    request: str
    """The `RunMetadata.request` that this summary is the result of."""

    @property
    def winning_candidate(self) -> CandidateSummary | None:
        return next((candidate for candidate in self.confirmation if self.best.trial in candidate.trials), None)
