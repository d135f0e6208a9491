"""The configurations and seeds of the confirmation stage, and the rule that drops a finalist."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean, variance
from typing import Any

from raysweep.config.depth import DepthPolicy
from raysweep.config.experiment import Experiment
from raysweep.config.objective import Objective
from raysweep.config.size import SweepSize
from raysweep.config.space import SearchSpace, Values
from raysweep.report.confirmation import CandidateResult, select_winner
from raysweep.report.intervals import compute_negligible_gain
from raysweep.storage.metadata import Candidate, CandidateKind
from raysweep.storage.records import TrialRecord, exclude_confirmation, rank_completed

CONFIRMATION_SEED_OFFSET = 1000
UPPER_BOUND_STANDARD_ERRORS = 2.0
MEANINGFUL_STANDARD_ERRORS = 0.5
"""A smaller lead, in standard errors of a score over the validation examples, is unlikely to hold on other examples."""
MEANINGFUL_FRACTION_OF_NEGLIGIBLE_GAIN = 0.1


def list_confirmation_seeds(run_seed: int, count: int) -> list[int]:
    return [run_seed + CONFIRMATION_SEED_OFFSET + index for index in range(count)]


def is_stage_length(space: SearchSpace[Any], size: SweepSize, epochs: float) -> bool:
    """Return whether a trial has `epochs` because its whole stage has, and not because the search chose them."""
    refine_epochs = space.get_epochs(space.replace_epochs(space.base, size.refine_epochs), size.refine_epochs)
    return not space.is_length_searched or (size.refine_trials > 0 and epochs == refine_epochs)


def build_candidates(
    experiment: Experiment[Any],
    size: SweepSize,
    finalists: Sequence[Values],
    *,
    depth: Values,
    epochs: float,
    source_trials: Sequence[int] = (),
) -> list[Candidate]:
    """Return `finalists`, the defaults at their `depth` and `epochs` and, if different, the defaults as in the search.

    A searched length is part of tuning, so each candidate then keeps its own.
    """
    space, defaults = experiment.search_space, experiment.baseline_values

    def build_candidate(kind: CandidateKind, values: Values, source_trial: int | None = None) -> Candidate:
        values = space.replace_epochs(values, epochs) if is_stage_length(space, size, epochs) else values
        return Candidate(kind=kind, values=values, epochs=space.get_epochs(values, epochs), source_trial=source_trial)

    candidates = [build_candidate("finalist", values, trial) for values, trial in zip_longest(finalists, source_trials)]
    if defaults is None:
        return candidates
    scaled = build_candidate("defaults", defaults | depth)
    initial = Candidate(kind="initial_defaults", values=defaults, epochs=space.get_epochs(defaults, size.epochs))
    return [*candidates, scaled, *[initial] * ((scaled.values, scaled.epochs) != (initial.values, initial.epochs))]


def select_candidates(
    experiment: Experiment[Any], depth_policy: DepthPolicy, records: Sequence[TrialRecord], size: SweepSize
) -> list[Candidate]:
    """Return the candidates whose finalists are the best distinct configurations at the best depth and stage length."""
    ranking = rank_completed(exclude_confirmation(records), experiment.objective)

    def get_scale(record: TrialRecord) -> tuple[Values, float | None]:
        has_stage_length = is_stage_length(experiment.search_space, size, record.max_epochs)
        return depth_policy.get_depth(record.config), record.max_epochs if has_stage_length else None

    scale, epochs = get_scale(ranking[0]), ranking[0].max_epochs
    baselines = [
        candidate.values for candidate in build_candidates(experiment, size, [], depth=scale[0], epochs=epochs)
    ]
    best_by_config = {r.config_key: r for r in reversed(ranking) if get_scale(r) == scale and r.config not in baselines}
    finalists = rank_completed(best_by_config.values(), experiment.objective)[: size.finalists]
    configs, trials = [record.config for record in finalists], [record.trial for record in finalists]
    return build_candidates(experiment, size, configs, depth=scale[0], epochs=epochs, source_trials=trials)


def can_overtake_leader(
    result: CandidateResult, results: Sequence[CandidateResult], objective: Objective, validation_count: int | None
) -> bool:
    """Return whether further seeds could put `result` ahead of the best of `results` by a meaningful margin.

    Before its first seed, the upper bound of a finalist's score is that of the search, which selection has inflated.
    """
    leader = select_winner(results, objective)
    if leader is None or result.error_count != leader.error_count:
        return leader is None or result.error_count < leader.error_count
    leader_score = leader.compute_mean_metrics(objective)[objective.metric]
    if result.records:
        score = result.compute_mean_metrics(objective)[objective.metric]
        scale = 1 / len(result.records) + 1 / len(leader.records)
        margin = UPPER_BOUND_STANDARD_ERRORS * math.sqrt(scale * _estimate_seed_variance(results, objective))
    elif result.search_record:
        score, margin = result.search_record.get_score(objective), 0.0
    else:
        return True
    max_lead = objective.sign * (score - leader_score) + margin
    return max_lead > _compute_meaningful_lead(leader_score, objective, validation_count)


def _estimate_seed_variance(results: Sequence[CandidateResult], objective: Objective) -> float:
    """Return the variance of a validation score between seeds, pooled over the candidates."""
    samples = [[record.get_score(objective) for record in r.records] for r in results if len(r.records) > 1]
    return fmean(map(variance, samples), [len(sample) - 1 for sample in samples]) if samples else math.inf


def _compute_meaningful_lead(score: float, objective: Objective, validation_count: int | None) -> float:
    if objective.is_fraction and validation_count and 0 <= score <= 1:
        return MEANINGFUL_STANDARD_ERRORS * math.sqrt(score * (1 - score) / validation_count)
    return MEANINGFUL_FRACTION_OF_NEGLIGIBLE_GAIN * compute_negligible_gain(score, objective)
