"""A table of formatted values, which the terminal and the HTML report render."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raysweep.config.objective import Objective
from raysweep.report.formatting import format_duration, format_value
from raysweep.report.trials import is_finite_number


@dataclass(frozen=True)
class DisplayCell:
    text: str
    number: float | None = None
    """The sort key. If None, the cell sorts by `text`."""

    @staticmethod
    def from_value(value: Any) -> "DisplayCell":
        return DisplayCell(format_value(value), value if is_finite_number(value) else None)

    @staticmethod
    def from_seconds(seconds: float | None) -> "DisplayCell":
        return DisplayCell("" if seconds is None else format_duration(seconds), seconds)

    @staticmethod
    def from_score(score: float | None, objective: Objective) -> "DisplayCell":
        return DisplayCell("" if score is None else objective.format_score(score), score)


@dataclass(frozen=True)
class DisplayRow:
    cells: Sequence[DisplayCell]
    css_class: str = ""


@dataclass(frozen=True)
class DisplayTable:
    columns: Sequence[str]
    rows: Sequence[DisplayRow]

    @property
    def numeric_column_mask(self) -> list[bool]:
        """For each column, whether any of its cells has a number."""
        return [any(row.cells[index].number is not None for row in self.rows) for index in range(len(self.columns))]

    def transpose(self) -> "DisplayTable":
        """Return a table whose headers are this one's first column."""
        rows = [
            DisplayRow([DisplayCell(column), *(row.cells[index] for row in self.rows)])
            for index, column in enumerate(self.columns)
        ]
        return DisplayTable([cell.text for cell in rows[0].cells], rows[1:])

    def drop_empty_columns(self) -> "DisplayTable":
        indices = [index for index in range(len(self.columns)) if any(row.cells[index].text for row in self.rows)]
        rows = [DisplayRow([row.cells[index] for index in indices], row.css_class) for row in self.rows]
        return DisplayTable([self.columns[index] for index in indices], rows)


def build_metric_cells(metrics: Mapping[str, float], names: Iterable[str]) -> list[DisplayCell]:
    """Return a cell for each of `names`, empty if `metrics` lacks it."""
    # The mode has no effect on formatting.
    return [DisplayCell.from_score(metrics.get(name), Objective(metric=name, mode="max")) for name in names]
