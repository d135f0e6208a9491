"""The common representation of every image source: named rows and a reader for their bytes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
"""The recognized names of the label column, in order of precedence."""

Label = str | tuple[str, ...] | None
"""A class name or a cell's text, or a list of class names. An empty tuple is an empty cell, and None is no cell."""


class ImageRow(NamedTuple):
    name: str
    split: str
    label: Label


@dataclass(frozen=True, kw_only=True)
class ImageListing:
    rows: list[ImageRow]
    iter_contents: Callable[[int], Iterator[bytes]]
    """Yields the encoded image of each row, starting at the given row index. An unreadable file yields b""."""
    class_order: list[str] = field(default_factory=list)
    """The order of the classes, if the source declares one."""
    columns: dict[str, pd.Series] = field(default_factory=dict)
    """One cell per row of each column that holds neither images, labels nor splits. One may identify groups."""
    notes: list[str] = field(default_factory=list)


def convert_label_lists(label_lists: Iterable[tuple[str, ...]]) -> list[Label]:
    """Replace each list of one name with that name, so that it can equal a directory's name."""
    return [names[0] if len(names) == 1 else names for names in label_lists]


def clear_placeholder_labels(rows: list[ImageRow]) -> list[ImageRow]:
    """Replace the label "-1" with None, unless it is a class of the training rows, as with labels -1 and 1."""
    if any(row.label == "-1" and row.split == "train" for row in rows):
        return rows
    return [row._replace(label=None) if row.label == "-1" else row for row in rows]
