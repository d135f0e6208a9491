"""Recovery of categories that pandas or a spreadsheet converted: "007" to the number 7, or "NA" to a null."""

import pandas as pd

from raysweep.config.errors import SweepError
from raysweep.data.tables.encoding import Feature
from raysweep.data.tables.source_table import SourceTable
from raysweep.report.formatting import format_list

_NULL_SPELLINGS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "none"})
"""The text that `pandas.read_csv` converts to a null by default, in lowercase."""


def recover_categories(feature: Feature, table: SourceTable, values: pd.Series) -> pd.Series:
    """Replace each value that isn't a category of `feature` with the category that it was converted from, if any."""
    cells = table.get_cells(feature.column.name)
    categories = pd.Series(feature.categories, dtype="str")
    category_numbers = pd.to_numeric(categories, errors="coerce")
    candidates = {}
    if cells.has_numeric_dtype:
        distinct_values = values.drop_duplicates()
        numbers = pd.to_numeric(distinct_values, errors="coerce")
        is_match = numbers.isin(category_numbers.dropna())
        for value, number in zip(distinct_values[is_match], numbers[is_match], strict=True):
            candidates[value] = categories[category_numbers == number].tolist()
    if cells.has_nulls and "" not in feature.categories:
        candidates[""] = [category for category in feature.categories if category.lower() in _NULL_SPELLINGS]
    for value, matches in candidates.items():
        if len(matches) > 1:
            raise SweepError(
                f"{value!r} in column {feature.column.name!r} of {table.name} could be any of the categories "
                f"{format_list(list(map(repr, matches)))}. Read the table with dtype=str and keep_default_na=False."
            )
    return values.replace({value: matches[0] for value, matches in candidates.items() if matches})
