"""Encoding of an image listing's labels as classes, label sets or values."""

import difflib
import math
from typing import NamedTuple

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.config.objective import ProblemType
from raysweep.data.images.listing import ImageListing, ImageRow
from raysweep.data.splits import NO_LABEL
from raysweep.report.formatting import format_count
from raysweep.targets.encoding import UnknownClassError, encode_targets
from raysweep.targets.spec import TargetSpec


class ImageTargets(NamedTuple):
    spec: TargetSpec
    targets: np.ndarray
    strata: np.ndarray
    """One stratum per row, or `NO_LABEL`. Regression has a single stratum."""
    notes: list[str]


def encode_image_targets(listing: ImageListing, source: str, problem_type: ProblemType | None) -> ImageTargets:
    """Only training rows determine the problem type and the classes, so held-out labels can't change them."""
    rows = listing.rows
    train_rows = np.array([index for index, row in enumerate(rows) if row.split == "train" and row.label], dtype=int)
    if not len(train_rows):
        raise SweepError(f"The training images in {source} have no labels. Provide at least two classes.")
    if problem_type is None and all(_is_class_name(rows[index], listing) for index in train_rows):
        problem_type = "classification"
    try:
        spec, targets, notes = encode_targets(
            [row.label or None for row in rows],
            train_rows,
            problem_type=problem_type,
            class_order=listing.class_order,
            max_integer_classes=math.inf,  # Image datasets commonly number their classes.
        )
    except UnknownClassError as error:
        classes_by_lowercase = {name.lower(): name for name in error.classes}
        matches = difflib.get_close_matches(error.name.lower(), classes_by_lowercase, n=1)
        hint = f"Did you mean {classes_by_lowercase[matches[0]]!r}?" if matches else "Add it to train, or remove it."
        row = rows[error.row]
        raise SweepError(
            f"The class {error.name!r} is in the {row.split} split of {source} ({row.name}) but not in train. {hint}"
        ) from None
    if not spec.is_regression and len(spec.classes) < 2:
        description = f"a single class, {spec.classes[0]!r}" if spec.classes else "no labels"
        raise SweepError(f"The training images in {source} have {description}. Provide at least two classes.")

    is_labeled = np.array([bool(row.label) for row in rows])
    if spec.problem_type == "multilabel":
        # A split whose labels are all empty is unlabeled, like the test split of a competition.
        labeled_splits = {row.split for row in rows if row.label}
        is_negative = np.array([row.label == () and row.split in labeled_splits for row in rows])
        is_labeled |= is_negative
        if negative_count := int(is_negative.sum()):
            notes.append(f"Used {format_count(negative_count, 'image')} with an empty label as having no class.")
    strata = spec.get_strata(targets, train_rows)
    strata = np.where(is_labeled, 0 if strata is None else strata, NO_LABEL)
    return ImageTargets(spec, strata if spec.problem_type == "classification" else targets, strata, notes)


def _is_class_name(row: ImageRow, listing: ImageListing) -> bool:
    """Return whether the label names the image's directory or a declared class."""
    return isinstance(row.label, str) and (bool(listing.class_order) or row.label in row.name.split("/")[:-1])
