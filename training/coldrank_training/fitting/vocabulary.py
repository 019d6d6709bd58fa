"""Fitting an encoder to training rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.values import Array
from coldrank.kinds import kind_of
from coldrank.spec import Spec
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog


def _frequent(counter: KeyCounts, least: int) -> Array:
    """Most frequent first, so that the rows in most use lie together in memory."""
    distinct, counts = counter.totals()
    return np.asarray(distinct[np.argsort(-counts[:, 0], kind="stable")[: np.count_nonzero(counts >= least)]])


def _batches(train: StoredLog, name: str) -> Iterator[Array]:
    for part in train.only([name]):
        yield part.columns[name]


def fit_encoder(spec: Spec, train: StoredLog, features: Sequence[str]) -> Encoder:
    inputs = spec.inputs("user", "context", "item")
    fitted = {name: kind_of(column).fit(_batches(train, name), len(train)) for name, column in inputs.items()}
    widths = {name: each.width for name, each in fitted.items()}
    edges = {name: each.scale for name, each in fitted.items() if each.scale}
    statistics = Statistics(features=tuple(features), widths=widths, edges=edges, prior=train.clicks / len(train))
    empty, counters = Encoder(spec, statistics, Vocabularies()), {side: KeyCounts(1) for side in (*ENTITIES, "pair")}
    for part in train:
        for entity in ENTITIES:
            counters[entity].count(empty.bags[entity].words(part.columns))
        counters["pair"].count(empty.crosses.pairs(part.columns))
    user, item = (KeyIndex(_frequent(counters[entity], spec.train.min_count)) for entity in ENTITIES)
    pairs = _frequent(counters["pair"], spec.train.min_pair_count).astype(np.int32)
    return Encoder(spec, statistics, Vocabularies(user, item, pairs))
