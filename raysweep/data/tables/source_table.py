"""A table as read from its source, before its cells are parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from raysweep.config.errors import SweepError, make_unknown_name_error
from raysweep.data.column_names import normalize_column_name
from raysweep.data.tables.cells import Cells
from raysweep.data.tables.column_threads import map_columns
from raysweep.report.formatting import format_list


@dataclass(frozen=True, kw_only=True)
class SourceTable:
    name: str
    headings: dict[str, str]
    """Maps each column key, the result of `normalize_column_name`, to the name in the source."""
    columns: dict[str, Cells]
    row_labels: np.ndarray
    """The line or row number of each row of a file, or the index labels of a DataFrame."""
    location_prefix: str
    delimiter: str = ","
    decimal: str | None = None
    """The decimal mark, if the caller specified one."""
    notes: list[str] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return len(self.row_labels)

    def get_key(self, column_name: str) -> str:
        """Return the key of `column_name`. Raise `SweepError` if there is no such column."""
        key = normalize_column_name(column_name)
        if key not in self.headings:
            raise make_unknown_name_error(f"column in {self.name}:", column_name, self.headings.values())
        return key

    def get_cells(self, column_name: str) -> Cells:
        return self.columns[self.get_key(column_name)]

    def get_locations(self, rows: np.ndarray | Sequence[int] | slice = slice(None)) -> pd.Series:
        """Return a name such as "homes.csv:2" for each selected row."""
        return self.location_prefix + pd.Series(pa.array(self.row_labels[rows]).cast(pa.large_string()), dtype="str")

    def format_locations(self, rows: np.ndarray | Sequence[int]) -> str:
        return format_list(self.get_locations(rows).tolist())

    def filter_rows(self, row_mask: np.ndarray) -> "SourceTable":
        if row_mask.all():
            return self
        columns = {key: Cells(pd.Series(cells.source.array[row_mask])) for key, cells in self.columns.items()}
        return replace(self, columns=columns, row_labels=self.row_labels[row_mask])

    def drop_column(self, key: str) -> "SourceTable":
        return replace(
            self,
            headings={other: heading for other, heading in self.headings.items() if other != key},
            columns={other: cells for other, cells in self.columns.items() if other != key},
        )

    @cached_property
    def inferred_decimal(self) -> str | None:
        """The decimal mark, if some cells parse as numbers only with it and none only with the other mark."""
        marks: set[str] = set()
        for cells in map_columns(Cells.fill_caches, self.columns.values()):
            marks = cells.find_required_marks(marks)
        return marks.pop() if len(marks) == 1 else None


def make_source_table(
    name: str, named_columns: Sequence[tuple[str, pd.Series]], row_labels: np.ndarray, location_prefix: str
) -> SourceTable:
    """Return a table of `named_columns`, which are pairs of a heading and a Series with the default index."""
    headings: dict[str, str] = {}
    columns = {}
    for heading, column in named_columns:
        key = normalize_column_name(heading)
        if key in headings:
            raise SweepError(f"{name} has two columns named {heading!r}, ignoring letter case. Rename one.")
        headings[key] = " ".join(heading.split())
        columns[key] = Cells(column)
    return SourceTable(
        name=name, headings=headings, columns=columns, row_labels=row_labels, location_prefix=location_prefix
    )


def convert_frame(frame: pd.DataFrame, name: str, *, use_index_labels: bool = False) -> SourceTable:
    """Convert `frame`, with its named index levels as columns. By default, rows are named "NAME:1" and so on."""
    row_labels = np.array(list(map(str, frame.index))) if use_index_labels else np.arange(1, len(frame) + 1)
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    named_columns = [(str(heading), column) for heading, column in frame.reset_index(drop=True).items()]
    return make_source_table(name, named_columns, row_labels, "" if use_index_labels else f"{name}:")
