"""Reading of one worksheet of an Excel workbook, by way of CSV text."""

import re
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.tables.csv_table import find_header, parse_csv
from raysweep.data.tables.source_table import SourceTable
from raysweep.report.formatting import format_list


def read_workbook(path: Path, name: str, expected_keys: Collection[str], *, keep_empty_rows: bool) -> SourceTable:
    """Read the worksheet whose header has the most of `expected_keys`. Line numbers are its row numbers."""
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and other unused features.
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl passes on the errors of the zip and XML parsers, which share no base class.
        raise SweepError(f"Can't read {name} as an Excel workbook: {error}. Save it again.") from error
    texts = {
        sheet: frame.map(_format_cell, na_action="ignore").to_csv(header=False, index=False, lineterminator="\n")
        for sheet, frame in sheets.items()
    }
    match_counts = {
        sheet: detected[1].count_column_names(expected_keys)
        for sheet, text in texts.items()
        if (detected := find_header(text, name, expected_keys))
    }
    selected_sheet = max(match_counts, key=match_counts.__getitem__, default="")
    tied_sheets = [repr(sheet) for sheet, count in match_counts.items() if count == match_counts[selected_sheet] > 0]
    if len(tied_sheets) > 1:
        raise SweepError(
            f"{name} has several worksheets with the required columns: {format_list(tied_sheets)}. "
            "Save each as its own file, such as train.xlsx and test.xlsx."
        )
    sheet_text = texts.get(selected_sheet, "")
    table = parse_csv(sheet_text, sheet_text.encode(), name, expected_keys, keep_empty_rows=keep_empty_rows)
    if other_sheets := [repr(sheet) for sheet in match_counts if sheet != selected_sheet]:
        note = f"Read worksheet {selected_sheet!r} of {name}, and skipped {format_list(other_sheets)}."
        return replace(table, notes=[note, *table.notes])
    return table


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        # A fourth decimal digit shows that the point in 1.234 isn't a thousands separator.
        return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", str(cell))
    return " ".join(str(cell).split())
