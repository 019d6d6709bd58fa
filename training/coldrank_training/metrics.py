"""AUC, GAUC, logloss and calibration, and the figures within requests."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coldrank.bundle.card import LabelQuality, Quality
from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec, Strict
from coldrank_training.auc import Auc


class Point(Strict):
    """One check on a learning curve."""

    epoch: float
    train_loss: float
    valid: Quality


@dataclass(frozen=True)
class Evaluator:
    """The labels and users of some rows, against which any scores for them are measured."""

    labels: Array
    users: Array | None  # keys
    negative_rate: Array | float = 1.0  # the chance that a negative was kept: one for all, or each row's own
    requests: Array | None = None  # keys
    shown: Array | None = None  # a mask, if some rows are candidates that were not shown and so have no label
    teacher: Array | None = None  # the ranker's scores
    further: dict[str, "Evaluator"] = field(default_factory=dict)  # of the labels after the first
    clicks: Array | None = None  # the main label, by which rows were sampled, if `labels` is another
    lowest: float | None = None  # only for a number: the value that its AUCs count from, which is at most 0

    @classmethod
    def of(cls, log: Events, spec: Spec, *, is_sampled: bool = True) -> "Evaluator":
        """Unless `is_sampled`, the rows have all their negatives, whatever the spec's own log kept."""
        users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else None
        rate = log.chances if log.chances is not None else spec.data.negative_rate if is_sampled else 1.0
        main, further = cls(log.labels, users, rate, log.requests, None if log.views.all() else log.views), {}
        for name, each in spec.data.further_labels.items():
            labels = log.columns[name][:, 0]
            lowest = float(labels.min(initial=0)) if each.kind == "number" else None
            further[name] = replace(main, labels=labels, clicks=log.labels, lowest=lowest)
        return replace(main, teacher=log.teacher, further=further)

    def by_label(self, scores: Array) -> list[tuple["Evaluator", Array]]:
        """Each label's evaluator with its column of the scores. Scores [n] are the main label's alone."""
        return list(zip([self, *self.further.values()], scores.T, strict=True)) if scores.ndim > 1 else [(self, scores)]

    @property
    def is_number(self) -> bool:
        return self.lowest is not None

    @property
    def is_drawn(self) -> bool:
        """Whether the negatives were drawn from the catalog, so that each request stands for all of that."""
        return isinstance(self.negative_rate, np.ndarray)

    @property
    def weights(self) -> Array:
        """Each negative stands for those that sampling dropped, so that figures describe the whole traffic."""
        weights = np.where((self.labels if self.clicks is None else self.clicks) > 0, 1.0, 1 / self.negative_rate)
        return weights if self.shown is None else weights * self.shown

    @property
    def order_weights(self) -> Array:
        """Those of an AUC, which an even sampling of the label's own negatives does not change."""
        if self.is_drawn or self.clicks is not None:
            return self.weights
        return np.ones(len(self.labels)) if self.shown is None else self.shown.astype(np.float64)

    @property
    def is_mixed(self) -> bool:
        """Whether the labels differ, without which there is no order to measure."""
        labels = self.labels if self.shown is None else self.labels[self.shown]
        return bool(len(labels) and np.ptp(labels))

    def auc(self, scores: Array) -> float:
        auc = Auc(self.labels, scores, lowest=self.lowest).overall(self.order_weights)
        if np.isnan(auc):
            raise DataError("these rows have labels of one class only, so they have no AUC")
        return auc

    def per_user(self, scores: Array) -> tuple[Array, Array]:
        """The AUC and the rows of each user who has both classes. Rows without a user id belong to nobody."""
        if self.users is None or not (named := self.users != MISSING).any():
            return np.empty(0), np.empty(0)
        auc = Auc(self.labels[named], scores[named], self.users[named], self.lowest)
        return auc.per_group(self.order_weights[named])

    def per_request(self, scores: Array) -> dict[str, Array]:
        """The figures within each request, by their names in `Quality`.

        Among drawn rows, a positive's rank in the catalog is estimated from the weights of the rows above it.
        """
        if self.requests is None:
            return {}
        if not self.is_drawn:
            auc = Auc(self.labels, scores, self.requests, self.lowest)
            return {"request_auc": auc.per_group(self.order_weights)[0]}
        order = np.lexsort((self.labels, -scores, self.requests))
        _, firsts, owners = np.unique(self.requests[order], return_index=True, return_inverse=True)
        above = np.cumsum(self.weights[order]) - self.weights[order]
        hits = self.labels[order] > 0
        ranks, owners = (above - above[firsts][owners])[hits], owners[hits]
        counts = np.bincount(owners)
        gains = np.bincount(owners, np.clip(10 - ranks, 0, 1) / np.log2(ranks + 2))[counts > 0]
        found, counts = np.bincount(owners, ranks < 99.5)[counts > 0], counts[counts > 0]
        best = np.cumsum(1 / np.log2(np.arange(10) + 2))[np.minimum(counts, 10) - 1]
        return {"recall_at_100": found / counts, "ndcg_at_10": gains / best}

    def gauc(self, scores: Array) -> float:
        """Each user's AUC, weighted by the user's rows. The AUC stands in if no user has both classes."""
        aucs, rows = self.per_user(scores)
        return float(np.average(aucs, weights=rows)) if len(aucs) else self.auc(scores)

    def losses(self, scores: Array) -> Array:
        """Per row, the logloss, or for a number the squared error."""
        if self.is_number:
            return np.asarray(np.square(scores.astype(np.float64) - self.labels))
        chance = np.clip(scores.astype(np.float64), 1e-7, 1 - 1e-7)
        return np.asarray(-np.log(np.where(self.labels > 0, chance, 1 - chance)))

    def ranker_recalls(self, scores: Array) -> Array:
        """Per request that has unshown candidates: the share of the ranker's best in the top tenth by `scores`.

        The ranker's best are its top 10, or its top tenth of a request with fewer than 100 candidates.
        """
        if self.teacher is None or self.requests is None or self.shown is None:
            return np.empty(0)
        rows = ~np.isnan(self.teacher) & np.isin(self.requests, self.requests[~self.shown])
        _, owners, sizes = np.unique(self.requests[rows], return_inverse=True, return_counts=True)
        # A log may list candidates in the ranker's order, so a tie is broken at random and not by that.
        ties, kept = np.random.default_rng(0).random(len(owners)), np.ceil(sizes / 10)

        def ranks(values: Array, ties: Array) -> Array:
            return np.asarray(np.lexsort((ties, -values, owners)).argsort() - (sizes.cumsum() - sizes)[owners])

        best = ranks(self.teacher[rows], ties) < np.minimum(kept, 10)[owners]
        found = best & (ranks(scores[rows], ties[::-1]) < kept[owners])
        return np.asarray(np.bincount(owners, found) / np.bincount(owners, best))[sizes > 1]

    def _figures(self, scores: Array) -> dict[str, Any]:
        weights = self.weights
        loss, total = float(np.average(self.losses(scores), weights=weights)), (self.labels * weights).sum()
        return {
            "auc": self.auc(scores),
            "gauc": self.gauc(scores),
            "calibration": float((scores * weights).sum() / total) if total else None,
            **({"rmse": loss**0.5} if self.is_number else {"logloss": loss}),
            **{name: float(each.mean()) for name, each in self.per_request(scores).items() if len(each)},
        }

    @property
    def mean(self) -> float:
        return float(np.average(self.labels, weights=self.weights))

    def __call__(self, scores: Array) -> Quality:
        """`scores` are as a server gives them. A further label that is the same on all these rows is left out."""
        (_, main), *further = self.by_label(scores)
        objectives = {
            name: LabelQuality(mean=each.mean, **each._figures(own))
            for name, (each, own) in zip(self.further, further, strict=False)
            if each.is_mixed
        }
        recalls = self.ranker_recalls(main)
        return Quality(
            rows=len(main) if self.shown is None else int(self.shown.sum()),
            **self._figures(main),
            mean=self.mean if objectives else None,
            objectives=objectives,
            ranker_recall=float(recalls.mean()) if len(recalls) else None,
        )
