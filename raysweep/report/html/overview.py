"""The first section of the report: the verdict, key statistics, best configuration and confirmation table."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raysweep.config.objective import Objective
from raysweep.report.confirmation import get_candidate_results
from raysweep.report.confirmation_table import build_confirmation_table, describe_reused_trials
from raysweep.report.formatting import (
    SELECTION_NOTE,
    format_count,
    format_duration,
    format_headline_uncertainty,
    format_winner,
)
from raysweep.report.table import DisplayTable
from raysweep.report.verdict import GainCategory, classify_gain, find_trivial_score
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import exclude_confirmation, rank_trials
from raysweep.storage.summary import TRIVIAL_BASELINES, RunSummary

BIAS_NOTE = f"{SELECTION_NOTE}, so optimistic"


@dataclass(frozen=True, kw_only=True)
class KeyStatistic:
    label: str
    value: str
    note: str


@dataclass(frozen=True, kw_only=True)
class OverviewSection:
    verdict: str
    category: GainCategory | Literal["unfinished", "all-failed"]
    """The CSS class of the verdict."""
    note: str | None = None
    statistics: Sequence[KeyStatistic] = ()
    best_heading: str | None = None
    best_config: dict[str, str] = field(default_factory=dict)
    confirmation_table: DisplayTable | None = None
    has_candidate_test_scores: bool = False
    reuse_note: str | None = None


def build_overview_section(run: StoredRun, summary: RunSummary | None, *, is_live: bool) -> OverviewSection:
    if summary is None:
        return _build_unfinished_section(run, is_live=is_live)
    best, winner, candidates = summary.best, summary.winning_candidate, summary.confirmation
    return OverviewSection(
        verdict=summary.verdict,
        category=classify_gain(summary.gain),
        note=summary.scaling_gain.sentence if summary.scaling_gain else None,
        statistics=[*_build_score_statistics(summary, run.objective), _build_time_statistic(run, summary.seconds)],
        best_heading=f"Winner: {format_winner(summary)}",
        best_config=_format_exact_config(best.config, None if run.is_one_shot else best.epochs),
        confirmation_table=build_confirmation_table(candidates, winner, run.objective) if candidates else None,
        has_candidate_test_scores=any(candidate.test for candidate in candidates),
        reuse_note=describe_reused_trials(candidates),
    )


def _build_unfinished_section(run: StoredRun, *, is_live: bool) -> OverviewSection:
    objective = run.objective
    ranking = rank_trials(exclude_confirmation(run.records), objective)
    time_statistic = _build_time_statistic(run, run.recorded_seconds)
    state = "in progress" if is_live else "unfinished"
    live_note = time.strftime("As of %Y-%m-%d %H:%M:%S %Z.") if is_live else None
    if not ranking:
        return OverviewSection(
            verdict=f"This run is {state}: no trial has reported a score yet.",
            category="unfinished",
            note=live_note,
            statistics=[time_statistic],
        )
    best = ranking[0]
    if best.has_error:
        trial_count = format_count(len(run.records), "trial")
        return OverviewSection(
            verdict=f"No valid score: {len(ranking):,} of {trial_count} diverged or failed.",
            category="all-failed",
            note=f"Trial {best.trial} {best.status}: {best.error}",
            statistics=[time_statistic],
        )
    score_statistic = KeyStatistic(
        label=f"Best validation {objective.metric} so far",
        value=objective.format_score(best.get_score(objective)),
        note=BIAS_NOTE,
    )
    epochs_suffix = "" if best.status == "completed" else f", after {format_count(best.epochs, 'epoch')}"
    candidates = [result.build_summary(objective) for result in get_candidate_results(run)]
    return OverviewSection(
        verdict=f"This run is {state}, so the gain from tuning is not yet known.",
        category="unfinished",
        note=live_note or "If the run was interrupted, rerun the command to resume.",
        statistics=[score_statistic, time_statistic],
        best_heading=f"Best so far: trial {best.trial}{epochs_suffix}",
        best_config=_format_exact_config(best.display_config, None if run.is_one_shot else best.max_epochs),
        confirmation_table=build_confirmation_table(candidates, None, objective) if candidates else None,
    )


def _build_score_statistics(summary: RunSummary, objective: Objective) -> list[KeyStatistic]:
    headline, winner, metric = summary.headline, summary.winning_candidate, objective.metric
    split, seed_count = headline.split, len(headline.scores)
    seeds_note = f"over {format_count(seed_count, 'new seed')}" if winner else "one seed, not confirmed"
    if winner and winner.reused_trial is not None:
        seeds_note = f"over {format_count(len(winner.trials), 'new seed')} and the search's"
    bias_suffix = "" if split == "test" else f"; {BIAS_NOTE}"
    statistics = [
        KeyStatistic(
            label=f"Mean {split} {metric}" if seed_count > 1 else f"{split.capitalize()} {metric}",
            value=objective.format_score(headline.mean),
            note=f"{format_headline_uncertainty(headline, objective)}; {seeds_note}{bias_suffix}",
        )
    ]
    if summary.best.averaged_trials and summary.best.test:
        value = objective.format_score(summary.best.test[metric])
        note = f"test {metric} of the weight average of {len(summary.best.averaged_trials)} seeds"
        statistics.append(KeyStatistic(label="Exported model", value=value, note=note))
    defaults = next((candidate for candidate in summary.confirmation if candidate.kind == "defaults"), None)
    if defaults and defaults is not winner and (scores := defaults.test if split == "test" else defaults.validation):
        value = objective.format_score(scores.mean)
        note = f"{split} {metric}, over {format_count(len(scores.scores), 'seed')}"
        statistics.append(KeyStatistic(label="With the defaults", value=value, note=note))
    if trivial_score := find_trivial_score(summary.baselines, split, metric):
        label, value = trivial_score[0].capitalize(), objective.format_score(trivial_score[1])
        statistics.append(KeyStatistic(label=label, value=value, note=f"{split} {metric}, with no model"))
    statistics += [
        KeyStatistic(
            label=name.capitalize(), value=objective.format_score(splits[split][metric]), note=f"{split} {metric}"
        )
        for name, splits in summary.baselines.items()
        if name not in TRIVIAL_BASELINES.values() and split in splits
    ]
    if split == "test":
        score = winner.validation.mean if winner and winner.validation else summary.best.validation[metric]
        value = objective.format_score(score)
        statistics.append(KeyStatistic(label=f"Validation {metric}", value=value, note=BIAS_NOTE))
    return statistics


def _build_time_statistic(run: StoredRun, seconds: float) -> KeyStatistic:
    search_count = len(exclude_confirmation(run.records))
    note = format_count(search_count, "trial")
    if confirmation_count := len(run.records) - search_count:
        note += f", plus {confirmation_count} for confirmation"
    return KeyStatistic(label="Time", value=format_duration(seconds), note=note)


def _format_exact_config(config: Mapping[str, Any], epochs: float | None) -> dict[str, str]:
    """Format the active values without rounding, so that a copy of them reproduces the trial."""
    texts = {name: str(value) for name, value in config.items() if value is not None}
    return texts if epochs is None else texts | {"epochs": f"{epochs:g}"}
