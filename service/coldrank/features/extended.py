"""Vocabularies that have grown, without the cost of indexing again what they already had."""

from functools import cached_property

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.values import Array


class ExtendedIndex(KeyIndex):
    """The keys of `base`, and after them some more. Only `keys` and `slots`, which saving reads, cover them all."""

    def __init__(self, base: KeyIndex, added: Array) -> None:
        self.base, self.added = base, KeyIndex(added)
        self._size_for(len(self))

    @cached_property
    def keys(self) -> Array:  # type: ignore[override]
        return np.concatenate([self.base.keys, self.added.keys])

    @cached_property
    def slots(self) -> Array:  # type: ignore[override]
        return self._build()

    def __len__(self) -> int:
        return len(self.base) + len(self.added)

    def find(self, keys: Array, threads: int = 1) -> Array:
        later = self.added.find(keys, threads)
        return np.where(later < 0, self.base.find(keys, threads), later + len(self.base))


def extended(index: KeyIndex, keys: Array) -> KeyIndex:
    """With these new keys at its end."""
    if not len(keys):
        return index
    if isinstance(index, ExtendedIndex):
        return ExtendedIndex(index.base, np.concatenate([index.added.keys, keys]))
    return ExtendedIndex(index, keys)


def added_keys(index: KeyIndex) -> Array:
    """Those that `extended` has added."""
    return index.added.keys if isinstance(index, ExtendedIndex) else np.empty(0, np.int64)


def keys_at(index: KeyIndex, positions: Array) -> Array:
    """`positions` are ascending."""
    if not isinstance(index, ExtendedIndex):
        return np.asarray(index.keys[positions])
    own, later = np.split(positions, [np.searchsorted(positions, len(index.base))])
    return np.concatenate([index.base.keys[own], index.added.keys[later - len(index.base)]])


def joined(index: KeyIndex) -> KeyIndex:
    """The same keys in one table."""
    return KeyIndex(index.keys, index.slots) if isinstance(index, ExtendedIndex) else index
