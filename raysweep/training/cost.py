"""The time and memory that one trial requires."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

REPORT_SECONDS = 0.02
"""The time to compute an evaluation's metrics and send them to the driver."""
CHECKPOINT_BYTES_PER_SECOND = 300e6
STATE_COPIES = 4
"""A checkpoint holds the weights, two optimizer moments and the best weights."""


@dataclass(frozen=True, kw_only=True)
class TrialCost:
    """Durations are measured on one worker."""

    epoch_seconds: float
    setup_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    memory_bytes: int = 0
    state_bytes: int = 0

    def estimate_interval(self, start: float, end: float) -> float:
        """Return the seconds to set up a trial at epoch `start`, train it to epoch `end` and save its state."""
        evaluation_count = max(math.ceil(end - 1e-9) - math.floor(start + 1e-9), 1)
        overhead_seconds = self.setup_seconds + self.state_bytes / CHECKPOINT_BYTES_PER_SECOND
        return (
            overhead_seconds
            + (end - start) * self.epoch_seconds
            + evaluation_count * (self.evaluation_seconds + REPORT_SECONDS)
        )

    def estimate_trial(self, epochs: float) -> float:
        return self.estimate_interval(0, epochs)


def average_costs(costs: Sequence[TrialCost]) -> TrialCost:
    return TrialCost(
        epoch_seconds=fmean(cost.epoch_seconds for cost in costs),
        setup_seconds=fmean(cost.setup_seconds for cost in costs),
        evaluation_seconds=fmean(cost.evaluation_seconds for cost in costs),
        memory_bytes=max(cost.memory_bytes for cost in costs),
        state_bytes=max(cost.state_bytes for cost in costs),
    )
