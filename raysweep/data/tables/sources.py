"""Resolution of a `--data` value to tables, each assigned to a split by its path or by a split column."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.split_names import SPLITS, find_split_column
from raysweep.data.tables.directory import find_split_files
from raysweep.data.tables.reader import read_table
from raysweep.data.tables.source_table import SourceTable, convert_frame
from raysweep.data.tables.summary_rows import drop_summary_rows

DIABETES_SOURCE = "sklearn:diabetes"

SplitTables = list[tuple[str, SourceTable]]
"""Pairs of a split name and a table, in the order of `SPLITS`."""


def read_split_tables(
    source: str, target_names: list[str], decimal: str | None, declared_keys: set[str], notes: list[str]
) -> SplitTables:
    """Read the tables of `source`, and append to `notes`.

    `target_names` helps to detect headers. The columns of `declared_keys` are never split columns.
    """
    target_key = normalize_column_name(target_names[0])
    split_tables = []
    for split, table in _read_source(source, target_names, decimal, notes):
        notes += table.notes
        split_tables.append((split, drop_summary_rows(table, target_key, notes)))
    return _partition_by_split_column(split_tables, {*map(normalize_column_name, target_names), *declared_keys}, notes)


def _read_source(source: str, target_names: list[str], decimal: str | None, notes: list[str]) -> SplitTables:
    if source == DIABETES_SOURCE:
        from sklearn.datasets import load_diabetes  # Deferred: the import takes about a second.

        return [("train", convert_frame(load_diabetes(as_frame=True, scaled=False).frame, source))]
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise SweepError(
            f"No such directory or file: {source}. Set --data to a CSV, .xlsx or Parquet file, or {DIABETES_SOURCE}."
        )
    if not path.is_dir():
        return [("train", read_table(source, target_names, decimal))]
    return [(split, read_table(str(file), target_names, decimal)) for split, file in find_split_files(source, notes)]


def _partition_by_split_column(split_tables: SplitTables, excluded_keys: set[str], notes: list[str]) -> SplitTables:
    """Partition the rows of the training tables by their split column, if they have one."""
    tables = [table for split, table in split_tables if split == "train"]
    keys = [key for key in tables[0].headings if key not in excluded_keys and all(key in t.headings for t in tables)]
    columns = {tables[0].headings[key]: pd.concat([table.columns[key].source for table in tables]) for key in keys}
    opt_out = "To use a column as a feature instead, list it in --set categorical=."
    try:
        split_column = find_split_column(columns, opt_out)
    except SweepError:
        # Formatting every row's location is slow, so it is done only for the error message.
        locations = pd.concat([table.get_locations() for table in tables])
        split_column = find_split_column({name: cells.set_axis(locations) for name, cells in columns.items()}, opt_out)
    if split_column is None:
        return split_tables
    if "train" not in split_column.splits:
        raise SweepError(f"The column {split_column.names[0]!r} of {tables[0].name} has no row for train.")
    notes.append(split_column.note)

    split_keys = list(map(normalize_column_name, split_column.names))
    row_splits = np.split(split_column.splits, np.cumsum([table.row_count for table in tables[:-1]], dtype=int))
    partitions = [(split, table) for split, table in split_tables if split != "train"]
    for table, splits in zip(tables, row_splits, strict=True):
        table = replace(table, decimal=table.decimal or table.inferred_decimal)  # A subset may not determine it.
        table = reduce(SourceTable.drop_column, split_keys, table)
        partitions += [(split, table.filter_rows(splits == split)) for split in SPLITS if split in splits]
    return sorted(partitions, key=lambda partition: SPLITS.index(partition[0]))
