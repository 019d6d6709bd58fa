"""Telling the users whose events would swamp the counters that they share with everyone else."""

import math
from collections import Counter
from typing import Self

import numpy as np

from coldrank.features.values import MISSING, Array
from coldrank.spec import Strict

_TRACKED, _ORDINARY = 32, 16  # the busiest users, and the place among them of one who is surely no bot
_TIMES, _LEAST = 20, 100  # a bot has this many times that user's events, and at least this many
_MEMORY = 50_000  # events, over which a count fades to 1 / e


class Busiest(Strict):
    """The busiest users' keys, with their recent numbers of events."""

    counts: dict[int, float] = {}  # noqa: RUF012

    def after(self, users: Array) -> Self:
        kept, counts = math.exp(-len(users) / _MEMORY), Counter[int](users[users != MISSING].tolist())
        totals = {user: kept * self.counts.get(user, 0) + counts[user] for user in counts.keys() | self.counts.keys()}
        return type(self)(counts=dict(sorted(totals.items(), key=lambda each: (-each[1], each[0]))[:_TRACKED]))

    def without(self, user: int) -> Self:
        return type(self)(counts={other: count for other, count in self.counts.items() if other != user})

    def are_bots(self, users: Array) -> Array:
        """bool [n]. Among very few users, nobody stands out."""
        counts = sorted(self.counts.values(), reverse=True)
        limit = max(_LEAST, _TIMES * counts[_ORDINARY - 1]) if len(counts) >= _ORDINARY else math.inf
        return np.isin(users, [user for user, count in self.counts.items() if count > limit])
