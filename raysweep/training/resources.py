"""A trial's resources. The driver starts workers with them before it imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrialResources:
    """The CPUs and the GPU fraction allocated to one trial."""

    cpus: int = 1
    gpus: float = 0.0
