"""Selection and parsing of the feature columns, with a note for each column that is excluded."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.tables.column_threads import map_columns
from raysweep.data.tables.columns import Column, infer_column
from raysweep.data.tables.identifiers import is_identifier
from raysweep.data.tables.letter_case import resolve_letter_case
from raysweep.data.tables.source_table import SourceTable
from raysweep.report.formatting import format_count, format_list

MAX_FEATURES = 1000


def select_feature_columns(
    tables: Sequence[SourceTable], excluded_keys: set[str], categorical_keys: set[str], notes: list[str]
) -> list[Column]:
    """Return the feature columns sorted by key, so that the result is independent of the file's column order."""
    table = tables[0]
    keys = sorted(table.headings.keys() - excluded_keys)

    def infer_feature_column(key: str) -> Column | None:
        if key in categorical_keys:
            return Column(name=table.headings[key], kind="category")
        column = infer_column(table, key)
        return None if is_identifier([other for other in tables if key in other.headings], column) else column

    columns, identifier_names = [], []
    # A table that may be too wide is inferred lazily, so that the error doesn't wait for every column.
    inferred = map(infer_feature_column, keys) if len(keys) > MAX_FEATURES else map_columns(infer_feature_column, keys)
    for key, column in zip(keys, inferred, strict=True):
        if column is None:
            identifier_names.append(repr(table.headings[key]))
        elif column.kind == "category":
            columns.append(resolve_letter_case(tables, column, is_declared=key in categorical_keys, notes=notes))
        else:
            columns.append(column)
        if len(columns) > MAX_FEATURES:
            raise SweepError(f"{table.name} has {len(keys):,} features. Reduce them to {MAX_FEATURES:,} or fewer.")
    if identifier_names:
        notes.append(_describe_excluded_columns(identifier_names, "of IDs or free text"))
    known_keys = table.headings.keys() | excluded_keys
    if extra_names := {repr(name) for other in tables for key, name in other.headings.items() if key not in known_keys}:
        notes.append(_describe_excluded_columns(sorted(extra_names), f"that {table.name} lacks"))
    return columns


def parse_nonconstant_columns(
    tables: Sequence[SourceTable], columns: list[Column], train_rows: np.ndarray, notes: list[str]
) -> dict[Column, pd.Series]:
    """Return the values, concatenated over `tables`, of each column that varies in `train_rows`."""
    values_by_column, constant_names, missing_descriptions = {}, [], []
    error_hint = ", or list the column in --set categorical= or --set ignore="

    def parse_column(column: Column) -> pd.Series:
        return pd.concat([column.parse_values(table, error_hint) for table in tables], ignore_index=True)

    for column, values in zip(columns, map_columns(parse_column, columns), strict=True):
        if all(values.iloc[rows].nunique(dropna=False) < 2 for rows in (train_rows[:100], train_rows)):
            constant_names.append(repr(column.name))
            continue
        values_by_column[column] = values
        if missing_count := int((values == "" if column.kind == "category" else values.isna()).sum()):
            missing_descriptions.append(f"{missing_count:,} in {column.name!r}")
    if not values_by_column:
        raise SweepError(f"{tables[0].name} has no feature column. Add a column that varies and isn't an ID.")
    if constant_names:
        notes.append(_describe_excluded_columns(constant_names, "with only one value"))
    if missing_descriptions:
        notes.append(f"Kept the rows with empty cells: {format_list(missing_descriptions)}.")
    return values_by_column


def _describe_excluded_columns(names: list[str], reason: str) -> str:
    return f"Excluded {format_count(len(names), 'column')} {reason}: {format_list(names, 20)}."
