"""All the figures of a bundle on a log of any length."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import LabelQuality
from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import take
from coldrank.ranker import Ranker
from coldrank_training.data.dataset import check_labels
from coldrank_training.data.files import Source
from coldrank_training.data.log import StoredLog
from coldrank_training.data.log_reader import FurtherLog, sides_of
from coldrank_training.evaluation.catalog import CatalogEvaluator, CatalogQuality
from coldrank_training.evaluation.caveats import caveats
from coldrank_training.evaluation.groups import Grouping
from coldrank_training.evaluation.popularity import recent_clicks, recent_clicks_before, with_click_rates
from coldrank_training.evaluation.rows import numbered, scores_of
from coldrank_training.evaluation.scoring import CatalogScorer
from coldrank_training.evaluation.totals import Scores, Subject, row_figures
from coldrank_training.examples.feedback import Feedback

FIGURES = ("auc", "gauc", "logloss", "calibration", "request_auc", "recall_at_100", "ndcg_at_10", "ranker_recall")
Figures = dict[str, Any]


@dataclass
class Measured:
    """The figures of some rows. One that they do not allow is None."""

    rows: int  # those that were shown
    value: Any = None  # of the column that they were grouped by
    model: Figures = field(default_factory=lambda: dict.fromkeys(FIGURES))
    popularity: Figures = field(default_factory=lambda: dict.fromkeys(FIGURES))
    mean: float | None = None  # of the main label
    objectives: dict[str, Figures] = field(default_factory=dict)  # the model's, for each label after the first

    def document(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            **self.model,
            "mean": self.mean,
            "objectives": self.objectives,
            "popularity": self.popularity,
        }


@dataclass
class Evaluation:
    version: str  # of the model
    delay_seconds: float | None
    whole: Measured
    by: str | None = None
    groups: dict[int, Measured] = field(default_factory=dict)  # by key, in the order of their values
    catalog: dict[str, int] | None = None  # its `items`, the `users` that it was ranked for, and the `eligible_users`
    warnings: list[str] = field(default_factory=list)

    def _of(self, group: int | None) -> Measured:
        return self.whole if group is None else self.groups[group]

    def note_rows(self, subject: Subject, figures: Figures, labels: Sequence[str]) -> None:
        measured = self._of(subject.group)
        if subject.label:
            measured.objectives[labels[subject.label]] = {name: figures.get(name) for name in LabelQuality.model_fields}
        else:
            measured.mean = figures.get("mean")
            getattr(measured, subject.scorer).update({name: figures.get(name) for name in FIGURES})

    def note_catalog(self, scorer: str, quality: CatalogQuality) -> None:
        for group, each in [(None, quality), *quality.groups.items()]:
            getattr(self._of(group), scorer).update(each.means())

    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        found = {"model": self.version, "split": "log", **self.whole.document(), "before_refit": False}
        found |= {"catalog": self.catalog, "replay_delay_s": self.delay_seconds}
        if self.by:
            found |= {"by": self.by, "groups": [{"value": g.value, **g.document()} for g in self.groups.values()]}
        return found | ({"warnings": self.warnings} if self.warnings else {})


def measure(bundle: Bundle, pattern: str, delay_seconds: float | None = None, by: str | None = None) -> Evaluation:
    """With a delay, the log's events are fed back that late. Without one, the bundle's state stays as it is."""
    spec, snapshot = bundle.spec, bundle.snapshot
    grouping = None if by is None else Grouping(bundle, by)
    log, left_out = _read(bundle, pattern, grouping)
    found = Evaluation(bundle.version, delay_seconds, Measured(log.views))
    if grouping:
        sizes = _group_sizes(log)
        found.by = grouping.name
        found.groups = {key: Measured(sizes[key], value) for key, value in grouping.values().items()}
    found.warnings += left_out + caveats(snapshot, log, pattern)
    if snapshot.activity is None:
        found.warnings.append("the bundle has no counts of its training log, so there is no baseline. Train it again")
    fed = None if delay_seconds is None else Feedback.of(snapshot, log, delay_seconds)
    if spec.data.label:
        for subject, figures in row_figures(spec, _scored(bundle, log, fed)).items():
            found.note_rows(subject, figures, spec.data.labels)
    if spec.data.item_id:
        _measure_catalog(found, bundle, log, fed)
    return found


def _read(bundle: Bundle, pattern: str, grouping: Grouping | None) -> tuple[StoredLog, list[str]]:
    """The log, and notes on the rows that were left out of it."""
    snapshot, source = bundle.snapshot, Source.log(bundle.spec.data, Path(), pattern)
    spec, items = (grouping.spec, grouping.items) if grouping else (bundle.spec, snapshot.items)
    further = FurtherLog(source, spec)
    if grouping and grouping.is_added and grouping.name not in items.columns:
        further.require(grouping.name)
    batches = numbered(further.batches(sides_of(spec, snapshot.users, items)))
    log = grouping.log_of(batches) if grouping else StoredLog.of(batches)
    if not log:
        raise DataError(". ".join([f"{source}: has no row to measure", *further.feedback.notes()]))
    check_labels(log.views, log.clicks, bundle.spec.data.label, str(source))
    return log, further.feedback.notes()


def _group_sizes(log: StoredLog) -> Counter[int]:
    sizes = Counter[int]()
    for part in log.only(()):
        keys, counts = np.unique(part["group"][part.views], return_counts=True)
        sizes.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
    return sizes


def _scored(bundle: Bundle, log: StoredLog, fed: Feedback | None) -> Iterator[tuple[Events, Scores]]:
    spec, activity = bundle.spec, bundle.snapshot.activity
    parts = iter(fed.log if fed else log)
    if activity:
        parts = with_click_rates(spec, activity, parts, *((fed.of_items(), fed.delay) if fed else ()))
    for part in fed.as_seen(parts) if fed else parts:
        yield part, {"model": scores_of(bundle, part)} | ({"popularity": part["baseline"]} if activity else {})


def _measure_catalog(found: Evaluation, bundle: Bundle, log: StoredLog, fed: Feedback | None) -> None:
    spec, snapshot = bundle.spec, bundle.snapshot
    activity, catalog = snapshot.activity, snapshot.items.index
    evaluator = CatalogEvaluator.of(spec, log, catalog, activity.users if activity else snapshot.users.index.keys)
    found.catalog = {"items": len(catalog), "users": len(evaluator), "eligible_users": evaluator.candidates}
    if not len(evaluator):
        found.warnings.append("no user of the training log has a positive in this one, so the catalog was not ranked")
        return
    firsts = evaluator.firsts
    rows = (take(firsts.columns, slice(at, at + 1)) for at in range(len(firsts)))
    with Ranker(bundle, device="cpu") as ranker:
        scorer = CatalogScorer(ranker)
        if fed:
            stores = map(fed.replay().before, (firsts["time"] - fed.delay).tolist())
            quality = evaluator.measure(map(scorer, stores, rows, firsts["time"].tolist()))
        else:
            quality = evaluator.measure(scorer(snapshot, row) for row in rows)
    found.note_catalog("model", quality)
    if activity is None:
        return
    if fed:
        moments = firsts["time"] - fed.delay
        popular = evaluator.measure(recent_clicks_before(spec, activity, catalog, fed.of_items(), moments))
    else:
        popular = evaluator.measure([recent_clicks(activity, catalog)] * len(evaluator))
    found.note_catalog("popularity", popular)
    found.warnings += filter(None, [quality.warning(popular)])
