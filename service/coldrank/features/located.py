"""Finding the vectors of some rows, without copying them.

Vectors stay in the tables of users and items, and are read from there in small pieces. A row of a log or of a request
holds one only where that differs from its table's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank.kinds.vector import ABSENT
from coldrank.native.library import core, pointer

_PIECE_BYTES = 1 << 19  # of vectors that are read at a time, which then stay in the CPU's cache


@dataclass(frozen=True)
class Located:
    """Where the vectors of some rows are: row `rows[i]` of `matrices[sources[i]]`, or nowhere if that source is -1."""

    length: int
    matrices: Sequence[Array]
    sources: Array
    rows: Array

    @classmethod
    def of(cls, name: str, length: int, own: Array, keys: Array | None, tables: Sequence[Table]) -> "Located":
        """A row's `own` vector wins. Otherwise it is that of its key, in the last of the tables that has the key."""
        sources, rows, matrices = np.full(len(own), -1, np.int32), np.zeros(len(own), np.int32), list[Array]()
        for table in tables:
            if keys is not None and name in table.columns:
                held = (found := table.index.find(keys)) >= 0
                np.copyto(sources, len(matrices) if table.columns[name].shape[1] == length else -1, where=held)
                np.copyto(rows, found, where=held)
                matrices.append(table.columns[name])
        if own.shape[1] == length:
            given = np.flatnonzero(np.isfinite(own[:, 0]))
            sources[given], rows[given] = len(matrices), given
            matrices.append(own)
        sources[own[:, 0] == ABSENT] = -1
        return cls(length, matrices, sources, rows)

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, positions: Array | slice) -> "Located":
        return Located(self.length, self.matrices, self.sources[positions], self.rows[positions])

    def distinct(self) -> tuple["Located", Array]:
        """Each place once, and every row's position among them."""
        places = (self.sources.astype(np.int64) << 32) + self.rows
        _, firsts, owners = np.unique(places, return_index=True, return_inverse=True)
        return self.at(firsts), owners

    def read(self) -> Array:
        """float32 [n, length], with zeros where there is no vector."""
        if len(self) and (source := self.sources.min()) == self.sources.max() >= 0:
            vectors = np.asarray(self.matrices[source]).take(self.rows, axis=0)
        else:
            vectors = np.zeros((len(self), self.length), np.float32)
            for source, matrix in enumerate(self.matrices):
                if len(at := np.flatnonzero(self.sources == source)):
                    vectors[at] = matrix[self.rows[at]]
        vectors[vectors[:, 0] != vectors[:, 0]] = 0
        return vectors

    def means(self, per_row: int) -> Array:
        """[n / per_row, length]: the mean of each run of so many vectors, or zeros if it has none."""
        if per_row == 1:
            return self.read()
        means = np.empty((len(self) // per_row, self.length), np.float32)
        for piece in pieces(len(means), per_row * self.length):
            vectors = self.at(slice(piece.start * per_row, piece.stop * per_row)).read()
            present = (np.vecdot(vectors, vectors) > 0).reshape(-1, 1, per_row)
            shares = (present / np.maximum(present.sum(axis=2, keepdims=True), 1)).astype(np.float32)
            means[piece] = (shares @ vectors.reshape(-1, per_row, self.length))[:, 0]
        return means

    def products(self, others: Array) -> Array:
        """float32 [n, 3]: each vector's dot products with two others [2, length] and with itself, or zeros."""
        sums = np.zeros((len(self), 3), np.float32)
        for source, matrix in enumerate(self.matrices if core else ()):
            rows = pointer(np.where(self.sources == source, self.rows, -1))
            vectors = pointer(np.ascontiguousarray(matrix))
            if matrix.shape[1] == self.length and core.cr_products(
                vectors, *matrix.shape, rows, len(self), pointer(others), others.size, pointer(sums), sums.size
            ):
                raise ValueError(f"a row lies outside a table of {len(matrix)} vectors")
        for piece in () if core else pieces(len(self), self.length):
            some = self.at(piece).read()
            sums[piece] = np.c_[some @ others.T, np.vecdot(some, some)]
        return sums


def pieces(count: int, numbers_per_row: int) -> Iterator[slice]:
    size = max(_PIECE_BYTES // (4 * numbers_per_row), 16)
    return (slice(start, start + size) for start in range(0, count, size))
