"""Hyperparameter importance, computed at a rung that the pruned trials also reached."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.inspection import permutation_importance

from raysweep.config.domains import Choice, Domain, Range
from raysweep.config.objective import Objective
from raysweep.report.trials import is_finite_number, is_hyperparameter_active
from raysweep.storage.records import TrialRecord

MIN_IMPORTANCE_TRIALS = 6
MIN_RELIABLE_TRIALS = 12
MIN_RELIABLE_TRIALS_PER_HYPERPARAMETER = 5
MIN_RELIABLE_R_SQUARED = 0.2
SIGNIFICANCE_LEVEL = 0.1
TREE_COUNT = 60


@dataclass(frozen=True, kw_only=True)
class RungSample:
    """The trials of one group, with their metrics at the last rung that every pruned or paused trial reached."""

    fraction: float
    """The rung, as a fraction of `max_epochs`."""
    records: list[TrialRecord]
    metrics: list[dict[str, float] | None]
    """Each record's metrics at that rung. None if the trial diverged or failed."""

    def compute_ranks(self, objective: Objective) -> np.ndarray:
        """Return ranks, higher for better and lowest for an error. Unlike scores, ranks are robust to outliers."""
        keys = [objective.get_sort_key(metrics) if metrics else (math.inf, math.inf) for metrics in self.metrics]
        index_by_key = {key: index for index, key in enumerate(sorted(set(keys), reverse=True))}
        return np.asarray(stats.rankdata([index_by_key[key] for key in keys]))


@dataclass(frozen=True, kw_only=True)
class HyperparameterEffect:
    name: str
    importance: float
    """A fraction of the total importance of all hyperparameters."""
    correlation: float | None
    """The Spearman correlation, positive if larger values score better. None for a categorical domain."""
    is_significant: bool
    """Whether the correlation's p-value is below `SIGNIFICANCE_LEVEL`."""
    best_value: Any
    """The value with the best mean rank."""


@dataclass(frozen=True, kw_only=True)
class ImportanceResult:
    effects: list[HyperparameterEffect]
    """Sorted by descending importance."""
    r_squared: float
    """The random forest's out-of-bag R²."""
    warning: str | None
    """The reason why the order of `effects` is unreliable, if there is one."""


def build_rung_sample(records: Sequence[TrialRecord], objective: Objective, rungs: Sequence[float]) -> RungSample:
    stopped = [record for record in records if record.status in ("pruned", "paused")]
    fraction = max((rung for rung in rungs if all(record.has_reached(rung) for record in stopped)), default=rungs[0])
    # An early-stopped trial is completed although it has not reached every rung.
    included = [
        record
        for record in records
        if record.has_error or (record.history and (record.status == "completed" or record.has_reached(fraction)))
    ]
    metrics = [None if record.has_error else record.get_best_metrics(objective, fraction) for record in included]
    return RungSample(fraction=fraction, records=included, metrics=metrics)


def compute_importance(
    sample: RungSample, space: Mapping[str, Domain], objective: Objective
) -> ImportanceResult | None:
    """Return the permutation importance in a random forest that predicts each trial's rank.

    Return None if `sample` has too few trials, or if its ranks or all of its hyperparameters are constant.
    """
    ranks = sample.compute_ranks(objective)
    columns = {name: _encode_column(sample.records, name, domain) for name, domain in space.items()}
    columns = {name: column for name, column in columns.items() if len(set(column[np.isfinite(column)])) > 1}
    if len(ranks) < MIN_IMPORTANCE_TRIALS or not columns or np.ptp(ranks) == 0:
        return None
    generator = np.random.default_rng(0)
    # Impute inactive values at random: a sentinel would absorb the importance of the hyperparameter in the condition.
    features = np.column_stack(
        [
            np.where(np.isnan(column), generator.choice(column[np.isfinite(column)], len(column)), column)
            for column in columns.values()
        ]
    )
    features = stats.rankdata(features, axis=0)  # scikit-learn's trees treat values within 1e-7 as equal.
    forest = RandomForestRegressor(TREE_COUNT, min_samples_leaf=2, max_leaf_nodes=64, oob_score=True, random_state=0)
    forest.fit(features, ranks)
    importances = permutation_importance(forest, features, ranks, n_repeats=4, random_state=0).importances_mean.clip(0)
    effects = [
        _compute_effect(name, float(importance), column, ranks, sample.records, space[name])
        for (name, column), importance in zip(columns.items(), importances / (importances.sum() or 1), strict=True)
    ]
    return ImportanceResult(
        effects=sorted(effects, key=lambda effect: -effect.importance),
        r_squared=float(forest.oob_score_),
        warning=_get_reliability_warning(len(ranks), len(columns), forest.oob_score_),
    )


def is_ordered(domain: Domain) -> bool:
    return isinstance(domain, Range) or domain.ordered or all(map(is_finite_number, domain.values))


def _encode_column(records: Sequence[TrialRecord], name: str, domain: Domain) -> np.ndarray:
    """Return each trial's value of `name` as a number. It is NaN if the value is inactive or cannot be encoded."""
    choices = list(domain.values if isinstance(domain, Choice) else ())

    def encode_value(record: TrialRecord) -> float:
        if not is_hyperparameter_active(record, name):
            return math.nan
        value: Any = record.config.get(name)
        if all(map(is_finite_number, choices)):
            return value if is_finite_number(value) else math.nan
        return choices.index(value) if value in choices else math.nan

    return np.array([encode_value(record) for record in records], dtype=float)


def _compute_effect(
    name: str,
    importance: float,
    column: np.ndarray,
    ranks: np.ndarray,
    records: Sequence[TrialRecord],
    domain: Domain,
) -> HyperparameterEffect:
    is_active = np.isfinite(column)
    best_code = max(np.unique(column[is_active]), key=lambda code: ranks[column == code].mean())
    correlation, p_value = None, 1.0
    if is_ordered(domain):
        has_variance = np.ptp(ranks[is_active]) > 0
        correlation, p_value = stats.spearmanr(column[is_active], ranks[is_active]) if has_variance else (0.0, 1.0)
    return HyperparameterEffect(
        name=name,
        importance=importance,
        correlation=None if correlation is None else float(correlation),
        is_significant=bool(p_value < SIGNIFICANCE_LEVEL),
        best_value=records[int(np.argmax(column == best_code))].config[name],
    )


def _get_reliability_warning(trial_count: int, hyperparameter_count: int, r_squared: float) -> str | None:
    required_count = max(MIN_RELIABLE_TRIALS, MIN_RELIABLE_TRIALS_PER_HYPERPARAMETER * hyperparameter_count)
    if trial_count < required_count:
        return f"{trial_count} trials are too few for a reliable estimate: this space requires about {required_count}."
    if r_squared < MIN_RELIABLE_R_SQUARED:
        return "The hyperparameters explain little of the variance between trials, so this order may be noise."
    return None
