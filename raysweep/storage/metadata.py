"""The schema of run.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raysweep.config.objective import Mode, Objective
from raysweep.config.size import SweepSize
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.model_selection import ModelSelection
from raysweep.storage.records import TrialGroup
from raysweep.storage.serialization import Epochs, StoredDomain

FORMAT_VERSION = 2

CandidateKind = Literal["finalist", "defaults", "initial_defaults", "probe"]
"""A "defaults" candidate has the finalists' depth and epochs. "initial_defaults" has those of the search."""


@dataclass(frozen=True, kw_only=True)
class ExperimentMetadata:
    """The experiment after the options were applied."""

    name: str
    task_type: str
    task_settings: dict[str, Any]
    data: str | None
    metric: str
    mode: Mode
    space: dict[str, StoredDomain]
    fixed: dict[str, Any]
    defaults: dict[str, Any]
    searcher: str
    budget_seconds: float | None

    @property
    def objective(self) -> Objective:
        return Objective(metric=self.metric, mode=self.mode)


@dataclass(frozen=True, kw_only=True)
class StageMetadata:
    group: TrialGroup
    rungs: tuple[float, ...]
    epochs: Epochs
    space: dict[str, StoredDomain]
    completed_request: str | None = None
    """The `RunMetadata.request` for which the stage last ran to its end."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A configuration that the confirmation stage retrains on new seeds."""

    kind: CandidateKind
    values: dict[str, Any]
    epochs: Epochs
    source_trial: int | None = None
    """The trial that a finalist's configuration is from."""

    @property
    def label(self) -> str:
        """Display text."""
        return {"defaults": "defaults", "initial_defaults": "defaults as given", "probe": "linear probe"}.get(
            self.kind, f"trial {self.source_trial}"
        )


@dataclass(frozen=True, kw_only=True)
class ConfirmationPlan:
    seeds: list[int]
    candidates: list[Candidate]
    reused_trials: list[int] = field(default_factory=list)
    """Completed trials of earlier stages. Each is scored on the test split in place of its candidate's last seed."""


@dataclass(frozen=True, kw_only=True)
class SeedAverage:
    """The model whose weights are the mean of those of several trials of one configuration."""

    trials: list[int]
    checkpoint_key: str
    validation: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """A copy of what the search needs from an earlier run."""

    location: str
    """The earlier run's path or URI, as the user gave it."""
    root: str
    """Its `Store.root`, which is independent of the working directory."""
    searched_names: list[str]
    configs: list[dict[str, Any]]
    """Its best configurations, best first, without inactive hyperparameters."""


@dataclass(kw_only=True)
class RunProgress:
    """The state that accumulates over the invocations of a run."""

    start_time: float
    """The Unix time of the first invocation."""
    elapsed_seconds: float = 0.0
    size: SweepSize | None = None
    planned_request: str | None = None
    """The `RunMetadata.request` that `size` was planned for."""
    forecast_seconds: float | None = None
    """The duration that the first invocation forecast."""
    stages: list[StageMetadata] = field(default_factory=list)
    confirmation: ConfirmationPlan | None = None
    seed_average: SeedAverage | None = None
    """The latest one that was evaluated, whether or not it is exported."""
    selection: ModelSelection | None = None
    notes: list[str] = field(default_factory=list)
    warm_start: WarmStart | None = None

    def find_stage(self, group: TrialGroup) -> StageMetadata | None:
        return next((stage for stage in self.stages if stage.group == group), None)

    def set_stage(self, stage: StageMetadata) -> None:
        """Replace the entry of `stage.group`, or append one."""
        self.stages = list(({entry.group: entry for entry in self.stages} | {stage.group: stage}).values())


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """All fields but `progress` describe the latest invocation."""

    format_version: int = FORMAT_VERSION
    experiment: ExperimentMetadata
    seed: int
    data: DataSummary
    command: str
    versions: dict[str, str]
    identity: dict[str, Any]
    """The values that must be equal for two invocations to share trials."""
    input_digests: dict[str, str] | None = None
    """Digests, by name, of the user's code and files, which must be equal too. Format 1 did not record them."""
    scoring_digest: str | None = None
    """A digest of a `LoopTask`'s test function. The stored test scores are valid only while it is unchanged."""
    request: str
    """A digest of the values that may change between invocations: sizes, budget, searcher and domains."""
    progress: RunProgress

    @property
    def example_counts(self) -> dict[str, int]:
        """The number of examples of each split that the run uses. A small budget gives fewer than `data.sizes`."""
        return (self.progress.selection and self.progress.selection.example_counts) or self.data.sizes
