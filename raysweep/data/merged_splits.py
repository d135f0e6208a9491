"""Merging all splits into the training split, for a final fit on every labeled example."""

from dataclasses import replace

import numpy as np

from raysweep.storage.data_summary import DataSummary


def merge_splits(splits: dict[str, np.ndarray], summary: DataSummary) -> tuple[dict[str, np.ndarray], DataSummary]:
    """Return `splits` and `summary` with the rows of every split in "train". The other splits are unchanged."""
    return splits | {"train": np.sort(np.concatenate(list(splits.values())))}, merge_split_counts(summary)


def merge_split_counts(summary: DataSummary) -> DataSummary:
    class_counts = summary.class_counts
    if class_counts:
        class_counts = class_counts | {"train": np.sum(list(class_counts.values()), axis=0).tolist()}
    return replace(summary, sizes=summary.sizes | {"train": sum(summary.sizes.values())}, class_counts=class_counts)
