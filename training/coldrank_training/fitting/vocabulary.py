"""Fitting an encoder to training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.timed import Range
from coldrank.features.values import Array
from coldrank.features.vectors import Likeness
from coldrank.heads import heads_of
from coldrank.kinds import kind_of
from coldrank.spec import Spec, is_timed
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.data.vectors import some_vectors
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.positions import position_effects
from coldrank_training.fitting.ranker_scores import ranker_scale
from coldrank_training.fitting.targets import label_scales, shares_of

_RANGE_ROWS, _TARGET_ROWS = 500_000, 2_000_000
_SIMILARITY_ROWS = 20_000


def _frequent(counter: KeyCounts, least: int) -> Array:
    """Most frequent first, so that the rows in most use lie together in memory."""
    distinct, counts = counter.totals()
    return np.asarray(distinct[np.argsort(-counts[:, 0], kind="stable")[: np.count_nonzero(counts >= least)]])


def _batches(examples: Examples, name: str) -> Iterator[Array]:
    if name in examples.store.spec.vectors():
        yield some_vectors(name, examples.dataset)
    else:
        yield from (part.columns[name] for part in examples.train.only([name]))


def _similarity_ranges(encoder: Encoder, examples: Examples) -> dict[str, Range]:
    if not (names := encoder.vectors.similarities):
        return {}
    read = {operand for name in names for operand in encoder.operands[name]}
    some = examples.train.only(read).draw(_SIMILARITY_ROWS, np.random.default_rng(0)).columns
    values = encoder.vectors.values("pair", some, replace(examples.store, items=examples.dataset.items).tables)
    return {name: Likeness.range_of(each) for name, each in values.items()}


def _about_the_targets(spec: Spec, train: StoredLog) -> dict[str, Any]:
    """The statistics of the further labels, the position and the ranker's scores, where the spec has any of those."""
    if not (spec.data.outcomes or spec.train.teacher_column):
        return {}
    rows = train.only(spec.data.outcomes).draw(_TARGET_ROWS, np.random.default_rng(0))
    scales, ranker, positions = label_scales(spec, rows), ranker_scale(spec, rows), tuple[float, ...]()
    if spec.data.position:
        shown, heads = rows.take(rows.views), heads_of(spec.data, scales)
        merits = ranker.logits_of(shown["teacher"]) if ranker else None
        positions = position_effects(heads, shares_of(heads, shown), shown.columns[spec.data.position][:, 0], merits)
    return {"labels": scales, "positions": positions, "ranker": ranker}


def logged(spec: Spec, rows: StoredLog) -> Iterator[Events]:
    """The rows whose values count towards an embedding, which a drawn negative's do not."""
    return (part if spec.data.label else part.take(part["label"]) for part in rows)


def fit_encoder(spec: Spec, examples: Examples, features: Sequence[str]) -> Encoder:
    inputs, train = spec.inputs(), examples.train
    fitted = {name: kind_of(column).fit(_batches(examples, name), len(train)) for name, column in inputs.items()}
    spec = spec.with_lengths({name: each.width for name, each in fitted.items()})
    timed = [name for name in features if is_timed(spec.all_features()[name])]
    some = train.only(timed).draw(_RANGE_ROWS, np.random.default_rng(0)).columns if timed else {}
    statistics = Statistics(
        features=tuple(features),
        widths={name: each.width for name, each in fitted.items()},
        edges={name: each.scale for name, each in fitted.items() if each.scale},
        prior=examples.store.encoder.statistics.prior,
        ranges={name: Range.of(values) for name, values in some.items()},
        horizon=examples.horizon and examples.horizon / SECOND,
        **_about_the_targets(spec, train),
    )
    empty, counters = Encoder(spec, statistics, Vocabularies()), {side: KeyCounts(1) for side in (*ENTITIES, "pair")}
    for part in logged(spec, train):
        for entity in ENTITIES:
            counters[entity].count(empty.bags[entity].words(part.columns))
        counters["pair"].count(empty.crosses.pairs(part.columns))
    user, item = (KeyIndex(_frequent(counters[entity], spec.train.min_count)) for entity in ENTITIES)
    pairs = _frequent(counters["pair"], spec.train.min_pair_count).astype(np.int32)
    statistics = statistics.model_copy(update={"ranges": statistics.ranges | _similarity_ranges(empty, examples)})
    return Encoder(spec, statistics, Vocabularies(user, item, pairs))
