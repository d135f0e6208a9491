"""Decoding of text files in the encodings that spreadsheet programs write."""

import math
import re
from typing import NamedTuple

import charset_normalizer

from raysweep.config.errors import SweepError

WINDOWS_1252 = "cp1252"
# In order of preference. With every code page allowed, short Western text is often decoded as cp1250 or cp932.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", WINDOWS_1252]
_OTHER_CODE_PAGE_PATTERN = re.compile(r"[^\x00-\x7f\xa0€•\u2013\u2014]{4}")
"""Cyrillic, Greek and East Asian text decodes as Windows-1252 too, into runs that no Western language has."""


class DecodedText(NamedTuple):
    text: str
    encoding: str


def decode_text(content: bytes, source_name: str) -> DecodedText:
    """Decode UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark."""
    # The threshold is disabled because it limits the density of symbols, which is unbounded in a table.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    is_other_code_page = match and match.encoding == WINDOWS_1252 and _OTHER_CODE_PAGE_PATTERN.search(str(match))
    # Binary files, and UTF-16 without a byte-order mark, have a null among their first bytes.
    if match is None or is_other_code_page or "\0" in str(match)[:16]:
        raise SweepError(
            f"Can't read {source_name}: it isn't UTF-8, UTF-16 or Windows-1252 text. Save it as CSV UTF-8."
        )
    return DecodedText(str(match), match.encoding)
