"""Parsing of CSV text into columns of text. pyarrow splits the cells; this module finds the header and the rows."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from raysweep.config.errors import SweepError
from raysweep.data.csv_lines import CsvLine, Score, check_multiline_record, detect_delimiter, iter_csv_lines
from raysweep.data.tables.source_table import SourceTable, make_source_table
from raysweep.report.formatting import format_count, format_list

MAX_HEADER_SEARCH_LINES = 100

_THREADED_BLOCK_BYTES = 2**20
_MAX_BLOCK_BYTES = 2**31 - 1
_SCAN_BYTES = 2**18


class _Records(NamedTuple):
    table: pa.Table
    """The records that have the expected cell count."""
    line_numbers: np.ndarray
    irregular_lines: list[CsvLine]
    """The other non-blank records."""


def find_header(text: str, name: str, expected_keys: Collection[str]) -> tuple[str, CsvLine] | None:
    """Return the delimiter and the header, which is the line with the most of `expected_keys`. None if blank."""

    def score_headers(lines: Iterator[CsvLine]) -> Iterator[tuple[Score, CsvLine]]:
        for line in islice(lines, MAX_HEADER_SEARCH_LINES):
            yield (line.count_column_names(expected_keys), sum(cell[:1].isalpha() for cell in line.cells)), line

    return detect_delimiter(text, name, score_headers)


def parse_csv(
    text: str, content: bytes, name: str, expected_keys: Collection[str], *, keep_empty_rows: bool
) -> SourceTable:
    """Parse the rows below the header of `text`, whose UTF-8 encoding is `content`.

    `keep_empty_rows` keeps rows of only delimiters that precede a data row.
    """
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        content = text.encode()
    detected = find_header(text, name, expected_keys)
    if detected is None:
        raise SweepError(f"{name} is empty. It needs a header line, followed by data rows.")
    delimiter, header = detected
    records = _split_records(text, content, delimiter, header, name)
    table, line_numbers, comment_line_numbers = _merge_irregular_lines(records, header, name)

    is_header = _match_rows(table, header.cells)
    is_empty = _match_rows(table, [""] * table.num_columns)
    is_data = ~is_header & ~is_empty
    if keep_empty_rows and is_empty.any() and is_data.any():
        lines = text.split("\n")
        for row in np.flatnonzero(is_empty[: np.flatnonzero(is_data)[-1]]):
            is_data[row] = bool(lines[line_numbers[row] - 1].strip(" "))
    notes = []
    if skipped_numbers := sorted([*comment_line_numbers, *line_numbers[is_header]]):
        locations = format_list([f"{name}:{number}" for number in skipped_numbers])
        count_text = format_count(len(skipped_numbers), "line")
        notes.append(f"Skipped {count_text} with a comment or a repeated header: {locations}.")
    if not is_data.all():
        table, line_numbers = table.filter(is_data), line_numbers[is_data]

    columns = list(zip(header.cells, table.columns, strict=True))
    unnamed_column_numbers = [
        str(number)
        for number, (heading, column) in enumerate(columns, 1)
        if not heading and not _match_rows(pa.table([column], [""]), [""]).all()
    ]
    if unnamed_column_numbers:
        count_text = format_count(len(unnamed_column_numbers), "column")
        notes.append(f"Excluded {count_text} of {name} with no name: number {format_list(unnamed_column_numbers)}.")
    named_columns = [(heading, pd.Series(column, dtype="str")) for heading, column in columns if heading]
    return replace(make_source_table(name, named_columns, line_numbers, f"{name}:"), delimiter=delimiter, notes=notes)


def _split_records(text: str, content: bytes, delimiter: str, header: CsvLine, name: str) -> _Records:
    """Split the records that follow `header`, with at least one column per cell of the header."""
    first_lines = islice(iter_csv_lines(text, delimiter, name), MAX_HEADER_SEARCH_LINES + 10)
    cell_counts = Counter(len(line.cells) for line in first_lines if line.number > header.number)
    column_count = max(cell_counts, key=cell_counts.__getitem__, default=0)  # Rows can have trailing delimiters.
    column_count = max(column_count, _count_required_cells(header))

    if header.number > 1:
        text = text.split("\n", header.number - 1)[-1]
        content = content.split(b"\n", header.number - 1)[-1]
    has_quotes = '"' in text
    if not content.endswith(b"\n"):
        content += b"\n"
    if has_quotes:
        content = _remove_spaces_before_quotes(content, delimiter)
    table, irregular_rows = _read_text_columns(content, delimiter, column_count, has_quotes=has_quotes)

    is_regular = np.ones(table.num_rows + len(irregular_rows), dtype=bool)
    is_regular[[row.number - 1 for row in irregular_rows]] = False
    line_counts = np.ones(len(is_regular), dtype=np.int64)
    if has_quotes and len(_find_character(content, "\n")) != len(is_regular):
        line_counts[is_regular] += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
        line_counts[~is_regular] += np.array([row.text.count("\n") for row in irregular_rows], dtype=np.int64)
    offsets = np.cumsum(line_counts) - line_counts
    line_numbers = header.number + offsets
    if len(multiline_records := np.flatnonzero(line_counts > 1)):
        lines = text.removesuffix("\n").split("\n")
        for record in multiline_records:
            if len(record_lines := lines[offsets[record] : offsets[record] + line_counts[record]]) > 1:
                check_multiline_record([f"{line}\n" for line in record_lines], delimiter, line_numbers[record], name)

    irregular_lines = [
        line._replace(number=int(line_numbers[row.number - 1]))
        for row in irregular_rows
        if row.number > 1
        for line in iter_csv_lines(row.text, delimiter, name)
    ]
    header_rows = int(is_regular[0])
    return _Records(table[header_rows:], line_numbers[is_regular][header_rows:], irregular_lines)


def _find_character(content: bytes, character: str) -> np.ndarray:
    """Return the indices of an ASCII `character`. Scanning in blocks avoids allocating a mask as large as the file."""
    codes = np.frombuffer(content, np.uint8)
    starts = range(0, len(codes), _SCAN_BYTES)
    return np.concatenate([start + np.flatnonzero(codes[start:][:_SCAN_BYTES] == ord(character)) for start in starts])


def _remove_spaces_before_quotes(content: bytes, delimiter: str) -> bytes:
    """Move the opening quote of each cell to its first character, the only position where pyarrow recognizes it."""
    characters = np.frombuffer(content, np.uint8)
    if not (characters[_find_character(content, '"') - 1] == ord(" ")).any():
        return content
    return re.sub(rf'(?<![^\n{delimiter}]) *+("(?:[^"]++|"")*+"?)'.encode(), rb"\1", content)


def _read_text_columns(
    content: bytes, delimiter: str, column_count: int, *, has_quotes: bool
) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
    """Return the records that have `column_count` cells, and the other records. A blank line has empty cells."""
    irregular_rows = []

    def collect_row(row: arrow_csv.InvalidRow) -> str:
        irregular_rows.append(row)
        return "skip"

    column_names = [str(column) for column in range(column_count)]
    convert_options = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(column_names, pa.large_string()), check_utf8=False
    )
    parse_options = arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False)
    if len(content) > _THREADED_BLOCK_BYTES:
        read_options = arrow_csv.ReadOptions(column_names=column_names, block_size=_THREADED_BLOCK_BYTES)
        with suppress(pa.ArrowInvalid):  # A record is irregular, or longer than a block.
            return arrow_csv.read_csv(pa.BufferReader(content), read_options, parse_options, convert_options), []

    # pyarrow numbers the irregular records only without threads.
    read_options = arrow_csv.ReadOptions(
        column_names=column_names, use_threads=False, block_size=min(len(content) + 1, _MAX_BLOCK_BYTES)
    )
    parse_options.invalid_row_handler = collect_row
    return arrow_csv.read_csv(pa.BufferReader(content), read_options, parse_options, convert_options), irregular_rows


def _count_required_cells(header: CsvLine) -> int:
    return max(column for column, heading in enumerate(header.cells) if heading) + 1


def _merge_irregular_lines(records: _Records, header: CsvLine, name: str) -> tuple[pa.Table, np.ndarray, list[int]]:
    """Return one column per cell of `header`, the line number of each row, and the line numbers of comments."""
    table, line_numbers, irregular_lines = records
    width, required_count = len(header.cells), _count_required_cells(header)
    comment_lines = [
        line for line in irregular_lines if len(line.cells) == 1 < required_count and "\n" not in line.cells[0]
    ]
    comment_line_numbers = {line.number for line in comment_lines}
    data_lines = [line for line in irregular_lines if line.number not in comment_line_numbers]
    invalid_lines = [
        (line.number, len(line.cells))
        for line in data_lines
        if len(line.cells) < required_count or line.has_extra_cells(width)
    ]
    if table.num_columns > width:
        extra_columns = table.select(range(width, table.num_columns))
        has_extra_cells = ~_match_rows(extra_columns, [""] * extra_columns.num_columns)
        invalid_lines += [(number, table.num_columns) for number in line_numbers[has_extra_cells][:1]]
    if invalid_lines:
        number, cell_count = min(invalid_lines)
        raise SweepError(
            f"{name}:{number} has {format_count(cell_count, 'cell')}, but the header on line {header.number} has "
            f"{required_count}. Correct the line, and quote cells that contain the delimiter."
        )

    padding = [pa.repeat(pa.scalar("", pa.large_string()), table.num_rows)] * (width - table.num_columns)
    table = pa.table([*table.columns[:width], *padding], [str(column) for column in range(width)])
    if data_lines:
        columns = [[line.get_cell(column) for line in data_lines] for column in range(width)]
        line_numbers = np.concatenate([line_numbers, [line.number for line in data_lines]])
        order = np.argsort(line_numbers)
        table = pa.concat_tables([table, pa.table(columns, schema=table.schema)]).take(order)
        line_numbers = line_numbers[order]
    return table, line_numbers, sorted(comment_line_numbers)


def _match_rows(table: pa.Table, cells: list[str]) -> np.ndarray:
    """Return a mask of the rows that equal `cells`, ignoring surrounding whitespace and a byte-order mark."""
    rows = None
    for column, cell in zip(table.columns, cells, strict=True):
        candidates = column if rows is None else column.take(rows)
        matches = np.flatnonzero(pc.equal(pc.utf8_trim(candidates, " \t\n\xa0\u3000\ufeff"), cell).to_numpy())
        rows = matches if rows is None else rows[matches]
        if not len(rows):
            break
    row_mask = np.zeros(table.num_rows, dtype=bool)
    row_mask[rows] = True
    return row_mask
