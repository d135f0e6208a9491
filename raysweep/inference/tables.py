"""Predictions of an exported tabular model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like, is_number
from safetensors.torch import load_file

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.tables.category_recovery import recover_categories
from raysweep.data.tables.encoding import Feature, count_codes, encode_features
from raysweep.data.tables.reader import read_table
from raysweep.data.tables.source_table import SourceTable, convert_frame
from raysweep.data.tables.summary_rows import find_labeled_rows
from raysweep.inference.exported_model import ExportedModel
from raysweep.models.serialization import SETTINGS_FILE, WEIGHTS_FILE
from raysweep.models.tabular_transformer import TabularTransformer
from raysweep.report.formatting import format_count, format_list
from raysweep.tasks.tabular import TabularConfig

BATCH_ROWS = 256


class TableModel:
    def __init__(self, exported: ExportedModel, device: torch.device, batch_size: int | None) -> None:
        self.exported, self.device, self.batch_size = exported, device, batch_size or BATCH_ROWS
        self.network, self.features, self.decimals = _load_model(exported.directory, exported.settings)
        self.network.to(device)
        self.column_names = [feature.column.name for feature in self.features]

    def predict_rows(self, inputs: Any) -> tuple[list[str], np.ndarray]:
        """A row is named by its file and line, by its DataFrame index label, or by its index in an array."""
        names: list[str] = []
        results = []
        for source in _list_sources(inputs, self.column_names):
            table = _read_input_table(source, self.column_names, self.decimals)
            results.append(self._predict_table(table))
            names += table.get_locations().tolist()
        return names, np.concatenate(results)

    @torch.no_grad()
    def _predict_table(self, table: SourceTable) -> np.ndarray:
        is_data = ~_find_summary_rows(table, self.features)
        data_table = table.filter_rows(is_data)
        arrays = encode_features(self.features, [_parse_feature(feature, data_table) for feature in self.features])
        batches = zip(
            *(torch.from_numpy(array).to(self.device).split(self.batch_size) for array in arrays), strict=True
        )
        outputs = torch.cat([self.network(*batch) for batch in batches]).cpu().double()
        results = self.exported.convert_outputs(outputs).numpy()
        values = np.full((table.row_count, *results.shape[1:]), np.nan)
        values[is_data] = results
        return values


def _list_sources(inputs: Any, column_names: list[str]) -> list[str | pd.DataFrame]:
    """Return the files and DataFrames in `inputs`. Rows that are not in a DataFrame are collected into one."""
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if isinstance(inputs, pd.DataFrame):
        return [inputs]
    if isinstance(inputs, pd.Series):
        return [pd.DataFrame([inputs])]
    if isinstance(inputs, Mapping):
        return [pd.DataFrame(inputs if any(map(is_list_like, inputs.values())) else [inputs])]
    if isinstance(inputs, np.ndarray | torch.Tensor):
        return [_convert_array(inputs.numpy(force=True) if isinstance(inputs, torch.Tensor) else inputs, column_names)]
    if not is_list_like(inputs) or not (items := list(inputs)):
        raise SweepError(f"This model takes table files, DataFrames, arrays or dicts, not {inputs!r:.60}.")
    if all(isinstance(item, Mapping) for item in items):
        return [pd.DataFrame(items)]
    if all(isinstance(item, list | tuple) and any(map(is_number, item)) for item in items):
        return [_convert_array(np.array(items, dtype=object), column_names)]
    return [source for item in items for source in _list_sources(item, column_names)]


def _convert_array(array: np.ndarray, column_names: list[str]) -> pd.DataFrame:
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.ndim not in (1, 2) or array.shape[-1] != len(column_names):
        raise SweepError(
            f"The array has the shape {array.shape}, but the model takes {format_count(len(column_names), 'column')} "
            f"in this order: {format_list(list(map(repr, column_names)), 50)}. A DataFrame is matched by column name."
        )
    return pd.DataFrame(np.atleast_2d(array), columns=column_names).infer_objects()


def _load_model(directory: Path, settings: dict[str, Any]) -> tuple[TabularTransformer, list[Feature], dict[str, str]]:
    """Return the model, its features, and the decimal mark per delimiter."""
    try:
        features = [Feature.from_json(feature) for feature in settings["features"]]
        decimals = dict(settings["decimals"])
        config = TabularConfig(**settings["config"])
        model = TabularTransformer(
            config,
            feature_count=len(features),
            code_count=count_codes(features),
            class_count=len(settings.get("classes", [])),
        ).eval()
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks the key {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise SweepError(f"{directory / SETTINGS_FILE} is damaged: {problem}. Copy the model again.") from error
    try:
        model.load_state_dict(load_file(directory / WEIGHTS_FILE))
    except RuntimeError as error:
        raise SweepError(f"{directory / WEIGHTS_FILE} doesn't match {SETTINGS_FILE}. Copy the model again.") from error
    return model, features, decimals


def _read_input_table(source: str | pd.DataFrame, required_columns: list[str], decimals: dict[str, str]) -> SourceTable:
    if isinstance(source, pd.DataFrame):
        table = convert_frame(source, "The DataFrame", use_index_labels=True)
    else:
        table = read_table(source, required_columns, keep_empty_rows=True)
    if missing := [repr(name) for name in required_columns if normalize_column_name(name) not in table.headings]:
        raise SweepError(
            f"{table.name} lacks {format_list(missing)}, which the model uses. Add the columns, even if empty."
        )
    if not table.row_count:
        raise SweepError(f"{table.name} has no rows. Add the rows to predict below the column names.")
    for note in table.notes:
        warn(note, stacklevel=1)
    return replace(table, decimal=table.inferred_decimal or decimals.get(table.delimiter))


def _find_summary_rows(table: SourceTable, features: list[Feature]) -> np.ndarray:
    """Return a mask of the last rows that have a label such as "Total" where the model needs a number or a date."""
    numeric_keys = {table.get_key(feature.column.name) for feature in features if feature.column.kind != "category"}
    rows = [labeled_row.row for labeled_row in find_labeled_rows(table) if labeled_row.key in numeric_keys]
    if rows:
        warn(
            f"The prediction is empty for the summary of the preceding rows: {table.format_locations(rows)}.",
            stacklevel=1,
        )
    return np.isin(np.arange(table.row_count), rows)


def _parse_feature(feature: Feature, table: SourceTable) -> pd.Series:
    """Return the values of `feature`, with a warning about those that the model can't use as they are."""
    values = feature.column.parse_values(table)
    if feature.recovers_categories:
        values = recover_categories(feature, table, values)
    location = f"in column {feature.column.name!r} of {table.name}"
    if feature.column.kind == "category" and len(unknown_values := values[feature.find_category_indices(values) < 0]):
        warn(
            f'Predicted {format_count(len(unknown_values), "row")} with the category "unknown" {location}, because '
            f"these values were absent or rare in training: {format_list(list(map(repr, unknown_values.unique())))}.",
            stacklevel=1,
        )
    if len(clipped_rows := feature.find_clipped_rows(values)):
        warn(
            f"Clipped {format_count(len(clipped_rows), 'value')} {location}, far outside the range of train: "
            f"{table.format_locations(clipped_rows)}.",
            stacklevel=1,
        )
    return values
