"""Normalization of "1.0" to "1". pandas writes an integer column as floats if it has a missing value.

The two patterns differ, and both determine dataset fingerprints: changing either invalidates existing runs.
"""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_INTEGER_PART = r"^(-?\d+)"


def normalize_integer_label(label: str) -> str:
    """Remove the suffix ".0" from an integer class label."""
    return re.sub(rf"{_INTEGER_PART}\.0$", r"\1", label)


def normalize_integer_categories(categories: "pd.Series") -> "pd.Series":
    """Remove an all-zero fractional part, with either decimal mark, from each integer category."""
    return categories.str.replace(rf"{_INTEGER_PART}[.,]0+$", r"\1", regex=True)
