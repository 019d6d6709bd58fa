"""The principal components of a vector column, which are what a model reads of it."""

import numpy as np

from coldrank.kinds.base import Fitted
from coldrank.kinds.columns import Array

# The usual norm of a vector's components. A category's token has the weight 1, so the L2 penalty is far gentler on
# what a vector explains than on an id's own embedding, and a model prefers what also holds for a new item.
_NORM = 6.0
_LARGEST = 4 * _NORM  # of one component, so that no vector takes a model far from where it has been
_SPARE_AXES, _ITERATIONS = 16, 4  # of the subspace iteration (Halko, Martinsson and Tropp 2011)
_LEAST_SHARE = 1e-3  # of the first component's spread. One with less is rounding


class Projection:
    """A `Fitted.scale` holds the mean vector and then the scaled axes, end to end."""

    def __init__(self, fitted: Fitted) -> None:
        table = np.array(fitted.scale, np.float32).reshape(-1, fitted.width)
        self.mean, self._axes = table[0], np.ascontiguousarray(table[1:].T)

    @staticmethod
    def count_in(fitted: Fitted) -> int:
        return len(fitted.scale) // fitted.width - 1

    @staticmethod
    def fit(vectors: Array, most: int) -> Fitted:
        """From float32 [n, length], none of them missing. It keeps at least one component, and at `most` so many."""
        mean = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = vectors - mean
        size = float(np.abs(centred).max()) or 1.0
        centred /= size
        length = vectors.shape[1]
        basis = np.random.default_rng(0).standard_normal((length, min(most + _SPARE_AXES, length)), np.float32)
        for _ in range(_ITERATIONS):
            basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
        reduced = (centred @ basis).astype(np.float64)
        variances, rotation = np.linalg.eigh(reduced.T @ reduced / len(vectors))
        variances, rotation = variances[::-1][:most], rotation[:, ::-1]
        count = max(int(np.count_nonzero(variances > _LEAST_SHARE**2 * variances[0])), 1)
        spread = size * float(np.sqrt(variances[:count].sum()))
        axes = (basis @ rotation[:, :count]).T * (_NORM / spread if spread > 1e-15 else 0)
        return Fitted(length, (*mean.tolist(), *(float(f"{each:.5g}") for each in axes.ravel().tolist())))

    def __call__(self, vectors: Array) -> Array:
        """float32 [n, length] -> [n, components]."""
        return np.asarray(((vectors - self.mean) @ self._axes).clip(-_LARGEST, _LARGEST))

    def drawn(self, count: int, random: np.random.Generator) -> Array:
        """[count, length]: random vectors whose components are of the usual size."""
        components = random.normal(0, _NORM / np.sqrt(self._axes.shape[1]), (count, self._axes.shape[1]))
        return np.asarray(self.mean + components @ np.linalg.pinv(self._axes))
