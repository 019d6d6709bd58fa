"""All the figures of a bundle on a log."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.values import take
from coldrank.ranker import Ranker
from coldrank_export.offline import score_rows
from coldrank_training.evaluation.catalog import CatalogEvaluator
from coldrank_training.evaluation.popularity import click_rates, recent_clicks, recent_clicks_before
from coldrank_training.evaluation.scoring import CatalogScorer
from coldrank_training.examples.replay import Replay, as_seen
from coldrank_training.metrics import Evaluator

FIGURES = ("auc", "gauc", "logloss", "calibration", "request_auc", "recall_at_100", "ndcg_at_10")
_REPLAY_STEPS = 10_000


@dataclass
class Evaluation:
    """A figure that the log does not allow is None."""

    model: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(FIGURES))
    popularity: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(FIGURES))
    catalog: dict[str, int] | None = None  # its `items`, the `users` that it was ranked for, and the `eligible_users`
    warnings: list[str] = field(default_factory=list)


class _Feedback(NamedTuple):
    events: Events  # in order of time
    delay: int  # in microseconds. An event counts once it is older than this

    @classmethod
    def of(cls, snapshot: FeatureSnapshot, log: Events, delay_seconds: float) -> Self:
        """Rows from the time of the training log are not fed back, since the snapshot may have counted them."""
        order = np.argsort(log["time"], kind="stable")
        if snapshot.origin.last_time is not None:
            order = order[log["time"][order] > snapshot.origin.last_time]
        return cls(log.without_values().take(order), round(delay_seconds * 1e6))


def measure(bundle: Bundle, log: Events, delay_seconds: float | None = None) -> Evaluation:
    """With a delay, the log's events are fed back that late. Without one, the bundle's state stays as it is."""
    found, fed = Evaluation(), None if delay_seconds is None else _Feedback.of(bundle.snapshot, log, delay_seconds)
    if bundle.snapshot.activity is None:
        found.warnings.append("the bundle has no counts of its training log, so there is no baseline. Train it again")
    if bundle.spec.data.label:
        _measure_rows(found, bundle, log, fed)
    if bundle.spec.data.item_id:
        _measure_catalog(found, bundle, log, fed)
    return found


def _measure_rows(found: Evaluation, bundle: Bundle, log: Events, fed: _Feedback | None) -> None:
    spec, snapshot = bundle.spec, bundle.snapshot
    if fed:
        log = as_seen(Replay(snapshot, [fed.events]), [log], lambda _: fed.delay, len(log) // _REPLAY_STEPS + 1).read()
    else:
        log = log.with_columns(snapshot.completed(log.columns, times=log.times))
    evaluator = Evaluator.of(log, spec)
    found.model |= evaluator(score_rows(bundle, log.columns, len(log))).model_dump(include=set(FIGURES))
    if snapshot.activity:
        rates = click_rates(spec, snapshot.activity, log, *fed or ())
        found.popularity |= evaluator(rates).model_dump(include=set(FIGURES))


def _measure_catalog(found: Evaluation, bundle: Bundle, log: Events, fed: _Feedback | None) -> None:
    spec, snapshot = bundle.spec, bundle.snapshot
    activity, catalog = snapshot.activity, snapshot.items.index
    evaluator = CatalogEvaluator.of(spec, log, catalog, activity.users if activity else snapshot.users.index.keys)
    found.catalog = {"items": len(catalog), "users": len(evaluator), "eligible_users": evaluator.candidates}
    if not len(evaluator):
        found.warnings.append("no user of the training log has a positive in this one, so the catalog was not ranked")
        return
    firsts = log.without_values().take(evaluator.first_rows)
    rows = (take(firsts.columns, slice(at, at + 1)) for at in range(len(firsts)))
    with Ranker(bundle, device="cpu") as ranker:
        scorer = CatalogScorer(ranker)
        if fed:
            stores = map(Replay(snapshot, [fed.events]).before, (firsts["time"] - fed.delay).tolist())
            quality = evaluator.measure(map(scorer, stores, rows, firsts["time"].tolist()))
        else:
            quality = evaluator.measure(scorer(snapshot, row) for row in rows)
    found.model |= quality.means()
    if activity is None:
        return
    if fed:
        popular = evaluator.measure(
            recent_clicks_before(spec, activity, catalog, fed.events, firsts["time"] - fed.delay)
        )
    else:
        popular = evaluator.measure([recent_clicks(activity, catalog)] * len(evaluator))
    found.popularity |= popular.means()
    found.warnings += filter(None, [quality.warning(popular)])
