"""Formatting of numbers and lists, shared by messages, the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from raysweep.config.objective import Objective
from raysweep.storage.summary import BestTrial, Headline, RunSummary, ScoreSummary

SELECTION_NOTE = "used for selection"
VALIDATION_LABEL = f"validation ({SELECTION_NOTE})"


def escape_surrogates(text: str) -> str:
    """Return `text` as encodable in UTF-8. Python represents each undecodable byte of a file name as a surrogate."""
    return text.encode(errors="backslashreplace").decode()


def format_value(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def format_assignments(config: Mapping[str, Any], operator: str = "=") -> list[str]:
    """Return "name=value" for each value of `config` that is not None."""
    return [f"{name}{operator}{format_value(value)}" for name, value in config.items() if value is not None]


def format_split_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in sizes.items())


def format_score_summary(scores: ScoreSummary | None, objective: Objective) -> str:
    if scores is None:
        return ""
    mean, spread = objective.format_score(scores.mean), scores.spread
    if spread is None:
        return mean
    return f"{mean} ± {100 * spread:.2f}" if mean.endswith("%") else f"{mean} ± {spread:.3g}"


def format_headline_uncertainty(headline: Headline, objective: Objective) -> str:
    """Return the headline's interval or, without one, the range of its seeds' scores and what that range omits."""
    if headline.low is not None and headline.high is not None and headline.example_count:
        low, high = map(objective.format_score, (headline.low, headline.high))
        return f"95% interval {low} to {high} on {format_count(headline.example_count, 'example')}"
    low, high = (objective.format_score(select(headline.scores)) for select in (min, max))
    return ("" if low == high else f"seeds from {low} to {high}; ") + "sampling error unknown"


def format_exported_model(best: BestTrial) -> str:
    if not best.averaged_trials:
        return f"trial {best.trial}"
    *trials, last_trial = sorted(best.averaged_trials)
    return f"weight average of trials {', '.join(map(str, trials))} and {last_trial}"


def format_winner(summary: RunSummary) -> str:
    """Name the winner as the confirmation table does, followed by the exported model."""
    exported, winner = format_exported_model(summary.best), summary.winning_candidate
    if summary.best.is_probe:
        return f"the linear probe, {exported}"
    if winner and summary.best.averaged_trials:
        return f"{winner.name}, exported as the {exported}"
    return f"{winner.name}, retrained on a new seed as {exported}" if winner else exported


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min" if seconds < 600 else f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by `noun` in the matching grammatical number."""
    number = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def format_list(items: Sequence[str], limit: int = 5) -> str:
    """Return the first `limit` items, comma-separated, and the count of the remaining ones."""
    remainder = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + remainder
