"""The derived features that `coldrank init` proposes."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from coldrank.features.values import MISSING, Array
from coldrank.spec import Combine, Counter, Data, History, Match, Section
from coldrank_training.data.profile import Profile
from coldrank_training.data.propose_timed import Proposal, timed_proposals

_COMBINES = 3
_MATCHES = 2
_MOST_VALUES = 100  # of each column in a combine
_ROWS_PER_PAIR = 100


@dataclass(frozen=True)
class CrossableColumn:
    """A category or list that is a feature, and no id."""

    name: str
    section: Section
    is_list: bool
    keys: Array  # its distinct values
    spread: float  # the entropy of its values, in nats

    @classmethod
    def of(cls, name: str, section: Section, is_list: bool, values: Array) -> "CrossableColumn":
        present = values[values != MISSING] if values.dtype.kind == "i" else values[~np.isnan(values)]
        keys, counts = np.unique(present.astype(np.int64), return_counts=True)
        shares = counts / counts.sum()
        return cls(name, section, is_list, keys, float(-(shares * np.log(shares)).sum()))


def propose(
    data: Data, candidates: list[CrossableColumn], log: Profile, is_split_by_time: bool = True
) -> list[Proposal]:
    """`log` is a sample of the training log.

    Timed features need held-out rows that come after the training rows, as a server's requests do.
    """
    assert log.labels is not None
    rows = len(log.labels)
    ranked = sorted(candidates, key=lambda column: (not column.is_list, -column.spread))
    asking = [column for column in ranked if column.section != "item"]
    items = [column for column in ranked if column.section == "item"]
    return [
        *_matches(asking, items),
        *_combines(asking, items, rows),
        *_from_the_past(data, items, log, is_split_by_time),
    ]


def _few(columns: list[CrossableColumn]) -> list[CrossableColumn]:
    return [column for column in columns if 2 <= len(column.keys) <= _MOST_VALUES]


def _combines(asking: list[CrossableColumn], items: list[CrossableColumn], rows: int) -> list[Proposal]:
    """The best-spread columns of each side, paired where the log can fill their table. The context goes first."""
    context_first = sorted(_few(asking), key=lambda column: column.section != "context")
    found: dict[str, Proposal] = {}
    for left, right in product(context_first, _few(items)):
        if left.name not in found and len(left.keys) * len(right.keys) * _ROWS_PER_PAIR <= rows:
            found[left.name] = ("cross", f"{left.name}_x_{right.name}", Combine(combine=(left.name, right.name)))
    return list(found.values())[:_COMBINES]


def _matches(asking: list[CrossableColumn], items: list[CrossableColumn]) -> list[Proposal]:
    """Small integers overlap by accident, so they also need a word in common between the two names."""
    found: list[Proposal] = []
    for left, right in product(asking, items):
        shared = np.intersect1d(left.keys, right.keys)
        if len(shared) < max(2, min(len(left.keys), len(right.keys)) / 2):
            continue
        if (np.abs(shared) > 2**32).any() or _stem(left.name) == _stem(right.name):
            found.append(("cross", f"{left.name}_matches_{right.name}", Match(match=(left.name, right.name))))
    return found[:_MATCHES]


def _stem(name: str) -> str:
    return name.lower().removesuffix("_ids").removesuffix("_id").rpartition("_")[2].removesuffix("s")


def _from_the_past(data: Data, items: list[CrossableColumn], log: Profile, is_split_by_time: bool) -> list[Proposal]:
    if not data.time or log.times is None:
        return []
    found: list[Proposal] = []
    if data.user_id:
        found += [("user", f"clicked_{column.name}", History(history=column.name)) for column in _few(items)[:1]]
    # Without repeats and related items, a log of positives would have little else to go by.
    if (is_split_by_time or not data.label) and (
        timed := timed_proposals(data, [column.name for column in _few(items)[:1]], log)
    ):
        return found + timed
    return [("user", f"{data.user_id}_clicks", Counter(counter=(data.user_id,))), *found] if data.user_id else []
