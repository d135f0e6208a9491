"""The cells of one column, with the views that type inference and parsing share."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raysweep.data.tables.column_threads import concurrent_cached_property
from raysweep.data.tables.dates import MICROSECONDS_PER_DAY
from raysweep.data.tables.numbers import DECIMAL_MARKS, find_required_marks

_SAMPLE_CELLS = 100
_TIMESTAMP_TYPES = (pa.timestamp("us"), pa.timestamp("us", tz="UTC"))
_MISSING_VALUE_PATTERN = r"|na|n/a|n\.a\.|nan|nat|null|none|\?|-|\.|#n/a|#nv|#name\?|#[a-z/0]+!"
_COMMON_MISSING_VALUES = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?", "-"])


def normalize_text(text: pd.Series, *, keep_case: bool = False) -> pd.Series:
    """Return `text` in lowercase, with normalized Unicode, whitespace and dashes."""
    if len(text) and all(map(_is_lowercase_without_spaces, _convert_to_arrow(text).chunks)):
        return text
    if not text.str.isascii().all():
        text = text.str.normalize("NFKC").str.replace("[\u2212\u2013\u2014]", "-", regex=True)
    if text.str.contains(r"[\t\n\f\r]|  ").any():
        text = text.str.replace(r"\s+", " ", regex=True)
    return text.str.strip() if keep_case else text.str.strip().str.lower()


def has_value(text: pd.Series) -> pd.Series:
    """Return False for each missing-value marker of a numeric or date column, such as "" or "n/a"."""
    return ~text.str.fullmatch(f"(?:{_MISSING_VALUE_PATTERN})")


class PlainNumbers(NamedTuple):
    values: np.ndarray
    """float64, with NaN for empty cells."""
    decimal: str
    """The decimal mark that was assumed, or "" if no cell has one."""


class Cells:
    """Text is processed once per distinct value, and `expand` maps each result back to the rows."""

    def __init__(self, source: pd.Series) -> None:
        self.has_numeric_dtype = pd.api.types.is_any_real_numeric_dtype(source)
        self.has_nulls = source.hasnans
        self.source = source if self.has_numeric_dtype else _convert_to_text(source)

    @concurrent_cached_property
    def _factorization(self) -> tuple[np.ndarray, pd.Series]:
        codes, distinct_values = _convert_to_text(self.source).array.factorize()
        return codes, pd.Series(distinct_values)

    @property
    def distinct_source_text(self) -> pd.Series:
        return self._factorization[1]

    @concurrent_cached_property
    def distinct_text(self) -> pd.Series:
        """The normalized text of each distinct cell. Normalization can make two entries equal."""
        return normalize_text(self.distinct_source_text)

    @concurrent_cached_property
    def distinct_cased_text(self) -> pd.Series:
        """`distinct_text` in its original letter case."""
        return normalize_text(self.distinct_source_text, keep_case=True)

    def expand(self, distinct_values: pd.Series, rows: np.ndarray | slice = slice(None)) -> pd.Series:
        """Map one value per entry of `distinct_text` to one value per row of `rows`."""
        return pd.Series(distinct_values.array.take(self._factorization[0][rows]))

    def count_rows(self, distinct_mask: pd.Series) -> int:
        """Return the number of rows whose entry of `distinct_text` is selected by `distinct_mask`."""
        return int(distinct_mask.to_numpy()[self._factorization[0]].sum())

    def is_mostly_distinct(self) -> bool:
        """Return whether more than half of the non-empty cells occur only once."""
        if self.plain_numbers:
            counts = pd.Series(self.plain_numbers.values).value_counts().to_numpy()
        else:
            codes, original_text = self._factorization
            if not (text := self.distinct_text).equals(original_text):
                text_codes, text = text.factorize()
                codes = text_codes[codes]
            counts = np.bincount(codes, minlength=len(text))[np.asarray(text != "")]
        return bool(counts[counts > 1].sum() < counts.sum() / 2)

    def get_text(self) -> pd.Series:
        return self.expand(self.distinct_text)

    def sample_rows(self, row_count: int) -> "Cells":
        """Return about `row_count` evenly spaced rows, or all rows if there are fewer than twice as many."""
        step = len(self.source) // row_count
        return self if step < 2 else Cells(pd.Series(self.source.array.take(np.arange(0, len(self.source), step))))

    @concurrent_cached_property
    def plain_numbers(self) -> PlainNumbers | None:
        """The values, if every cell is empty or a finite number with no unit and no thousands separator."""
        if self.has_numeric_dtype:
            values = self.source.to_numpy(dtype=np.float64, na_value=np.nan)
            return None if np.isinf(values).any() else PlainNumbers(values, "")
        # A failing cast is slow, so it is tried on a sample first.
        return _cast_numbers(self._arrow_sample) and _cast_numbers(self._arrow_text)

    @concurrent_cached_property
    def iso_days(self) -> np.ndarray | None:
        """Days since 1970, if every cell is empty or an ISO 8601 date with an optional time."""
        for dtype in () if self.has_numeric_dtype else _TIMESTAMP_TYPES:
            with suppress(pa.ArrowInvalid):
                _clear_missing_values(self._arrow_sample).cast(dtype)
                microseconds = _clear_missing_values(self._arrow_text).cast(dtype).cast(pa.int64())
                return np.asarray(microseconds.to_numpy(zero_copy_only=False) / MICROSECONDS_PER_DAY)
        return None

    @concurrent_cached_property
    def _arrow_text(self) -> pa.Array:
        """One array at offset 0, as the functions that read its buffers require."""
        text = _convert_to_arrow(self.source)
        array = text.chunk(0) if text.num_chunks == 1 else text.combine_chunks()
        offsets, text_bytes = _get_offsets_and_bytes(array)
        return pa.Array.from_buffers(array.type, len(array), [None, pa.py_buffer(offsets), pa.py_buffer(text_bytes)])

    @concurrent_cached_property
    def _arrow_sample(self) -> pa.Array:
        return pa.concat_arrays([self._arrow_text[:_SAMPLE_CELLS]])  # A slice would share the whole column's buffer.

    def fill_caches(self) -> "Cells":
        """Compute the view that this column will be parsed from, and return `self`."""
        _ = self.plain_numbers or self.iso_days is not None or self.distinct_text
        return self

    def find_required_marks(self, known_marks: set[str]) -> set[str]:
        """Return `known_marks` and each decimal mark without which some cell isn't a number."""
        if self.plain_numbers:
            if self.plain_numbers.decimal in {"", *known_marks}:
                return known_marks
            if marks := find_required_marks(normalize_text(self.source[:_SAMPLE_CELLS])):
                return known_marks | marks
        if self.has_numeric_dtype or not _find_decimal_mark(self._arrow_text) or self.iso_days is not None:
            return known_marks
        text = self.distinct_text[self.distinct_text.str.contains(r"\d[.,]|[.,]\d")]
        return known_marks | find_required_marks(text) if len(text) else known_marks


def _convert_to_text(source: pd.Series) -> pd.Series:
    if source.dtype != "str":
        source = source.astype(object).map(str, na_action="ignore").astype("str")
    return source.fillna("") if source.hasnans else source


def _convert_to_arrow(text: pd.Series) -> pa.ChunkedArray:
    return pa.chunked_array(text.array.__arrow_array__()).cast(pa.large_string())


def _get_offsets_and_bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a large_string array. Cell i is `text_bytes[offsets[i] : offsets[i + 1]]`."""
    _, offsets, characters = text.buffers()
    offset_view = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return offset_view, np.frombuffer(characters or b"", np.uint8)


def _is_lowercase_without_spaces(text: pa.Array) -> bool:
    """Return whether `text` has only printable ASCII, with no spaces and no uppercase letters."""
    offsets, text_bytes = _get_offsets_and_bytes(text)
    codes = text_bytes[offsets[0] : offsets[-1]]
    return not ((codes <= ord(" ")) | (codes > ord("~")) | ((codes >= ord("A")) & (codes <= ord("Z")))).any()


def _clear_missing_values(text: pa.Array) -> pa.Array:
    """Replace each of `_COMMON_MISSING_VALUES` with null. `text` has no nulls and is at offset 0."""
    offsets, text_bytes = _get_offsets_and_bytes(text)
    if not len(text_bytes):
        return pa.nulls(len(text), text.type)
    # No missing value ends in a digit, so few cells of a numeric column need the lookup.
    last_bytes = text_bytes[offsets[1:] - 1]
    rows = np.flatnonzero((offsets[1:] == offsets[:-1]) | (last_bytes < ord("0")) | (last_bytes > ord("9")))
    if not len(rows):
        return text
    is_valid = np.ones(len(text), dtype=bool)
    is_valid[rows] = ~np.asarray(pc.is_in(text.take(rows), _COMMON_MISSING_VALUES))
    validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(text.type, len(text), [validity, *text.buffers()[1:]])


def _find_decimal_mark(text: pa.Array) -> str:
    """Return the first of `DECIMAL_MARKS` that occurs in a cell of `text`, or ""."""
    offsets, text_bytes = _get_offsets_and_bytes(text)
    characters = text_bytes[offsets[0] : offsets[-1]].tobytes()
    return next((mark for mark in DECIMAL_MARKS if mark.encode() in characters), "")


def _cast_numbers(text: pa.Array) -> PlainNumbers | None:
    text = _clear_missing_values(text)
    if (decimal := _find_decimal_mark(text)) == ",":
        # One replacement in the buffer is ten times as fast as one per cell.
        validity, offsets, characters = text.buffers()
        characters = pa.py_buffer(bytes(characters).replace(b",", b"."))
        text = pa.Array.from_buffers(text.type, len(text), [validity, offsets, characters])
    try:
        values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return PlainNumbers(values, decimal) if np.isfinite(values).sum() == len(text) - text.null_count else None
