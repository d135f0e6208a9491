"""The description of a run's dataset."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from raysweep.config.objective import ProblemType


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    fingerprint: str
    """A digest of every example, target and split assignment. It is independent of file paths."""
    sizes: dict[str, int]
    """The example count of "train", "validation" and, if present, "test"."""
    problem_type: ProblemType | None = None
    """None for a user's own training loop, and in runs of format 1."""
    classes: list[str] = field(default_factory=list)
    """Class names in label order. Empty for regression."""
    class_counts: dict[str, list[int]] = field(default_factory=dict)
    """The example count per split and class."""
    notes: list[str] = field(default_factory=list)
    """Messages about skipped or dropped examples and generated splits."""
    test_groups: Annotated[list[int] | None, Field(exclude=True)] = None
    """If groups or copies connect test examples, the group of each, numbered from 0. It is not stored in run.json."""
