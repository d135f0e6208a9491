"""The errors and notes about an image dataset's labels."""

from collections import defaultdict

import numpy as np

from raysweep.config.errors import SweepError
from raysweep.data.images.listing import ImageRow
from raysweep.report.formatting import format_list
from raysweep.storage.data_summary import DataSummary
from raysweep.targets.spec import TargetSpec

SMALL_CLASS_THRESHOLD = 5
"""A class with fewer training images is reported in a note."""


def require_all_classes(spec: TargetSpec, train_targets: np.ndarray, source: str, notes: list[str]) -> None:
    """Raise `SweepError` if a class is absent from `train_targets`. The message includes `notes` as the cause."""
    counts = [] if spec.is_regression else spec.count_classes(train_targets).tolist()
    if empty_classes := [repr(name) for name, count in zip(spec.classes, counts, strict=True) if not count]:
        raise SweepError(
            f"No training image remains for {format_list(empty_classes)} in {source}. {' '.join(notes)} "
            "Add images, or remove the class."
        )


def describe_label_problems(rows: list[ImageRow], copy_ids: list[int], summary: DataSummary) -> list[str]:
    """Return notes on small classes, nearly identical class names and duplicates with conflicting labels."""
    notes = []
    train_counts, validation_counts = (
        zip(summary.classes, summary.class_counts.get(split, []), strict=True) for split in ("train", "validation")
    )
    if small_classes := [f"{name} ({count})" for name, count in train_counts if count < SMALL_CLASS_THRESHOLD]:
        notes.append(f"Classes with fewer than {SMALL_CLASS_THRESHOLD} training images: {format_list(small_classes)}.")
    if unvalidated_classes := [name for name, count in validation_counts if not count]:
        notes.append(f"Classes with no validation image: {format_list(unvalidated_classes)}.")

    spellings = defaultdict(list)
    for name in summary.classes:
        spellings[name.casefold().strip()].append(repr(name))
    if similar_names := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        notes.append(f"Separate classes that differ only in letter case or spaces: {format_list(similar_names)}.")

    first_rows: dict[int, ImageRow] = {}
    conflicts = [
        f"{first_rows[copy_id].name} and {row.name}"
        for row, copy_id in zip(rows, copy_ids, strict=True)
        if row.split == "train" and row.label and first_rows.setdefault(copy_id, row).label != row.label
    ]
    if conflicts:
        notes.append(f"Copies of one training image have different labels: {format_list(conflicts, 3)}.")
    return notes
