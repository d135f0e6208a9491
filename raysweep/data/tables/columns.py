"""Column type inference and value parsing, shared by training and prediction."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.integer_text import normalize_integer_categories
from raysweep.data.tables.cells import Cells, has_value
from raysweep.data.tables.dates import ISO_FORMAT, matches_date_pattern, parse_dates
from raysweep.data.tables.numbers import (
    DECIMAL_MARKS,
    find_common_unit,
    is_number,
    normalize_number_text,
    parse_numbers,
)
from raysweep.data.tables.source_table import SourceTable

_SAMPLE_CELLS = 1000


@dataclass(frozen=True, kw_only=True)
class Column:
    """The type and format of a column. The field names are JSON keys of exported models.

    The default of each field is the behavior of the models that lack its key.
    """

    name: str
    kind: Literal["number", "date", "category"]
    unit: str = ""
    """An optional currency symbol or unit suffix of the numbers."""
    date_format: str = ""
    """The format to use if a file's dates are ambiguous between day-first and month-first."""
    is_case_sensitive: bool = False
    """Whether categories keep their letter case."""
    rejects_ambiguous_century: bool = False
    """Whether a two-digit year from 40 to 68 is an error instead of a year of the 21st century."""

    def parse_values(self, table: SourceTable, error_hint: str = "") -> pd.Series:
        """Parse this column of `table`: text for categories, otherwise float64 with NaN for empty cells.

        `error_hint` is appended to the error message for an invalid cell.
        """
        cells = table.get_cells(self.name)
        if self.kind == "category":
            text = cells.distinct_cased_text if self.is_case_sensitive else cells.distinct_text
            return cells.expand(normalize_integer_categories(text))
        if self.kind == "number" and (plain := cells.plain_numbers) and _has_decimal_mark(table, plain.decimal):
            return pd.Series(plain.values, copy=False)
        if self.kind == "date" and cells.iso_days is not None:
            return pd.Series(cells.iso_days, copy=False)
        values = self._parse_numbers(cells, table) if self.kind == "number" else self._parse_dates(cells, table)
        example = "12.5" if self.kind == "number" else "2024-01-31"
        self.reject_cells(
            table,
            has_value(cells.distinct_text) & ~np.isfinite(values),
            f"isn't a {self.kind} like {example}. Correct or clear the cell{error_hint}",
        )
        return cells.expand(values)

    def _parse_numbers(self, cells: Cells, table: SourceTable) -> pd.Series:
        text = normalize_number_text(cells.distinct_text, self.unit)
        candidates = {mark: parse_numbers(text, mark) for mark in DECIMAL_MARKS}
        with_point, with_comma = candidates.values()
        is_ambiguous = with_point.notna() & with_comma.notna() & (with_point != with_comma)
        if not is_ambiguous.any():
            return max(with_point, with_comma, key=lambda values: cells.count_rows(values.notna()))
        if mark := table.decimal or table.inferred_decimal:
            return candidates[mark]
        if table.delimiter != "," or text[is_ambiguous].str.contains(",").any():
            self.reject_cells(
                table,
                is_ambiguous,
                "could have a decimal mark or a thousands separator. Train with --set decimal=. or --set decimal=, "
                "or write it as 1234 or 1.2340",
            )
        return with_point

    def _parse_dates(self, cells: Cells, table: SourceTable) -> pd.Series:
        reading, *alternatives = parse_dates(cells.distinct_text, self.date_format)
        for alternative in alternatives:
            fields = "the day or the month" if alternative.date_format.startswith("%m") else "the day or the year"
            is_ambiguous = reading.days.notna() & (reading.days != alternative.days)
            self.reject_cells(table, is_ambiguous, f"could have {fields} first. Write dates as 2024-01-31")
        if self.rejects_ambiguous_century:
            self.reject_cells(
                table, reading.has_ambiguous_century, "could be in the 1900s or the 2000s. Write years with four digits"
            )
        return reading.days

    def reject_cells(self, table: SourceTable, distinct_mask: pd.Series, problem: str) -> None:
        """Raise `SweepError` for the first row, if any, whose distinct value is selected by `distinct_mask`."""
        if distinct_mask.any():
            cells = table.get_cells(self.name)
            row = int(cells.expand(distinct_mask).argmax())
            location = table.format_locations([row])
            raise SweepError(f"{location}: {cells.get_text()[row]!r:.60} in column {self.name!r} {problem}.")


def _has_decimal_mark(table: SourceTable, mark: str) -> bool:
    return not mark or mark == (table.decimal or table.inferred_decimal or ("." if table.delimiter == "," else None))


def infer_column(table: SourceTable, key: str) -> Column:
    """Infer the type from the majority of cells, so that a typo is reported and doesn't make numbers categorical."""
    name, cells = table.headings[key], table.columns[key]
    if cells.has_numeric_dtype or cells.plain_numbers:
        return Column(name=name, kind="number")
    if cells.iso_days is not None:
        return Column(name=name, kind="date", date_format=ISO_FORMAT, rejects_ambiguous_century=True)
    sample = cells.sample_rows(_SAMPLE_CELLS)
    present_count, date_count, number_count, unit = _count_kinds(sample)
    is_decisive = present_count >= _SAMPLE_CELLS / 10 and (
        date_count + number_count < 0.1 * present_count or date_count > 0.9 * present_count
    )
    if sample is not cells and not is_decisive:
        present_count, date_count, number_count, unit = _count_kinds(cells)
    if date_count > present_count / 2:
        date_format = _infer_date_format(sample) or _infer_date_format(cells)
        return Column(name=name, kind="date", date_format=date_format, rejects_ambiguous_century=True)
    if number_count >= present_count / 2:
        return Column(name=name, kind="number", unit=unit)
    return Column(name=name, kind="category")


def _infer_date_format(cells: Cells) -> str:
    readings = parse_dates(cells.distinct_text)
    return readings[0].date_format if len(readings) == 1 else ""


def _count_kinds(cells: Cells) -> tuple[int, int, int, str]:
    """Return the number of non-empty cells, of dates and of numbers, and the unit of the numbers."""
    text = cells.distinct_text
    is_present = has_value(text)
    if not text.str.contains(r"\d").any():
        return cells.count_rows(is_present), 0, 0, ""
    unit = find_common_unit(cells.expand(text, np.flatnonzero(cells.expand(is_present))[:_SAMPLE_CELLS]))
    number_text = normalize_number_text(text, unit)
    is_numeric = is_number(number_text, ".") | is_number(number_text, ",")
    return (
        cells.count_rows(is_present),
        cells.count_rows(matches_date_pattern(text)),
        cells.count_rows(is_numeric),
        unit,
    )
