"""Running a bundle's graphs over whole tables and logs. Nothing here needs torch."""

from collections.abc import Iterator

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import STAGES
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.engines.session import Session
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array, Columns, take
from coldrank.heads import empty_scores
from coldrank.tensors import ROWS, SCORES

_CHUNK = 32768


def catalog_chunks(snapshot: FeatureSnapshot, item: Session) -> Iterator[tuple[slice, Tensors]]:
    """The encoder's and the item stage's tensors for the catalog. An empty catalog gives one chunk of one blank row."""
    keys = snapshot.items.index.keys
    for start in range(0, max(len(keys), 1), _CHUNK):
        rows = np.arange(start, min(start + _CHUNK, len(keys)))
        columns = snapshot.stored("item", keys[rows], rows) if len(keys) else snapshot.encoder.blank()
        encoded = snapshot.encoder.encode_entity("item", columns | snapshot.derived("item", columns), max(len(rows), 1))
        yield slice(start, start + len(rows)), encoded | item.run(item.typed(encoded))


def pair_calls(
    snapshot: FeatureSnapshot, user: Session, item: Session, columns: Columns, count: int
) -> Iterator[tuple[Array, Tensors]]:
    """The pair stage's inputs for raw log rows: one call per distinct user and context, and the rows it scores."""
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        rows_here = snapshot.completed(take(columns, slice(start, start + size)))
        users, items, pairs = snapshot.encoder.encode_sides(rows_here, size).values()
        sent = np.concatenate([array.view(np.int32) for array in users.values()], axis=1)
        _, groups, sizes = np.unique(sent.view(f"V{sent[0].nbytes}")[:, 0], return_inverse=True, return_counts=True)
        users |= user.run(user.typed(users))
        pairs |= items | item.run(item.typed(items))
        for rows in np.split(np.argsort(groups, kind="stable").astype(np.int32), np.cumsum(sizes)[:-1]):
            yield start + rows, take(users, rows[:1]) | take(pairs, rows) | {ROWS: np.arange(len(rows), dtype=np.int32)}


def score_rows(bundle: Bundle, columns: Columns, count: int) -> Array:
    """float32 [count], or [count, labels] with several: what the server would answer for each raw log row."""
    user, item, pair = (Session.of(bundle, stage, "cpu") for stage in STAGES)
    scores = empty_scores(count, bundle.snapshot.encoder.heads)
    for rows, call in pair_calls(bundle.snapshot, user, item, columns, count):
        scores[rows] = pair.run(pair.typed(call))[SCORES]
    return scores
