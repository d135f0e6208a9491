"""The trial counts and trial lengths of a sweep."""

from dataclasses import dataclass
from typing import Any

from raysweep.config.experiment import Experiment

DEFAULT_FINALIST_COUNT = 2
MIN_NEW_SEEDS = 2
"""A candidate is compared on at least this many new seeds, unless the confirmation has fewer."""


@dataclass(frozen=True, kw_only=True)
class SweepSize:
    trials: int
    epochs: int | float
    refine_trials: int
    """0 disables the refine stage."""
    refine_epochs: int | float
    seeds: int
    """0 disables the confirmation stage."""
    finalists: int = DEFAULT_FINALIST_COUNT

    @staticmethod
    def from_experiment(experiment: Experiment[Any]) -> "SweepSize":
        refine = experiment.refine
        return SweepSize(
            trials=experiment.trials,
            epochs=experiment.epochs,
            refine_trials=refine.trials if refine else 0,
            refine_epochs=refine.epochs if refine else 0,
            seeds=experiment.seeds,
        )

    @property
    def final_epochs(self) -> float:
        """The length of the finalists' trials."""
        return self.refine_epochs if self.refine_trials else self.epochs

    @property
    def can_reuse_search_trials(self) -> bool:
        """Whether enough new seeds remain if a candidate's trial of the search counts as one of its `seeds`."""
        return self.seeds > MIN_NEW_SEEDS

    def describe_changes(self, previous: "SweepSize") -> str:
        """List the fields that differ from `previous`, except those of disabled stages."""
        unused = ["refine_epochs"] * (not self.refine_trials) + ["finalists"] * (not self.seeds)
        pairs = ((name, getattr(previous, name), value) for name, value in vars(self).items() if name not in unused)
        return ", ".join(f"{name.replace('_', ' ')} from {old:g} to {new:g}" for name, old, new in pairs if old != new)
