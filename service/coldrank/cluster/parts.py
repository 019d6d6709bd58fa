"""Cutting a query into parts, and joining their answers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from coldrank.engines.base import Query, Scored
from coldrank.features.values import Array, take
from coldrank.heads import main_scores
from coldrank.top_k import best_first


def pieces(count: int, most: int, least: int) -> list[Array]:
    """Up to `most` even pieces of `range(count)`. If there are several, none is shorter than `least`."""
    parts = max(min(most, count // least), 1)
    return [np.arange(*ends) for ends in pairwise(count * at // parts for at in range(parts + 1))]


def by_shard(rows: Array, shards: Sequence[range]) -> dict[int, Array]:
    """For each shard that has any of these rows of the catalog, their positions in `rows`, ascending."""
    owners = np.searchsorted([each.stop for each in shards], rows, side="right")
    return {shard: np.flatnonzero(owners == shard) for shard in np.flatnonzero(np.bincount(owners)).tolist()}


def part(query: Query, piece: Array, first_row: int = 0) -> Query:
    """It carries only its own candidates' tensors. Its rows count from the `first_row` that its shard has."""
    rows, items = query.rows[piece] - first_row, query.items
    if items is not None:
        rows, items = np.arange(len(rows), dtype=np.int32), take(items, rows)
    pair, bids = query.pair and take(query.pair, piece), None if query.bids is None else query.bids[piece]
    return replace(query, rows=rows, items=items, pair=pair, bids=bids, deadline=None)


def shortlist(query: Query, scored: Scored) -> Scored:
    """A part's own top k. Ties go to the earlier candidate, so these hold all that the part adds to the whole's."""
    if query.top_k is None or scored.positions is not None or np.isnan(scored.scores).any():  # `Ranker` reports a NaN
        return scored
    scores = main_scores(scored.scores)
    best = best_first(scores if query.bids is None else scores * query.bids, query.top_k)
    return Scored(scored.scores[best], best)


def join(parts: Sequence[Array], answers: Sequence[Scored]) -> Scored:
    """With positions in the whole query. `parts` has each one's."""
    positions = [
        piece if answer.positions is None else piece[answer.positions]
        for piece, answer in zip(parts, answers, strict=True)
    ]
    return Scored(np.concatenate([answer.scores for answer in answers]), np.concatenate(positions))
