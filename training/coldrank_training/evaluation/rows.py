"""Reading a further log onto the disk, and scoring its rows a part at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.events.batch import Events
from coldrank.features.values import Array, take
from coldrank_export.offline import score_rows

_CHUNK = 65_536  # rows whose features are in memory at once


def numbered(batches: Iterable[Events]) -> Iterator[Events]:
    """With each row's place in the log as the fact `position`."""
    done = 0
    for batch in batches:
        yield batch.with_facts(position=np.arange(done, done := done + len(batch)))


def scores_of(bundle: Bundle, part: Events) -> Array:
    """float32 [n], or [n, labels]. Rows that lack counters and timed features get the bundle's, at their own times.

    The rows of one user are scored together, since those with one context share a call of the pair stage.
    """
    user_id, pieces = bundle.spec.data.user_id, []
    order = np.argsort(part.columns[user_id][:, 0], kind="stable") if user_id else np.arange(len(part))
    times = part.times
    for rows in np.split(order, range(_CHUNK, len(part), _CHUNK)):
        columns = bundle.snapshot.completed(take(part.columns, rows), times=None if times is None else times[rows])
        pieces.append(score_rows(bundle, columns, len(rows)))
    return np.concatenate(pieces)[np.argsort(order)]
