"""The mapping of scores and hyperparameter values to axis coordinates."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from raysweep.config.domains import Domain, Range
from raysweep.config.objective import Objective
from raysweep.report.formatting import format_value
from raysweep.report.html.charts import PlotlyDict, escape_label
from raysweep.report.trials import is_finite_number, is_hyperparameter_active
from raysweep.storage.records import TrialRecord

OUTLIER_MEDIAN_DISTANCES = 5
"""An outlier differs from the best score by more than this multiple of the median's difference from it."""
OUTLIER_MIN_RELATIVE_DISTANCE = 0.04
"""An outlier also differs from the best score by more than this fraction of it."""
MAX_TICK_COUNT = 7


@dataclass(frozen=True, kw_only=True)
class ScoreAxis:
    """An axis from `worst` to `best`. Outliers and missing scores are clipped to a coordinate just past `worst`."""

    objective: Objective
    best: float
    worst: float

    @staticmethod
    def from_scores(
        scores: Iterable[float | None], objective: Objective, required_scores: Iterable[float] = ()
    ) -> "ScoreAxis":
        """Return an axis that covers `scores` except for outliers, and all of `required_scores`."""
        signed_scores = [objective.sign * score for score in scores if score is not None] or [0.0]
        best = max(signed_scores)
        second_best = max((score for score in signed_scores if score < best), default=best)
        median_distance = best - min(median(signed_scores), second_best)
        threshold = best - max(OUTLIER_MEDIAN_DISTANCES * median_distance, OUTLIER_MIN_RELATIVE_DISTANCE * abs(best))
        covered = [score for score in signed_scores if score >= threshold]
        covered += [objective.sign * score for score in required_scores]
        return ScoreAxis(objective=objective, best=objective.sign * max(covered), worst=objective.sign * min(covered))

    @property
    def margin(self) -> float:
        """The padding of the axis, signed in the direction of better scores."""
        return 0.08 * (self.best - self.worst or self.objective.sign * (abs(self.best) or 1) / 10)

    @property
    def clip_coordinate(self) -> float:
        return self.worst - self.margin

    @property
    def is_percent(self) -> bool:
        return self.objective.is_fraction and 0 <= self.worst <= 1 and 0 <= self.best <= 1

    @property
    def tick_format(self) -> str:
        return ".2~%" if self.is_percent else ".5~g"

    def is_in_range(self, score: float | None) -> bool:
        return score is not None and self.objective.sign * (score - self.worst) >= 0

    def clip_score(self, score: float | None) -> float:
        return score if score is not None and self.is_in_range(score) else self.clip_coordinate

    def to_unit(self, coordinate: float) -> float:
        """Map `clip_coordinate` to 0 and `best` to 1."""
        return (coordinate - self.clip_coordinate) / (self.best - self.clip_coordinate)

    def get_symbol(self, score: float | None) -> str:
        if score is None:
            return "x"
        if self.is_in_range(score):
            return "circle"
        return "triangle-down" if self.objective.mode == "max" else "triangle-up"

    def describe_outliers(self, scores: Iterable[float | None]) -> str:
        """Return a suffix for the caption, which is empty if `scores` has no outlier."""
        has_outlier = any(score is not None and not self.is_in_range(score) for score in scores)
        return " Triangles mark scores outside the axis range." if has_outlier else ""

    def build_layout(self, title: str) -> PlotlyDict:
        bounds = sorted([self.clip_coordinate - self.margin / 2, self.best + self.margin])
        return {"title": {"text": escape_label(title)}, "range": bounds, "tickformat": self.tick_format}

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return the coordinate and label of each tick."""
        values = list_tick_values(*sorted([self.worst, self.best]))
        return [(value, f"{100 * value:.4g}%" if self.is_percent else f"{value:.5g}") for value in values]


@dataclass(frozen=True, kw_only=True)
class HyperparameterAxis:
    """A numeric axis from `low` to `high` or, if `categories` is set, one whose coordinates are its indices."""

    name: str
    low: float
    high: float
    log: bool = False
    min_tick_step: float = 0
    categories: Sequence[Any] | None = None

    @staticmethod
    def from_records(name: str, records: Sequence[TrialRecord], domain: Domain | None) -> "HyperparameterAxis":
        """Return an axis that covers `domain` and the values in `records`, since a default can be outside `domain`."""
        observed: list[Any] = list(
            dict.fromkeys(
                record.display_config.get(name) for record in records if is_hyperparameter_active(record, name)
            )
        )
        if isinstance(domain, Range):
            numbers = [
                value
                for value in (domain.low, domain.high, *observed)
                if is_finite_number(value) and (value > 0 or not domain.log)
            ]
            return HyperparameterAxis(
                name=name, low=min(numbers), high=max(numbers), log=domain.log, min_tick_step=int(domain.step == 1)
            )
        if not domain and len(observed) > MAX_TICK_COUNT and all(map(is_finite_number, observed)):
            low, high = min(observed), max(observed)
            return HyperparameterAxis(name=name, low=low, high=high, log=0 < 100 * low <= high)
        categories: list[Any] = list(dict.fromkeys([*(domain.values if domain else ()), *observed]))
        if not domain or all(map(is_finite_number, categories)):
            categories.sort(key=lambda value: value if is_finite_number(value) else math.inf)
        return HyperparameterAxis(name=name, low=0, high=len(categories) - 1, categories=categories)

    def get_coordinate(self, record: TrialRecord) -> float | None:
        """Return None if the hyperparameter is inactive or its value is out of range, such as 0 on a log axis."""
        value = record.display_config.get(self.name)
        if not is_hyperparameter_active(record, self.name):
            return None
        if self.categories is not None:
            return self.categories.index(value)
        return value if value is not None and is_finite_number(value) and self.low <= value <= self.high else None

    def to_unit(self, coordinate: float) -> float:
        """Map `low` to 0 and `high` to 1."""
        low, high, scaled = (math.log(value) if self.log else value for value in (self.low, self.high, coordinate))
        return (scaled - low) / (high - low) if high > low else 0.5

    def from_unit(self, positions: np.ndarray) -> np.ndarray:
        if self.log:
            return self.low * (self.high / self.low) ** positions
        return self.low + (self.high - self.low) * positions

    def format_title(self, max_name_length: int) -> str:
        return escape_label(self.name, max_name_length) + " (log)" * self.log

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return the coordinate and label of each tick."""
        if self.categories is not None:
            return list(enumerate(escape_label(format_value(value) or repr(value), 18) for value in self.categories))
        if not self.log or self.high < 5 * self.low:
            return [(value, f"{value:.5g}") for value in list_tick_values(self.low, self.high, self.min_tick_step)]
        exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        mantissas = (1, 2, 5) if self.high < 30 * self.low else (1, 3) if self.high < 500 * self.low else (1,)
        values = [float(f"{mantissa}e{exponent}") for exponent in exponents for mantissa in mantissas]
        values = [value for value in values if self.low <= value <= self.high]
        format_spec = ".0e" if self.low < 1e-3 else "g"
        return [
            (value, f"{value:{format_spec}}".replace("e-0", "e-").replace("e+0", "e"))
            for value in values[:: math.ceil(len(values) / MAX_TICK_COUNT)]
        ]

    def build_layout(self, margin: float = 0.06) -> PlotlyDict:
        bounds = self.from_unit(np.array([-margin, 1 + margin])) if self.high > self.low else np.array([-1, 1])
        coordinates, labels = zip(*self.list_ticks(), strict=True)
        return {
            "title": {"text": self.format_title(40)},
            "type": "log" if self.log else "linear",
            "range": (np.log10(bounds) if self.log else bounds).tolist(),
            "tickvals": coordinates,
            "ticktext": labels,
        }


def list_tick_values(low: float, high: float, min_step: float = 0) -> list[float]:
    """Return the multiples within [low, high] of a step that is 1, 2 or 5 times a power of ten."""
    if low == high:
        return [low]
    power = 10.0 ** math.floor(math.log10((high - low) / MAX_TICK_COUNT))
    step = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= MAX_TICK_COUNT)
    step = max(step, min_step)
    return [index * step for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
