"""Conversion of trial records to DataFrames, and of DataFrames to files."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from raysweep.config.columns import get_column_name
from raysweep.config.errors import SweepError
from raysweep.config.objective import Objective
from raysweep.report.formatting import escape_surrogates
from raysweep.report.trials import get_reported_status
from raysweep.storage.reader import TRIALS_FILE, StoredRun
from raysweep.storage.records import TrialRecord
from raysweep.storage.store import Store

FIRST_COLUMNS = ["trial", "stage", "status", "epochs", "seconds", "seed"]
LAST_COLUMNS = ["origin", "max_epochs", "error"]
HISTORY_COLUMNS = ["trial", "stage", "epochs", "examples", "seconds", "train_loss"]
NUMBER_OR_SIGNS = re.compile(r"[+-][\d.,]+([eE][+-]?\d+)?%?|[+-]+")
"""Matches text that starts like a formula but computes nothing, such as the class names "-1" and "+"."""


def build_trials_frame(records: Sequence[TrialRecord], objective: Objective, *, is_live: bool = False) -> pd.DataFrame:
    """Return one row per trial, with the metrics of its best evaluation."""
    # A loop's metric can be named "error", and its column must stay numeric.
    renamed = {"error": "error_message"} if objective.metric == "error" else {}
    last_columns = [renamed.get(name, name) for name in LAST_COLUMNS]
    rows = [
        {renamed.get(name, name): getattr(record, name) for name in FIRST_COLUMNS + LAST_COLUMNS}
        | {"status": get_reported_status(record, is_live=is_live)}
        | _get_config_cells(record)
        | record.get_best_metrics(objective)
        for record in records
    ]
    config_names = [name for record in records for name in _get_config_cells(record)]
    metric_names = [name for row in rows for name in row if name not in last_columns]
    columns = dict.fromkeys([*FIRST_COLUMNS, *config_names, objective.metric, *metric_names, *last_columns])
    return _build_frame(rows, list(columns))


def build_history_frame(records: Sequence[TrialRecord]) -> pd.DataFrame:
    rows = [
        {"trial": record.trial, "stage": record.stage}
        | {name: getattr(evaluation, name) for name in HISTORY_COLUMNS[2:]}
        | _get_config_cells(record)
        | evaluation.metrics
        for record in records
        for evaluation in record.history
    ]
    return _build_frame(rows, None if rows else HISTORY_COLUMNS)


def _get_config_cells(record: TrialRecord) -> dict[str, Any]:
    return {get_column_name(name): value for name, value in record.display_config.items()}


def _build_frame(rows: Sequence[dict[str, Any]], columns: Sequence[str] | None) -> pd.DataFrame:
    """Escape surrogates first: pandas stores strings in Arrow arrays, which must be valid UTF-8."""

    def escape_value(value: Any) -> Any:
        return escape_surrogates(value) if isinstance(value, str) else value

    escaped_rows = [{escape_value(name): escape_value(cell) for name, cell in row.items()} for row in rows]
    return pd.DataFrame(escaped_rows, columns=columns and list(map(escape_surrogates, columns)))


def _map_text(table: pd.DataFrame, convert_text: Callable[[str], str]) -> pd.DataFrame:
    """Apply `convert_text` to each string among the cells and the column names."""

    def convert_value(value: Any) -> Any:
        return convert_text(value) if isinstance(value, str) else value

    converted = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]).columns:
        converted[name] = pd.Series(map(convert_value, table[name]), index=table.index, dtype=table[name].dtype)
    return converted.rename(columns=convert_value)


def _escape_csv_text(text: str) -> str:
    """Escape surrogates, and prefix a quote to text that a spreadsheet would otherwise evaluate as a formula."""
    is_formula = text.startswith(tuple("=+-@\t\r")) and not NUMBER_OR_SIGNS.fullmatch(text)
    return escape_surrogates(f"'{text}" if is_formula else text)


def format_csv(table: pd.DataFrame) -> str:
    # Before Python 3.13, the csv module quotes a carriage return only if the line terminator contains one.
    parts = str(_map_text(table, _escape_csv_text).to_csv(index=False, lineterminator="\r\n")).split('"')
    parts[::2] = [unquoted.replace("\r\n", "\n") for unquoted in parts[::2]]
    return '"'.join(parts)


def write_trials_csv(run: StoredRun) -> None:
    run.store.write_bytes(TRIALS_FILE, format_csv(build_trials_frame(run.records, run.objective)).encode())


def _split_location(file: str | os.PathLike[str]) -> tuple[str, str]:
    """Return the directory of `file`, including the query if it is a URI, and its base name."""
    text = os.fspath(file)
    path, question_mark, query = text.partition("?") if "://" in text else (text, "", "")
    directory, slash, name = path.rpartition("/")
    return (directory + slash or ".") + question_mark + query, name


def get_table_format(file: str | os.PathLike[str]) -> str:
    name = _split_location(file)[1]
    if (suffix := PurePosixPath(name).suffix.lower()) not in (".csv", ".parquet", ".json"):
        raise SweepError(f"Cannot infer the format of {name!r}: the extension must be .csv, .parquet or .json.")
    return suffix


def write_table(table: pd.DataFrame, file: str | os.PathLike[str]) -> None:
    table = _map_text(table, escape_surrogates)
    match get_table_format(file):
        case ".csv":
            content = format_csv(table).encode()
        case ".json":
            content = table.to_json(orient="records", indent=1, double_precision=15, force_ascii=False).encode()
        case _:
            # A Parquet column has one type, but a hyperparameter can mix types, such as the depths 1 and "all".
            mixed_columns = [column for column in table if table[column].dropna().map(type).nunique() > 1]
            content = table.astype(dict.fromkeys(mixed_columns, "string")).to_parquet(index=False)
    write_file(file, content)


def write_file(file: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file at a path or URI atomically."""
    directory, name = _split_location(file)
    Store.from_location(directory).write_bytes(name, content)
