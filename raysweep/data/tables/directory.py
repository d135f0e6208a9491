"""Assignment of the files in a directory to splits."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from raysweep.config.errors import SweepError
from raysweep.data.files import list_directory_files
from raysweep.data.shards import CARD_NAME, assign_file_splits
from raysweep.data.split_names import SPLITS, find_table_split
from raysweep.data.tables.reader import PARQUET_SUFFIX, TEXT_SUFFIXES, is_table_file, remove_compression_suffix
from raysweep.report.formatting import format_list


def find_split_files(source: str, notes: list[str]) -> list[tuple[str, Path]]:
    """Return pairs of a split and a file in the order of `SPLITS`, and append a note on the other files."""
    files = list_directory_files(Path(source).expanduser())
    table_names = list(filter(is_table_file, files))
    if table_names and CARD_NAME in files and re.search(rb"(?m)^configs:", files[CARD_NAME].read_bytes()):
        file_splits = assign_file_splits(table_names, source, files.pop(CARD_NAME))
        if skipped_names := [name for name in table_names if name not in file_splits]:
            notes.append(
                f"Skipped tables of other splits or configurations in {CARD_NAME}: {format_list(skipped_names)}."
            )
    else:
        file_splits = _assign_splits_by_name(table_names, source, notes)
    if other_names := sorted(files.keys() - table_names):
        notes.append(f"Skipped files that aren't tables: {format_list(other_names)}.")
    return [(split, files[name]) for split in SPLITS for name in table_names if file_splits.get(name) == split]


def _assign_splits_by_name(table_names: list[str], source: str, notes: list[str]) -> dict[str, str]:
    names_by_split: dict[str | None, list[str]] = defaultdict(list)
    for name in table_names:
        names_by_split[_find_split(name)].append(name)
    # A workbook or an archive next to a plain table is usually its origin, with the same rows.
    names_by_split = {split: list(filter(_is_plain, names)) or names for split, names in names_by_split.items()}
    if list(names_by_split) == [None] and len(names_by_split[None]) == 1:
        names_by_split = {"train": names_by_split[None]}
    if "train" not in names_by_split:
        contents = f"only {format_list(table_names)}" if table_names else "no CSV, .xlsx or Parquet file"
        raise SweepError(f"{source} has {contents}. Name the training table train.csv, or set --data to one file.")

    unassigned_names = names_by_split.pop(None, [])
    for split, names in names_by_split.items():
        if len(first_shards := {_get_shard_pattern(name): name for name in names}) > 1:
            raise SweepError(
                f"{source} has several {split} tables that aren't parts of one: {format_list([*first_shards.values()])}"
                ". Remove or rename all but one, or set --data to a subdirectory."
            )
    if unassigned_names:
        notes.append(f"Skipped tables with no split name in their path: {format_list(unassigned_names)}.")
    file_splits = {name: split for split in SPLITS for name in names_by_split.get(split, [])}
    if copy_names := sorted(set(table_names) - file_splits.keys() - set(unassigned_names)):
        notes.append(f"Skipped workbooks and archives, in favor of CSV or Parquet files: {format_list(copy_names)}.")
    return file_splits


def _find_split(name: str) -> str | None:
    return find_table_split(remove_compression_suffix(name), allow_shard_suffix=True)


def _is_plain(name: str) -> bool:
    return name.lower().endswith((*TEXT_SUFFIXES, PARQUET_SUFFIX))


def _get_shard_pattern(name: str) -> tuple[str, ...]:
    """Return a value that is equal for the shards of one table, such as train-00000-of-00002 and its successor."""
    path = PurePosixPath(remove_compression_suffix(name))
    if _find_split(path.name) is None:  # The directory is the split.
        return (str(path.parent),)
    return str(path.parent), re.sub(r"[-_ ]?\d+(-of-\d+.*)?$", "", path.stem).casefold(), path.suffix.lower()
