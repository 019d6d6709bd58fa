"""What a model has seen: where its events end, and how complete their values were."""

from typing import Self

import numpy as np

from coldrank.features.bags import BagEncoder
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array, Columns
from coldrank.spec import Strict


class Gaps(Strict):
    """Of a feature's rows, those with no value, and those with a value that has no embedding of its own."""

    missing: float
    unknown: float


class Origin(Strict):
    last_time: int | None = None  # of the training log, in microseconds
    newest: int | None = None  # the feature store's `newest`, as it was saved
    trained_at: float | None = None  # when the run was written. A folder that does not say has its own time
    store: str | None = None  # the live state that the learner followed, or whose exports were trained on
    position: int = 0  # the last write of that store that the tables and counters include
    arrived: float | None = None  # of that write, which tells it from another one at its position after a restore
    keeps_deletions: bool = False  # whether its tables have the rows and deletions up to there, as a learner's do
    ends_at_position: bool = False  # whether it lacks every later event, however early that event's time is
    files: tuple[str, ...] = ()  # digests of the log files that it has counted
    gaps: dict[str, Gaps] = {}  # noqa: RUF012  # as shares of the training rows

    @classmethod
    def of(cls, encoder: Encoder, some: Columns, last_time: int | None) -> Self:
        """`some` is a sample of the training rows, with their histories and counters."""
        count = len(next(iter(some.values())))
        counts = [count_gaps(bag, bag.encode(some, count)[0]) for bag in encoder.bags.values()]
        gaps = {
            name: Gaps(missing=missing / count, unknown=unknown / count)
            for each in (*counts, encoder.crosses.candidates.gaps(some, encoder.vocabularies.pairs))
            for name, (missing, unknown) in each.items()
        }
        return cls(last_time=last_time, gaps=gaps)

    def dated(self, moment: float) -> Self:
        """With this as the time of training, if one is needed and none is known."""
        known = self.trained_at is not None or self.last_time is None
        return self if known else self.model_copy(update={"trained_at": moment})

    @property
    def is_online(self) -> bool:
        """Whether the learner made it. A run that was trained on exports has a position too."""
        return self.store is not None and (self.keeps_deletions or not self.files)

    def position_in(self, store: str) -> int:
        return self.position if self.store == store else 0

    def covers(self, times: Array, arrivals: Array) -> Array:
        """bool [n]: the feedback that the training log held too. What arrived after training is late, not covered."""
        if self.last_time is None or self.trained_at is None or self.ends_at_position:
            return np.zeros(len(times), bool)
        return np.asarray((times <= self.last_time) & (arrivals < self.trained_at))


def count_gaps(bag: BagEncoder, ids: Array) -> dict[str, tuple[int, int]]:
    """Per category, list and number of one side: the rows where it is missing, and where a value of it is unknown."""
    found = {}
    keyed, owners = ids[:, bag.keyed_tokens] - bag.missing_rows, bag.owners[bag.keyed_tokens]
    for owner in np.unique(owners):
        own = keyed[:, owners == owner]
        found[bag.names[owner]] = int((own == 0).all(axis=1).sum()), int((own == 1).any(axis=1).sum())
    missing = (ids[:, bag.bucket_tokens] == bag.missing_number_rows).sum(axis=0).tolist()
    return found | {bag.names[owner]: (n, 0) for owner, n in zip(bag.owners[bag.bucket_tokens], missing, strict=True)}
