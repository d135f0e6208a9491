"""Detection of categories that differ only in letter case, such as the genotypes AA, Aa and aa."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from raysweep.data.tables.cells import has_value
from raysweep.data.tables.columns import Column
from raysweep.data.tables.source_table import SourceTable
from raysweep.report.formatting import format_list

_WORD_PATTERN = re.compile(r"yes|no|.*[^\W\d_]{4}.*")


def resolve_letter_case(
    tables: Sequence[SourceTable], column: Column, *, is_declared: bool, notes: list[str]
) -> Column:
    """Return `column`, made case-sensitive unless its case variants are only different ways to type a word.

    `is_declared` is true for a column in `categorical=`, whose variants are always distinct categories.
    """
    all_cells = [table.get_cells(column.name) for table in tables]
    spellings = pd.concat([cells.distinct_cased_text for cells in all_cells], ignore_index=True).drop_duplicates()
    lowercase = spellings.str.lower()
    variants = spellings[lowercase.duplicated(keep=False) & (has_value(lowercase) | is_declared)].sort_values()
    if variants.empty:
        return column
    examples = format_list(list(map(repr, variants[variants.str.lower() == variants.iloc[0].lower()])))
    if is_declared or not _are_typing_variants(variants.tolist()):
        notes.append(f"Letter case distinguishes the categories of {column.name!r}, such as {examples}.")
        return replace(column, is_case_sensitive=True)
    notes.append(
        f"Merged the categories of {column.name!r} that differ only in letter case, such as {examples}. "
        "To keep them distinct, list the column in --set categorical=."
    )
    return column


def _are_typing_variants(variants: list[str]) -> bool:
    """Return whether `variants` include a word, and each of their words is lowercase, uppercase or capitalized."""
    words = (word for variant in variants for word in re.findall(r"[^\W\d_]+", variant))
    has_ordinary_case = all(word.isupper() or word[1:] == word[1:].lower() for word in words)
    return has_ordinary_case and any(_WORD_PATTERN.fullmatch(variant.lower()) for variant in variants)
