"""Prometheus metrics, summed over workers."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

STAGES = ("parse", "queue", "features", "network", "top_k", "reply")
_SECONDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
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
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self.registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
