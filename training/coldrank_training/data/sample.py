"""Drawing the raw values that a bundle keeps for examples and load tests."""

from collections.abc import Mapping

import numpy as np

from coldrank.bundle.sample import Row, Sample
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Columns, take
from coldrank.kinds import kind_of
from coldrank.spec import Column, Spec
from coldrank_training.data.log import StoredLog
from coldrank_training.data.spellings import Spellings

_VECTOR_NUMBERS, _LEAST_ROWS = 50_000, 20  # of a section that has vectors


def draw_sample(spec: Spec, train: StoredLog, users: Table, items: Table, spellings: Spellings) -> Sample:
    """Users and items come from their tables, or from the log's rows where the spec has no id for them.

    There is at most one context per user, so that a value which one user repeats never counts as common.
    """
    user_id, item_id = spec.data.user_id, spec.data.item_id
    log = train.draw(2000, np.random.default_rng(0), parts=8)

    contexts = log.columns
    if user_id:
        owners = contexts[user_id][:, 0]
        contexts = take(
            contexts, np.union1d(np.unique(owners, return_index=True)[1], np.flatnonzero(owners == MISSING))
        )

    def with_id(table: Table, key: str | None) -> Columns:
        return {key: table.index.keys[:, None], **table.columns} if key else log.columns

    # An item's id finds its vectors, which would make the sample many times larger.
    of_items = {name: each for name, each in spec.columns("item").items() if not item_id or name not in spec.vectors()}
    return Sample(
        users=_rows(with_id(users, user_id), spec.columns("user"), 1000, spellings),
        contexts=_rows(contexts, spec.columns("context"), 1000, spellings),
        items=_rows(with_id(items, item_id), of_items, 2000, spellings),
        candidates=_rows(log.columns, own, 2000, spellings) if (own := spec.columns("candidate")) else [],
        item_ids=[spellings.value(item_id, key) for key in items.index.keys.tolist()] if item_id else [],
    )


def _rows(source: Columns, columns: Mapping[str, Column], limit: int, spellings: Spellings) -> list[Row]:
    """At least one row, so that a request can always be drawn; it is empty when the section is."""
    numbers = sum(source[name].shape[1] for name, column in columns.items() if kind_of(column).is_vector)
    limit = min(limit, max(_VECTOR_NUMBERS // max(numbers, 1), _LEAST_ROWS))
    count = min((len(source[name]) for name in columns), default=0)
    chosen = np.sort(np.random.default_rng(0).choice(count, min(count, limit), replace=False))
    rows: list[Row] = [{} for _ in chosen]
    for name in columns:
        for row, cell in zip(rows, source[name][chosen].tolist(), strict=True):
            if (value := spellings.cell(name, cell)) is not None:
                row[name] = value
    return rows or [{}]
