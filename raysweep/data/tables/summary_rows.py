"""Detection of the totals and averages that spreadsheets append to a table."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from raysweep.data.tables.cells import normalize_text
from raysweep.data.tables.columns import infer_column
from raysweep.data.tables.source_table import SourceTable

MAX_SUMMARY_ROWS = 6

_TOTAL_LABELS = frozenset({"total", "totals", "grand total", "sum", "summe", "gesamt"})
_SUMMARY_LABELS = _TOTAL_LABELS | {"average", "avg", "mean", "median", "min", "max", "mittelwert", "durchschnitt"}


class LabeledRow(NamedTuple):
    row: int
    key: str
    """The column of the label."""
    label: str


def find_labeled_rows(table: SourceTable) -> list[LabeledRow]:
    """Return the last rows whose first non-empty cell is a label such as "Total" that is unique in its column."""
    labeled_rows: list[LabeledRow] = []
    for row in range(table.row_count - 1, max(table.row_count - 1 - MAX_SUMMARY_ROWS, 0), -1):
        row_text = ((key, str(cells.source.iloc[row]).strip()) for key, cells in table.columns.items())
        key, text = next(((key, text) for key, text in row_text if text), ("", ""))
        label = normalize_text(pd.Series([text], dtype="str"))[0]
        if label.rstrip(":") not in _SUMMARY_LABELS:
            break
        if table.columns[key].count_rows(table.columns[key].distinct_text == label) > 1:
            break
        labeled_rows.insert(0, LabeledRow(row, key, label.rstrip(":")))
    return labeled_rows


def drop_summary_rows(table: SourceTable, target_key: str, notes: list[str]) -> SourceTable:
    """Return `table` without its trailing totals and averages. A label alone isn't evidence: it can be a category."""
    labeled_rows = find_labeled_rows(table)
    if not labeled_rows:
        return table
    row_numbers = np.arange(table.row_count)
    data_table = table.filter_rows(row_numbers < labeled_rows[0].row)
    summary_rows = [row.row for row in labeled_rows if _is_summary_row(table, data_table, row, target_key)]
    if summary_rows:
        notes.append(f"Dropped the summary of the preceding rows in {table.format_locations(summary_rows)}.")
    return table.filter_rows(~np.isin(row_numbers, summary_rows))


def _is_summary_row(table: SourceTable, data_table: SourceTable, labeled_row: LabeledRow, target_key: str) -> bool:
    if infer_column(data_table, labeled_row.key).kind != "category":
        return True
    if target_key in table.headings and (target_column := infer_column(data_table, target_key)).kind == "number":
        target = target_column.parse_values(table)[labeled_row.row]
        if labeled_row.label in _TOTAL_LABELS and abs(target) > 2 * target_column.parse_values(data_table).abs().max():
            return True
    row_table = table.filter_rows(np.arange(table.row_count) == labeled_row.row)
    for key in sorted(table.headings.keys() - {labeled_row.key}, key=lambda key: key != target_key):
        if row_table.columns[key].distinct_text[0] in ("", "nan", "-"):
            continue
        column = infer_column(data_table, key)
        if column.kind != "number":
            return False
        values = column.parse_values(table)
        if not _is_aggregate(values[labeled_row.row], values[: data_table.row_count], labeled_row.label):
            return False
    return True


def _is_aggregate(value: float, values: pd.Series, label: str) -> bool:
    """Return whether `value` is the statistic that `label` names, rounded to the digits that `value` has."""
    statistics = [label] if label in ("median", "min", "max") else ["sum", "mean"]
    digit_count = len(np.format_float_positional(value).partition(".")[2])
    return any(
        math.isclose(value, values.agg(name), rel_tol=1e-3, abs_tol=0.5 * 10**-digit_count) for name in statistics
    )


def has_trailing_sum(values: pd.Series) -> bool:
    """Return whether the last value is the sum of the others, as in a total row with no label."""
    if not pd.api.types.is_numeric_dtype(values):  # Classes are text, even if they are numbers.
        if not len(values) or not str(values.iloc[-1]).isdecimal():
            return False
        values = pd.to_numeric(values, errors="coerce")
    preceding_values = values.iloc[:-1]
    if len(preceding_values) < 5 or abs(values.iloc[-1]) <= 2 * preceding_values.abs().max():
        return False
    return math.isclose(values.iloc[-1], preceding_values.sum(), rel_tol=1e-3)  # The cells may be rounded.
