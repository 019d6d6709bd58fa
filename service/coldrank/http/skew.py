"""What the model is fed and what it answers, measured on a sample and away from the requests' path."""

from collections import deque
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from coldrank.bundle.origin import count_gaps
from coldrank.errors import OverloadError, RequestError
from coldrank.request import ScoreRequest
from coldrank.serving import Serving

_CANDIDATES = 32  # of a sampled request, evenly spaced
_SCORES = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Skew:
    def __init__(self, serving: Serving, registry: CollectorRegistry) -> None:
        self._serving = serving
        self._latest: deque[ScoreRequest] = deque(maxlen=1)
        self.offer = self._latest.append
        self._values = Counter(
            "coldrank_feature_values",
            "Sampled values: known, missing or unknown",
            ["feature", "state"],
            registry=registry,
        )
        self._scores = Histogram("coldrank_score", "Sampled scores, before top_k", buckets=_SCORES, registry=registry)

    def sample(self) -> None:
        """Measure the latest answered request, if it is a new one."""
        try:
            request = self._latest.pop()
        except IndexError:
            return
        self.measure(request)

    def measure(self, request: ScoreRequest) -> None:
        version = self._serving.version
        if request.is_for_all:  # a key is an integer, and so an id of its own item
            keys = version.ranker.bundle.snapshot.items.index.keys
            request = request.model_copy(update={"items": keys[:: len(keys) // _CANDIDATES + 1].tolist()})
        if not request.size():
            return
        some = slice(None, None, -(-request.size() // _CANDIDATES))
        given: Any = request.items
        items = {name: values[some] for name, values in given.items()} if isinstance(given, dict) else given[some]
        unset = dict.fromkeys(("top_k", "bids", "where", "exclude", "explain"))
        request = request.model_copy(update={"items": items} | unset)
        try:
            scores, inputs = version.rank(request).scores, version.ranker.inputs(request, version.live)
        except (RequestError, OverloadError):  # it was meant for the model before a swap, or the scorers are away
            return
        for score in scores.tolist():
            self._scores.observe(score)
        encoder = version.ranker.bundle.snapshot.encoder
        for entity, bag in encoder.bags.items():
            count = 1 if entity == "user" else len(scores)
            self._count(count_gaps(bag, bag.encode(inputs[entity], count)[0]), count)
        both = inputs["user"] | inputs["item"]
        self._count(encoder.crosses.candidates.gaps(both, encoder.vocabularies.pairs), len(scores))

    def _count(self, gaps: dict[str, tuple[int, int]], count: int) -> None:
        for feature, (missing, unknown) in gaps.items():
            for state, rows in (("missing", missing), ("unknown", unknown), ("known", count - missing - unknown)):
                self._values.labels(feature, state).inc(rows)
