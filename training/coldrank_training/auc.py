"""The area under the ROC curve, overall or per group."""

import numpy as np

from coldrank.features.values import Array


class Auc:
    """Scores that are sorted once, so that measuring them under many weightings is cheap. A tie counts one half.

    With `lowest`, the labels are numbers. Each row is then a negative, and a positive for each unit above that value.
    """

    def __init__(self, labels: Array, scores: Array, groups: Array | None = None, lowest: float | None = None) -> None:
        groups = np.zeros(len(scores), np.int8) if groups is None else groups
        order = np.lexsort((scores, groups))
        scores, groups = scores[order], groups[order]
        new_group, new_tie = np.ones((2, len(order)), bool)
        new_group[1:] = groups[1:] != groups[:-1]
        new_tie[1:] = new_group[1:] | (scores[1:] != scores[:-1])
        labels, self._is_number = labels.astype(np.float64), lowest is not None
        self._classes = (labels, 1 - labels) if lowest is None else ((labels - lowest).clip(0), np.ones(len(labels)))
        self._tie_of_row = np.empty(len(order), np.int64)
        self._tie_of_row[order] = np.cumsum(new_tie) - 1
        self._group_of_tie = np.cumsum(new_group[new_tie]) - 1

    def pairs(self, weights: Array | float = 1.0) -> tuple[Array, Array, Array]:
        """Per group, in ascending order: the weight of the pairs that a positive wins, and that of each class."""
        positive, negative = (np.bincount(self._tie_of_row, weights * each) for each in self._classes)
        positives, negatives = (np.bincount(self._group_of_tie, each) for each in (positive, negative))
        in_earlier_groups = (negatives.cumsum() - negatives)[self._group_of_tie]
        wins = np.bincount(self._group_of_tie, positive * (negative.cumsum() - in_earlier_groups - negative / 2))
        return wins, positives, negatives

    def per_group(self, weights: Array | float = 1.0) -> tuple[Array, Array]:
        """The AUC and the total weight of each group that has both classes."""
        wins, positives, negatives = self.pairs(weights)
        mixed, totals = positives * negatives > 0, negatives if self._is_number else positives + negatives
        return wins[mixed] / (positives * negatives)[mixed], totals[mixed]

    def overall(self, weights: Array | float = 1.0) -> float:
        """For scores without groups. It is NaN if a class has no weight."""
        aucs, _ = self.per_group(weights)
        return float(aucs[0]) if len(aucs) else np.nan
