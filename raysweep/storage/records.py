"""The record of one trial: the source of truth for tables, reports and resuming."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypedDict

from raysweep.config.objective import Objective
from raysweep.config.space import ValuesKey, get_values_key
from raysweep.storage.serialization import Epochs

StageName = Literal["select", "search", "refine", "confirm"]
Outcome = Literal["completed", "diverged", "failed"]
Status = Literal["running", "paused", "pruned"] | Outcome
Origin = Literal["defaults", "initial", "model", "carried", "warm_start", "probe"]
"""The source of a configuration: the defaults, the initial design, the surrogate, an earlier stage or earlier run."""

EPOCH_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class TrialGroup:
    """Identifies a set of trials that are scheduled and ranked together."""

    kind: Literal["probe", "reference", "search", "refine", "deepen", "confirm"]
    epochs: Epochs | None = None
    """The trial length, if `kind` is "refine"."""
    depth: tuple[tuple[str, Any], ...] = ()
    """The names and values of the depth hyperparameters, if `kind` is "deepen"."""
    narrowing_count: int = 0
    """Above 0 for a search with the remaining budget, in a space narrowed around the best trial of that group."""

    @property
    def stage(self) -> StageName:
        """The value of the tables' `stage` column."""
        if self.kind == "probe" or self.kind == "reference":
            return "select"
        return "refine" if self.kind == "deepen" or self.narrowing_count else self.kind

    @property
    def label(self) -> str:
        """Display text."""
        details = [f"{name}={value}" for name, value in self.depth]
        details += [] if self.epochs is None else [f"{self.epochs:g} epochs"]
        return ", ".join([self.kind, *details, *["narrowed"] * self.narrowing_count])


PROBE_GROUP = TrialGroup(kind="probe")
REFERENCE_GROUP = TrialGroup(kind="reference")
"""The defaults with the published protocol's pretrained model, in a run that selected another."""
SEARCH_GROUP = TrialGroup(kind="search")
CONFIRM_GROUP = TrialGroup(kind="confirm")


class TrialReport(TypedDict, total=False):
    """A message from a running trial to the scheduler."""

    epochs: float
    examples: int
    train_loss: float
    metrics: dict[str, float]
    """Present if the trial was evaluated."""
    outcome: Outcome
    """Present if the trial has ended."""
    error: str
    can_pause: bool
    """Whether the trial can resume from this report. If absent, that depends on the task."""
    can_prune: bool
    """False if the length of a user's loop is unknown, so that it passes every rung."""
    has_files: bool
    is_final_score: bool


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    epochs: Epochs
    examples: int | None
    seconds: float
    """The trial's cumulative time on workers."""
    clock: float
    """The run's elapsed seconds."""
    train_loss: float | None
    metrics: dict[str, float]


@dataclass(kw_only=True)
class Segment:
    """One uninterrupted interval of a trial on a worker. `start` and `end` are the run's elapsed seconds."""

    start: float
    end: float
    node: str
    pid: int
    gpus: list[Any]


@dataclass(kw_only=True)
class TrialRecord:
    trial: int
    group: TrialGroup
    origin: Origin
    config: dict[str, Any]
    display_config: dict[str, Any]
    """`config` with derived values added, and None for inactive hyperparameters."""
    seed: int
    max_epochs: Epochs
    status: Status = "running"
    rung: int = 0
    """The index of the next rung while running, otherwise of the rung at which the trial paused or ended."""
    epochs: Epochs = 0.0
    seconds: float = 0.0
    history: list[Evaluation] = field(default_factory=list)
    error: str | None = None
    segments: list[Segment] = field(default_factory=list)
    has_files: bool = False
    """Whether a user's loop completed with files. They are deleted unless the trial may win."""
    has_final_score: bool = False
    """Whether the last evaluation is the result of an Optuna objective, whose other reports serve only for pruning."""

    @property
    def stage(self) -> StageName:
        return self.group.stage

    @property
    def is_probe(self) -> bool:
        return self.group == PROBE_GROUP

    @property
    def is_finished(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def has_error(self) -> bool:
        return self.status in ("diverged", "failed")

    @cached_property
    def config_key(self) -> ValuesKey:
        """A hashable form of `config`. It is cached because each proposal reads that of every earlier trial."""
        return get_values_key(self.config)

    @property
    def checkpoint_key(self) -> str:
        """The stem of the trial's checkpoint files. Its digest prevents loading those of another configuration."""
        content = json.dumps([self.config, self.seed, float(self.max_epochs)], sort_keys=True)
        return f"{self.trial:04d}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"

    def has_reached(self, fraction: float) -> bool:
        return self.epochs >= fraction * self.max_epochs - EPOCH_TOLERANCE

    def get_best_evaluation(self, objective: Objective, fraction: float = 1.0) -> Evaluation | None:
        """Return the best evaluation up to and including the first one at or after `fraction` of `max_epochs`.

        With a `fraction` of 1, all evaluations count, including those that a user's loop reports after `max_epochs`.
        """
        if self.has_final_score and fraction == 1:
            return self.history[-1]
        limit = fraction * self.max_epochs - EPOCH_TOLERANCE if fraction < 1 else math.inf
        end = next((index for index, entry in enumerate(self.history) if entry.epochs >= limit), len(self.history))
        return min(self.history[: end + 1], key=lambda entry: objective.get_sort_key(entry.metrics), default=None)

    def get_best_metrics(self, objective: Objective, fraction: float = 1.0) -> dict[str, float]:
        best = self.get_best_evaluation(objective, fraction)
        return best.metrics if best else {}

    def get_score(self, objective: Objective) -> float:
        """Return the best value of the objective's metric. `history` must not be empty."""
        return self.get_best_metrics(objective)[objective.metric]


def find_probe(records: Iterable[TrialRecord]) -> TrialRecord | None:
    return next((record for record in records if record.is_probe), None)


def exclude_confirmation(records: Iterable[TrialRecord]) -> list[TrialRecord]:
    return [record for record in records if record.stage != "confirm"]


def rank_completed(records: Iterable[TrialRecord], objective: Objective) -> list[TrialRecord]:
    """Return the completed trials, best first. Those of the select step are not part of any search."""
    return sorted(
        (record for record in records if record.status == "completed" and record.stage != "select"),
        key=lambda record: (objective.get_sort_key(record.get_best_metrics(objective)), record.trial),
    )


def rank_trials(records: Sequence[TrialRecord], objective: Objective) -> list[TrialRecord]:
    """Return the trials that have a result, sorted by rung and then by score. Trials with an error are last."""

    def get_sort_key(record: TrialRecord) -> tuple[float, ...]:
        if record.has_error:
            return (2, record.trial)
        score_key = objective.get_sort_key(record.get_best_metrics(objective))
        if record.status == "completed" and record.has_reached(1.0):
            return (0, *score_key)
        # An early-stopped trial is ranked among the other trials of its rung.
        return (1, -(record.rung - (record.status == "running")), *score_key)

    return sorted((record for record in records if record.history or record.has_error), key=get_sort_key)
