"""Integer arithmetic on keys. Bundles store its results, so it is part of their format."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from coldrank.features.values import MISSING, Array
from coldrank.native.library import core, pointer

CODE_BITS = 29  # two codes add up within int32, with a bit to spare
_ODD = np.uint64(0xD6E8FEB86659FD93)
_INVERSE = np.uint64(pow(int(_ODD), -1, 2**64))
_HALF = np.uint64(32)


def salt(name: str) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(name.encode()))


def mix(keys: Array, salts: Array | np.uint64) -> Array:
    """int64: a one-to-one scramble of `keys` that differs by salt."""
    mixed = (keys.view(np.uint64) ^ salts) * _ODD
    mixed ^= mixed >> _HALF
    mixed *= _ODD
    return np.asarray(mixed.view(np.int64))


def unmix(mixed: Array, salts: Array | np.uint64) -> Array:
    """The inverse of `mix`."""
    keys = mixed.view(np.uint64) * _INVERSE
    keys ^= keys >> _HALF
    return np.asarray(((keys * _INVERSE) ^ salts).view(np.int64))


def codes(keys: Array, salts: Array | np.uint64) -> Array:
    """int32 in [0, 2^29): short hashes for the graph to add or compare."""
    return (mix(keys, salts).view(np.uint64) >> np.uint64(64 - CODE_BITS)).astype(np.int32)


def uniform(keys: Array, seed: int) -> Array:
    """A number in [0, 1) that looks random, and follows from the key and the seed alone."""
    return np.asarray((mix(keys, np.uint64(seed)).view(np.uint64) >> np.uint64(11)) / 2.0**53)


def tuples(columns: Sequence[Array]) -> Array:
    """One key for each way to pick a value from every column: [n, product of the widths].

    A column of one row is broadcast. A tuple with a missing value is missing.
    """
    keys = columns[0]
    for column in columns[1:]:
        keys = (_pairs if core else _pairs_in_numpy)(keys, column)
    return keys


def _pairs(left: Array, right: Array) -> Array:
    keys = np.empty((len(right) if len(left) == 1 else len(left), left.shape[1] * right.shape[1]), np.int64)
    firsts, seconds = pointer(np.ascontiguousarray(left, np.int64)), pointer(np.ascontiguousarray(right, np.int64))
    if core.cr_pair_keys(firsts, *left.shape, seconds, *right.shape, pointer(keys), len(keys)):
        raise ValueError(f"columns of {len(left)} and of {len(right)} rows make no tuples")
    return keys


def _pairs_in_numpy(left: Array, right: Array) -> Array:
    firsts, seconds = left[:, :, None], right[:, None, :]
    keys = mix(firsts, _ODD) + seconds
    keys[(firsts == MISSING) | (seconds == MISSING)] = MISSING
    return np.asarray(keys.reshape(len(keys), left.shape[1] * right.shape[1]))
