"""Combination of label files with class directories. Each file is either used or named in a note with the reason."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.files import FileTree
from raysweep.data.images.image_index import ImageIndex
from raysweep.data.images.label_columns import find_label_heading, read_row_labels, read_row_splits
from raysweep.data.images.label_tables import LABEL_FILE_SUFFIXES, LabelTable, read_label_table
from raysweep.data.images.listing import ImageRow, Label, clear_placeholder_labels
from raysweep.data.split_names import parse_split_name
from raysweep.report.formatting import format_count, format_list

_LABEL_FILE_STEM = "labels"
_METADATA_FILE_STEMS = ("metadata", "_classes")
"""The names that Hugging Face's imagefolder and Roboflow use."""
_UNSUPPORTED_FILE_PATTERN = re.compile(
    r".*\.(xlsx?|ods|[ct]sv\.(gz|bz2|xz|zip))|.*(label|annotation|class|meta|truth|split|train|val|test).*\.(txt|json|xml|mat)"
)
_PREDICTION_HEADINGS = {"label", "probability"}


@dataclass(frozen=True, kw_only=True)
class LabeledRows:
    rows: list[ImageRow]
    cells: dict[str, dict[str, str]]
    """The cells of the columns that hold neither labels nor splits, by heading and image name."""
    notes: list[str]


@dataclass(kw_only=True)
class _Annotations:
    """The content of label files, by image name."""

    labels: dict[str, Label] = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    cells: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    unmatched_references: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_label_files(tree: FileTree) -> list[str]:
    """Return the files that may contain labels, splits or groups."""
    return [name for name in tree.names if name.lower().endswith(LABEL_FILE_SUFFIXES)]


def apply_label_files(
    tree: FileTree, image_names: list[str], directory_rows: list[ImageRow], *, has_splits: bool, group: str | None
) -> LabeledRows:
    """Return `directory_rows` with the labels and splits of the label files in `tree`.

    Args:
        tree: The dataset's files.
        image_names: Every image, including those that the directory layout assigns to no split.
        directory_rows: The splits and classes according to directory names.
        has_splits: Whether there are split directories.
        group: The `group` setting.
    """
    has_classes = any(row.label for row in directory_rows if row.split == "train")
    file_names = find_label_files(tree)
    directory_splits = {row.name: row.split for row in directory_rows} if has_splits else {}
    image_index = ImageIndex(image_names if file_names else [], directory_splits)
    skipped_files: dict[str, list[str]] = defaultdict(list)
    tables = _read_tables(tree, file_names, image_index, skipped_files, has_classes=has_classes)
    label_tables = _select_label_tables(tables, has_classes=has_classes)

    annotations = _Annotations()
    for table in label_tables:
        _add_annotations(annotations, table, image_index, group)
    has_file_labels = any(annotations.labels.values())
    if not has_file_labels and (label_tables or (file_names and not has_classes)):
        raise SweepError(_describe_missing_labels(tree, file_names, image_names))
    if has_classes and has_file_labels:
        has_file_labels = _merge_directory_labels(annotations, directory_rows, label_tables)
    for table in tables:
        if not any(table is label_table for label_table in label_tables):
            _add_auxiliary_table(annotations, table, image_index, skipped_files, has_splits=has_splits)

    if has_file_labels:
        rows = [
            ImageRow(name, directory_splits.get(name, "train"), annotations.labels.get(name)) for name in image_names
        ]
    else:
        rows = directory_rows
    rows = [row._replace(split=annotations.splits.get(row.name, row.split)) for row in rows]
    notes = list(dict.fromkeys(annotations.notes))
    if references := annotations.unmatched_references:
        notes.append(
            f"Found no image for {format_count(len(references), 'label file row')}: {format_list(references)}."
        )
    notes += [f"Skipped {format_list(names)}: {reason}." for reason, names in skipped_files.items()]
    rows = clear_placeholder_labels(rows) if has_file_labels else rows
    return LabeledRows(rows=rows, cells=annotations.cells, notes=notes)


def describe_unsupported_files(tree: FileTree) -> list[str]:
    """Return a note on the files that are named like label files but have an unsupported format."""
    names = [name for name in tree.names if _UNSUPPORTED_FILE_PATTERN.fullmatch(name.rpartition("/")[2].lower())]
    return [f"Skipped {format_list(names)}: label files must be CSV, TSV, JSON Lines or Parquet."] if names else []


def _get_stem(name: str) -> str:
    return PurePosixPath(name).stem.lower()


def _describe_missing_labels(tree: FileTree, file_names: list[str], image_names: list[str]) -> str:
    return (
        f"Found no labels for the images of {tree.source} in {format_list(file_names)}. Provide a column of "
        f"file names, such as {image_names[0]!r}, and a column of labels, or create one directory per class."
    )


def _read_tables(
    tree: FileTree, names: list[str], image_index: ImageIndex, skipped_files: dict[str, list[str]], *, has_classes: bool
) -> list[LabelTable]:
    """Return the files that refer to images, and add the others to `skipped_files` under their reason."""
    has_named_file = _LABEL_FILE_STEM in map(_get_stem, names)
    tables = []
    for name in names:
        stem = _get_stem(name)
        if "submission" in stem:
            skipped_files["a sample submission has placeholder labels"].append(name)
            continue
        try:
            table = read_label_table(tree, name, image_index)
        except SweepError as error:
            if stem in (_LABEL_FILE_STEM, *_METADATA_FILE_STEMS) or not (has_classes or has_named_file):
                raise
            skipped_files[str(error).rstrip(".")].append(name)
            continue
        if table is None:
            skipped_files["no column names an image"].append(name)
        elif has_classes and table.columns.keys() >= _PREDICTION_HEADINGS:
            skipped_files["it holds a model's predictions, so the class directories are the labels"].append(name)
        else:
            tables.append(table)
    return tables


def _select_label_tables(tables: list[LabelTable], *, has_classes: bool) -> list[LabelTable]:
    """Return the tables that define the labels. A file of credits or predictions must not override directories."""
    stems = [_get_stem(table.name) for table in tables]
    if _LABEL_FILE_STEM in stems:
        return [
            table
            for table, stem in zip(tables, stems, strict=True)
            if stem == _LABEL_FILE_STEM or parse_split_name(stem)
        ]
    if has_classes:
        return [
            table
            for table, stem in zip(tables, stems, strict=True)
            if stem == "_classes" or (stem in _METADATA_FILE_STEMS and find_label_heading(table.columns))
        ]
    # A file without a label column, such as a list of patients, is auxiliary if another file labels its images.
    labeled_references = {cell for table in tables if find_label_heading(table.columns) for cell in table.references}
    return [
        table
        for table in tables
        if find_label_heading(table.columns) or labeled_references.isdisjoint(table.references)
    ]


def _add_annotations(
    annotations: _Annotations,
    table: LabelTable,
    image_index: ImageIndex,
    group: str | None,
    *,
    reads_labels: bool = True,
    reads_splits: bool = True,
) -> None:
    columns: dict[str, pd.Series] = dict(table.columns)
    empty_values = [None] * len(table.references)
    splits = read_row_splits(table, columns, annotations.notes) if reads_splits else empty_values
    labels = read_row_labels(table, columns, group, annotations.notes) if reads_labels else empty_values
    annotations.unmatched_references += table.unmatched_references
    column_cells = [(annotations.cells[heading], cells.tolist()) for heading, cells in columns.items()]
    for index, (reference, location) in enumerate(zip(table.references, table.locations, strict=True)):
        split, label = splits[index], labels[index]
        matches = image_index.find_images(reference, table.name, split)
        if len(matches) > 1:
            raise SweepError(
                f"{location}: {reference!r} matches several images: {format_list(matches)}. Use the full path."
            )
        (name,) = matches
        split = split or image_index.directory_splits.get(name, "train")
        earlier = annotations.labels.setdefault(name, label), annotations.splits.setdefault(name, split)
        if earlier != (label, split):
            raise SweepError(
                f"{location}: {reference!r} is listed as {label!r} in {split}, and "
                f"earlier as {earlier[0]!r} in {earlier[1]}. List each image once."
            )
        for cells_by_name, cells in column_cells:
            cells_by_name.setdefault(name, cells[index])


def _add_auxiliary_table(
    annotations: _Annotations,
    table: LabelTable,
    image_index: ImageIndex,
    skipped_files: dict[str, list[str]],
    *,
    has_splits: bool,
) -> None:
    """Add the columns of a file that doesn't define labels, and its splits unless there are split directories."""
    auxiliary = _Annotations()
    try:
        _add_annotations(auxiliary, table, image_index, None, reads_labels=False, reads_splits=not has_splits)
    except SweepError as error:
        skipped_files[str(error).rstrip(".")].append(table.name)
        return
    held_out_splits = {name: split for name, split in auxiliary.splits.items() if split != "train"}
    if held_out_splits and not has_splits:
        annotations.splits |= held_out_splits
        annotations.notes.append(f"Read the splits from {table.name}.")
    for heading, cells in auxiliary.cells.items():
        annotations.cells[heading] = cells | annotations.cells[heading]
    if table.columns:
        annotations.notes.append(f"Took no labels from {table.name}. To use its labels, name it labels.csv.")
    elif not held_out_splits and not parse_split_name(_get_stem(table.name)):
        skipped_files["it has only file names"].append(table.name)


def _merge_directory_labels(
    annotations: _Annotations, directory_rows: list[ImageRow], tables: list[LabelTable]
) -> bool:
    """Return whether the labels of `tables` override the class directories, and if so add those of unlisted images."""
    file_names = format_list([table.name for table in tables])
    has_named_file = any(_get_stem(table.name) == _LABEL_FILE_STEM for table in tables)
    labeled_rows = [row for row in directory_rows if row.label]
    listed_rows = [row for row in labeled_rows if annotations.labels.get(row.name)]
    changed_names = [row.name for row in listed_rows if annotations.labels[row.name] != row.label]
    if not has_named_file and listed_rows and not changed_names:
        return False
    if not has_named_file and _is_class_renaming(annotations.labels, labeled_rows):
        annotations.notes.append(f"Used the directories' class names. {file_names} has the same classes, renamed.")
        return False
    if changed_names:
        annotations.notes.append(
            f"Read the labels from {file_names}, not from the directory names, which differ for "
            f"{format_count(len(changed_names), 'image')}: {format_list(changed_names, 3)}."
        )
    if _has_compatible_labels(annotations.labels, labeled_rows):
        # labels.csv selects the images of each split that it lists.
        complete_splits = {row.split for row in listed_rows if has_named_file}
        unlisted_labels = {
            row.name: row.label
            for row in labeled_rows
            if row.name not in annotations.labels and row.split not in complete_splits
        }
        if unlisted_labels:
            annotations.labels |= unlisted_labels
            count_text = format_count(len(unlisted_labels), "image")
            annotations.notes.append(f"Used the directory names as labels for {count_text} not in {file_names}.")
    return True


def _is_class_renaming(file_labels: dict[str, Label], labeled_rows: list[ImageRow]) -> bool:
    """Return whether `file_labels` map one-to-one to class directories, and are not a list of corrections."""
    listed_rows = [row for row in labeled_rows if file_labels.get(row.name)]
    pairs = {(row.label, file_labels[row.name]) for row in listed_rows}
    labels = {label for _, label in pairs}
    if not pairs or not len(pairs) == len(dict(pairs)) == len(labels):
        return False
    if not _has_compatible_labels(file_labels, labeled_rows):
        return True
    return len(pairs) > 1 and 2 * len(listed_rows) > sum(row.split == "train" for row in labeled_rows)


def _has_compatible_labels(file_labels: dict[str, Label], labeled_rows: list[ImageRow]) -> bool:
    """Return whether most `file_labels` outside the test split are names of class directories."""
    rows = [row for row in labeled_rows if row.split != "test"]
    classes = {row.label for row in rows}
    is_class = [label in classes for row in rows if (label := file_labels.get(row.name))]
    return 2 * sum(is_class) > len(is_class) or not is_class
