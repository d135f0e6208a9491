"""The options of one invocation, which override the experiment's values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from raysweep.config.domains import Scalar
from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment, Refine, SearcherName
from raysweep.config.objective import MetricFunction, Mode
from raysweep.config.settings import require_value


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of `raysweep.run`."""

    data: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    trials: int | None
    epochs: float | None
    refine_trials: int | None
    refine_epochs: float | None
    seed: int
    seeds: int | None
    budget: str | float | None
    searcher: SearcherName | None
    warm_start: str | os.PathLike[str] | None
    metric: str | MetricFunction | None
    mode: Mode | None
    set: Mapping[str, Scalar]
    address: str | None
    gpus_per_trial: float | None
    cpus_per_trial: int | None
    max_concurrent_trials: int | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """An option that is None is determined by the experiment, the budget or the available resources."""

    data: str | os.PathLike[str] | None = None
    out: str | os.PathLike[str] | None = None
    trials: int | None = None
    epochs: float | None = None
    refine_trials: int | None = None
    refine_epochs: float | None = None
    seed: int = 0
    seeds: int | None = None
    budget: str | float | None = None
    dry_run: bool = False
    searcher: SearcherName | None = None
    warm_start: str | os.PathLike[str] | None = None
    metric: str | MetricFunction | None = None
    mode: Mode | None = None
    set: Mapping[str, Scalar] = field(default_factory=dict)
    address: str | None = None
    gpus_per_trial: float | None = None
    cpus_per_trial: int | None = None
    max_concurrent_trials: int | None = None

    def __post_init__(self) -> None:
        require_value(0 <= self.seed < 2**31, "--seed", self.seed, "from 0 to 2147483647")
        cpus, gpus = self.cpus_per_trial, self.gpus_per_trial
        require_value(cpus is None or cpus >= 1, "--cpus-per-trial", cpus, "1 or more")
        require_value(gpus is None or gpus == 0 or 0.001 <= gpus <= 1, "--gpus-per-trial", gpus, "0, or 0.001 to 1")
        trial_limit = self.max_concurrent_trials
        require_value(trial_limit is None or trial_limit >= 1, "--max-concurrent-trials", trial_limit, "1 or more")
        is_location = self.warm_start is None or isinstance(self.warm_start, str | os.PathLike)
        require_value(is_location, "--warm-start", self.warm_start, "a run, or its directory or URI")
        _ = self.budget_seconds

    @property
    def budget_seconds(self) -> float | None:
        if self.budget is None:
            return None
        seconds = parse_duration(self.budget) if isinstance(self.budget, str) else self.budget
        require_value(seconds > 0, "--budget", self.budget, "longer than zero")
        return seconds

    @property
    def explicit_sizes(self) -> frozenset[str]:
        """The size options that the user set, which the budget planner must not change."""
        names = ("trials", "epochs", "refine_trials", "refine_epochs", "seeds")
        return frozenset(name for name in names if getattr(self, name) is not None)

    def apply_to(self, experiment: Experiment[Any]) -> Experiment[Any]:
        data = None if self.data is None else os.fspath(self.data)
        overrides = {
            "data": data,
            "trials": self.trials,
            "seeds": self.seeds,
            "searcher": self.searcher,
            "mode": self.mode,
        }
        changes: dict[str, Any] = {name: value for name, value in overrides.items() if value is not None}
        if self.metric is not None:
            changes |= {"metric": self.metric, "mode": self.mode}
        experiment = replace(experiment.with_settings(self.set), **changes)
        if self.epochs is not None:
            experiment = experiment.with_epochs(self.epochs)
        if self.refine_trials == 0:
            return replace(experiment, refine=None)
        if self.refine_trials is None and self.refine_epochs is None:
            return experiment
        default = experiment.refine or Refine(
            trials=6, epochs=3 * experiment.search_space.list_epochs(experiment.epochs)[-1]
        )
        trials = default.trials if self.refine_trials is None else self.refine_trials
        epochs = default.epochs if self.refine_epochs is None else self.refine_epochs
        return replace(experiment, refine=Refine(trials=trials, epochs=epochs))


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "90s", "45m" or "1h30m"."""
    term = r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    if not re.fullmatch(f"(?:{term})+", text.lower()):
        raise SweepError(f"--budget needs a duration with a unit, such as 90s, 45m or 1h30m, not {text!r}.")
    return sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit[0]] for number, unit in re.findall(term, text.lower()))
