"""Matching of column names in tables and label files."""


def normalize_column_name(heading: str) -> str:
    """Return `heading` case-folded, with each run of whitespace replaced by an underscore."""
    return "_".join(heading.casefold().split())
