"""The way back from keys to values, as far as a bundle knows it. Of text, its tables keep only a hash."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from coldrank.bundle.attributes import Attributes
from coldrank.bundle.bundle import Bundle
from coldrank.features.values import MAX_TEXT, key_of
from coldrank.kinds.text import words_of

_EXACT = 2**53  # a larger key is all but surely the hash of a text


def texts_in(document: Any) -> dict[int, str]:
    """Every text among some raw values, by its key. A text has the same key in every column."""
    return {key_of(text): text.strip() for text in set(_texts(document)) if len(text) <= MAX_TEXT}


def _texts(document: Any) -> Iterator[str]:
    if isinstance(document, np.ndarray) and document.dtype.kind in "OU":
        document = document.tolist()
    if isinstance(document, str):
        yield from (document, *document.split("|"), *words_of(document))
    elif isinstance(document, dict | Sequence):
        for each in document.values() if isinstance(document, dict) else document:
            yield from _texts(each)


def sampled_texts(bundle: Bundle) -> dict[int, str]:
    """Those of the bundle's sample, which has the common values of each column."""
    sample = bundle.sample_rows()
    return texts_in([rows for _, rows in sample])


def spelt(key: int, texts: Mapping[int, str], attributes: Attributes) -> int | str | None:
    """The value that has this key, if it is an integer, one of the `texts`, or the id of an item."""
    if abs(key) <= _EXACT:
        return key
    with suppress(KeyError):
        return texts[key]
    keys = np.array([key])
    rows = attributes.table.index.find(keys)
    [identifier] = attributes.ids(keys, rows)
    return identifier if rows[0] >= 0 or identifier != key else None
