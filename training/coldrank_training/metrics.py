"""AUC, GAUC, logloss and calibration, and the figures within requests."""

from dataclasses import dataclass

import numpy as np

from coldrank.bundle.card import Quality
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

    @classmethod
    def of(cls, log: Events, spec: Spec) -> "Evaluator":
        users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else None
        return cls(log.labels, users, spec.data.negative_rate if log.chances is None else log.chances, log.requests)

    @property
    def is_drawn(self) -> bool:
        """Whether the negatives were drawn from the catalog, so that each request stands for all of that."""
        return isinstance(self.negative_rate, np.ndarray)

    @property
    def weights(self) -> Array:
        """Each negative stands for those that sampling dropped, so that figures describe the whole traffic."""
        return np.where(self.labels > 0, 1.0, 1 / self.negative_rate)

    def auc(self, scores: Array) -> float:
        auc = Auc(self.labels, scores).overall(self.weights if self.is_drawn else 1.0)
        if np.isnan(auc):
            raise DataError("these rows have labels of one class only, so they have no AUC")
        return auc

    def per_user(self, scores: Array) -> tuple[Array, Array]:
        """The AUC and the rows of each user who has both classes. Rows without a user id belong to nobody."""
        if self.users is None or not (named := self.users != MISSING).any():
            return np.empty(0), np.empty(0)
        weights = self.weights[named] if self.is_drawn else 1.0
        return Auc(self.labels[named], scores[named], self.users[named]).per_group(weights)

    def per_request(self, scores: Array) -> dict[str, Array]:
        """The figures within each request, by their names in `Quality`.

        Among drawn rows, a positive's rank in the catalog is estimated from the weights of the rows above it.
        """
        if self.requests is None:
            return {}
        if not self.is_drawn:
            return {"request_auc": Auc(self.labels, scores, self.requests).per_group()[0]}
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
        chance = np.clip(scores.astype(np.float64), 1e-7, 1 - 1e-7)
        return np.asarray(-np.log(np.where(self.labels > 0, chance, 1 - chance)))

    def __call__(self, scores: Array) -> Quality:
        """`scores` are probabilities."""
        weights = self.weights
        within = {name: float(each.mean()) for name, each in self.per_request(scores).items() if len(each)}
        return Quality(
            rows=len(scores),
            auc=self.auc(scores),
            gauc=self.gauc(scores),
            logloss=float(np.average(self.losses(scores), weights=weights)),
            calibration=float((scores * weights).sum() / self.labels.sum()),
            request_auc=within.get("request_auc"),
            recall_at_100=within.get("recall_at_100"),
            ndcg_at_10=within.get("ndcg_at_10"),
        )
