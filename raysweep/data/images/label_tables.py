"""Parsing of one label file into text columns, with detection of the header and of the column that names images."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from raysweep.config.errors import SweepError, get_first_line
from raysweep.data.column_names import normalize_column_name
from raysweep.data.csv_lines import CsvLine, Score, detect_delimiter
from raysweep.data.files import FileTree
from raysweep.data.groups import is_group_name
from raysweep.data.images.image_index import ImageIndex
from raysweep.data.images.listing import LABEL_COLUMNS
from raysweep.report.formatting import format_list

LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")

_SAMPLE_SIZE = 500
_FILE_HEADING_PATTERN = re.compile(r"file|image|img|photo|picture|path|^f?name$")
_ROW_NUMBER_HEADING_PATTERN = re.compile(
    r"|unnamed:?_?\d*|index|idx|level_0|row(_?(id|no|num|number|index))?|#|n[or]?\.?"
)


@dataclass(frozen=True, kw_only=True)
class LabelTable:
    name: str
    """The file's name in its tree."""
    source_name: str
    """Identifies the file in messages."""
    references: list[str]
    """Each row's reference to an image, in a form that `ImageIndex.find_images` accepts."""
    columns: dict[str, pd.Series]
    """The text of the other non-empty columns by heading, indexed by location. It excludes row numbers."""
    locations: list[str]
    has_header: bool
    unmatched_references: list[str]
    """The references or locations of the rows that name no image, such as a footer. The other fields omit them."""


def read_label_table(tree: FileTree, name: str, image_index: ImageIndex) -> LabelTable | None:
    """Return the content of the file `name`, or None if no column refers to an image."""
    source_name = f"{name} in {tree.source}"
    content = tree.read_bytes(name)
    if name.lower().endswith((".csv", ".tsv")):
        headings, lines = _read_csv(content, name, source_name, image_index)
    else:
        headings, lines = _tabulate_records(_read_records(content, name, source_name))
    column_count = len(headings) or max((len(line.cells) for line in lines), default=0)
    columns = [[line.get_cell(column) for line in lines] for column in range(column_count)]
    keys = list(map(normalize_column_name, headings))
    file_column = _select_file_column(keys, columns, name, source_name, image_index)
    locations = [f"Line {line.number} of {source_name}" for line in lines]
    for location, line in zip(locations, lines, strict=True):
        if line.has_extra_cells(column_count) and file_column is not None:
            raise SweepError(f"{location} has more cells than the header. Quote labels that contain the delimiter.")
    if file_column is None:
        return None

    references = _convert_references(columns[file_column], name, image_index)
    is_matched = [bool(image_index.find_images(reference, name)) for reference in references]
    matched_locations = list(compress(locations, is_matched))
    other_columns: dict[str, pd.Series] = {}
    for column, all_cells in enumerate(columns):
        cells, key = list(compress(all_cells, is_matched)), keys[column] if keys else None
        is_row_number = key is not None and _is_row_number_heading(key) and _is_integer_id_column(cells)
        if column != file_column and (any(cells) or key in LABEL_COLUMNS) and not is_row_number:
            heading = headings[column] if headings and headings[column] else f"column {column + 1}"
            unique_heading = f"{heading} (column {column + 1})" if heading in other_columns else heading
            other_columns[unique_heading] = pd.Series(cells, index=matched_locations, dtype=object)
    return LabelTable(
        name=name,
        source_name=source_name,
        references=list(compress(references, is_matched)),
        columns=other_columns,
        locations=matched_locations,
        has_header=bool(headings),
        unmatched_references=[references[row] or locations[row] for row in range(len(lines)) if not is_matched[row]],
    )


def _read_records(content: bytes, name: str, source_name: str) -> dict[int, dict[str, Any]]:
    """Return the records of a Parquet or JSON Lines file by row or line number."""
    if name.lower().endswith(".parquet"):
        try:
            return dict(enumerate(pq.read_table(io.BytesIO(content)).to_pylist(), 1))
        except (OSError, pa.ArrowException) as error:
            raise SweepError(f"Can't read {source_name} as Parquet: {get_first_line(error)}") from error
    records = {}
    for number, line in enumerate(content.splitlines(), 1):
        try:
            records[number] = {**json.loads(line)} if line.strip() else {}
        except (ValueError, TypeError):
            raise SweepError(f"Line {number} of {source_name} is not a JSON object in UTF-8.") from None
    return records


def _tabulate_records(records: dict[int, dict[str, Any]]) -> tuple[list[str], list[CsvLine]]:
    def format_value(value: Any) -> str:
        if isinstance(value, list) and len(value) < 2:
            value = value[0] if value else None
        return "" if value is None or value != value else unicodedata.normalize("NFC", str(value)).strip()

    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    return headings, [
        CsvLine(number, [format_value(record.get(key)) for key in headings])
        for number, record in records.items()
        if record
    ]


def _read_csv(content: bytes, name: str, source_name: str, image_index: ImageIndex) -> tuple[list[str], list[CsvLine]]:
    """Return the headings, which are empty if there is no header, and the data lines."""

    def score_columns(parsed_lines: Iterator[CsvLine]) -> Iterator[tuple[Score, tuple[list[CsvLine], int]]]:
        lines = list(parsed_lines)
        sample = _sample_evenly(lines)
        for column in range(max((len(line.cells) for line in sample), default=0)):
            if score := _score_references([line.get_cell(column) for line in sample], name, image_index):
                yield (*score, len(sample[-1].cells)), (lines, column)

    if (detected := detect_delimiter(content, source_name, score_columns)) is None:
        return [], []
    _, (lines, column) = detected
    first_image_index = next(
        index for index, line in enumerate(lines) if _score_references([line.get_cell(column)], name, image_index)
    )
    return _extract_header(lines, first_image_index)


def _sample_evenly(lines: list[CsvLine]) -> list[CsvLine]:
    # A directory may have only the first or a random part of the images that its label file lists.
    return lines[:_SAMPLE_SIZE] + lines[_SAMPLE_SIZE :: 1 + len(lines) // (10 * _SAMPLE_SIZE)]


def _extract_header(lines: list[CsvLine], first_image_index: int) -> tuple[list[str], list[CsvLine]]:
    """Return the headings and the data lines.

    The header precedes the first line that refers to an image. A line with a label column name is preferred, then
    the line with the most non-empty cells.
    """

    def score_header(index: int) -> tuple[bool, int]:
        return lines[index].count_column_names(LABEL_COLUMNS) > 0, lines[index].count_nonempty_cells()

    if first_image_index == 0:
        return [], lines
    header_index = max(range(first_image_index), key=score_header)
    has_label_name, cell_count = score_header(header_index)
    is_title = cell_count == 1 and not has_label_name and lines[first_image_index].count_nonempty_cells() > 1
    if is_title:
        return [], lines[first_image_index:]
    header = lines[header_index].cells
    return header, [line for line in lines[header_index + 1 :] if line.cells != header]


def _convert_references(cells: list[str], name: str, image_index: ImageIndex) -> list[str]:
    """Return `cells`, shortened if none is a path in this dataset.

    Otherwise the path of a missing image would match a file with the same base name in another directory.
    """
    if any(image_index.find_images(cell, name) for cell in cells):
        return cells
    return [image_index.shorten_reference(cell) or cell for cell in cells]


def _score_references(cells: Sequence[str], name: str, image_index: ImageIndex) -> Score:
    """Return the number of matching references with an extension and in total, or () if none matches."""
    distinct_cells = set(cells)
    references = [cell for cell in distinct_cells if image_index.find_images(cell, name)]
    references = references or list(filter(image_index.shorten_reference, distinct_cells))
    return (sum("." in reference.removesuffix(".0") for reference in references), len(references)) if references else ()


def _select_file_column(
    keys: list[str], columns: list[list[str]], name: str, source_name: str, image_index: ImageIndex
) -> int | None:
    """Return the index of the column that names the images. `keys` are the normalized headings, if there are any."""

    def rank_heading(column: int) -> int:
        key = keys[column] if keys else "id"
        if key in LABEL_COLUMNS or is_group_name(key) or _is_row_number_heading(key):
            return 0
        return 2 if _FILE_HEADING_PATTERN.search(key) else 1

    scores = {
        column: score for column, cells in enumerate(columns) if (score := _score_references(cells, name, image_index))
    }
    if not scores:
        return None
    best_score = max(scores.values())
    if best_score[0]:
        return max(scores, key=lambda column: (scores[column], rank_heading(column), -column))

    # Without extensions, every column of numbers matches files named 1.jpg and 2.jpg.
    distinct_counts = [len(set(cells)) for cells in columns]
    unique_columns = [column for column, count in enumerate(distinct_counts) if count >= 0.9 * len(columns[column])]
    candidates = [column for column in scores if column in unique_columns] or [max(scores, key=scores.__getitem__)]
    best_rank = max(map(rank_heading, candidates))
    candidates = [column for column in candidates if rank_heading(column) == best_rank]
    first = candidates[0]
    ambiguous_columns = [
        column for column in candidates if columns[column] != columns[first] and scores[column] == best_score
    ]
    if _is_integer_id_column(columns[first]):
        ambiguous_columns += [column for column in unique_columns if rank_heading(column) == 2 > best_rank]
    if ambiguous_columns and scores[first] == best_score:
        names = [repr(keys[column]) if keys else f"column {column + 1}" for column in [first, *ambiguous_columns]]
        raise SweepError(
            f"Can't determine which column of {source_name} names the images ({format_list(names)}). "
            "Give one column the file names with their extensions."
        )
    return max(candidates, key=scores.__getitem__)


def _is_row_number_heading(key: str) -> bool:
    return bool(_ROW_NUMBER_HEADING_PATTERN.fullmatch(key))


def _is_integer_id_column(cells: list[str]) -> bool:
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
