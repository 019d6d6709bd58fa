"""Realistic bodies for `POST /score`, drawn from a bundle's own sample."""

from typing import Any, Literal

import numpy as np
import orjson

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.sample import Row
from coldrank.errors import SpecError
from coldrank.request import MAX_CANDIDATES

Form = Literal["ids", "columns", "rows"]
_CANDIDATES_IN_A_POOL = 500_000


def pool_size(candidates: int) -> int:
    """Enough distinct requests that a server's CPU caches do not hold all their items."""
    return min(max(_CANDIDATES_IN_A_POOL // max(candidates, 1), 8), 1000)


def draw_requests(
    bundle: Bundle, candidates: int, count: int, *, top_k: int | None = 100, form: Form = "ids", seed: int = 0
) -> list[bytes]:
    """`count` bodies, each a sampled user and context against `candidates` items.

    Ids are drawn evenly from the whole catalog. The other two forms carry every item column of the sample's rows, and
    a bundle with no ids to send gets columns instead. An item repeats only if there are too few to go round.

    If the model reads candidate values, every form carries those too, so that ids are then one column among them.
    """
    if not 1 <= candidates <= MAX_CANDIDATES:
        raise SpecError(f"candidates: expected 1 to {MAX_CANDIDATES:,}, got {candidates:,}")
    sample, item_id, random = bundle.sample(), bundle.spec.data.item_id, np.random.default_rng(seed)
    rows: list[Row] = sample.items or [{item_id: 1} if item_id else {}]
    rows = [row for row in rows if not item_id or item_id in row] or rows
    own = list(bundle.snapshot.encoder.inputs["candidate"])
    names = [*dict.fromkeys(name for row in rows for name in row), *own]

    def some(pool: list[Any], size: int) -> list[Any]:
        return [pool[at] for at in random.choice(len(pool), size, replace=size > len(pool)).tolist()]

    def items() -> Any:
        values = some(sample.candidates or [{}], candidates) if own else [{}] * candidates
        if form == "ids" and item_id and sample.item_ids:
            ids = some(sample.item_ids, candidates)
            return {item_id: ids} | {name: [row.get(name) for row in values] for name in own} if own else ids
        chosen = [row | more for row, more in zip(some(rows, candidates), values, strict=True)]
        return chosen if form == "rows" or not names else {name: [row.get(name) for row in chosen] for name in names}

    def body() -> bytes:
        user, context = (some(pool or [{}], 1)[0] for pool in (sample.users, sample.contexts))
        request = {"user": user, "context": context, "items": items()}
        return orjson.dumps(request if top_k is None else request | {"top_k": top_k})

    return [body() for _ in range(count)]
