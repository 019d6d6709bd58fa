"""Fitting an encoder to training rows."""

from collections.abc import Sequence

import numpy as np

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog

BUCKETS = 16
_QUANTILE_ROWS = 1_000_000


def _frequent(counter: KeyCounts, least: int) -> Array:
    """Most frequent first, so that the rows in most use lie together in memory."""
    distinct, counts = counter.totals()
    return np.asarray(distinct[np.argsort(-counts[:, 0], kind="stable")[: np.count_nonzero(counts >= least)]])


def _edges(numbers: Array) -> tuple[float, ...]:
    finite = numbers[np.isfinite(numbers)]
    quantiles = np.quantile(finite, np.linspace(0, 1, BUCKETS + 1), method="nearest") if len(finite) else [0.0]
    return tuple(np.unique(quantiles).tolist())


def fit_encoder(spec: Spec, train: StoredLog, features: Sequence[str]) -> Encoder:
    inputs = spec.inputs("user", "context", "item")
    widths = {name: column.max_length or 1 for name, column in inputs.items()}
    lists = [name for name, column in inputs.items() if column.kind == "list" and not column.max_length]
    for part in train.only(lists):
        widths |= {name: max(int((part.columns[name] != MISSING).any(axis=0).sum()), widths[name]) for name in lists}
    numbers = train.only([name for name, column in inputs.items() if column.kind == "number"])
    drawn = numbers.draw(_QUANTILE_ROWS, np.random.default_rng(0))
    edges = {name: _edges(values) for name, values in drawn.columns.items()}
    statistics = Statistics(features=tuple(features), widths=widths, edges=edges, prior=train.clicks / len(train))
    empty, counters = Encoder(spec, statistics, Vocabularies()), {side: KeyCounts(1) for side in (*ENTITIES, "pair")}
    for part in train:
        for entity in ENTITIES:
            counters[entity].count(empty.bags[entity].words(part.columns))
        counters["pair"].count(empty.crosses.pairs(part.columns))
    user, item = (KeyIndex(_frequent(counters[entity], spec.train.min_count)) for entity in ENTITIES)
    pairs = _frequent(counters["pair"], spec.train.min_pair_count).astype(np.int32)
    return Encoder(spec, statistics, Vocabularies(user, item, pairs))
