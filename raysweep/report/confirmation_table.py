"""The table of confirmation results, for the terminal and the HTML report."""

from collections.abc import Sequence

from raysweep.config.objective import Objective
from raysweep.report.formatting import VALIDATION_LABEL, format_assignments, format_score_summary
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable
from raysweep.report.trials import list_varying_names
from raysweep.storage.summary import CandidateSummary


def build_confirmation_table(
    candidates: Sequence[CandidateSummary],
    winner: CandidateSummary | None,
    objective: Objective,
    *,
    is_compact: bool = False,
) -> DisplayTable:
    """Return a row per candidate. `is_compact` omits the configuration and seed count, to fit in 80 characters."""
    configs = [(candidate.config or {}) | {"epochs": candidate.epochs} for candidate in candidates]
    completed_configs = [config for config, candidate in zip(configs, candidates, strict=True) if candidate.config]
    names = list_varying_names(completed_configs)
    rows = []
    for candidate, config in zip(candidates, configs, strict=True):
        is_winner, seed_count = candidate is winner, len(candidate.trials)
        error_suffix = f" ({candidate.broken} diverged or failed)" if candidate.broken else ""
        label = f"{candidate.name} (winner)" if is_winner else candidate.name
        if is_compact:
            cells = [DisplayCell(label + error_suffix)]
        else:
            assignments = ", ".join(format_assignments({name: config.get(name) for name in names}, " "))
            cells = [
                DisplayCell(label),
                DisplayCell(assignments),
                DisplayCell(f"{seed_count}{error_suffix}", seed_count),
            ]
        cells += [
            _build_search_cell(candidate, objective),
            *(
                DisplayCell(format_score_summary(scores, objective), scores.mean if scores else None)
                for scores in (candidate.validation, candidate.test)
            ),
            DisplayCell.from_seconds(candidate.seconds),
        ]
        rows.append(DisplayRow(cells, "winner" if is_winner else ""))
    columns = ["candidate"] if is_compact else ["candidate", "configuration", "seeds"]
    return DisplayTable([*columns, "search", VALIDATION_LABEL, "test", "time per run"], rows).drop_empty_columns()


def describe_reused_trials(candidates: Sequence[CandidateSummary]) -> str | None:
    """Return a sentence if a mean test score includes a trial from before the confirmation."""
    trials = [f"trial {c.reused_trial}" for c in candidates if c.test and c.reused_trial is not None]
    return f"The test scores also include {' and '.join(trials)} of the search." if trials else None


def _build_search_cell(candidate: CandidateSummary, objective: Objective) -> DisplayCell:
    cell = DisplayCell.from_score(candidate.search, objective)
    if candidate.search is None or candidate.search_status == "completed":
        return cell
    return DisplayCell(f"{cell.text} ({candidate.search_status})", cell.number)
