"""An `Engine` whose work is done by the scorers."""

import itertools
import time

from coldrank.bundle.bundle import Bundle
from coldrank.cluster.parts import by_shard, join, part, pieces
from coldrank.cluster.scorers import Call, Scorers
from coldrank.cluster.settings import ClusterSettings
from coldrank.engines.base import Query, Scored
from coldrank.features.encoder import Tensors

_IN_FLIGHT = 4  # requests per scoring thread; a part spends much of its time on the way


class SplitEngine:
    """It belongs to one version, which every part names. Making it loads that version on all the running scorers."""

    note = ""
    seconds_per_candidate: float | None = None

    def __init__(self, scorers: Scorers, settings: ClusterSettings, bundle: Bundle) -> None:
        self._scorers, self._settings = scorers, settings
        self._shard_rows = [shard.rows(len(bundle.snapshot.items)) for shard in settings.each_shard()]
        self._turns = itertools.count()
        self.concurrency = _IN_FLIGHT * settings.scorers * settings.threads
        # What the scorers use, which on unlike machines is more than one thing.
        self.name, self.device, paths = (
            "+".join(sorted(set(filter(None, each)))) for each in zip(*scorers.prepare(), strict=True)
        )
        self.native_path = paths or None

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """The scorers run the item stage, since a front has no engine of its own."""
        return encoded

    def score(self, query: Query) -> Scored:
        """A row of the catalog goes to the shard that has it. Items that bring their own tensors may go to any."""
        settings = self._settings
        if query.items is None:
            routes = [
                (shard, some[piece], self._shard_rows[shard].start)
                for shard, some in by_shard(query.rows, self._shard_rows).items()
                for piece in pieces(len(some), settings.scorers // settings.shards, settings.min_part)
            ]
        else:
            shards, even = self._scorers.answering(), pieces(len(query.rows), settings.scorers, settings.min_part)
            routes = [(shards[next(self._turns) % len(shards)], piece, 0) for piece in even]
        calls = [Call(shard, (part(query, piece, first_row),)) for shard, piece, first_row in routes]
        answers = self._scorers.ask("score", calls, query.deadline or time.perf_counter() + settings.timeout_ms / 1000)
        return join([piece for _, piece, _ in routes], answers)

    def close(self) -> None:
        self._scorers.close()
