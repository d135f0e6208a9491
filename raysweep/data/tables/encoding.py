"""Encoding of column values as model inputs, with statistics fitted on the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from raysweep.data.tables.columns import Column

MAX_CATEGORIES = 500
MAX_EXTRAPOLATION = 3
"""How far a value can lie outside the range of the training rows, in widths of that range, before it is clipped."""
NO_CATEGORY = 0
"""The code of a numeric value, and of a category with too few training rows."""


@dataclass(frozen=True, kw_only=True)
class Feature:
    """A column and its fitted encoding. The field names are JSON keys of exported models."""

    column: Column
    mean: float = 0.0
    scale: float = 1.0
    categories: list[str]
    """For a number or date column: [""] if at least two training cells are empty, otherwise []."""
    clip_range: list[float] | None = None
    """The minimum and maximum that values are clipped to. Models that lack the key don't clip."""
    recovers_categories: bool = False
    """Whether prediction maps the number 7 to the category "007", and a null to "NA"."""

    @staticmethod
    def fit(column: Column, values: pd.Series) -> "Feature":
        # A category that occurs once would only let the model memorize its row.
        if column.kind == "category":
            counts = values.value_counts().sort_index()
            categories = sorted(counts[counts > 1].nlargest(MAX_CATEGORIES).index)
            return Feature(column=column, categories=categories, recovers_categories=True)
        categories = [""] if values.isna().sum() > 1 else []
        minimum, maximum = float(values.min()), float(values.max())
        if not minimum < maximum:
            # Any nonzero scale would be arbitrary, as would the prediction for an unseen value.
            return Feature(column=column, scale=0.0, categories=categories)
        margin = MAX_EXTRAPOLATION * (maximum - minimum)
        return Feature(
            column=column,
            mean=float(values.mean()),
            scale=float(values.std(ddof=0)),
            categories=categories,
            clip_range=[minimum - margin, maximum + margin],
        )

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Feature":
        fields: dict[str, Any] = content | {"column": Column(**content["column"])}
        return Feature(**fields)

    def find_clipped_rows(self, values: pd.Series) -> np.ndarray:
        if self.clip_range is None:
            return np.array([], dtype=np.int64)
        return np.flatnonzero((values < self.clip_range[0]) | (values > self.clip_range[1]))

    def standardize_values(self, values: pd.Series) -> np.ndarray:
        """Return clipped z-scores, with 0 for empty cells. float32 would lose differences between large values."""
        minimum, maximum = self.clip_range or (-np.inf, np.inf)
        clipped = np.clip(values.to_numpy(), minimum, maximum)
        return np.where(np.isnan(clipped), 0, (clipped - self.mean) / self.scale)

    def find_category_indices(self, values: pd.Series) -> np.ndarray:
        """Return the index of each value in `categories`, or -1."""
        if self.column.kind != "category":
            return np.where(values.isna() & bool(self.categories), 0, -1)
        codes, distinct_values = values.factorize()
        return np.asarray(pd.Index(self.categories, dtype="str").get_indexer(distinct_values)[codes])


def count_codes(features: Sequence[Feature]) -> int:
    return 1 + sum(len(feature.categories) for feature in features)


def list_code_offsets(features: Sequence[Feature]) -> list[int]:
    """Return the code of each feature's first category."""
    return list(accumulate((len(feature.categories) for feature in features), initial=NO_CATEGORY + 1))[:-1]


def encode_features(features: Sequence[Feature], values: Sequence[pd.Series]) -> tuple[np.ndarray, np.ndarray]:
    """Return standardized numbers and category codes, both [rows, features]. Codes are unique across features."""
    numbers = np.zeros((len(features), len(values[0])), dtype=np.float32)
    codes = np.full(numbers.shape, NO_CATEGORY, dtype=np.int32)
    code_offsets = list_code_offsets(features)
    for index, (feature, cells) in enumerate(zip(features, values, strict=True)):
        if feature.column.kind != "category" and feature.scale:
            numbers[index] = feature.standardize_values(cells)
        if feature.categories:
            category_indices = feature.find_category_indices(cells)
            codes[index] = np.where(category_indices < 0, NO_CATEGORY, code_offsets[index] + category_indices)
    return np.ascontiguousarray(numbers.T), np.ascontiguousarray(codes.T)
