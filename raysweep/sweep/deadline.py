"""The times at which a budget stops a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_duration
from raysweep.sweep.shutdown import ShutdownController

MIN_PLANNING_SECONDS = 120.0
"""Loading and planning get this long under any budget, so that a refusal can name the minimum budget."""
RESERVED_FRACTION, MIN_RESERVED_SECONDS, MAX_RESERVED_SECONDS = 0.01, 3.0, 30.0


def get_training_limit(budget_seconds: float) -> float:
    """Return the run's elapsed seconds at which training stops. The rest of the budget is for saving."""
    return budget_seconds - min(max(RESERVED_FRACTION * budget_seconds, MIN_RESERVED_SECONDS), MAX_RESERVED_SECONDS)


@dataclass(frozen=True)
class BudgetDeadline:
    """Sets `shutdown.deadline` for each phase of a run. `time_origin` is the Unix time at which the budget starts."""

    shutdown: ShutdownController
    budget_seconds: float | None

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed. A signal takes precedence."""
        return self.shutdown.is_past_deadline and self.shutdown.received_signal is None

    @contextmanager
    def limit_loading(self, time_origin: float) -> Iterator[None]:
        if self.budget_seconds is not None:
            self.shutdown.deadline = time_origin + max(self.budget_seconds, MIN_PLANNING_SECONDS)
        try:
            yield
        except KeyboardInterrupt:
            if self.is_expired:
                raise SweepError(self.describe_expiry("while the data was loading")) from None
            raise

    def limit_training(self, time_origin: float) -> None:
        if self.budget_seconds is not None:
            self.shutdown.deadline = time_origin + get_training_limit(self.budget_seconds)

    def limit_scoring(self, time_origin: float) -> None:
        """Scoring the test split completes the run, so it may use the time that is reserved for saving."""
        if self.budget_seconds is not None:
            self.shutdown.deadline = time_origin + self.budget_seconds

    def describe_expiry(self, phase: str) -> str:
        assert self.budget_seconds is not None
        return (
            f"The budget of {format_duration(self.budget_seconds)} ran out {phase}. "
            "To resume, rerun the command with a larger --budget or without one."
        )
