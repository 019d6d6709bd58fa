"""AUC, GAUC, logloss and calibration."""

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
    negative_rate: float = 1.0

    @classmethod
    def of(cls, log: Events, spec: Spec) -> "Evaluator":
        users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else None
        return cls(log.labels, users, spec.data.negative_rate)

    @property
    def weights(self) -> Array:
        """Each negative stands for those that sampling dropped, so that figures describe the whole traffic."""
        return np.where(self.labels > 0, 1.0, 1 / self.negative_rate)

    def auc(self, scores: Array) -> float:
        auc = Auc(self.labels, scores).overall()
        if np.isnan(auc):
            raise DataError("these rows have labels of one class only, so they have no AUC")
        return auc

    def per_user(self, scores: Array) -> tuple[Array, Array]:
        """The AUC and the rows of each user who has both classes. Rows without a user id belong to nobody."""
        if self.users is None or not (named := self.users != MISSING).any():
            return np.empty(0), np.empty(0)
        return Auc(self.labels[named], scores[named], self.users[named]).per_group()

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
        return Quality(
            rows=len(scores),
            auc=self.auc(scores),
            gauc=self.gauc(scores),
            logloss=float(np.average(self.losses(scores), weights=weights)),
            calibration=float((scores * weights).sum() / self.labels.sum()),
        )
