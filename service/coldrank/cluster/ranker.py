"""A front's `Ranker`."""

import time

from coldrank.all_items import Selection, check_top_k
from coldrank.bundle.bundle import Bundle
from coldrank.cluster.engine import SplitEngine
from coldrank.cluster.merging import merge
from coldrank.cluster.scorer import Progress
from coldrank.cluster.scorers import Call, Scorers
from coldrank.cluster.settings import ClusterSettings
from coldrank.errors import ColdrankError
from coldrank.live.catalog import LiveCatalog
from coldrank.live.store import Store
from coldrank.ranker import Ranker
from coldrank.ranking import Ranking
from coldrank.request import ScoreRequest


class FrontRanker(Ranker):
    """With shards, it passes on a request for all items, so the front does no work that grows with the catalog."""

    def __init__(self, bundle: Bundle, scorers: Scorers, settings: ClusterSettings, store: Store | None) -> None:
        super().__init__(
            bundle, engine=lambda _: SplitEngine(scorers, settings, bundle), max_candidates=settings.max_candidates
        )
        self._scorers, self._settings, self._store = scorers, settings, store

    def ranks_all_itself(self) -> bool:
        return self._settings.shards == 1

    def rank(
        self,
        request: ScoreRequest,
        live: LiveCatalog | None = None,
        deadline: float | None = None,
        most_encoded: int | None = None,
        selection: Selection | None = None,
    ) -> Ranking:
        if not request.is_for_all or self.ranks_all_itself():
            return super().rank(request, live, deadline, most_encoded, selection)
        settings, now = self._settings, time.perf_counter()
        deadline = deadline or now + settings.timeout_ms / 1000
        progress = Progress(self._store.id, live.features.position) if self._store and live else None
        calls = [Call(shard, (request, progress, deadline - now)) for shard in range(settings.shards)]
        rankings = self._scorers.ask("rank_all", calls, deadline)
        for answer in rankings:
            if isinstance(answer, ColdrankError):
                raise answer
        check_top_k(request.top_k or 0, sum(each.candidates for each in rankings), settings.max_candidates)
        ids = [identifier for each in rankings for identifier in each.items]
        keys = self._reader.ids(ids, "items", len(ids)).keys
        return merge(rankings, keys, self.bundle.snapshot.items.index, request.top_k or 0)
