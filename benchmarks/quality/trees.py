"""A peer with coldrank's own features: LightGBM, on the rows and values that `coldrank train` makes."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.store import FeatureStore
from coldrank.features.values import MISSING, Array, Columns, take, to_keys
from coldrank.kinds import kind_of
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.examples.examples import Examples
from coldrank_training.examples.replay import Replay
from coldrank_training.fitting.calibrate import matching_shift
from coldrank_training.fitting.fit import validation_score
from coldrank_training.metrics import Evaluator
from quality import figures
from quality.figures import Figure
from quality.logs import Log
from quality.served import DELAY

_MOST_TREES, _PATIENCE = 600, 20
_MOST_FLAGS = 64  # of a list's values, the commonest get a column each
_MINUTE = 60 * 10**6


class Matrix:
    """Rows as numbers. Trees find crosses by themselves, so a `combine` and a `match` are left to them."""

    def __init__(self, encoder: Encoder, train: Events, with_ids: bool) -> None:
        spec = encoder.spec
        kinds = {name: kind_of(column) for name, column in spec.inputs().items()}
        left_out = () if with_ids else (spec.data.user_id, spec.data.item_id)
        kinds = {name: kind for name, kind in kinds.items() if name in spec.all_features() and name not in left_out}
        self._numbers = [name for name, kind in kinds.items() if not kind.keyed]
        self._numbers += [name for side in encoder.timed.values() for name in side]
        self._counters = [name for side in encoder.counters.values() for name in side]
        self._lists = {name: _by_count(train.columns[name])[:_MOST_FLAGS] for name in kinds if kinds[name].is_list}
        self.categories = {name: np.sort(_by_count(train.columns[name])) for name in kinds if kinds[name].is_category}
        self._prior = train.labels.mean()

    def __call__(self, columns: Columns) -> Array:
        """The categories come first."""
        parts = [
            np.where(np.isin(columns[name], keys), np.searchsorted(keys, columns[name]), np.nan)
            for name, keys in self.categories.items()
        ]
        parts += [columns[name] for name in self._numbers]
        for clicks, views in (columns[name].T for name in self._counters):
            parts.append(np.c_[clicks, views, (clicks + 5 * self._prior) / (views + 5)])
        for name, keys in self._lists.items():
            parts += [(columns[name] == key).sum(axis=1, keepdims=True) for key in keys]
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _by_count(column: Array) -> Array:
    keys, counts = np.unique(column[column != MISSING], return_counts=True)
    return keys[np.argsort(-counts, kind="stable")]


@dataclass(frozen=True)
class Trees:
    matrix: Matrix
    booster: lightgbm.Booster

    @classmethod
    def fit(cls, matrix: Matrix, options: dict[str, object], train: Events, valid: Events | None, most: int) -> "Trees":
        """With `valid`, it stops once the logloss there has stopped falling. Sampling is undone as in coldrank."""
        shift = 0 if train.chances is None else matching_shift(-np.log(train.chances), train.labels)

        def dataset(rows: Events, **more: object) -> lightgbm.Dataset:
            offsets = None if rows.chances is None else shift - np.log(rows.chances)
            return lightgbm.Dataset(matrix(rows.columns), rows.labels, init_score=offsets, **more)

        rows = dataset(train, categorical_feature=list(range(len(matrix.categories))))
        checks = [dataset(valid, reference=rows)] if valid else []
        stopping = [lightgbm.early_stopping(_PATIENCE, verbose=False)] if valid else []
        return cls(matrix, lightgbm.train(options, rows, most, checks, callbacks=stopping))

    def __call__(self, columns: Columns) -> Array:
        return self.booster.predict(self.matrix(columns), num_threads=1)


def _tuned(examples: Examples, seed: int, quick: bool) -> tuple[Trees, FeatureStore, str]:
    """The setting that is best on the validation rows, fitted again with them; the store after them; its name."""
    train, valid, store = examples.train.read(), examples.held["valid"], examples.store
    valid = valid.with_columns(store.completed(valid.columns, times=valid.times))
    evaluator, trials = Evaluator.of(valid, store.spec), []
    for with_ids, leaves in [(False, 15)] if quick else product((False, True), (15, 63)):
        options = {"objective": "binary", "learning_rate": 0.07, "num_leaves": leaves, "min_data_in_leaf": 100}
        options |= {"feature_fraction": 0.8, "lambda_l2": 10, "seed": seed, "num_threads": 1, "verbose": -1}
        trees = Trees.fit(Matrix(store.encoder, train, with_ids), options, train, valid, 30 if quick else _MOST_TREES)
        name = f"{trees.booster.best_iteration} trees of {leaves} leaves, {'with' if with_ids else 'without'} ids"
        trials.append((validation_score(evaluator(trees(valid.columns))), trees, options, name))
    _, best, options, name = max(trials, key=lambda trial: trial[0])
    later, store = examples.after_held_out()
    trees = Trees.fit(best.matrix, options, Events.stack([train, later.read()]), None, best.booster.best_iteration)
    return trees, replace(store, items=examples.dataset.items), name


def lightgbm_figures(log: Log, spec_file: Path, seed: int, quick: bool) -> tuple[dict[str, Figure], str]:
    """The test rows get their features as the served models' do. Also says which setting won."""
    spec = load_spec(spec_file).with_settings("train", seed=seed)
    trees, store, name = _tuned(Examples.of(spec, load_dataset(spec, spec_file.parent)), seed, quick)
    if not log.has_label:
        return _over_the_catalog(log, trees, store), name
    test = load_log(spec, log.file("test"), store.users, store.items).without_values()
    if not log.has_requests:
        return {"GAUC": figures.gauc(log.test, trees(store.completed(test.columns)))}, name
    frozen = trees(store.completed(test.columns, times=test.times))
    return figures.by_request(log.test, _with_feedback(trees, store, test), frozen), name


def _over_the_catalog(log: Log, trees: Trees, store: FeatureStore) -> dict[str, Figure]:
    chosen, items = log.chosen(), store.items.index.keys
    in_test = list({str(row["item_id"]) for row in log.test})
    ids, rankings = dict(zip(to_keys(in_test).tolist(), in_test, strict=True)), []
    for user in to_keys(list(chosen)):
        scores = trees(store.completed({"user_id": np.full((len(items), 1), user), "item_id": items[:, None]}))
        rankings.append([ids.get(key) for key in items[np.argsort(-scores, kind="stable")[: figures.TOP]].tolist()])
    return figures.over_the_catalog(chosen, rankings)


def _with_feedback(trees: Trees, store: FeatureStore, test: Events) -> Array:
    order, scores = np.argsort(test["time"], kind="stable"), np.empty(len(test))
    replay, minutes = Replay(store, [test.take(order)]), test["time"] // _MINUTE * _MINUTE
    for rows in np.split(order, np.flatnonzero(np.diff(minutes[order])) + 1):
        known = replay.before(int(minutes[rows[0]] - DELAY.total_seconds() * 1e6))
        scores[rows] = trees(known.completed(take(test.columns, rows), times=test["time"][rows]))
    return scores
