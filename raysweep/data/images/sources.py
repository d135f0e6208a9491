"""Resolution of a `--data` value to an image listing."""

import difflib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from raysweep.config.errors import SweepError
from raysweep.config.progress import ProgressCallback
from raysweep.data.files import is_mistyped_path, list_directory_files, make_directory_tree, open_zip_tree
from raysweep.data.images.layout import IMAGE_SUFFIXES, list_tree
from raysweep.data.images.listing import ImageListing, ImageRow
from raysweep.data.images.parquet import describe_skipped_shards, has_image_column, is_parquet_name, list_parquet
from raysweep.report.formatting import format_list

DIGITS_SOURCE = "sklearn:digits"


@contextmanager
def open_source(source: str, progress: ProgressCallback, group: str | None = None) -> Iterator[ImageListing]:
    """Yield the listing of `source`. Its contents are readable until the context exits.

    The column `group` is never selected as the label column.
    """
    if source == DIGITS_SOURCE:
        yield _list_digits()
        return
    path = Path(source).expanduser()
    if source and path.is_dir():
        files = list_directory_files(path)
        if any(has_image_column(file) for name, file in files.items() if is_parquet_name(name)):
            yield _add_notes(list_parquet(files, source, group), _describe_files_beside_parquet(files))
        else:
            yield list_tree(make_directory_tree(path, files), group)
        return

    files, skipped_names = ({path.name: path}, []) if path.is_file() else _fetch_hub_files(source, progress)
    name, path = next(iter(files.items()))
    if is_parquet_name(name):
        notes = [describe_skipped_shards(skipped_names)] if skipped_names else []
        yield _add_notes(list_parquet(files, source, group), notes)
    elif name.lower().endswith(".zip"):
        with open_zip_tree(path) as tree:
            yield list_tree(tree, group)
    else:
        raise SweepError(
            f"{source} is neither a zip nor a Parquet file. Pass the directory that contains the images to --data."
        )


def _add_notes(listing: ImageListing, notes: list[str]) -> ImageListing:
    return replace(listing, notes=[*listing.notes, *notes])


def _describe_files_beside_parquet(files: dict[str, Path]) -> list[str]:
    names = [name for name in files if name.lower().endswith((".csv", ".tsv", ".jsonl", *IMAGE_SUFFIXES))]
    return [f"Skipped {format_list(names)}: the images and labels are read from the Parquet files."] if names else []


def _fetch_hub_files(source: str, progress: ProgressCallback) -> tuple[dict[str, Path], list[str]]:
    """Fetch `source`, which is not a local path, from the Hub. Raise `SweepError` if it can't be a Hub ID."""
    path = Path(source).expanduser()
    matches_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if matches_hub_id and not is_mistyped_path(source) and path.suffix.lower() not in (".zip", ".parquet", ".csv"):
        from raysweep.data.images.hub import fetch_dataset  # Deferred: the Hub client is slow to import.

        return fetch_dataset(source, progress)
    sibling_names = [sibling.name for sibling in path.parent.glob("*")]
    close_matches = difflib.get_close_matches(path.name, sibling_names, n=1)
    hint = (
        f"Did you mean {path.with_name(close_matches[0])}?"
        if close_matches
        else "Set --data to a path, or to a Hub ID: OWNER/NAME."
    )
    raise SweepError(f"No such directory or file: {source}. {hint}")


def _list_digits() -> ImageListing:
    from sklearn.datasets import load_digits  # Deferred: the import takes about a second.

    digits = load_digits()
    contents = []
    for values in np.rint(digits.images * (255 / 16)).astype(np.uint8):
        # Uncompressed, so that the bytes and the fingerprint are independent of codec versions.
        Image.fromarray(values).save(file := io.BytesIO(), "BMP")
        contents.append(file.getvalue())
    rows = [ImageRow(f"digits#{index}", "train", str(target)) for index, target in enumerate(digits.target)]
    classes = list(map(str, digits.target_names))
    return ImageListing(rows=rows, iter_contents=lambda start_row: iter(contents[start_row:]), class_order=classes)
