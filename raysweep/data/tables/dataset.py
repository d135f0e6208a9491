"""Loading of tables into a validated, split and encoded dataset."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.data.cache import compute_digest, hash_bytes
from raysweep.data.column_names import normalize_column_name
from raysweep.data.groups import GroupColumn, is_group_name, select_group_column
from raysweep.data.integer_text import normalize_integer_categories
from raysweep.data.merged_splits import merge_splits
from raysweep.data.split_names import SPLITS
from raysweep.data.splits import split_dataset
from raysweep.data.tables.cells import has_value
from raysweep.data.tables.columns import Column
from raysweep.data.tables.encoding import Feature, encode_features
from raysweep.data.tables.feature_selection import parse_nonconstant_columns, select_feature_columns
from raysweep.data.tables.source_table import SourceTable
from raysweep.data.tables.sources import read_split_tables
from raysweep.data.tables.summary_rows import has_trailing_sum
from raysweep.data.tables.target_columns import TargetColumns, find_target_columns, join_labels, list_target_names
from raysweep.data.tables.target_encoding import check_train_targets, encode_labels
from raysweep.report.formatting import format_count, format_list
from raysweep.storage.data_summary import DataSummary
from raysweep.targets.spec import TargetSpec


@dataclass(frozen=True, kw_only=True)
class TableData:
    features: list[Feature]
    target_name: str
    target_spec: TargetSpec
    numbers: np.ndarray
    """float32 [rows, features]: standardized numeric values."""
    codes: np.ndarray
    """int32 [rows, features]: category codes."""
    targets: np.ndarray
    """Encoded as `target_spec` describes. A regression target is float64, in its original units."""
    locations: pd.Series
    """The file and line of each row."""
    splits: dict[str, np.ndarray]
    decimals: dict[str, str]
    """The decimal mark per delimiter. It is the default for prediction inputs whose cells don't determine one."""
    summary: DataSummary


@dataclass(frozen=True, kw_only=True)
class ParsedRows:
    """The rows of all tables, parsed but not yet split or encoded."""

    feature_values: dict[Column, pd.Series]
    target_name: str
    target_spec: TargetSpec
    targets: np.ndarray
    locations: pd.Series
    source_splits: dict[str, np.ndarray]
    groups: np.ndarray | None
    decimals: dict[str, str]
    notes: list[str]


def load_tables(source: str, *, seed: int, trains_on_all_rows: bool = False, **settings: Any) -> TableData:
    """Load a file, a directory of files named after splits, or "sklearn:diabetes", with the `settings` of `parse_rows`.

    With `trains_on_all_rows`, the training split and its statistics include the held-out rows.
    """
    rows = parse_rows(source, **settings)
    feature_values, targets, spec = rows.feature_values, rows.targets, rows.target_spec
    # The digest includes the target: rows with equal features and different targets are not duplicates.
    target_ids = targets if targets.ndim == 1 else pd.util.hash_pandas_object(pd.DataFrame(targets), index=False)
    frame = pd.DataFrame(dict(enumerate([*feature_values.values(), target_ids])), copy=False)
    row_digests = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    schema = [(normalize_column_name(column.name), column.kind) for column in feature_values]
    splits, summary = split_dataset(
        rows.source_splits,
        duplicate_keys=row_digests.tolist(),
        seed=seed,
        get_fingerprint_payload=lambda split_rows: hash_bytes([row_digests[split_rows].tobytes()]),
        fingerprint_schema=schema if spec.is_regression else [schema, spec.to_settings()],
        values=frame,
        groups=rows.groups,
        labels=spec.get_strata(targets, rows.source_splits["train"]),
        example_noun="row",
    )
    summary = spec.update_summary(summary, targets, splits)
    if trains_on_all_rows:
        splits, summary = merge_splits(splits, summary)
    train_rows = splits["train"]
    if not len(train_rows):
        raise SweepError("Every training row has a copy in validation or test. Make the splits disjoint.")
    notes = [*rows.notes, *summary.notes, *check_train_targets(rows.target_name, spec, targets[train_rows])]

    features = [Feature.fit(column, values.iloc[train_rows]) for column, values in feature_values.items()]
    numbers, codes = encode_features(features, list(feature_values.values()))
    return TableData(
        features=features,
        target_name=rows.target_name,
        target_spec=spec.fit_statistics(targets[train_rows]),
        numbers=numbers,
        codes=codes,
        targets=targets,
        locations=rows.locations,
        splits=splits,
        decimals=rows.decimals,
        summary=_record_clipping(replace(summary, notes=notes), features, feature_values),
    )


def parse_rows(
    source: str,
    *,
    target: str,
    ignore: str = "",
    categorical: str = "",
    decimal: str | None = None,
    group: str | None = None,
    problem_type: ProblemType | None = "regression",
) -> ParsedRows:
    """Read `source`, select its rows and columns, and parse their values. `problem_type=None` infers the type."""
    notes: list[str] = []
    declared_keys = set(map(normalize_column_name, [*categorical.split(","), group or ""]))
    split_tables = read_split_tables(source, list_target_names(target), decimal, declared_keys, notes)
    train_tables = [table for split, table in split_tables if split == "train"]
    categorical_keys = _parse_column_list(train_tables[0], categorical)
    is_target_declared = normalize_column_name(target) in categorical_keys
    problem_type = problem_type or ("classification" if is_target_declared else None)
    target_columns = find_target_columns(train_tables, target, problem_type, notes)
    split_tables = [(split, _select_target_rows(table, split, target_columns, notes)) for split, table in split_tables]
    split_tables = [(split, table) for split, table in split_tables if table.row_count]
    tables = [table for _, table in split_tables]
    row_splits = np.repeat([SPLITS.index(split) for split, _ in split_tables], [table.row_count for table in tables])
    source_splits = {split: np.flatnonzero(row_splits == SPLITS.index(split)) for split, _ in split_tables}

    labels = join_labels(target_columns, tables, is_target_declared, notes)
    locations = pd.concat([table.get_locations() for table in tables])
    target_spec, targets = encode_labels(target_columns, labels, locations, source_splits["train"])
    excluded_keys = _parse_column_list(tables[0], ignore) | target_columns.keys
    group_column = _find_group_column(tables, target_columns.keys, group)
    if group_column and (group or len(source_splits) < len(SPLITS)):
        notes.append(group_column.note)
        # Sampled splits contain only groups that training hasn't seen.
        excluded_keys |= {normalize_column_name(group_column.name)} - categorical_keys
    columns = select_feature_columns(tables, excluded_keys, categorical_keys, notes)
    return ParsedRows(
        feature_values=parse_nonconstant_columns(tables, columns, source_splits["train"], notes),
        target_name=target_columns.name,
        target_spec=target_spec,
        targets=targets,
        locations=locations,
        source_splits=source_splits,
        groups=group_column.groups if group_column else None,
        decimals={table.delimiter: mark for table in tables if (mark := table.decimal or table.inferred_decimal)},
        notes=notes,
    )


def _select_target_rows(table: SourceTable, split: str, target_columns: TargetColumns, notes: list[str]) -> SourceTable:
    """Return the rows that have a target value, without a trailing total row."""
    name = target_columns.name
    if split == "test" and target_columns.keys.isdisjoint(table.headings):
        notes.append(f"Excluded {table.name}, which has no {name!r} column.")
        return table.filter_rows(np.zeros(table.row_count, dtype=bool))
    targets = target_columns.read_labels(table)
    if split == "train" and not targets.count():
        raise SweepError(f"{table.name} has no rows with a value for {name!r}. Training requires target values.")
    if not table.row_count:
        notes.append(f"Excluded {table.name}, which has no rows.")
    row_mask = targets.notna().to_numpy(copy=True)
    if len(empty_rows := np.flatnonzero(~row_mask)):
        count_text = format_count(len(empty_rows), "row")
        notes.append(f"Dropped {count_text} with no {name!r}: {table.format_locations(empty_rows)}.")
    if has_trailing_sum(targets[row_mask]):
        total_row = np.flatnonzero(row_mask)[-1:]
        notes.append(f"Dropped {table.format_locations(total_row)}, whose {name!r} is the sum of the preceding rows.")
        row_mask[total_row] = False
    return table.filter_rows(row_mask)


def _parse_column_list(table: SourceTable, names: str) -> set[str]:
    """Return the keys of the comma-separated column `names`."""
    return {table.get_key(name.strip()) for name in names.split(",") if name.strip()}


def _find_group_column(tables: list[SourceTable], target_keys: set[str], group: str | None) -> GroupColumn | None:
    def read_identifiers(table: SourceTable, key: str) -> pd.Series:
        if key not in table.headings:
            return pd.Series("", index=range(table.row_count), dtype="str")
        cells = table.columns[key]
        text = normalize_integer_categories(cells.distinct_cased_text)
        return cells.expand(text.where(has_value(cells.distinct_text), ""))

    if group:
        keys = [tables[0].get_key(group)]
    else:
        keys = [key for key, name in tables[0].headings.items() if key not in target_keys and is_group_name(name)]
    if target_keys.intersection(keys):
        raise SweepError(f"group={group!r} is the target. Set group to a column that identifies a patient or a user.")
    columns = {tables[0].headings[key]: pd.concat([read_identifiers(table, key) for table in tables]) for key in keys}
    return select_group_column(columns, group and next(iter(columns)))


def _record_clipping(summary: DataSummary, features: list[Feature], values: dict[Column, pd.Series]) -> DataSummary:
    """Add a note on clipped held-out values. They change the scores, so they also change the fingerprint."""
    counts = {feature.column.name: len(feature.find_clipped_rows(values[feature.column])) for feature in features}
    descriptions = [f"{count:,} in {name!r}" for name, count in counts.items() if count]
    if not descriptions:
        return summary
    note = f"Clipped held-out values that are far outside the range of train: {format_list(descriptions)}."
    return replace(summary, fingerprint=compute_digest(summary.fingerprint, "clipped"), notes=[*summary.notes, note])
