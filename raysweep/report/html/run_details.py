"""The last section of the report: the command, search space and settings that reproduce the run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysweep.report.formatting import format_duration, format_split_sizes, format_value
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable
from raysweep.storage.reader import StoredRun


@dataclass(frozen=True, kw_only=True)
class RunDetailsSection:
    data_description: str
    notes: list[str]
    command: str
    space_table: DisplayTable
    properties: dict[str, str]


def build_run_details_section(run: StoredRun) -> RunDetailsSection:
    metadata, experiment, data = run.metadata, run.metadata.experiment, run.metadata.data
    space_rows = [
        DisplayRow(
            [DisplayCell(name), DisplayCell(str(domain)), DisplayCell(format_value(experiment.defaults.get(name)))]
        )
        for name, domain in experiment.space.items()
    ]
    properties = {
        "Task": ", ".join([experiment.task_type, *_format_exact_values(experiment.task_settings)]),
        "Data": experiment.data,
        "Fixed": ", ".join(_format_exact_values(experiment.fixed)),
        "Objective": f"{'highest' if experiment.mode == 'max' else 'lowest'} validation {experiment.metric}",
        "Searcher": experiment.searcher,
        "Budget": experiment.budget_seconds and format_duration(experiment.budget_seconds),
        "Seed": str(metadata.seed),
        "Versions": ", ".join(_format_exact_values(metadata.versions)),
    }
    sizes = f"{format_split_sizes(data.sizes)} examples" if data.sizes else ""
    return RunDetailsSection(
        data_description=sizes + (f" in {len(data.classes):,} classes" if data.classes else ""),
        notes=[*metadata.progress.notes, *data.notes],
        command=metadata.command,
        space_table=DisplayTable(["hyperparameter", "domain", "default"], space_rows),
        properties={name: value for name, value in properties.items() if value},
    )


def _format_exact_values(values: Mapping[str, Any]) -> list[str]:
    """Return "name value", without rounding, for each value that is not None."""
    return [f"{name} {value}" for name, value in values.items() if value is not None]
