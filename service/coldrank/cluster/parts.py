"""Cutting a query into parts, and joining their answers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from coldrank.engines.base import Query, Scored
from coldrank.features.values import take
from coldrank.top_k import best_first


def pieces(count: int, most: int, least: int) -> list[slice]:
    """Up to `most` even slices of `range(count)`. If there are several, none is shorter than `least`."""
    parts = max(min(most, count // least), 1)
    return [slice(*ends) for ends in pairwise(count * at // parts for at in range(parts + 1))]


def part(query: Query, piece: slice) -> Query:
    """It carries only its own candidates' tensors."""
    rows, items = query.rows[piece], query.items
    if items is not None:
        rows, items = np.arange(len(rows), dtype=np.int32), take(items, rows)
    bids = None if query.bids is None else query.bids[piece]
    return Query(query.user, rows, items, query.pair and take(query.pair, piece), query.top_k, bids)


def shortlist(query: Query, scored: Scored) -> Scored:
    """A part's own top k. Ties go to the earlier candidate, so these hold all that the part adds to the whole's."""
    if query.top_k is None or scored.positions is not None or np.isnan(scored.scores).any():  # `Ranker` reports a NaN
        return scored
    best = best_first(scored.scores if query.bids is None else scored.scores * query.bids, query.top_k)
    return Scored(scored.scores[best], best)


def join(slices: Sequence[slice], answers: Sequence[Scored]) -> Scored:
    """With positions in the whole query."""
    scores = np.concatenate([answer.scores for answer in answers])
    if all(answer.positions is None for answer in answers):
        return Scored(scores)
    positions = [
        np.arange(piece.start, piece.stop) if answer.positions is None else answer.positions + piece.start
        for piece, answer in zip(slices, answers, strict=True)
    ]
    return Scored(scores, np.concatenate(positions))
