"""Nested samples of a split."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from raysweep.storage.data_summary import DataSummary


def order_examples(example_count: int, strata: np.ndarray | None, seed: int) -> np.ndarray:
    """Return a permutation that starts with one example of each stratum, and whose prefixes are stratified samples."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(example_count)
    if strata is None:
        return order
    positions = np.zeros(example_count)
    for stratum in np.unique(strata):
        (indices,) = np.nonzero(strata[order] == stratum)
        positions[indices[1:]] = (np.arange(1, len(indices)) + generator.random()) / len(indices)
    return order[np.argsort(positions, kind="stable")]


def restrict_summary(summary: DataSummary, indices_by_split: Mapping[str, np.ndarray]) -> DataSummary:
    """Return `summary` with the sizes and the test groups of these examples of each split."""
    groups = summary.test_groups
    if groups is not None:
        groups = np.unique(np.array(groups)[indices_by_split["test"]], return_inverse=True)[1].tolist()
    return replace(summary, sizes={split: len(rows) for split, rows in indices_by_split.items()}, test_groups=groups)
