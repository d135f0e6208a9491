"""The column to predict, or several one-hot columns: their problem type, and the label of each row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.data.column_names import normalize_column_name
from raysweep.data.integer_text import normalize_integer_categories
from raysweep.data.tables.cells import has_value
from raysweep.data.tables.columns import Column, infer_column
from raysweep.data.tables.letter_case import resolve_letter_case
from raysweep.data.tables.source_table import SourceTable
from raysweep.report.formatting import format_count, format_list
from raysweep.targets.encoding import convert_indicators, encode_targets

_CLASSES_HINT = ", or pass --set problem_type=classification or multilabel"
_INDICATOR_VALUES = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "x"], 1.0),
    **dict.fromkeys(["0", "false", "f", "no", "n"], 0.0),
}
_ARRAY_ITEM = r"""'[^']*'|"[^"]*"|-?\d+"""
_ARRAY_PATTERN = re.compile(rf"\[\s*(?:{_ARRAY_ITEM})(?:\s+(?:{_ARRAY_ITEM}))+\]")
"""A NumPy array as text, which is how a list in a Parquet file is read."""


@dataclass(frozen=True, kw_only=True)
class TargetColumns:
    columns: list[Column]
    """One column, or the one-hot columns. Its kind is what its cells look like, whatever the problem type."""
    problem_type: ProblemType

    @property
    def name(self) -> str:
        return ",".join(column.name for column in self.columns)

    @property
    def keys(self) -> set[str]:
        return {normalize_column_name(column.name) for column in self.columns}

    @property
    def class_order(self) -> list[str]:
        return [column.name for column in self.columns] if len(self.columns) > 1 else []

    def read_labels(self, table: SourceTable) -> pd.Series:
        """Return a number, a text or a tuple of names per row, or a null if the row has no label."""
        if len(self.columns) > 1:
            return _read_one_hot_labels(table, self.columns)
        (column,) = self.columns
        if self.problem_type == "regression":
            return column.parse_values(table)
        cells = table.get_cells(column.name)
        # `join_labels` merges the spellings of a class, but it can't within a list.
        text = cells.distinct_cased_text if self.problem_type == "multilabel" else cells.distinct_source_text
        labels = normalize_integer_categories(text.str.strip())
        if labels.str.startswith("[").any():
            labels = labels.map(_insert_array_commas)
        has_label = has_value(cells.distinct_text) if column.kind == "number" else labels != ""
        if self.problem_type == "multilabel" and cells.count_rows(has_label):
            return cells.expand(labels.where(has_label, ""))  # The row has none of the labels.
        return cells.expand(labels.where(has_label))


def list_target_names(target: str) -> list[str]:
    """Return the column names that the setting `target` can denote: itself, or its comma-separated parts."""
    return list(dict.fromkeys([target, *filter(None, map(str.strip, target.split(",")))]))


def find_target_columns(
    train_tables: Sequence[SourceTable], target: str, problem_type: ProblemType | None, notes: list[str]
) -> TargetColumns:
    """Resolve the setting `target`. If `problem_type` is None, infer it and append the reason to `notes`."""
    table = train_tables[0]
    if normalize_column_name(target) == "target" and "target" not in table.headings:
        names = format_list(list(table.headings.values()), limit=20)
        raise SweepError(f"Specify the column to predict with --set target=COLUMN. {table.name} has: {names}.")
    is_one_column = normalize_column_name(target) in table.headings
    names_to_find = [target] if is_one_column else list_target_names(target)[1:] or [target]
    columns = [infer_column(table, key) for key in dict.fromkeys(map(table.get_key, names_to_find))]
    column, has_numbers = columns[0], len(columns) == 1 and columns[0].kind == "number"
    if len(columns) > 1 and problem_type == "regression":
        raise SweepError(
            f"target={target!r} names several columns, but problem_type=regression predicts one. For one-hot columns, "
            "use `raysweep run table`, or pass --set problem_type=multilabel."
        )
    if not has_numbers and (problem_type == "regression" or (column.kind == "date" and problem_type is None)):
        raise SweepError(
            f"The target, {column.name!r}, contains {'dates' if column.kind == 'date' else 'text'} in {table.name}, "
            "but regression predicts numbers. Select another column with --set target=COLUMN, or pass "
            "--set problem_type=classification."
        )
    if problem_type is not None:
        return TargetColumns(columns=columns, problem_type=problem_type)

    text_columns = TargetColumns(columns=columns, problem_type="classification")
    labels = pd.concat(
        column.parse_values(table, _CLASSES_HINT) if has_numbers else text_columns.read_labels(table)
        for table in train_tables
    ).dropna()
    if labels.empty:  # The caller reports this.
        return text_columns
    inferred = encode_targets(labels.tolist(), range(len(labels)), problem_type=None)
    notes += inferred.notes
    return replace(text_columns, problem_type=inferred.spec.problem_type)


def join_labels(target: TargetColumns, tables: Sequence[SourceTable], is_declared: bool, notes: list[str]) -> pd.Series:
    """Return the labels of `tables`, whose rows all have one. Each class has its most frequent spelling.

    `is_declared` is true if the target is in `categorical=`, which makes it case-sensitive.
    """
    labels = pd.concat(map(target.read_labels, tables), ignore_index=True)
    if target.problem_type == "regression" or len(target.columns) > 1:
        return labels
    if target.problem_type == "multilabel":
        if empty_count := int((labels == "").sum()):
            notes.append(f"Kept {format_count(empty_count, 'row')} with an empty {target.name!r}, as having no label.")
        return labels
    column = resolve_letter_case(
        tables, Column(name=target.name, kind="category"), is_declared=is_declared, notes=notes
    )
    keys = pd.concat(map(column.parse_values, tables), ignore_index=True)
    spellings = pd.DataFrame({"key": keys, "label": labels}).groupby(["key", "label"]).size()
    names = spellings.sort_values(ascending=False, kind="stable").reset_index().drop_duplicates("key")
    if markers := names["label"][~has_value(names["key"].str.lower())].tolist():
        notes.append(
            f"Read {format_list(list(map(repr, markers)))} in {target.name!r} as a class. If it means that the label "
            "is unknown, clear those cells."
        )
    return keys.map(names.set_index("key")["label"])


def _insert_array_commas(text: str) -> str:
    return f"[{', '.join(re.findall(_ARRAY_ITEM, text))}]" if _ARRAY_PATTERN.fullmatch(text) else text


def _read_one_hot_labels(table: SourceTable, columns: list[Column]) -> pd.Series:
    indicators = np.column_stack([_read_indicators(table, column) for column in columns])
    is_empty = np.isnan(indicators)
    if (indicators == 1).any() and not (indicators == 0).any():  # Only the labels that are present are marked.
        is_empty[:] = False
    labels = convert_indicators(indicators == 1, [column.name for column in columns])
    return pd.Series(labels, dtype=object).mask(is_empty.any(axis=1))


def _read_indicators(table: SourceTable, column: Column) -> pd.Series:
    """Return 0, 1 or NaN per row."""
    cells = table.get_cells(column.name)
    values = normalize_integer_categories(cells.distinct_text).map(_INDICATOR_VALUES).astype("float64")
    column.reject_cells(
        table,
        values.isna() & has_value(cells.distinct_text),
        "isn't 0, 1, true, false, yes or no. Several target columns must each mark one label",
    )
    return cells.expand(values)
