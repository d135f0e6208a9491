"""The schema of the select step's state in run.json."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

CrossValidation = tuple[dict[str, float], "np.ndarray"]
"""A probe's metrics, and the squared error of each independent example or group, whose mean is its score."""


@dataclass(kw_only=True)
class ModelEntry:
    """One pretrained model that a run may select."""

    name: str
    digest: str | None = None
    """Identifies its weights. This and the following fields are None until it has been loaded."""
    parameter_count: int | None = None
    license: str | None = None
    latency_seconds: float | None = None
    """One worker's time per example."""
    skip_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class RungScore:
    """The cross-validated scores of one model's linear probe."""

    name: str
    metrics: dict[str, float]
    squared_error: float
    standard_error: float
    """That of the paired difference between `squared_error` and that of the rung's first model."""


@dataclass(frozen=True, kw_only=True)
class Rung:
    example_count: int
    scores: list[RungScore]
    """In order of preference."""


@dataclass(kw_only=True)
class ModelSelection:
    models: list[ModelEntry]
    rungs: list[Rung] = field(default_factory=list)
    winner: str | None = None
    winner_request: str | None = None
    """The `RunMetadata.request` for which `winner` was selected."""
    example_counts: dict[str, int] = field(default_factory=dict)
    """The number of examples of each split that the stored probe uses."""
    probe_request: str | None = None
    """The `RunMetadata.request` for which `example_counts` is final."""
    reference: str | None = None
    """The model against which the gain from the selection is reported."""

    def get_entry(self, name: str) -> ModelEntry:
        return next(entry for entry in self.models if entry.name == name)
