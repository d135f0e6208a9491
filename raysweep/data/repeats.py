"""The distinction between rows that are equal by chance, such as survey answers, and oversampled copies."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_REPEATS_OVER_CHANCE = 8
"""Repeated rows are copies if they are this many times as frequent as chance predicts."""
MIN_NATURAL_MULTIPLICITY = 10
"""If the median distinct row of discrete data occurs this often, few rows are possible."""
MAX_DISCRETE_VALUES = 50
"""A target with more distinct values is continuous. Data with no more distinct rows is discrete."""
MIN_UNIQUE_TARGETS = 10
"""Fewer targets can all differ by chance, as in a lookup table with one row per category."""


class Repeats(NamedTuple):
    """Two arrays of one ID per row."""

    copy_ids: np.ndarray
    """Equal for copies."""
    possible_copy_ids: np.ndarray
    """Equal for copies, and for equal rows that chance may or may not explain."""


def classify_repeats(equal_ids: np.ndarray, values: pd.DataFrame) -> Repeats:
    """Determine which rows with equal `equal_ids` are copies. The last column of `values` is the target.

    If two rows can agree on all columns by chance, many distinct rows agree on half of the columns. The product of
    the agreement rates of the two halves estimates the chance. For copies of measurements, it is about zero.
    """
    counts = np.bincount(equal_ids)
    if len(counts) == len(equal_ids) or _is_nearly_unique(target_count := values.iloc[:, -1].nunique(), len(counts)):
        return Repeats(equal_ids, equal_ids)
    # The target depends on the features, so it serves as the second half only if there is a single feature.
    features = values.iloc[:, :-1] if values.shape[1] > 2 else values
    middle = features.shape[1] // 2
    halves = pd.DataFrame(
        {
            index: pd.util.hash_pandas_object(half, index=False).to_numpy()
            for index, half in enumerate([features.iloc[:, :middle], features.iloc[:, middle:]])
        }
    )
    distinct = halves.drop_duplicates()
    agreement_rates = [(halves[half].map(distinct[half].value_counts()) - 1) / len(distinct) for half in halves]
    probabilities = np.zeros(len(counts))
    np.maximum.at(probabilities, equal_ids, agreement_rates[0] * agreement_rates[1])
    expected_repeats = len(equal_ids) * probabilities

    is_coincidence = expected_repeats >= 1
    # The other rows are each unlikely to repeat, so compare how many do with the expected total.
    expected_count = expected_repeats[~is_coincidence].sum() / 2
    repeated_count = (counts[~is_coincidence] - 1).sum()
    # Columns that determine each other, as in a one-hot encoding, make the product underestimate the chance.
    is_discrete = np.median(np.maximum(*agreement_rates)) > 0 or features is values or len(counts) <= np.median(counts)
    has_few_possible_rows = is_discrete and np.median(counts) >= MIN_NATURAL_MULTIPLICITY
    if repeated_count <= MAX_REPEATS_OVER_CHANCE * expected_count or has_few_possible_rows:
        copy_ids = np.arange(len(equal_ids))
    else:
        copy_ids = np.where(is_coincidence[equal_ids], len(counts) + np.arange(len(equal_ids)), equal_ids)
    is_certain = len(counts) <= MAX_DISCRETE_VALUES or (
        target_count <= MAX_DISCRETE_VALUES and _matches_random_sampling(counts, len(distinct) * probabilities)
    )
    return Repeats(copy_ids, copy_ids if is_certain else equal_ids)


def _is_nearly_unique(target_count: int, distinct_row_count: int) -> bool:
    """Return whether an equal target identifies a copy. Rounding makes some continuous targets equal."""
    minimum_fraction = 0.5 if target_count > MAX_DISCRETE_VALUES else 0.9
    return target_count >= max(MIN_UNIQUE_TARGETS, minimum_fraction * distinct_row_count)


def _matches_random_sampling(counts: np.ndarray, coverages: np.ndarray) -> bool:
    """Return whether independent sampling explains `counts`, the multiplicity of each distinct row.

    `coverages` estimates, per distinct row, the fraction of the equally probable rows that occur. Oversampling raises
    `counts` and leaves `coverages` unchanged. Under Poisson sampling, a low coverage c gives about c / 2 repeats.
    """
    if np.gcd.reduce(counts) > 1:  # The whole dataset is repeated.
        return False
    return bool(np.median(coverages) >= 0.5 or (counts - 1).sum() <= coverages.sum())
