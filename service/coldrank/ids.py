"""A request's list of item ids, read by the core into arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from coldrank.features.values import Array
from coldrank.native.library import core, ffi


@dataclass(frozen=True, slots=True, eq=False)
class Ids(Sequence[Any]):
    """Ids that stay in the text that they came in. No Python object is made for one until it is asked for."""

    body: bytes
    spans: Array  # int32 [n, 2]: where each id starts and ends in the body
    keys: Array  # int64 [n]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, at: Any) -> Any:
        """One id, or for a slice or an array of positions those ids as `Ids`."""
        if isinstance(at, slice | np.ndarray):
            return Ids(self.body, self.spans[at], self.keys[at])
        return orjson.loads(self.body[slice(*self.spans[at])])

    def __iter__(self) -> Iterator[Any]:
        yield from orjson.loads(self.json())

    def json(self) -> bytes:
        """The JSON list of the ids, each spelt as it was sent."""
        text, spans = ffi.new("char[]", len(self.body)), ffi.from_buffer("int32_t[]", np.ascontiguousarray(self.spans))
        length = core.cr_join_ids(self.body, len(self.body), spans, len(spans) // 2, text, len(text))
        if length < 0:
            raise IndexError("the ids are not distinct parts of the body")
        return ffi.buffer(text, length)[:]  # type: ignore[no-any-return]


def scan_ids(body: bytes, limit: int) -> tuple[Ids, bytes] | None:
    """The ids of a request, and its body with an empty list in their place, which has yet to be checked.

    None if the core is absent, or if `items` is anything but a list of 1 to `limit` plain ids.
    """
    if core is None:
        return None
    capacity = min(len(body) // 2, limit)
    keys, spans, whole = np.empty(capacity, np.int64), np.empty((capacity, 2), np.int32), ffi.new("int32_t[2]")
    buffers = ffi.from_buffer("int64_t[]", keys), ffi.from_buffer("int32_t[]", spans)
    count = core.cr_scan_ids(body, len(body), *buffers, capacity, whole)
    if count < 0:
        return None
    return Ids(body, spans[:count], keys[:count]), b"%b[]%b" % (body[: whole[0]], body[whole[1] :])
