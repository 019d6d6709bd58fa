"""The metrics, one value per user or request. They share no code with coldrank's own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quality.logs import Row, grouped

TOP = 100
_DRAWS = 2000


class Figure(NamedTuple):
    users: list[str]  # whom each value belongs to
    values: list[float]
    weights: list[float]

    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))


def _aucs(rows: list[Row], scores: np.ndarray, names: list[str], label: str) -> Figure:
    """Of each group that has both classes, weighted by its rows. The first of `names` is the user's id."""
    labels, figure = np.array([bool(row[label]) for row in rows]), Figure([], [], [])
    for (user, *_), group in grouped(rows, names).items():
        clicked, others = scores[group][labels[group]], scores[group][~labels[group]]
        if len(clicked) and len(others):
            figure.users.append(str(user))
            figure.values.append(float(np.sign(clicked[:, None] - others).mean() + 1) / 2)
            figure.weights.append(len(group))
    return figure


def gauc(rows: list[Row], scores: np.ndarray, user_id: str = "user_id", label: str = "label") -> Figure:
    return _aucs(rows, scores, [user_id], label)


def request_auc(rows: list[Row], scores: np.ndarray) -> Figure:
    figure = _aucs(rows, scores, ["user_id", "request_id"], "label")
    return figure._replace(weights=[1] * len(figure.values))


def by_request(rows: list[Row], live: np.ndarray, frozen: np.ndarray) -> dict[str, Figure]:
    return {"Request AUC, live": request_auc(rows, live), "Request AUC, frozen": request_auc(rows, frozen)}


def over_the_catalog(chosen: Mapping[Any, set[str]], rankings: Sequence[Sequence[Any]]) -> dict[str, Figure]:
    """`rankings` has the ids of each user's best items, best first."""
    recalls, ndcgs = [], []
    for items, ranking in zip(chosen.values(), rankings, strict=True):
        hits = [place for place, item in enumerate(ranking[:TOP]) if str(item) in items]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(len(items), 10)))
        recalls.append(len(hits) / len(items))
        ndcgs.append(sum(1 / math.log2(place + 2) for place in hits if place < 10) / ideal)
    users, ones = list(map(str, chosen)), [1.0] * len(chosen)
    return {"Recall at 100": Figure(users, recalls, ones), "NDCG at 10": Figure(users, ndcgs, ones)}


def difference(ours: Sequence[Figure], theirs: Sequence[Figure]) -> tuple[float, float, float]:
    """The difference of two models' means over their seeds, and its 95% interval from resampling the users."""
    if any(each.users != ours[0].users for each in (*ours, *theirs)):
        raise ValueError("the figures are of different users, so they cannot be paired")
    gaps = np.mean([each.values for each in ours], axis=0) - np.mean([each.values for each in theirs], axis=0)
    owners, weights = np.unique(ours[0].users, return_inverse=True)[1], np.array(ours[0].weights)
    sums, totals, random = np.bincount(owners, gaps * weights), np.bincount(owners, weights), np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_DRAWS))
    low, high = np.quantile([sums[drawn].sum() / totals[drawn].sum() for drawn in draws], [0.025, 0.975])
    return float(sums.sum() / totals.sum()), float(low), float(high)
