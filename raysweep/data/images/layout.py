"""Inference of each image's split and class from the layout of a directory or a zip archive."""

from collections import defaultdict

import pandas as pd
from PIL import Image

from raysweep.config.errors import SweepError
from raysweep.data.files import FileTree
from raysweep.data.images.decode import IMAGE_FORMATS, read_image_bytes
from raysweep.data.images.label_files import apply_label_files, describe_unsupported_files, find_label_files
from raysweep.data.images.listing import ImageListing, ImageRow
from raysweep.data.split_names import HELD_OUT_SPLITS, SPLITS, list_split_words, list_words, parse_split_name
from raysweep.report.formatting import format_count, format_list

Directory = dict[str, list[str]]
"""Maps the full name of each image in a directory to its path components relative to that directory."""

_NON_CLASS_DIRECTORY_NAMES = {"images", "unknown", "unlabeled", "unlabelled"}
_SUPPORTED_SUFFIXES = "jpg jpeg jpe jfif png webp bmp gif tif tiff avif heic heif hif ppm pgm pbm"
# Listed as images so that they are reported as unreadable instead of being ignored.
_UNSUPPORTED_SUFFIXES = "jxl jp2 svg psd dcm dng cr2 cr3 nef arw"
IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in f"{_SUPPORTED_SUFFIXES} {_UNSUPPORTED_SUFFIXES}".split())


def list_tree(tree: FileTree, group: str | None) -> ImageListing:
    """List the images of `tree`, with splits and labels from its directory names or label files."""
    images = {name: name.split("/") for name in list_image_names(tree)}
    if not images:
        raise SweepError(
            f"There are no images in {tree.source}. "
            "Pass a directory or zip with one directory of images per class, or Parquet files."
        )
    root = images
    while len(directories := _group_by_subdirectory(root)) == 1:
        (root,) = directories.values()

    has_label_files = bool(find_label_files(tree))
    splits = _find_split_directories(root, tree.source, has_label_files=has_label_files)
    directory_rows = _list_directory_rows(splits or {"train": root})
    file_notes = describe_unsupported_files(tree)
    if not has_label_files and not any(row.label for row in directory_rows if row.split == "train"):
        raise SweepError(
            f"The training images in {tree.source} are all in one directory, so they have a single class or none. "
            + " ".join([*file_notes, "Create one directory per class, or add a labels.csv with file names and labels."])
        )
    labeled = apply_label_files(tree, list(images), directory_rows, has_splits=bool(splits), group=group)
    rows = sorted(labeled.rows, key=lambda row: (SPLITS.index(row.split), row.name))

    notes = [*labeled.notes, *file_notes]
    if not splits and {row.label for row in rows} >= directories.keys():
        notes += _check_class_directories(directories, tree.source)
    if skipped := sorted(images.keys() - {row.name for row in rows}):
        notes.append(f"Skipped {format_count(len(skipped), 'image')} in no split or class: {format_list(skipped)}.")
    return ImageListing(
        rows=rows,
        iter_contents=lambda start: (tree.read_bytes(row.name, read_image_bytes) for row in rows[start:]),
        columns={
            heading: pd.Series([cells.get(row.name, "") for row in rows], dtype=object)
            for heading, cells in labeled.cells.items()
        },
        notes=notes,
    )


def list_image_names(tree: FileTree) -> list[str]:
    """Return the names of the files that have an image suffix or an image header."""
    return [name for name in tree.names if name.lower().endswith(IMAGE_SUFFIXES) or _has_image_header(tree, name)]


def _has_image_header(tree: FileTree, name: str) -> bool:
    try:
        with tree.open_file(name) as file, Image.open(file, formats=IMAGE_FORMATS):
            return True
    except Exception:  # Pillow's parsers raise many exception types on non-images with a matching signature.
        return False


def _group_by_subdirectory(directory: Directory) -> dict[str, Directory]:
    subdirectories: dict[str, Directory] = defaultdict(dict)
    for name, components in directory.items():
        if len(components) > 1:
            subdirectories[components[0]][name] = components[1:]
    return dict(subdirectories)


def _has_class_subdirectories(directory: Directory) -> bool:
    """Return whether most images are in two or more subdirectories, which is typical of a split but not of a class."""
    subdirectories = _group_by_subdirectory(directory)
    return len(subdirectories) > 1 and 2 * sum(map(len, subdirectories.values())) > len(directory)


def _find_common_subdirectories(directories: dict[str, Directory]) -> list[str]:
    """Return the subdirectory names that all `directories` contain, if there are at least two of each."""
    name_sets = [set(_group_by_subdirectory(directory)) for directory in directories.values()]
    common_names = sorted(set.intersection(*name_sets)) if len(name_sets) > 1 else []
    return common_names if len(common_names) > 1 else []


def _check_class_directories(directories: dict[str, Directory], source: str) -> list[str]:
    """Raise `SweepError` if the class directories may be splits, and return notes on other ambiguities."""
    if split_names := _find_affixed_splits(list(directories)):
        raise SweepError(
            f"Can't determine whether each of {format_list(list(map(repr, split_names)))} in {source} is a split or "
            "a class. Use the directories train/CLASS and test/CLASS, or rename the classes."
        )
    if common_names := _find_common_subdirectories(directories):
        return [
            f"Used {format_list(list(directories))} as the classes, although each contains {format_list(common_names)}."
        ]
    return []


def _get_split_affix(name: str) -> str:
    """Return `name` without its split word: "seg" for "seg_train"."""
    return "".join(word for word in list_words(name) if not parse_split_name(word)).lower()


def _find_affixed_splits(names: list[str]) -> dict[str, str]:
    """Return the split of names such as "seg_train" and "seg_test", which differ only in their split word."""
    splits = {name: words[0] for name in names if len(words := list_split_words(name)) == 1}
    train_affixes = {_get_split_affix(name) for name in splits if splits[name] == "train"}
    held_out_affixes = {_get_split_affix(name) for name in splits if splits[name] != "train"}
    affixes = (train_affixes & held_out_affixes) - {""}
    return {name: split for name, split in splits.items() if _get_split_affix(name) in affixes}


def _name_split_directories(directories: dict[str, Directory], *, has_label_files: bool) -> dict[str, str]:
    """Return the split of each directory that is named like one. A name with other words needs more evidence."""
    exact_splits = {name: split for name in directories if (split := parse_split_name(name))}
    if len(exact_splits) > 1:
        return exact_splits
    splits = {name: words[0] for name in directories if len(words := list_split_words(name)) == 1}
    affixed_splits = _find_affixed_splits(list(splits))
    has_classes = any(_has_class_subdirectories(directories[name]) for name in splits if splits[name] == "train")
    if has_classes and (affixed_splits or _find_common_subdirectories({name: directories[name] for name in splits})):
        return splits
    return affixed_splits if has_label_files and affixed_splits else exact_splits


def _find_split_directories(root: Directory, source: str, *, has_label_files: bool) -> dict[str, Directory]:
    """Return the directory of each split, or {} if the top-level directories are classes (even one named "train")."""
    subdirectories = _group_by_subdirectory(root)
    directories = {name: _strip_wrapper_level(name, directory) for name, directory in subdirectories.items()}
    splits_by_name = _name_split_directories(directories, has_label_files=has_label_files)
    nested_names = [name for name in directories if _has_class_subdirectories(directories[name])]
    has_only_splits = len(splits_by_name) == len(directories)
    if not (len(splits_by_name) > 1 and (has_only_splits or has_label_files or splits_by_name.keys() & nested_names)):
        for name in nested_names:
            siblings = [other for other in directories if other != name]
            has_related_sibling = any(_get_split_affix(name) in map(str.lower, list_words(other)) for other in siblings)
            is_like_train = "train" in name.lower() and (
                has_related_sibling or _find_common_subdirectories(directories)
            )
            if name in splits_by_name or is_like_train:
                raise SweepError(
                    f"Can't determine whether {name!r} in {source} is a split or a class (sibling directories: "
                    f"{format_list(list(map(repr, siblings)))}). Name split directories train, validation and test, "
                    "or rename the class."
                )
        return {}

    splits: dict[str, Directory] = {}
    for name, split in splits_by_name.items():
        if split in splits:
            conflicting_names = " and ".join(repr(other) for other in splits_by_name if splits_by_name[other] == split)
            raise SweepError(f"{conflicting_names} in {source} each name the {split} split. Merge them, or remove one.")
        splits[split] = directories[name]
    if "train" not in splits:
        raise SweepError(
            f"{source} has the directories {format_list(list(splits_by_name))}, but no train directory. Add one."
        )
    # Undo the unwrapping of a held-out directory whose only subdirectory is a class.
    classes = _group_by_subdirectory(splits["train"]).keys()
    for name, directory in subdirectories.items():
        if splits_by_name.get(name) in HELD_OUT_SPLITS and _group_by_subdirectory(directory).keys() & classes:
            splits[splits_by_name[name]] = directory
    return splits


def _strip_wrapper_level(name: str, directory: Directory) -> Directory:
    """Remove a redundant directory level, as in "train/train", "train/images" or "test/unknown"."""
    subdirectories = _group_by_subdirectory(directory)
    if len(subdirectories) == 1:
        ((child_name, child),) = subdirectories.items()
        if len(child) == len(directory) and (child_name == name or child_name.lower() in _NON_CLASS_DIRECTORY_NAMES):
            return child
    return directory


def _list_directory_rows(splits: dict[str, Directory]) -> list[ImageRow]:
    return [
        ImageRow(name, split, components[0] if len(components) > 1 else None)
        for split, directory in splits.items()
        for name, components in directory.items()
    ]
