"""AUC, GAUC, logloss and calibration."""

from dataclasses import dataclass

import numpy as np

from coldrank.bundle.card import Quality
from coldrank.errors import DataError
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.data.log import Log


def group_aucs(labels: Array, scores: Array, groups: Array) -> tuple[Array, Array]:
    """The AUC and the row count of each group that has both classes. A tie counts one half."""
    order = np.lexsort((scores, groups))
    labels, scores, groups = labels[order].astype(np.float64), scores[order], groups[order]
    new_group = np.r_[True, groups[1:] != groups[:-1]]
    new_tie = new_group | np.r_[True, scores[1:] != scores[:-1]]
    group, tie = np.cumsum(new_group) - 1, np.cumsum(new_tie) - 1
    middle = (new_tie.nonzero()[0] + (np.bincount(tie) + 1) / 2)[tie]
    ranks = middle - new_group.nonzero()[0][group]
    rows, positives = np.bincount(group), np.bincount(group, labels)
    pairs = positives * (rows - positives)
    wins = np.bincount(group, ranks * labels) - positives * (positives + 1) / 2
    return wins[pairs > 0] / pairs[pairs > 0], rows[pairs > 0]


@dataclass(frozen=True)
class Judge:
    """The labels and users of some rows, against which any scores for them are measured."""

    labels: Array
    users: Array | None  # keys
    negative_rate: float = 1.0

    @classmethod
    def of(cls, log: Log, spec: Spec) -> "Judge":
        users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else None
        return cls(log.labels, users, spec.data.negative_rate)

    @property
    def weights(self) -> Array:
        """Each negative stands for those that sampling dropped, so that figures describe the whole traffic."""
        return np.where(self.labels > 0, 1.0, 1 / self.negative_rate)

    def auc(self, scores: Array) -> float:
        aucs, _ = group_aucs(self.labels, scores, np.zeros(len(scores), np.int8))
        if not len(aucs):
            raise DataError("these rows have labels of one class only, so they have no AUC")
        return float(aucs[0])

    def per_user(self, scores: Array) -> tuple[Array, Array]:
        """`group_aucs` by user. Rows without a user id belong to nobody."""
        if self.users is None or not (named := self.users != MISSING).any():
            return np.empty(0), np.empty(0)
        return group_aucs(self.labels[named], scores[named], self.users[named])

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
