"""Recall and NDCG when every item of the catalog is a candidate."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank.top_k import best_first
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog

RECALL_AT, NDCG_AT = 100, 10
MOST_PAIRS = 50_000_000  # users x items; past this, the users are a sample
_LEAST_USERS = 20  # of a sample, and of a comparison that is worth a warning
_GAINS = 1 / np.log2(np.arange(NDCG_AT) + 2)


@dataclass(frozen=True)
class CatalogQuality:
    """One value per user."""

    recalls: Array
    ndcgs: Array
    groups: dict[int, "CatalogQuality"] = field(default_factory=dict)  # counting only each group's positives

    def means(self) -> dict[str, float]:
        """Under the names that `Quality` has for them, and empty if there was no user."""
        if not len(self.recalls):
            return {}
        return {"recall_at_100": float(self.recalls.mean()), "ndcg_at_10": float(self.ndcgs.mean())}

    def warning(self, popularity: "CatalogQuality") -> str | None:
        """What to tell the user if either figure is below the baseline's."""
        ours, theirs = (list(each.means().values()) for each in (self, popularity))
        if len(self.recalls) < _LEAST_USERS or (ours[0] >= theirs[0] and ours[1] >= theirs[1]):
            return None
        return (
            "the model ranks the whole catalog worse than popularity does, by one figure or both: its recall at "
            f"{RECALL_AT} is {ours[0]:.4f} against {theirs[0]:.4f}, and its NDCG at {NDCG_AT} is {ours[1]:.4f} against "
            f'{theirs[1]:.4f}. Send it candidates from a retrieval stage, and not "items": "all"'
        )


@dataclass(frozen=True)
class CatalogEvaluator:
    """The known users who have a positive in a log, in the order of their first rows, and the items that they chose.

    In a log without user ids, each request stands for a user, or else each row.
    """

    firsts: Events  # each user's earliest row, with the user's and the context's columns
    chosen: list[Array]  # the positions in the catalog of each user's distinct positives; -1 for one that it lacks
    grouped: list[Array] | None  # if the rows have groups: per user, pairs of such a position and a group that has it
    candidates: int  # the users that these were drawn from

    @classmethod
    def of(cls, spec: Spec, log: StoredLog, catalog: KeyIndex, known: Array, most_pairs: int = MOST_PAIRS) -> Self:
        """`known` has the keys of the users whom the model has seen. The spec must have an item id."""
        item_id, with_positives = spec.data.item_id or "", KeyCounts(1)
        for part in log.only(list(filter(None, [spec.data.user_id]))):
            with_positives.count(_owners(spec, part)[part["label"]])
        eligible = with_positives.totals()[0]
        if spec.data.user_id:
            eligible = eligible[np.isin(eligible, known) & (eligible != MISSING)]
        count = max(most_pairs // max(len(catalog), 1), _LEAST_USERS)
        drawn = KeyIndex(np.random.default_rng(0).permutation(eligible)[:count])

        firsts, positives = list[Events](), np.empty((0, 3), np.int64)  # rows of a user, an item and a group
        for part in log.only([*spec.columns("user", "context"), item_id]):
            part = part.take(part.views & (drawn.find(_owners(spec, part)) >= 0))
            firsts = [_earliest(spec, Events.stack([*firsts, part]))]
            groups = np.zeros(len(part), np.int64) if part.groups is None else part.groups
            rows = np.c_[_owners(spec, part), part.columns[item_id][:, 0], groups][part["label"]]
            positives = np.unique(np.r_[positives, rows], axis=0)
        owners, places = _owners(spec, firsts[0]), catalog.find(np.ascontiguousarray(positives[:, 1]))
        owned = list(map(slice, *(np.searchsorted(positives[:, 0], owners, side) for side in ("left", "right"))))
        is_new = np.r_[True, (np.diff(positives[:, :2], axis=0) != 0).any(axis=1)]
        chosen = [places[own][is_new[own]] for own in owned]
        grouped = None if firsts[0].groups is None else [np.c_[places[own], positives[own, 2]] for own in owned]
        return cls(firsts[0], chosen, grouped, len(eligible))

    def __len__(self) -> int:
        return len(self.firsts)

    def measure(self, scores: Iterable[Array]) -> CatalogQuality:
        """From the catalog's scores for each of `firsts`. Equal scores keep the catalog's order, as in a reply."""
        whole, by_group = [], defaultdict(list)
        for at, (own, chosen) in enumerate(zip(scores, self.chosen, strict=True)):
            best = best_first(own, RECALL_AT)
            whole.append(_recall_and_ndcg(best, chosen))
            if self.grouped is not None:
                places, groups = self.grouped[at].T
                for group in np.unique(groups).tolist():
                    by_group[group].append(_recall_and_ndcg(best, places[groups == group]))
        qualities = {group: CatalogQuality(*np.transpose(figures)) for group, figures in by_group.items()}
        recalls, ndcgs = np.reshape(whole, (-1, 2)).T
        return CatalogQuality(recalls, ndcgs, qualities)


def _owners(spec: Spec, log: Events) -> Array:
    """The key of whoever the catalog would be ranked for, per row."""
    if spec.data.user_id:
        return log.columns[spec.data.user_id][:, 0]
    return log["position"] if log.requests is None else log.requests


def _earliest(spec: Spec, log: Events) -> Events:
    """Each owner's first row, in order of time."""
    rows = np.arange(len(log)) if log.times is None else np.argsort(log.times, kind="stable")
    return log.take(rows[np.sort(np.unique(_owners(spec, log)[rows], return_index=True)[1])])


def _recall_and_ndcg(best: Array, chosen: Array) -> tuple[float, float]:
    hits = np.isin(best, chosen)
    return hits.sum() / len(chosen), _GAINS[np.flatnonzero(hits[:NDCG_AT])].sum() / _GAINS[: len(chosen)].sum()
