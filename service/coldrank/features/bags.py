"""The features of one side, user or item, as weighted bags of embedding rows.

Each feature owns a few *tokens*, and its embedding is the sum of `weight * table[id]` over them:

- a category has one token and a list one per value, weighted 1 / sqrt(count);
- a number has one for its quantile bucket, and one whose weight is its rank in [-1.5, 1.5];
- a counter, or a match within the side, has fixed rows whose weights are its values.

All features are encoded together, so a request costs a fixed number of numpy calls and not a few per feature.
"""

import math

import numpy as np

from coldrank.features.counts import COUNTER_WIDTH, counter_values
from coldrank.features.hashing import mix, salt, unmix
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics
from coldrank.features.values import MISSING, Array, Columns
from coldrank.spec import Column, Counter, Feature, Match, operands

MATCH_WIDTH = 3
CONSTANT = ""  # the feature of a side that has no other, so that no tensor is ever empty


class BagEncoder:
    """The table starts with `reserved` rows (missing, unknown, buckets, fixed rows); the vocabulary follows."""

    def __init__(self, features: dict[str, Feature], statistics: Statistics, vocabulary: KeyIndex) -> None:
        self._features, self._statistics, self._vocabulary = features, statistics, vocabulary
        self.names = list(features) or [CONSTANT]
        self._numbers = [name for name in features if name in statistics.edges]
        self._dense = [name for name, feature in features.items() if isinstance(feature, Counter | Match)]
        self._keyed = [name for name in features if name not in self._numbers + self._dense]
        self._sources = {name: operands(features[name]) or (name,) for name in self._keyed}
        self._hashed = [
            (at, name, feature.hash_buckets)
            for at, name in enumerate(self._keyed)
            if isinstance(feature := features[name], Column) and feature.hash_buckets
        ]

        widths = [math.prod(statistics.widths[source] for source in self._sources[name]) for name in self._keyed]
        self._keyed_owner = np.repeat(np.arange(len(widths)), widths).astype(np.int32)
        self._starts = np.cumsum([0, *widths])[:-1]
        self.has_lists = len(widths) < sum(widths)
        self._salts = np.array([salt(name) for name in self._keyed], np.uint64)[self._keyed_owner]
        self.missing_rows: Array = 2 * self._keyed_owner  # per keyed token; the next row stands for an unknown value

        self._edges = [np.array(statistics.edges[name]) for name in self._numbers]
        self._steps = [np.arange(len(edges), dtype=np.float64) for edges in self._edges]
        sizes = np.array([len(edges) for edges in self._edges], np.int32)
        self._rank_steps = 3 / np.maximum(sizes - 1, 1)
        # Per number: a row for its rank, one for a missing value, then its buckets.
        self._rank_rows = (2 * len(widths) + np.cumsum(sizes + 2) - (sizes + 2)).astype(np.int32)
        first_fixed = 2 * len(widths) + int((sizes + 2).sum())

        fixed = [name for name in self._dense for _ in range(self._dense_width(name))] if features else [CONSTANT]
        self._fixed_rows = np.append(self._rank_rows, np.arange(first_fixed, first_fixed + len(fixed))).astype(np.int32)
        self.reserved = first_fixed + len(fixed)
        tokens = [self._keyed[owner] for owner in self._keyed_owner] + self._numbers * 2 + fixed
        self.owners = np.array([self.names.index(name) for name in tokens])  # per token: its feature
        self.keyed_tokens = slice(0, len(self._keyed_owner))
        self.bucket_tokens = slice(self.keyed_tokens.stop, self.keyed_tokens.stop + len(self._numbers))
        self._rank_tokens = slice(self.bucket_tokens.stop, self.bucket_tokens.stop + len(self._numbers))
        self.missing_number_rows: Array = self._rank_rows + 1

    @property
    def rows(self) -> int:
        return self.reserved + len(self._vocabulary)

    def _dense_width(self, name: str) -> int:
        return COUNTER_WIDTH if isinstance(self._features[name], Counter) else MATCH_WIDTH

    def _keys(self, columns: Columns) -> Array:
        parts = [self._statistics.tuples(sources, columns) for sources in self._sources.values()]
        for at, name, buckets in self._hashed:
            parts[at] = np.where(parts[at] == MISSING, MISSING, (mix(parts[at], salt(name)) >> 16) % buckets)
        return np.concatenate(parts, axis=1)

    def words(self, columns: Columns) -> Array:
        """Every value of the keyed features in the vocabulary's spelling, to be counted."""
        if not self._keyed:
            return np.empty(0, np.int64)
        keys = self._keys(columns)
        return np.asarray(mix(keys, self._salts)[keys != MISSING])

    def has_vocabulary(self, name: str) -> bool:
        feature = self._features.get(name)
        return isinstance(feature, Column) and feature.kind == "category" and not feature.hash_buckets

    def knows(self, name: str, keys: Array) -> Array:
        """bool [n]: which of a feature's keys have an embedding of their own."""
        return np.asarray(self._vocabulary.find(mix(keys, salt(name))) >= 0)

    def encode(self, columns: Columns, count: int) -> tuple[Array, Array]:
        """Ids (int32) and weights (float32), both [count, tokens]."""
        ids = np.empty((count, len(self.owners)), np.int32)
        weights = np.ones(ids.shape, np.float32)
        if self._keyed:
            self._encode_keys(columns, ids[:, self.keyed_tokens], weights[:, self.keyed_tokens])
        if self._numbers:
            self._encode_numbers(columns, ids, weights)
        ids[:, self._rank_tokens.start :] = self._fixed_rows
        if self._dense:
            values = [self._dense_values(name, columns) for name in self._dense]
            weights[:, self._rank_tokens.stop :] = np.concatenate(values, axis=1)
        return ids, weights

    def _encode_keys(self, columns: Columns, ids: Array, weights: Array) -> None:
        keys = self._keys(columns)
        present = keys != MISSING
        found = self._vocabulary.find(mix(keys, self._salts))
        ids[:] = np.where(found >= 0, found + self.reserved, self.missing_rows + present)
        if self.has_lists:
            present[:, self._starts] = True  # an empty list is one missing value
            counts = np.add.reduceat(present, self._starts, axis=1, dtype=np.float32)
            weights[:] = present / np.sqrt(counts).take(self._keyed_owner, axis=1)

    def _encode_numbers(self, columns: Columns, ids: Array, weights: Array) -> None:
        numbers = np.concatenate([columns[name] for name in self._numbers], axis=1)
        places = np.empty_like(numbers)
        for position, (edges, steps) in enumerate(zip(self._edges, self._steps, strict=True)):
            places[:, position] = np.interp(numbers[:, position], edges, steps)
        present = numbers == numbers
        ids[:, self.bucket_tokens] = np.where(present, places + 1, 0).astype(np.int32) + self.missing_number_rows
        weights[:, self._rank_tokens] = np.where(present, places * self._rank_steps - 1.5, 0)

    def _dense_values(self, name: str, columns: Columns) -> Array:
        feature = self._features[name]
        if isinstance(feature, Counter):
            return counter_values(columns[name], self._statistics.prior)
        left, right = (self._statistics.keys(operand, columns) for operand in operands(feature))
        present = left != MISSING
        overlap = ((left[:, :, None] == right[:, None, :]) & present[:, :, None]).sum(axis=(1, 2))
        return np.stack([np.minimum(overlap, 1), np.log1p(overlap), overlap / np.maximum(present.sum(axis=1), 1)], 1)

    def rows_in(self, name: str, other: "BagEncoder", other_name: str) -> Array:
        """Per row of this table: where `other` keeps the same value of its feature, or that feature's unknown row."""
        keys = unmix(self._vocabulary.keys, salt(name))
        found = other._vocabulary.find(mix(keys, salt(other_name)))
        unknown = 2 * other._keyed.index(other_name) + 1
        return np.concatenate([np.full(self.reserved, unknown), np.where(found >= 0, found + other.reserved, unknown)])
