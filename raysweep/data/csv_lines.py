"""CSV parsing with line numbers and delimiter detection, for tables and label files."""

import csv
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.text_decoding import decode_text

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 2**31 - 1

_LINE_PATTERN = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")

Candidate = TypeVar("Candidate")
Score = tuple[int, ...]
"""Compared lexicographically. Higher is better."""


class CsvLine(NamedTuple):
    number: int
    cells: list[str]

    def get_cell(self, column: int | None) -> str:
        """Return the cell at index `column`, or "" if `column` is None or out of range."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    def count_column_names(self, normalized_names: Collection[str]) -> int:
        """Return how many of `normalized_names` occur in the line. A match indicates a header."""
        return len(set(map(normalize_column_name, self.cells)).intersection(normalized_names))

    def count_nonempty_cells(self) -> int:
        return sum(map(bool, self.cells))

    def has_extra_cells(self, column_count: int) -> bool:
        """Return whether a non-empty cell follows the first `column_count` cells."""
        return any(self.cells[column_count:])


def iter_csv_lines(content: bytes | str, delimiter: str, source_name: str) -> Iterator[CsvLine]:
    """Yield the non-blank lines with their cells stripped. `source_name` identifies the file in errors."""
    record_lines: list[str] = []

    def iter_text_lines() -> Iterator[str]:
        for match in _LINE_PATTERN.finditer(_get_text(content, source_name)):
            record_lines.append(match[0])
            yield match[0]

    csv.field_size_limit(MAX_CELL_CHARACTERS)
    line_number = 1
    for cells in csv.reader(iter_text_lines(), delimiter=delimiter, skipinitialspace=True):
        if len(record_lines) > 1:
            check_multiline_record(record_lines, delimiter, line_number, source_name)
        if any(stripped_cells := [unicodedata.normalize("NFC", cell).strip() for cell in cells]):
            yield CsvLine(line_number, stripped_cells)
        line_number += len(record_lines)
        record_lines.clear()


def _get_text(content: bytes | str, source_name: str) -> str:
    return content if isinstance(content, str) else decode_text(content, source_name).text


def check_multiline_record(lines: Sequence[str], delimiter: str, line_number: int, source_name: str) -> None:
    """Raise `SweepError` if a stray quote, and not a cell with line breaks, joins `lines` into one record."""
    cell_pattern = rf'(?: *"(?:[^"]++|"")*+" *|(?! *")[^{delimiter}]*+)'
    is_well_formed = re.fullmatch(rf"{cell_pattern}(?:[{delimiter}]{cell_pattern})*+\s*", "".join(lines))
    if not is_well_formed or _are_separate_rows(lines, delimiter):
        raise SweepError(
            f"{source_name}:{line_number} has a quote that isn't closed on its line, which joins lines {line_number} "
            f'to {line_number + len(lines) - 1} into one row. Remove the quote, or write the cell as """text".'
        )


def _are_separate_rows(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `lines` have equal cell counts and a common column with digits, as between two ditto marks."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if len(rows[0]) == 1 or any(len(row) != len(rows[0]) for row in rows):
        return False
    unquoted_columns = (cells for cells in zip(*rows, strict=True) if '"' not in cells[0])
    return len(rows) >= 5 or any(all(re.search(r"\d", cell) for cell in cells) for cells in unquoted_columns)


def detect_delimiter(
    content: bytes | str,
    source_name: str,
    score_candidates: Callable[[Iterator[CsvLine]], Iterable[tuple[Score, Candidate]]],
) -> tuple[str, Candidate] | None:
    """Parse `content` with each delimiter, and return the highest-scoring candidate and its delimiter.

    `score_candidates` receives the lines of one parse and yields scored candidates, such as header lines.
    Ties go to the first candidate of the first delimiter. Return None if there is no candidate.
    """
    text = _get_text(content, source_name)
    quote_errors: dict[str, SweepError] = {}

    def iter_lines_until_error(delimiter: str) -> Iterator[CsvLine]:
        # Correct quoting is malformed under a wrong delimiter, so only the selected delimiter's error is raised.
        try:
            yield from iter_csv_lines(text, delimiter, source_name)
        except SweepError as error:
            quote_errors[delimiter] = error

    scored_candidates = (
        (score, delimiter, candidate)
        for delimiter in DELIMITERS
        for score, candidate in score_candidates(iter_lines_until_error(delimiter))
    )
    best = max(scored_candidates, key=lambda scored: scored[0], default=None)
    for delimiter in best[1] if best else DELIMITERS:
        if delimiter in quote_errors:
            raise quote_errors[delimiter]
    return None if best is None else best[1:]
