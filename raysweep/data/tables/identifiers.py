"""Detection of columns that identify rows. A model could only memorize them or learn the row order from them."""

import re
from collections.abc import Sequence

import numpy as np

from raysweep.data.groups import is_group_name
from raysweep.data.tables.columns import Column
from raysweep.data.tables.source_table import SourceTable

MIN_RUNNING_NUMBER_ROWS = 10

_ID_HEADING_PATTERN = re.compile(r"(?i:(?:.*[ _-])?id|index|row|unnamed: \d+)|.*[a-z]I[dD]")
_INTEGER_ID_PATTERN = re.compile(r"id .*|(?:.* )?(?:id|no|nr|number|key|idx|uid|serial|#)")
"""Matches the words of a name under which mostly distinct integers are IDs."""
_COUNTER_PATTERN = re.compile(
    r"id.*|.*(?:id|no|nr|num|nummer|number|index|idx|key|code)s?|(?:no|nr|num|number|index|row) .*"
    r"|seq|sequence|record|entry|line|case|obs|observation|sample|item|order|invoice|ticket|respondent|ref|reference"
)
"""Matches names that also denote quantities, such as "paid" or "num visits". The values must be running numbers."""
_COORDINATE_PATTERN = re.compile(r".*(?:year|quarter|month|week|day|hour|minute|second|time|period|step|age).*|[txyz]")


def is_identifier(tables: Sequence[SourceTable], column: Column) -> bool:
    """Return whether `column` holds IDs or free text. `tables` starts with the first training table."""
    cells = tables[0].get_cells(column.name)
    if column.kind == "category" or _ID_HEADING_PATTERN.fullmatch(column.name):
        return cells.is_mostly_distinct()
    if not cells.plain_numbers or not _are_integers(cells.plain_numbers.values):
        return False
    words = " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).casefold()))
    if _COORDINATE_PATTERN.fullmatch(words.removesuffix(" number").removesuffix(" no").rpartition(" ")[2]):
        return False
    if _INTEGER_ID_PATTERN.fullmatch(words):
        return cells.is_mostly_distinct()
    steps = np.diff(cells.plain_numbers.values)
    is_sorted = bool((steps > 0).all() or (steps < 0).all())
    has_counter_name = bool(_COUNTER_PATTERN.fullmatch(words)) or is_group_name(column.name)
    if len(steps) + 1 < MIN_RUNNING_NUMBER_ROWS or not (is_sorted or has_counter_name):
        return False
    all_numbers = [table.get_cells(column.name).plain_numbers for table in tables]
    values = np.concatenate([numbers.values for numbers in all_numbers if numbers])
    is_consecutive = _are_consecutive(values) or _are_consecutive(cells.plain_numbers.values)
    return (is_sorted or is_consecutive) if has_counter_name else is_consecutive and values.min() in (0, 1)


def _are_integers(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def _are_consecutive(values: np.ndarray) -> bool:
    """Return whether `values` are distinct and fill their range, apart from the gaps that deleted rows leave."""
    return bool(np.ptp(values) < 1.25 * len(values)) and len(np.unique(values)) == len(values)
