"""How much memory a JSON body will take once it is parsed, worked out from its text and before any object is built.

The length of a body says little about that: the three bytes `{},` become some eighty.
"""

import re

import numpy as np

from coldrank.errors import RequestError, TooLargeError

# Bytes that the parser and CPython spend, beyond the text itself. Each was measured, and rounded up.
_VALUE = 58  # the parser's token, a place in the container, and a number
_STRING = 32  # more than a number
_LIST = 64
_OBJECT = 160
_KEY = 48  # the parser's token, and a place in the object
_NEW_KEY = 104  # more than a key that the parser has met before, and so shares

_PIECE = 1 << 18  # bytes at a time, which keeps the arrays small and lets other threads run
_SHARED_KEYS = 256  # among more distinct keys than this, the parser's cache of them starts to miss
_WORTH_COMPARING_KEYS = 1 << 22  # bytes; a shorter body fits even if all its keys are new
_MOST_FIELDS = 64
_NAME = re.compile(rb'"([^"]*)"\s*:')
_IS_MARK = bytes(byte in b'"{}[],:' for byte in range(256))  # a table for `bytes.translate`
_DEPTH_STEP = np.array([(byte in b"{[") - (byte in b"}]") for byte in range(256)], np.int8)


def rough_footprint(body: bytes) -> int:
    """A quick estimate for a short body. It counts the brackets and commas inside strings too."""
    containers = (_VALUE + _LIST) * body.count(b"[") + (_VALUE + _OBJECT) * body.count(b"{")
    return 2 * len(body) + (_VALUE + _STRING) * body.count(b",") + containers


def footprint(body: bytes, most_bytes: int, most_entries: int) -> int:
    """Refuses a body that would take over `most_bytes`, or that has a field with over `most_entries` entries.

    Entries have a limit of their own because validation describes each wrong one, which takes far more than parsing it.
    """
    text = body.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in body else body  # quotes now come in pairs
    total, width = 2 * len(body), _widest_character(body)
    depth, in_string = 0, False
    field_starts, entries = [0], np.zeros(_MOST_FIELDS + 1, np.int64)
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        places = np.frombuffer(piece.translate(_IS_MARK), bool).nonzero()[0]
        marks = np.frombuffer(piece, np.uint8)[places]
        is_quote = marks == ord('"')
        quoted = np.logical_xor.accumulate(np.append(in_string, is_quote))  # before each mark, and after the last
        total += width * int(np.diff(places, prepend=0, append=len(piece))[quoted].sum())
        places, marks, in_string = places[~quoted[1:]], marks[~quoted[1:]], bool(quoted[-1])

        commas, colons, lists, objects, strings = (int(np.count_nonzero(marks == byte)) for byte in b',:[{"')
        shared = len(body) > _WORTH_COMPARING_KEYS and colons and len(set(_NAME.findall(piece))) <= _SHARED_KEYS
        total += _VALUE * (commas + lists + objects) + _LIST * lists + _OBJECT * objects
        total += _STRING * max(strings - colons, 0) + (_KEY if shared else _KEY + _NEW_KEY) * colons

        depths = depth + np.cumsum(_DEPTH_STEP[marks], dtype=np.int32)
        depth = int(depths[-1]) if len(depths) else depth
        is_comma = marks == ord(",")
        field_starts += (start + places[is_comma & (depths == 1)]).tolist()
        if len(field_starts) > _MOST_FIELDS:
            raise RequestError("body", "expected one object with a few keys")
        fields = np.searchsorted(field_starts, start + places[is_comma & (depths == 2)], "right") - 1
        entries += np.bincount(fields, minlength=len(entries))
        if entries.max() >= most_entries:
            at = field_starts[entries.argmax()]
            name = _NAME.search(text, at, at + 200)
            field = name[1].decode(errors="replace") if name else "body"
            raise RequestError(field, f"has over {most_entries:,} entries, which is more than any request may have")
        if total > most_bytes:
            raise TooLargeError(
                f"body: has so many values that it would take over {most_bytes >> 20:,} MiB of memory; "
                "send it in parts, or raise --max-body-mb"
            )
    return total


def _widest_character(body: bytes) -> int:
    """The most bytes that a character takes in a Python string. One wide character widens all of its string."""
    highest = np.frombuffer(body, np.uint8).max(initial=0)
    if highest >= 0xF0 or b"\\ud" in body or b"\\uD" in body:
        return 4
    return 2 if highest >= 0x80 or b"\\u" in body else 1
