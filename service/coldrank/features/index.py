"""Looking up many int64 keys at once, with no Python loop and in arrays that can be memory-mapped."""

from functools import cached_property
from typing import Any

import numpy as np

from coldrank.errors import StoreError
from coldrank.features.values import MISSING, Array
from coldrank.native.library import core, ffi, pointer

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_WINDOW = 8


class KeyIndex:
    """A read-only hash table from distinct keys to their positions, with linear probing.

    `slots` holds positions in `keys`, or -1. It is at most a quarter full, so most keys are found by the first probe.
    """

    def __init__(self, keys: Array, slots: Array | None = None) -> None:
        self.keys = np.ascontiguousarray(keys)
        self._size_for(len(keys))
        self.slots = self._build() if slots is None else slots

    def _size_for(self, count: int) -> None:
        self._bits = max(4 * count - 1, 1).bit_length()
        self._shift = np.uint64(64 - self._bits)

    def __reduce__(self) -> tuple[type, tuple[Array, Array]]:
        """A copy makes pointers of its own."""
        return KeyIndex, (self.keys, self.slots)

    def __len__(self) -> int:
        return len(self.keys)

    def _home(self, keys: Array) -> Array:
        return ((keys.view(np.uint64) * _GOLDEN) >> self._shift).view(np.int64)

    def _build(self) -> Array:
        homes = self._home(self.keys)
        order = np.argsort(homes, kind="stable")
        steps = np.arange(len(order))
        places = np.maximum.accumulate(homes[order] - steps) + steps
        slots = np.full(max(1 << self._bits, places.max(initial=0) + 1) + _WINDOW + 1, -1, np.int32)
        slots[places] = order
        return slots

    def find(self, keys: Array, threads: int = 1) -> Array:
        """int32, shaped like `keys`: each key's position, or -1."""
        if not len(self.keys):
            return np.full(keys.shape, -1, np.int32)
        if core is None:
            return self._find_in_numpy(keys)
        found = np.empty(keys.shape, np.int32)
        wanted = pointer(np.ascontiguousarray(keys, np.int64))
        if core.cr_find(self.for_the_core, wanted, found.size, pointer(found), threads):
            raise StoreError("an index of ids or values is damaged; export the bundle again")
        return found

    @cached_property
    def for_the_core(self) -> Any:
        """A `cr_index`, which holds for as long as the index lives."""
        own, slots = ffi.from_buffer("int64_t[]", self.keys), ffi.from_buffer("int32_t[]", self.slots)
        return ffi.new("cr_index *", (own, len(own), slots, len(slots), self._bits))

    def _find_in_numpy(self, keys: Array) -> Array:
        wanted = keys.ravel()
        homes = self._home(wanted)
        found = self.slots.take(homes)
        pending = (self.keys.take(found) != wanted).nonzero()[0]
        if len(pending):
            occupied = found[pending] >= 0
            found[pending] = -1
            pending = pending[occupied & (wanted[pending] != MISSING)]
        start = 1
        while len(pending):
            window = self.slots.take(homes[pending, None] + np.arange(start, start + _WINDOW), mode="clip")
            found[pending] = np.where(self.keys.take(window) == wanted[pending, None], window, -1).max(axis=1)
            pending = pending[(found[pending] < 0) & (window.min(axis=1) >= 0)]
            start += _WINDOW
        return found.reshape(keys.shape)
