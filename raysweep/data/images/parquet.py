"""Images and labels from Parquet files, including the layout of the Hugging Face Hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.column_names import normalize_column_name
from raysweep.data.groups import is_group_name
from raysweep.data.images.listing import (
    LABEL_COLUMNS,
    ImageListing,
    ImageRow,
    Label,
    clear_placeholder_labels,
    convert_label_lists,
)
from raysweep.data.shards import CARD_NAME, assign_file_splits
from raysweep.data.split_names import SPLIT_COLUMN, SPLITS, find_split_column, parse_split_column
from raysweep.report.formatting import format_list
from raysweep.targets.encoding import convert_indicators

_IMAGE_COLUMNS = ("image", "img")
_DISCRETE_TYPE_PATTERN = re.compile(r"u?int|bool|(large_)?string|dictionary")
_FLOAT_OR_LIST_TYPE_PATTERN = re.compile(r"double|(half)?float|(large_|fixed_size_)?list<\w+: (?!struct|list)")


def is_parquet_name(name: str) -> bool:
    return name.lower().endswith(".parquet")


def has_image_column(path: Path) -> bool:
    with _open_parquet(path) as file:
        return bool(_list_binary_columns(file.schema_arrow))


def list_parquet(files: dict[str, Path], source: str, group: str | None = None) -> ImageListing:
    """List the images in the Parquet files among `files`, which are keyed by their names relative to `source`."""
    parquet_names = list(filter(is_parquet_name, files))
    file_splits = assign_file_splits(parquet_names, source, files.get(CARD_NAME))
    has_only_train_files = set(file_splits.values()) == {"train"}
    rows: list[ImageRow] = []
    shards: list[tuple[Path, str, int]] = []
    frames: list[pd.DataFrame] = []
    class_order: list[str] = []
    label_columns: list[str] = []
    for name in sorted(file_splits, key=lambda name: (SPLITS.index(file_splits[name]), name)):
        path = files[name]
        with _open_parquet(path) as file:
            image_column = _select_column(_list_binary_columns(file.schema_arrow), _IMAGE_COLUMNS, "image", path)
            frame = _read_other_columns(file, image_column, path)
            # Selected once, from train: in an unlabeled test file, an ID column could be selected instead.
            label_columns = label_columns or _find_label_columns(file.schema_arrow, frame, group, path)
            if file_splits[name] == "test" and label_columns[0] not in frame:
                labels: list[Label] = [None] * file.metadata.num_rows
            else:
                labels = _read_labels(file, label_columns, path)
            declared_classes = _get_declared_classes(file.schema_arrow).get(label_columns[0], [])
            class_order = class_order or (declared_classes if len(label_columns) == 1 else label_columns)
        rows += (ImageRow(f"{name}#{index}", file_splits[name], label) for index, label in enumerate(labels))
        frames.append(frame.drop(columns=label_columns, errors="ignore"))
        shards.append((path, image_column, len(labels)))
    columns = dict(pd.concat(frames).items())
    notes: list[str] = []
    if has_only_train_files and (row_splits := _read_row_splits(columns, notes)):
        rows = [row._replace(split=split) for row, split in zip(rows, row_splits, strict=True)]
    if skipped_names := [name for name in parquet_names if name not in file_splits]:
        notes.append(describe_skipped_shards(skipped_names))

    def iter_contents(start_row: int) -> Iterator[bytes]:
        for path, column, row_count in shards:
            if start_row < row_count:
                yield from islice(_iter_images(path, column), start_row, None)
            start_row = max(0, start_row - row_count)

    return ImageListing(
        rows=clear_placeholder_labels(rows),
        iter_contents=iter_contents,
        class_order=class_order,
        columns=columns,
        notes=notes,
    )


def describe_skipped_shards(names: list[str]) -> str:
    return f"Skipped Parquet files of other configurations or splits: {format_list(names)}."


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without `buffer_size`, Arrow reads an entire row group at once, which can be the entire file.
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        reason = get_first_line(error).rstrip(".")
        raise SweepError(f"Can't read {path} as Parquet: {reason}. Copy or download it again.") from error


def _list_binary_columns(schema: pa.Schema) -> list[str]:
    def is_binary(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type):
            return data_type.get_field_index("bytes") >= 0
        return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())

    return [field.name for field in schema if is_binary(field.type)]


def _select_column(candidates: list[str], preferred_names: Sequence[str], role: str, path: Path) -> str:
    """Return the candidate that matches the earliest of `preferred_names`, or else the only candidate."""
    candidates_by_key = {normalize_column_name(column): column for column in candidates}
    if matches := [candidates_by_key[name] for name in preferred_names if name in candidates_by_key]:
        return matches[0]
    if len(candidates) == 1:
        return candidates[0]
    problem = f"several possible {role} columns ({format_list(candidates)})" if candidates else f"no {role} column"
    expected_content = "encoded image files" if role == "image" else "strings, numbers or lists"
    raise SweepError(f"{path} has {problem}. Provide a column {preferred_names[0]!r} of {expected_content}.")


def _get_declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each column that the file's Hugging Face metadata declares as a `ClassLabel`."""
    from datasets import ClassLabel, Features  # Deferred: the import takes about a second.

    features = Features.from_arrow_schema(schema)
    item_features = {name: getattr(feature, "feature", feature) for name, feature in features.items()}  # Of lists.
    return {name: feature.names for name, feature in item_features.items() if isinstance(feature, ClassLabel)}


def _find_label_columns(schema: pa.Schema, frame: pd.DataFrame, group: str | None, path: Path) -> list[str]:
    """Return the label column, or one indicator column per class."""
    discrete_columns = [field.name for field in schema if _DISCRETE_TYPE_PATTERN.match(str(field.type))]
    # These qualify by name, or if there is no other column. pandas converts integers with missing values to floats.
    other_columns = [field.name for field in schema if _FLOAT_OR_LIST_TYPE_PATTERN.match(str(field.type))]
    split_column = find_split_column(dict(frame.items()))
    excluded_keys = {
        SPLIT_COLUMN,
        *map(normalize_column_name, [group or "", *(split_column.names if split_column else [])]),
    }
    unnamed_candidates = [name for name in discrete_columns if normalize_column_name(name) not in excluded_keys]
    declared_columns = list(_get_declared_classes(schema))
    candidates = (
        [name for name in declared_columns if name in discrete_columns]
        or declared_columns
        or [name for name in discrete_columns + other_columns if normalize_column_name(name) in LABEL_COLUMNS]
        or [name for name in unnamed_candidates if not is_group_name(name)]
        or unnamed_candidates
        or other_columns
    )
    has_label_name = any(normalize_column_name(name) in LABEL_COLUMNS for name in candidates)
    if len(candidates) > 1 and not has_label_name and frame[candidates].isin([0, 1]).all(axis=None):
        return candidates
    return [_select_column(candidates, LABEL_COLUMNS, "label", path)]


def _read_labels(file: pq.ParquetFile, columns: list[str], path: Path) -> list[Label]:
    for column in columns:
        if column not in file.schema_arrow.names:
            raise SweepError(f"{path} has no column {column!r}. Use the same label column in every split.")
    if len(columns) > 1:
        indicators = file.read(columns).to_pandas()[columns] == 1
        return convert_label_lists(convert_indicators(indicators.to_numpy(), columns))
    (column,) = columns
    class_names = _get_declared_classes(file.schema_arrow).get(column)

    def parse_label(value: Any) -> str | None:
        if value is None or value != value or (class_names and value == -1):
            return None
        if class_names and not 0 <= value < len(class_names):
            raise SweepError(
                f"{column!r} in {path} contains {value}, but the file declares {len(class_names)} classes. "
                f"Use 0 to {len(class_names) - 1}, or -1 for no label."
            )
        is_integer = isinstance(value, float) and value.is_integer()
        return class_names[value] if class_names else str(int(value) if is_integer else value) or None

    return [
        tuple(filter(None, map(parse_label, value))) if isinstance(value, list) else parse_label(value)
        for value in _read_column(file, column)
    ]


def _read_other_columns(file: pq.ParquetFile, image_column: str, path: Path) -> pd.DataFrame:
    """Return every column but `image_column`, indexed by location. Binary and nested columns are left empty."""
    locations = [f"{path}#{index}" for index in range(file.metadata.num_rows)]
    binary_columns = _list_binary_columns(file.schema_arrow)
    cells = {
        field.name: None
        if field.name in binary_columns or pa.types.is_nested(field.type)
        else _read_column(file, field.name)
        for field in file.schema_arrow
        if field.name != image_column
    }
    return pd.DataFrame(cells, index=locations, dtype=object)


def _read_row_splits(columns: dict[str, pd.Series], notes: list[str]) -> list[str]:
    """Return each row's split and remove its column from `columns`, or return [] if there is no split column."""
    if heading := next((name for name in columns if normalize_column_name(name) == SPLIT_COLUMN), None):
        return list(parse_split_column(columns.pop(heading).to_dict()).values())
    if (split_column := find_split_column(columns)) is None:
        return []
    notes.append(split_column.note)
    for name in split_column.names:
        del columns[name]
    return list(split_column.splits.tolist())


def _read_column(file: pq.ParquetFile, column: str) -> list[Any]:
    return file.read([column]).column(0).to_pylist()


def _iter_images(path: Path, column: str) -> Iterator[bytes]:
    with _open_parquet(path) as file:
        for batch in file.iter_batches(batch_size=32, columns=[column], use_threads=False):
            for value in batch.column(0).to_pylist():
                yield (value["bytes"] if isinstance(value, dict) else value) or b""
