"""Parsing of numbers in spreadsheet formats. Each `text` argument is a result of `normalize_text`."""

import re
from collections import Counter

import pandas as pd

DECIMAL_MARKS = (".", ",")

_CURRENCY_SYMBOLS = "$€£¥₹"
_UNIT_PATTERN = re.compile(rf"^[-+(]?([{_CURRENCY_SYMBOLS}])|\d ?([^\d\s.,%)-]\D*|[a-z]?m[23])$")


def find_common_unit(text: pd.Series) -> str:
    """Return the currency symbol or unit suffix that more than half of the cells have, or ""."""
    matches = map(_UNIT_PATTERN.search, text.tolist())
    unit_counts = Counter(match[1] or match[2] for match in matches if match)
    return next((unit for unit, count in unit_counts.items() if count > len(text) / 2), "")


def normalize_number_text(text: pd.Series, unit: str = "") -> pd.Series:
    """Remove `unit`, and convert the accounting notations (5) and 5- to -5."""
    if unit:
        text = text.str.replace(f"^([-+(]?){re.escape(unit)} ?", r"\1", regex=True).str.removesuffix(unit).str.strip()
    if text.str.startswith("(").any() or text.str.endswith("-").any():
        text = text.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^(.+)-$", r"-\1", regex=True)
    return text


def is_number(text: pd.Series, decimal: str) -> pd.Series:
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:{_get_thousands_separator_pattern(decimal)}\d{{3}})+)"
    return text.str.fullmatch(rf"[-+]?(?:{integer_part}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+| ?%)?")


def find_required_marks(text: pd.Series) -> set[str]:
    """Return each decimal mark without which some cell isn't a number."""
    text = normalize_number_text(text)
    with_point, with_comma = (is_number(text, mark) for mark in DECIMAL_MARKS)
    exclusive_matches = {".": with_point & ~with_comma, ",": with_comma & ~with_point}
    return {mark for mark, matches in exclusive_matches.items() if matches.any()}


def parse_numbers(text: pd.Series, decimal: str) -> pd.Series:
    """Return float64 values, with NaN for cells that aren't numbers with the decimal mark `decimal`."""
    digits = text.where(is_number(text, decimal)).str.replace(_get_thousands_separator_pattern(decimal), "", regex=True)
    digits = digits.str.replace(",", ".").str.replace(" ?%", "e-2", regex=True)
    return digits.astype("float64[pyarrow]").astype("float64")


def _get_thousands_separator_pattern(decimal: str) -> str:
    return "[, '\u2019]" if decimal == "." else "[. '\u2019]"
