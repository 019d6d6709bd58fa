"""Fitting an encoder to training rows."""

from collections.abc import Sequence

import numpy as np

from coldrank.features.crosses import HALVES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.data.log import Log

BUCKETS = 16


def _frequent(words: Array, least: int) -> Array:
    """Most frequent first, so that the rows in most use lie together in memory."""
    distinct, counts = np.unique(words, return_counts=True)
    return np.asarray(distinct[np.argsort(-counts, kind="stable")][: np.count_nonzero(counts >= least)])


def _edges(numbers: Array) -> tuple[float, ...]:
    finite = numbers[np.isfinite(numbers)]
    quantiles = np.quantile(finite, np.linspace(0, 1, BUCKETS + 1), method="nearest") if len(finite) else [0.0]
    return tuple(np.unique(quantiles).tolist())


def fit_encoder(spec: Spec, train: Log, features: Sequence[str]) -> Encoder:
    widths, edges = {}, {}
    for name, column in spec.inputs("user", "context", "item").items():
        values = train.columns[name]
        widths[name] = column.max_length or max(int((values != MISSING).any(axis=0).sum()), 1)
        if column.kind == "number":
            edges[name] = _edges(values)
    statistics = Statistics(features=tuple(features), widths=widths, edges=edges, prior=float(train.labels.mean()))
    empty = Encoder(spec, statistics, Vocabularies())
    user, item = (KeyIndex(_frequent(empty.bags[half].words(train.columns), spec.train.min_count)) for half in HALVES)
    pairs = _frequent(empty.crosses.pairs(train.columns), spec.train.min_pair_count)
    return Encoder(spec, statistics, Vocabularies(user, item, pairs))
