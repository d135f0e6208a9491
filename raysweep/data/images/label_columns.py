"""Selection of the label and split columns of one label file."""

import json
from contextlib import suppress
from pathlib import PurePosixPath

import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.column_names import normalize_column_name
from raysweep.data.groups import is_group_name
from raysweep.data.images.label_tables import LabelTable
from raysweep.data.images.listing import LABEL_COLUMNS, Label, convert_label_lists
from raysweep.data.integer_text import normalize_integer_label
from raysweep.data.split_names import SPLIT_COLUMN, find_split_column, parse_split_column, parse_split_name
from raysweep.report.formatting import format_list
from raysweep.targets.encoding import convert_indicators

_LABEL_HEADINGS = (*LABEL_COLUMNS, "choice")
"""Label Studio exports labels as "choice"."""
_ONE_HOT_VALUES = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}


def read_row_splits(table: LabelTable, columns: dict[str, pd.Series], notes: list[str]) -> list[str | None]:
    """Return each row's split, from a column or the file's name, and remove the split columns from `columns`."""
    file_split = parse_split_name(PurePosixPath(table.name).stem)
    if heading := _find_heading(columns, (SPLIT_COLUMN,)):
        splits = parse_split_column({location: cell for location, cell in columns.pop(heading).items() if cell})
        return [splits.get(location, file_split) for location in table.locations]
    candidates = {
        heading: cells.replace("", "train") if any(map(parse_split_name, set(cells))) else cells
        for heading, cells in columns.items()
        if heading != find_label_heading(columns) and len(columns) > 1
    }
    if (split_column := find_split_column(candidates)) is None:
        return [file_split] * len(table.locations)
    notes.append(split_column.note)
    for heading in split_column.names:
        del columns[heading]
    # A row that isn't flagged stays in the split of its file or directory.
    return [file_split if split == "train" else split for split in split_column.splits.tolist()]


def find_label_heading(columns: dict[str, pd.Series]) -> str | None:
    """Return the heading that is a recognized name for the label column, if there is one."""
    return _find_heading(columns, _LABEL_HEADINGS)


def read_row_labels(
    table: LabelTable, columns: dict[str, pd.Series], group: str | None, notes: list[str]
) -> list[Label]:
    """Return each row's label, and remove the label columns from `columns`. The column `group` is not a label."""
    candidates = [name for name in columns if normalize_column_name(name) != normalize_column_name(group or "")]
    candidates = [name for name in candidates if not is_group_name(name)] or candidates
    if heading := find_label_heading(columns):
        candidates = [heading]
    if len(candidates) > 1:
        flags = pd.DataFrame({name: columns[name].str.lower().map(_ONE_HOT_VALUES) for name in candidates})
        if table.has_header and flags.notna().all(axis=None):
            for name in candidates:
                del columns[name]
            return _decode_one_hot(flags.astype(bool))
        details = format_list(list(map(repr, candidates))) if table.has_header else "it has no header"
        raise SweepError(
            f"Can't determine which column of {table.source_name} contains the labels ({details}). Name it 'label'."
        )
    if not candidates:
        return [None] * len(table.locations)
    if table.has_header and not heading:
        notes.append(f"Read the labels from the column named {candidates[0]!r}.")
    cells = columns.pop(candidates[0])
    for location, cell in cells.drop_duplicates().items():
        if "\n" in cell or "\r" in cell:
            raise SweepError(f"{location} has a label that spans several lines. Remove the stray quote.")
    return list(map(_parse_label, cells))


def _parse_label(cell: str) -> Label:
    if cell.startswith('{"choices"'):  # Label Studio's export of several choices.
        with suppress(ValueError, TypeError):
            return tuple(map(str, json.loads(cell)["choices"]))
    return normalize_integer_label(cell.replace("\xa0", " ").strip("\0")) or ()


def _decode_one_hot(flags: pd.DataFrame) -> list[Label]:
    flags = flags[[name for name in flags if name.casefold() != "unlabeled"]]  # Roboflow's marker for no class.
    return convert_label_lists(convert_indicators(flags.to_numpy(), list(flags)))


def _find_heading(columns: dict[str, pd.Series], keys: tuple[str, ...]) -> str | None:
    return next((heading for key in keys for heading in columns if normalize_column_name(heading) == key), None)
