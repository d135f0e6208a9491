"""Selection of the column whose groups, such as patients, must each stay in one split."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.report.formatting import format_count, format_list

NO_GROUP = -1

MIN_DEFAULT_GROUP_COUNT = 10
"""A column with fewer values is an ordinary feature, such as `donor` (0 or 1), unless its name is unambiguous."""

_PATIENT = "patient|subject|subj|participant"
_PERSON = f"{_PATIENT}|person|individual|user|customer|client|speaker|writer|donor"
_ID_WORD = "id|uid|uuid|guid|identifier|hash|barcode"
_NUMBER_WORD = "no|nr|nbr|num|number|key|idx|index|ref|reference"
_PREFIX = "(?:anon|anonymous|anonymized|hashed|unique|study)?"
_UNAMBIGUOUS_NAME_PATTERN = re.compile(
    rf"id(?:{_PERSON})|{_PREFIX}(?:{_PERSON})(?:{_ID_WORD})|.*(?:{_PATIENT})(?:{_ID_WORD})"
    rf"|{_PREFIX}(?:{_PATIENT})(?:{_NUMBER_WORD})"
    r"|(?:case|study|lesion|slide|session|household|family)u?id|usubjid|mrn"
)
_AMBIGUOUS_NAME_PATTERN = re.compile(
    rf"{_PERSON}|(?:id)?group|pid|{_PREFIX}(?:{_PERSON}|group)(?:{_ID_WORD}|{_NUMBER_WORD}|code|name)"
)
"""Names that also denote categories or counts, such as a treatment group or a school subject."""
_PATIENT_NAME_PATTERN = re.compile(f"{_PATIENT}|mrn")


@dataclass(frozen=True, kw_only=True)
class GroupColumn:
    name: str
    """The column's key in the mapping that it was selected from."""
    groups: np.ndarray
    """int64 [rows]: the group index of each row, or `NO_GROUP` for an empty cell."""
    note: str
    """The message for the data summary."""

    @property
    def group_count(self) -> int:
        return int(self.groups.max(initial=NO_GROUP)) + 1


def select_group_column(columns: Mapping[str, pd.Series], group: str | None) -> GroupColumn | None:
    """Return the column that defines the groups, or None if rows are independent.

    Args:
        columns: The cells of every row by column heading, without the target and split columns.
        group: A column name, "" for no grouping, or None for the default: a column that is named like an identifier
            of a patient, subject, user or group and whose values repeat.
    """
    if group is None:
        candidates = [_read_groups(name, columns[name]) for name in columns if is_group_name(name)]
        return _select_default_column(list(filter(_has_repeated_identifiers, candidates)))
    if not group:
        return None
    names = [name for name in columns if name == group or _strip_name(name) == _strip_name(group)]
    if not names:
        available = f"Use one of {format_list(list(map(repr, columns)), 20)}" if columns else "It has no other columns"
        raise SweepError(f"group={group!r} is not a column of the data. {available}.")
    name = group if group in names else names[0]
    return _read_groups(name, columns[name])


def is_group_name(heading: str) -> bool:
    """Return whether `heading` is named like an identifier of a patient, subject, user or group."""
    name = _strip_name(heading)
    return bool(_UNAMBIGUOUS_NAME_PATTERN.fullmatch(name) or _AMBIGUOUS_NAME_PATTERN.fullmatch(name))


def _select_default_column(candidates: list[GroupColumn]) -> GroupColumn | None:
    """Return the candidate with the fewest groups, preferring those that have enough and keep each patient whole."""
    candidates = sorted(candidates, key=lambda c: (c.group_count < MIN_DEFAULT_GROUP_COUNT, c.group_count))
    patients = [column for column in candidates if _PATIENT_NAME_PATTERN.search(_strip_name(column.name))]
    return next((column for column in candidates if not patients or _contains_groups(column, patients[0])), None)


def _contains_groups(outer: GroupColumn, inner: GroupColumn) -> bool:
    """Return whether each group of `inner` lies within one group of `outer`."""
    pairs = pd.DataFrame({"inner": inner.groups, "outer": outer.groups})[inner.groups != NO_GROUP].drop_duplicates()
    return len(pairs) == inner.group_count and bool((pairs["outer"] != NO_GROUP).all())


def _strip_name(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _read_groups(name: str, cells: pd.Series) -> GroupColumn:
    codes, values = pd.factorize(cells)
    # Files of one dataset may store the same identifier as a number and as text.
    texts = pd.Series([str(value).strip() or None for value in values], dtype=object)
    groups = np.append(pd.factorize(texts)[0], NO_GROUP)[codes].astype(np.int64)
    count_text = format_count(int(groups.max(initial=NO_GROUP)) + 1, "group")
    note = f"Grouped by {name!r}: sampled splits keep each of the {count_text} whole. To disable, pass --set group=''."
    return GroupColumn(name=name, groups=groups, note=note)


def _has_repeated_identifiers(column: GroupColumn) -> bool:
    minimum_count = 2 if _UNAMBIGUOUS_NAME_PATTERN.fullmatch(_strip_name(column.name)) else MIN_DEFAULT_GROUP_COUNT
    return bool(minimum_count <= column.group_count < np.count_nonzero(column.groups != NO_GROUP))
