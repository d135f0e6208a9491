"""Values derived from trial records, shared by the DataFrames, the terminal and the HTML report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raysweep.config.objective import Objective
from raysweep.storage.records import TrialRecord


def get_reported_status(record: TrialRecord, *, is_live: bool) -> str:
    """Return the status for tables. A running or paused trial is "interrupted" if no process is running the sweep."""
    return record.status if record.is_finished or is_live else "interrupted"


def get_status_category(record: TrialRecord) -> str:
    """Return "completed", "pruned", "error" if the trial diverged or failed, or "unfinished"."""
    return "error" if record.has_error else record.status if record.is_finished else "unfinished"


def find_score(record: TrialRecord, objective: Objective) -> float | None:
    """Return the trial's best score, or None if it has no evaluation."""
    return record.get_score(objective) if record.history else None


def find_valid_score(record: TrialRecord, objective: Objective) -> float | None:
    """Return the trial's best score, or None if it has no evaluation, diverged or failed."""
    return None if record.has_error else find_score(record, objective)


def is_hyperparameter_active(record: TrialRecord, name: str) -> bool:
    """Return False if the hyperparameter's condition is unmet: its value is None in `display_config` only."""
    return record.display_config.get(name) is not None or record.config.get(name) is None


def is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def list_varying_names(configs: Sequence[Mapping[str, Any]], required_names: Iterable[str] = ()) -> list[str]:
    """Return `required_names`, followed by the names whose value differs between `configs`."""
    names = dict.fromkeys(name for config in configs for name in config)
    varying_names = [name for name in names if len({str(config.get(name)) for config in configs}) > 1]
    return list(dict.fromkeys([*required_names, *varying_names]))
