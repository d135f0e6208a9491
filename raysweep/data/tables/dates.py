"""Parsing of dates and times. Each `text` argument is a result of `normalize_text`."""

import calendar
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

ISO_FORMAT = "ISO8601"
MICROSECONDS_PER_DAY = 86_400 * 10**6
AMBIGUOUS_YEARS = range(2040, 2069)
"""Two-digit years from 40 to 68, which `%y` maps to this range, also occur as birth years of the 20th century."""

_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {"sept": 9} | {
    spelling: number for number, name in enumerate(_MONTH_NAMES, 1) for spelling in (name, name[:3])
}
_MONTH = f"(?:{'|'.join(sorted(_MONTH_NUMBERS, key=len, reverse=True))})\\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:\d\d){1,2}"
_DATE_SPELLINGS = (
    r"\d{4}[-/]\d\d?[-/]\d\d?",
    r"\d{4}(?:\. ?|[年년] ?)\d\d?(?:\. ?|[月월] ?)\d\d?[.日일]?",
    rf"\d\d?(?:[-/]|\. ?)\d\d?(?:[-/]|\. ?){_YEAR}",
    rf"\d\d?[- ][a-z]{{3,9}}[- ]{_YEAR}",  # Any word, so that a misspelled month is reported.
    rf"{_DAY}(?: of |[-/ ])?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ]?{_DAY}(?:, ?|[-/ ]){_YEAR}",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}",
)
_WEEKDAY_PREFIX = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DATE_PATTERN = rf"^{_WEEKDAY_PREFIX}(?P<date>{'|'.join(_DATE_SPELLINGS)})(?:(?:,? at |,? |t)(?P<time>.*))?$"
_TIMESTAMP_REWRITES = (
    # SAS and Apache: 02mar2023:08:30:00. After a space, as in "0 days 01:00:00", the digits are an hour, not a year.
    (r"^(\d+[-/.]?(?:[a-z]{3,9}[-/.]?|\d+[-/.])\d+):", r"\1 "),
    # ctime: mon apr 8 00:00:00 2024.
    (rf"^({_WEEKDAY_PREFIX}{_MONTH} \d\d?) (\d\d?:[\d:.]+(?: utc| gmt| [-+]\d{{4}})?) (\d{{4}})$", r"\1 \3 \2"),
)
_TIME_PATTERN = (
    r"^(?P<hour>\d\d?)(?:[:.]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?:(?P<half>[ap])\.? ?m\.?)? ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?$"
)
_FIELD_ORDERS = ("dmy", "mdy", "ymd")


class DateReading(NamedTuple):
    """The values of a column under one order of day, month and year."""

    date_format: str
    """Starts with the first field and its separator, as in "%d/%m/%Y". Empty for dates with month names."""
    days: pd.Series
    """Days since 1970, or NaN."""
    has_ambiguous_century: pd.Series


def matches_date_pattern(text: pd.Series) -> pd.Series:
    return pd.Series(np.asarray(pc.match_substring_regex(_rewrite_timestamps(text), _DATE_PATTERN)), index=text.index)


def parse_dates(text: pd.Series, preferred_format: str = "") -> list[DateReading]:
    """Return the plausible readings among those that parse the most cells. Several results mean an ambiguity.

    If one of them has the first field and the separator of `preferred_format`, it is the only result.
    """
    date_text, time_text = _split_dates_and_times(text)
    date_codes, distinct_dates = date_text.factorize()
    time_codes, distinct_times = time_text.factorize()
    times = _parse_microseconds(pd.Series(distinct_times))[time_codes]
    date_tokens = [re.findall(r"\d+|[a-z]{3,}", date) for date in distinct_dates.tolist()]
    readings = []
    for order in _FIELD_ORDERS:
        parsed_dates = np.array([_parse_date(tokens, order) for tokens in date_tokens]).reshape(-1, 2)[date_codes]
        days = pd.Series((parsed_dates[:, 0] * MICROSECONDS_PER_DAY + times) / MICROSECONDS_PER_DAY, index=text.index)
        date_format = _describe_format(distinct_dates, order)
        readings.append(DateReading(date_format, days, pd.Series(parsed_dates[:, 1] > 0, index=text.index)))
    max_count = max(reading.days.count() for reading in readings)
    readings = [reading for reading in readings if reading.days.count() == max_count]
    preferred = [
        reading for reading in readings if "%m" in preferred_format and reading.date_format[:3] == preferred_format[:3]
    ]
    return preferred[:1] or _select_plausible_readings(readings)


def _rewrite_timestamps(text: pd.Series) -> pa.Array:
    """Return `text` with each timestamp of `_TIMESTAMP_REWRITES` written as a date, a space and a time."""
    cells = pa.array(text)
    for pattern, replacement in _TIMESTAMP_REWRITES:
        if pc.any(pc.match_substring_regex(cells, pattern)).as_py():
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _split_dates_and_times(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return "" as both parts of a cell that isn't a date."""
    parts = _extract_groups(_rewrite_timestamps(text), _DATE_PATTERN)
    return parts["date"], parts["time"]


def _extract_groups(text: pa.Array, pattern: str) -> pd.DataFrame:
    """Like `Series.str.extract`, with "" for groups that don't match."""
    matches = pc.extract_regex(text, pattern)
    return pa.table(matches.flatten(), [group.name for group in matches.type]).to_pandas().fillna("")


def _select_plausible_readings(readings: list[DateReading]) -> list[DateReading]:
    first, *others = readings
    if first.date_format.startswith("%d."):  # No locale writes the month first with dots.
        others = [reading for reading in others if not reading.date_format.startswith("%m")]

    def is_plausible(reading: DateReading) -> bool:
        # Most dates such as 15/03/24 are also valid as yy/mm/dd. Exchanging day and year spreads them over decades.
        has_year_first = not reading.date_format.startswith("%m")
        return not has_year_first or bool(2 * _get_span(reading.days) < _get_span(first.days))

    return [first, *(reading for reading in others if not reading.days.equals(first.days) and is_plausible(reading))]


def _get_span(days: pd.Series) -> float:
    return float(days.max() - days.min())


def _describe_format(dates: pd.Index, order: str) -> str:
    for date in dates.tolist():
        if match := re.fullmatch(r"\d\d?([-/.]) ?\d\d?[-/.] ?(\d+)", date):
            year_field = "%Y" if len(match[2]) == 4 else "%y"
            return match[1].join(year_field if field == "y" else f"%{field}" for field in order)
    return "" if dates.str.contains("[a-z]").any() else ISO_FORMAT


def _parse_date(tokens: list[str], order: str) -> tuple[float, bool]:
    """Return days since 1970 or NaN, and whether the century is ambiguous. `tokens` can override `order`."""
    if len(tokens) != 3:
        return np.nan, False
    if tokens[0].isalpha():
        order = "mdy"
    elif len(tokens[0]) == 4:
        order = "ymd"
    elif tokens[1].isalpha():
        order = "dmy"
    fields = dict(zip(order, tokens, strict=True))
    year, day = int(fields["y"]), int(fields["d"])
    month = int(fields["m"]) if fields["m"].isdigit() else _MONTH_NUMBERS.get(fields["m"], 0)
    if has_short_year := len(fields["y"]) == 2:
        year += 2000 if year < 69 else 1900
    if len(fields["y"]) == 1 or not (year and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]):
        return np.nan, False
    return calendar.timegm((year, month, day, 0, 0, 0)) / 86_400, has_short_year and year in AMBIGUOUS_YEARS


def _parse_microseconds(times: pd.Series) -> np.ndarray:
    """Return the time since midnight UTC, which is 0 for an empty text and NaN for an invalid one."""
    parts = _extract_groups(pa.array(times), _TIME_PATTERN)
    hour, minute, second, zone_hour, zone_minute = (
        _convert_digits(parts[name]) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    has_half = (parts["half"] != "").to_numpy()
    is_valid = ((parts["hour"] != "") | (times == "")).to_numpy() & (minute < 60) & (second <= 60)
    is_valid &= np.where(has_half, hour <= 12, hour < 24)
    hour = np.where(has_half, hour % 12 + 12 * (parts["half"] == "p"), hour)
    zone_minutes = np.where(parts["sign"] == "-", -1, 1) * (60 * zone_hour + zone_minute)
    seconds = 60 * (60 * hour + minute - zone_minutes) + second
    return np.where(is_valid, seconds * 10**6 + _convert_digits(parts["fraction"].str.ljust(6, "0").str[:6]), np.nan)


def _convert_digits(digits: pd.Series) -> np.ndarray:
    return np.asarray(("0" + digits).astype("int64[pyarrow]"), dtype=np.int64)
