"""The text and the table that describe the select step."""

from collections.abc import Mapping

from raysweep.config.objective import Objective
from raysweep.report.formatting import format_duration
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable
from raysweep.storage.model_selection import ModelEntry, ModelSelection, Rung

SPLIT_ADJECTIVES = {"train": "training"}


def describe_rung(rung: Rung, objective: Objective) -> str:
    scores = [f"{score.name} {objective.format_score(score.metrics[objective.metric])}" for score in rung.scores]
    return f"Cross-validated {objective.metric} on {rung.example_count:,} examples: {', '.join(scores)}."


def describe_skipped_model(entry: ModelEntry) -> str:
    return f"Skipped {entry.name}. {entry.skip_reason}"


def describe_samples(counts: Mapping[str, int], sizes: Mapping[str, int]) -> str:
    """Return text such as "1,200 of 4,838 training, 240 of 955 validation and all 952 test examples"."""
    *parts, last = (
        f"{'all' if counts[split] == size else f'{counts[split]:,} of'} {size:,} {SPLIT_ADJECTIVES.get(split, split)}"
        for split, size in sizes.items()
    )
    return f"{', '.join(parts)} and {last} examples"


def describe_untuned_probe(selection: ModelSelection, sizes: Mapping[str, int]) -> str:
    """Return the verdict of a run whose budget allowed no trial."""
    remedy = "to tune it" if selection.example_counts == sizes else "to use more examples and then tune"
    return (
        f"The budget allowed no tuning. The model is a linear probe on {selection.winner}, and the run used "
        f"{describe_samples(selection.example_counts, sizes)}. Raise --budget {remedy}: no feature is recomputed."
    )


def describe_probe_gain(selection: ModelSelection, objective: Objective) -> str | None:
    """Compare the winner with the reference model or else the preferred one, on the largest rung that has both."""
    for other in (selection.reference, *(score.name for rung in selection.rungs[-1:] for score in rung.scores)):
        for rung in reversed(selection.rungs):
            scores = {score.name: objective.format_score(score.metrics[objective.metric]) for score in rung.scores}
            if other != selection.winner and other in scores and selection.winner in scores:
                return (
                    f"The backbone {selection.winner} had {objective.metric} {scores[selection.winner]} against "
                    f"{scores[other]} for {other}, as linear probes on the {rung.example_count:,} training examples "
                    "of the selection."
                )
    return None


def build_models_table(selection: ModelSelection, objective: Objective) -> DisplayTable:
    rows = []
    for entry in selection.models:
        scores = [next((score for score in rung.scores if score.name == entry.name), None) for rung in selection.rungs]
        last_score, count, seconds = scores[-1] if scores else None, entry.parameter_count, entry.latency_seconds
        is_winner = entry.name == selection.winner
        cells = [
            DisplayCell(f"{entry.name} (selected)" if is_winner else entry.name),
            DisplayCell(f"{count / 1e6:.3g} M" if count else "", count),
            DisplayCell(_format_latency(seconds) if seconds else "", seconds),
            DisplayCell(entry.license or ""),
            *(
                DisplayCell.from_score(score.metrics[objective.metric] if score else None, objective)
                for score in scores
            ),
            DisplayCell.from_value(last_score.squared_error if last_score else None),
            DisplayCell(entry.skip_reason or ""),
        ]
        rows.append(DisplayRow(cells, "winner" if is_winner else ""))
    rung_columns = [f"{rung.example_count:,} examples" for rung in selection.rungs]
    columns = ["backbone", "parameters", "latency", "license", *rung_columns, "squared error", "skipped"]
    return DisplayTable(columns, rows).drop_empty_columns()


def _format_latency(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else format_duration(seconds)
