"""Recall and NDCG when every item of the catalog is a candidate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank.top_k import best_first

RECALL_AT, NDCG_AT = 100, 10
MOST_PAIRS = 50_000_000  # users x items; past this, the users are a sample
_LEAST_USERS = 20  # of a sample, and of a comparison that is worth a warning
_GAINS = 1 / np.log2(np.arange(NDCG_AT) + 2)


@dataclass(frozen=True)
class CatalogQuality:
    """One value per user."""

    recalls: Array
    ndcgs: Array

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

    first_rows: Array  # each user's earliest row in the log
    chosen: list[Array]  # the positions in the catalog of each user's distinct positives; -1 for one that it lacks
    candidates: int  # the users that these were drawn from

    @classmethod
    def of(cls, spec: Spec, log: Events, catalog: KeyIndex, known: Array, most_pairs: int = MOST_PAIRS) -> Self:
        """`known` has the keys of the users whom the model has seen. The spec must have an item id."""
        rows = np.arange(len(log)) if log.times is None else np.argsort(log.times, kind="stable")
        if spec.data.user_id:
            users = log.columns[spec.data.user_id][:, 0]
            rows = rows[(np.isin(users, known) & (users != MISSING))[rows]]
        else:
            users = np.arange(len(log)) if log.requests is None else log.requests
        _, firsts, owners = np.unique(users[rows], return_index=True, return_inverse=True)
        items, positive = log.columns[spec.data.item_id or ""][rows, 0], log["label"][rows]
        pairs = np.unique(np.c_[firsts[owners], items][positive], axis=0)
        firsts, starts = np.unique(pairs[:, 0], return_index=True)
        chosen = np.split(catalog.find(np.ascontiguousarray(pairs[:, 1])), starts[1:])
        count = min(len(firsts), max(most_pairs // max(len(catalog), 1), _LEAST_USERS))
        drawn = np.sort(np.random.default_rng(0).permutation(len(firsts))[:count])
        return cls(rows[firsts[drawn]], [chosen[at] for at in drawn], len(firsts))

    def __len__(self) -> int:
        return len(self.first_rows)

    def __call__(self, score: Callable[[int], Array]) -> CatalogQuality:
        """`score(row)` gives a score per item of the catalog for the user of that row. It is called in time order."""
        return self.measure(map(score, self.first_rows.tolist()))

    def measure(self, scores: Iterable[Array]) -> CatalogQuality:
        """From the catalog's scores for each of `first_rows`. Equal scores keep the catalog's order, as in a reply."""
        recalls, ndcgs = np.empty((2, len(self)))
        for at, (own, chosen) in enumerate(zip(scores, self.chosen, strict=True)):
            hits = np.isin(best_first(own, RECALL_AT), chosen)
            recalls[at] = hits.sum() / len(chosen)
            ndcgs[at] = _GAINS[np.flatnonzero(hits[:NDCG_AT])].sum() / _GAINS[: len(chosen)].sum()
        return CatalogQuality(recalls, ndcgs)
