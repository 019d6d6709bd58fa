"""Which values go together, for a `related` feature."""

import numpy as np
import scipy.sparse

from coldrank.features.index import KeyIndex
from coldrank.features.related import Neighbours
from coldrank.features.values import Array

KEPT = 40  # neighbours of a value
_SHRINKAGE = 3.0  # so that two rare values which met once are not called alike
_HALF_LIVES = 2  # of the feature's longest, in which an event's weight halves
_MOST_PAIRS = 100_000_000  # that are counted. Beyond that, only the users who were active last
_BLOCK_PAIRS = 5_000_000  # counted at a time


def neighbours_of(keys: Array, stamps: Array, half_life: float) -> Neighbours:
    """From users' latest values, both [users, L]. The similarity is the cosine of two values' users, shrunk.

    A user who takes many values says less about each pair of them, and so do events from long ago.
    """
    latest_first = np.argsort(-stamps[:, 0], kind="stable")
    sizes = np.count_nonzero(stamps, axis=1)[latest_first]
    chosen = latest_first[(np.cumsum(sizes**2) <= _MOST_PAIRS) & (sizes > 0)]
    users, places = stamps[chosen].nonzero()
    if not len(users):
        return Neighbours()
    values, columns = np.unique(keys[chosen[users], places], return_inverse=True)
    fading = np.exp2(np.maximum((stamps[chosen[users], places] - stamps.max()) / (_HALF_LIVES * half_life), -20))
    weights = fading / np.sqrt(np.bincount(users)[users])
    weights /= np.sqrt(np.mean(weights**2))
    weights /= np.sqrt(np.bincount(columns, weights**2))[columns] + _SHRINKAGE
    by_user = scipy.sparse.csr_array((weights.astype(np.float32), (users, columns)))
    by_value = by_user.T.tocsr()
    others, similarities = np.full((len(values), KEPT), -1, np.int32), np.zeros((len(values), KEPT), np.float32)
    pairs = np.cumsum(np.bincount(columns, np.bincount(users)[users])) // _BLOCK_PAIRS
    starts = np.flatnonzero(np.diff(pairs, prepend=-1))
    for start, stop in zip(starts, [*starts[1:], len(values)], strict=True):
        block = (by_value[start:stop] @ by_user).tocoo()
        rows, ranks, best = _largest(block.row, np.where(block.row + start == block.col, 0, block.data))
        others[start + rows, ranks], similarities[start + rows, ranks] = block.col[best], block.data[best]
    return Neighbours(KeyIndex(values), others, similarities)


def _largest(rows: Array, values: Array) -> tuple[Array, Array, Array]:
    """The row, the rank and the position of each row's `KEPT` largest positive values. `rows` is sorted.

    The row, the leading bits of the value and the position are packed into one integer, since those sort fastest.
    """
    firsts = np.searchsorted(rows, np.arange(rows[-1] + 1))
    coarse = 0x1FFFF - (values.astype(np.float32).view(np.int32) >> 14)
    packed = np.sort(rows.astype(np.int64) << 41 | coarse.astype(np.int64) << 24 | np.arange(len(rows)) - firsts[rows])
    ranks = np.arange(len(rows)) - firsts[rows]
    rows, positions = rows[ranks < KEPT], (packed[ranks < KEPT] & 0xFFFFFF) + firsts[rows[ranks < KEPT]]
    kept = values[positions] > 0
    return rows[kept], ranks[ranks < KEPT][kept], positions[kept]
