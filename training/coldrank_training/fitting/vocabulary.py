"""Fitting an encoder to training rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.timed import Range
from coldrank.features.values import Array
from coldrank.kinds import kind_of
from coldrank.spec import Spec, is_timed
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.targets import label_scales, position_effects, ranker_scale

_RANGE_ROWS, _TARGET_ROWS = 500_000, 2_000_000


def _frequent(counter: KeyCounts, least: int) -> Array:
    """Most frequent first, so that the rows in most use lie together in memory."""
    distinct, counts = counter.totals()
    return np.asarray(distinct[np.argsort(-counts[:, 0], kind="stable")[: np.count_nonzero(counts >= least)]])


def _batches(train: StoredLog, name: str) -> Iterator[Array]:
    for part in train.only([name]):
        yield part.columns[name]


def logged(spec: Spec, rows: StoredLog) -> Iterator[Events]:
    """The rows whose values count towards an embedding, which a drawn negative's do not."""
    return (part if spec.data.label else part.take(part["label"]) for part in rows)


def fit_encoder(spec: Spec, examples: Examples, features: Sequence[str]) -> Encoder:
    inputs, train = spec.inputs(), examples.train
    fitted = {name: kind_of(column).fit(_batches(train, name), len(train)) for name, column in inputs.items()}
    timed = [name for name in features if is_timed(spec.all_features()[name])]
    some = train.only(timed).draw(_RANGE_ROWS, np.random.default_rng(0)).columns if timed else {}
    taught = train.only(spec.data.outcomes).draw(_TARGET_ROWS, np.random.default_rng(0))
    statistics = Statistics(
        features=tuple(features),
        widths={name: each.width for name, each in fitted.items()},
        edges={name: each.scale for name, each in fitted.items() if each.scale},
        prior=examples.store.encoder.statistics.prior,
        ranges={name: Range.of(values) for name, values in some.items()},
        horizon=examples.horizon and examples.horizon / SECOND,
        labels=label_scales(spec, taught),
        positions=position_effects(spec, taught),
        ranker=ranker_scale(spec, taught),
    )
    empty, counters = Encoder(spec, statistics, Vocabularies()), {side: KeyCounts(1) for side in (*ENTITIES, "pair")}
    for part in logged(spec, train):
        for entity in ENTITIES:
            counters[entity].count(empty.bags[entity].words(part.columns))
        counters["pair"].count(empty.crosses.pairs(part.columns))
    user, item = (KeyIndex(_frequent(counters[entity], spec.train.min_count)) for entity in ENTITIES)
    pairs = _frequent(counters["pair"], spec.train.min_pair_count).astype(np.int32)
    return Encoder(spec, statistics, Vocabularies(user, item, pairs))
