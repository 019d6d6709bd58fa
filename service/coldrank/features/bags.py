"""The features of one side, user or item, as weighted bags of embedding rows.

Each feature owns a few *tokens*, and its embedding is the sum of `weight * table[id]` over them:

- a column of keys, or a combine within the side, has one token per value, weighted 1 / sqrt(count);
- a column of numbers has the tokens that its kind gives it;
- a counter, a timed feature or a match within the side has fixed rows whose weights are its values.

The features of one kind are encoded together, so a request costs a fixed number of numpy calls and not a few
per feature.
"""

import numpy as np

from coldrank.features.counts import COUNTER_WIDTH, counter_values
from coldrank.features.hashing import mix, salt, unmix
from coldrank.features.index import KeyIndex
from coldrank.features.state import Inputs
from coldrank.features.values import MISSING, Array, Columns
from coldrank.kinds import Tokens
from coldrank.spec import Column, Counter, Feature, Match, operands

MATCH_WIDTH = 3


class BagEncoder:
    """The table starts with `reserved` rows (missing, unknown, each kind's, fixed rows); the vocabulary follows.

    A side with no feature has one constant token, so that no tensor is ever empty.
    """

    def __init__(self, features: dict[str, Feature], inputs: Inputs, vocabulary: KeyIndex) -> None:
        self._features, self._inputs, self._vocabulary = features, inputs, vocabulary
        self.names = list(features)
        timed = [name for name in features if name in inputs.timed]
        self._dense = [
            name for name, each in features.items() if isinstance(each, Counter | Match) and name not in timed
        ]
        self._keyed: list[str] = []
        by_kind: dict[type[Tokens], list[str]] = {}
        for name in features:
            if name in inputs.kinds and (kind := inputs.kinds[name].tokens):
                by_kind.setdefault(kind, []).append(name)
            elif name not in self._dense + timed:
                self._keyed.append(name)
        self._sources = [operands(features[name]) or (name,) for name in self._keyed]
        self._hashed = [
            (at, name, feature.hash_buckets)
            for at, name in enumerate(self._keyed)
            if isinstance(feature := features[name], Column) and feature.hash_buckets
        ]

        widths = [inputs.width(sources) for sources in self._sources]
        self._keyed_owner = np.repeat(np.arange(len(widths)), widths).astype(np.int32)
        self._starts = np.cumsum([0, *widths])[:-1]
        self.has_lists = len(widths) < sum(widths)
        self._salts = np.array([salt(name) for name in self._keyed], np.uint64)[self._keyed_owner]
        self.missing_rows: Array = 2 * self._keyed_owner  # per keyed token; the next row stands for an unknown value
        self.keyed_tokens = slice(0, sum(widths))
        owners, row = [self._keyed[owner] for owner in self._keyed_owner], 2 * len(widths)

        self._groups: list[tuple[Tokens, list[str], slice]] = []
        self.bucket_tokens: list[int] = []  # per column of numbers: its first token
        self.missing_number_rows: list[int] = []  # and that token's row when the value is missing
        for kind, names in by_kind.items():
            tokens = kind([inputs.fitted[name] for name in names], row)
            self._groups.append((tokens, names, slice(len(owners), len(owners) + len(tokens.owners))))
            self.bucket_tokens += range(len(owners), len(owners) + len(names))
            self.missing_number_rows += tokens.missing_rows.tolist()
            owners, row = owners + [names[owner] for owner in tokens.owners], row + tokens.rows

        self._fixed_tokens = slice(len(owners), None)
        owners += [name for name in self._dense for _ in range(self._dense_width(name))]
        self._dense_tokens = slice(self._fixed_tokens.start, len(owners))
        self.timed_tokens = slice(len(owners), len(owners) + sum(inputs.timed[name].width for name in timed))
        self._timed_starts = {}
        for name in timed:
            self._timed_starts[name], owners = len(owners), owners + [name] * inputs.timed[name].width
        self.owners = np.array([self.names.index(name) for name in owners] or [0])  # per token: its feature
        self.reserved = row + len(self.owners[self._fixed_tokens])
        self._fixed_rows = np.arange(row, self.reserved, dtype=np.int32)

    @property
    def rows(self) -> int:
        return self.reserved + len(self._vocabulary)

    def _dense_width(self, name: str) -> int:
        return COUNTER_WIDTH if isinstance(self._features[name], Counter) else MATCH_WIDTH

    def _keys(self, columns: Columns) -> Array:
        parts = [self._inputs.tuples(sources, columns) for sources in self._sources]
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
        return isinstance(feature, Column) and self._inputs.kinds[name].raw_form == "code" and not feature.hash_buckets

    def knows(self, name: str, keys: Array) -> Array:
        """bool [n]: which of a feature's keys have an embedding of their own."""
        return np.asarray(self._vocabulary.find(mix(keys, salt(name))) >= 0)

    def encode(self, columns: Columns, count: int) -> tuple[Array, Array]:
        """Ids (int32) and weights (float32), both [count, tokens]."""
        ids = np.empty((count, len(self.owners)), np.int32)
        weights = np.ones(ids.shape, np.float32)
        if self._keyed:
            self._encode_keys(columns, ids[:, self.keyed_tokens], weights[:, self.keyed_tokens])
        for tokens, names, at in self._groups:
            tokens.encode([self._inputs.numbers(name, columns) for name in names], ids[:, at], weights[:, at])
        if len(self._fixed_rows):
            ids[:, self._fixed_tokens] = self._fixed_rows
        if self._dense:
            values = [self._dense_values(name, columns) for name in self._dense]
            weights[:, self._dense_tokens] = np.concatenate(values, axis=1)
        for name, start in self._timed_starts.items():
            self._inputs.write_timed(name, columns, weights, start)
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

    def _dense_values(self, name: str, columns: Columns) -> Array:
        feature = self._features[name]
        if isinstance(feature, Counter):
            return counter_values(columns[name], self._inputs.prior)
        left, right = (self._inputs.tuples((operand,), columns) for operand in operands(feature))
        present = left != MISSING
        overlap = ((left[:, :, None] == right[:, None, :]) & present[:, :, None]).sum(axis=(1, 2))
        return np.stack([np.minimum(overlap, 1), np.log1p(overlap), overlap / np.maximum(present.sum(axis=1), 1)], 1)

    def rows_in(self, name: str, other: "BagEncoder", other_name: str) -> Array:
        """Per row of this table: where `other` keeps the same value of its feature, or that feature's unknown row."""
        keys = unmix(self._vocabulary.keys, salt(name))
        found = other._vocabulary.find(mix(keys, salt(other_name)))
        unknown = 2 * other._keyed.index(other_name) + 1
        return np.concatenate([np.full(self.reserved, unknown), np.where(found >= 0, found + other.reserved, unknown)])
