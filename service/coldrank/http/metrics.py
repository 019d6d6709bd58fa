"""Prometheus metrics, summed over workers."""

import os
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from coldrank.http.comparison import Comparison
from coldrank.http.skew import Skew
from coldrank.serving import Serving

STAGES = ("parse", "queue", "features", "network", "top_k", "reply")
_SECONDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, serving: Serving) -> None:
        self.registry = registry = CollectorRegistry()
        self.skew, self.comparison = Skew(serving, registry), Comparison(serving, registry, _SECONDS)
        self._standing = _Standing(serving, self.comparison)
        registry.register(self._standing)
        self.writes = Counter("coldrank_writes", "Writes by HTTP status", ["status"], registry=registry)
        self.events = Counter(
            "coldrank_events", "Feedback events by what became of them", ["outcome"], registry=registry
        )
        self._requests = Counter("coldrank_requests", "Scoring requests by HTTP status", ["status"], registry=registry)
        self._answered = self._requests.labels("200")
        self._seconds = Histogram("coldrank_request_seconds", "Time to a 200", buckets=_SECONDS, registry=registry)
        stages = Histogram("coldrank_stage_seconds", "Time per stage", ["stage"], buckets=_SECONDS, registry=registry)
        self._stages = {stage: stages.labels(stage) for stage in STAGES}
        self._candidates = Counter("coldrank_candidates", "Candidates scored", registry=registry)
        self._unknown = Counter("coldrank_unknown_items", "Candidates that the catalog lacked", registry=registry)

    def answered(self, seconds: float, stages: dict[str, float], candidates: int, unknown: int) -> None:
        self._answered.inc()
        self._seconds.observe(seconds)
        for stage, taken in stages.items():
            self._stages[stage].observe(taken)
        self._candidates.inc(candidates)
        if unknown:
            self._unknown.inc(unknown)

    def refused(self, status: int) -> None:
        self._requests.labels(str(status)).inc()

    def exposition(self) -> bytes:
        self.skew.sample()
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self.registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        registry.register(self._standing)
        return generate_latest(registry)


class _Standing(Collector):
    """What is read at each scrape, from the memory of the worker that answers it."""

    def __init__(self, serving: Serving, comparison: Comparison) -> None:
        self._serving, self._comparison = serving, comparison

    def collect(self) -> Iterator[Gauge]:
        version = self._serving.version
        bundle = version.ranker.bundle
        model = Gauge("coldrank_model", "The version being served", labels=["version"])
        model.add_metric([bundle.version], 1)
        yield model
        yield Gauge("coldrank_model_age_seconds", "Since it was exported", time.time() - bundle.folder.written_at)
        yield Gauge("coldrank_refused_versions", "Versions that could not be loaded", len(self._serving.refused))
        shares = Gauge("coldrank_feature_training_share", "Of the training rows", labels=["feature", "state"])
        for feature, gaps in bundle.snapshot.origin.gaps.items():
            for state, share in gaps:
                shares.add_metric([feature, state], share)
        yield shares
        yield from self._comparison.gauges()
        if self._serving.store:
            events, since = version.backlog
            lag, age = 0 if since is None else time.time() - since, time.monotonic() - version.synced_at
            yield Gauge("coldrank_unlearned_events", "Stored events that the served model lacks", events)
            yield Gauge("coldrank_learner_lag_seconds", "Age of the oldest event that the learner has not seen", lag)
            yield Gauge("coldrank_label_window_seconds", "How long impressions are held", version.label_window)
            yield Gauge("coldrank_state_age_seconds", "Since this worker last had every write in --state", age)
