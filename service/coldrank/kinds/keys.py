"""The key of a category's value.

The key of an integer, however it is spelt (7, 7.0, "7", and true for 1), is the integer itself. Any other value's key
is the XXH3-64 hash of its text, with seed 0. The text is first put in Unicode's form NFC, so that an "é" is the same
whether it is one character or an "e" and an accent. `exact_accents` leaves that out.
"""

import math
import re
import unicodedata
from functools import lru_cache, partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from coldrank.errors import shown
from coldrank.kinds.columns import MISSING, Array, Values, convert_all

MAX_TEXT = 4096  # characters of one value
WORDS = {"": MISSING, "true": 1, "True": 1, "TRUE": 1, "false": 0, "False": 0, "FALSE": 0}
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,18})(?:\.0+)?")


def stripped(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(f"text of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    return text.strip()


def key_of(value: Any, exact_accents: bool = False) -> int:
    """The key of one category value."""
    return (_recent_key if type(value) is str and len(value) <= 64 else _key)(value, exact_accents)


def _key(value: Any, exact_accents: bool = False) -> int:
    if isinstance(value, str):
        text = stripped(value)
        if text in WORDS:
            return WORDS[text]
        if text[0] <= "9" and (integer := _INTEGER.fullmatch(text)):
            return _key(int(integer[1]))
        text = text if exact_accents else unicodedata.normalize("NFC", text)
    elif isinstance(value, int | np.integer | np.bool_):
        if MISSING <= int(value) < 2**63:
            return int(value)
        text = str(value)
    elif isinstance(value, float | np.floating):
        if math.isnan(value):
            return MISSING
        if math.fabs(value) > 2**53:
            raise ValueError(f"{value} is too large to be exact as a decimal; write it as text or as an integer")
        if value == int(value):
            return int(value)
        text = str(value)
    elif value is None:
        return MISSING
    else:
        raise ValueError(f"expected text or an integer, got {shown(value)}")
    digest = xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    return digest - 2**64 if digest >= 2**63 else digest


_recent_key = lru_cache(1 << 16)(_key)


def to_keys(values: Values, exact_accents: bool = False) -> Array:
    """int64 [n]."""
    return convert_all(partial(key_of, exact_accents=True) if exact_accents else key_of, values, "q")
