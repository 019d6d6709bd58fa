"""The metrics of the versions in a split or a shadow. They also go to the live state, for `coldrank models report`."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily as Gauge

from coldrank.ranker import Ranking
from coldrank.serving import Serving
from coldrank.traffic.intervals import Estimate
from coldrank.traffic.outcomes import Columns, Outcomes
from coldrank.traffic.usage import Stint, UsageLog, latency_bin

_SCORING = ("features", "network", "top_k")  # the stages that are a version's own. All share the queue


class Comparison:
    def __init__(self, serving: Serving, registry: CollectorRegistry, buckets: Sequence[float]) -> None:
        self._serving, self._usage = serving, serving.store and UsageLog(serving.store)
        self._outcomes: Outcomes | None = None
        labels = ["number", "role"]
        self._requests = Counter(
            "coldrank_version_requests", "Answered, failed or skipped", [*labels, "result"], registry=registry
        )
        self._seconds = Histogram(
            "coldrank_version_seconds", "Time to score a request", labels, buckets=buckets, registry=registry
        )
        self._top = Counter(
            "coldrank_shadow_top_items",
            "The served replies' best items, by whether the shadow had them among its own",
            ["number", "agreed"],
            registry=registry,
        )

    def answered(self, stint: Stint, ranking: Ranking, compared: int = 0, agreed: int = 0) -> None:
        seconds = sum(ranking.seconds[stage] for stage in _SCORING)
        self._seconds.labels(stint.number, stint.role).observe(seconds)
        if compared:
            self._top.labels(stint.number, "true").inc(agreed)
            self._top.labels(stint.number, "false").inc(compared - agreed)
        self._count(stint, "answered", {latency_bin(seconds): 1, "compared": compared, "agreed": agreed})

    def failed(self, stint: Stint) -> None:
        self._count(stint, "failed", {})

    def skipped(self, stint: Stint) -> None:
        self._count(stint, "skipped", {})

    def _count(self, stint: Stint, result: str, more: dict[str, int]) -> None:
        if self._usage:
            self._usage.add(stint, more | {result: 1})
        self._requests.labels(stint.number, stint.role, result).inc()

    def flush(self) -> None:
        """Add this worker's requests to the state."""
        if self._usage:
            self._usage.flush()

    def sync(self) -> None:
        """`flush`, and bring the outcomes in the state up to date."""
        self.flush()
        store, routing = self._serving.store, self._serving.routing
        if not store or not (split := routing.listing.split):
            self._outcomes = None
            return
        outcomes = Outcomes.of(store, split, Columns.of(routing.main.version.ranker.bundle.spec))
        if self._outcomes is None or self._outcomes.progress != outcomes.progress:
            outcomes.save(store)
        self._outcomes = outcomes

    def gauges(self) -> Iterator[Gauge]:
        routing, outcomes = self._serving.routing, self._outcomes
        split, labels = routing.listing.split, ["number", "role", "version"]
        percentages = {arm.number: arm.share for arm in split.arms} if split else {}
        shares = Gauge("coldrank_version_share", "Of the users, for each loaded version", labels=labels)
        for number, version in routing.versions.items():
            role = "shadow" if number in routing.listing.shadows else "split" if split else "served"
            share = percentages.get(number, 0) / 100 if split else number == routing.number
            shares.add_metric([str(number), role, version.ranker.version], share)
        yield shares
        if outcomes is None or outcomes.notes.split != split:
            return
        events = Gauge("coldrank_version_events", "Impressions or positives since the split began", labels=["number"])
        for number, count in outcomes.events().items():
            events.add_metric([str(number)], count)
        labels = ["number", "outcome", "estimate"]
        rates = Gauge("coldrank_version_outcome", "Per impression, with its 95% interval over users", labels=labels)
        lifts = Gauge("coldrank_version_lift", "Relative to the control, with its 95% interval", labels=labels)
        for outcome in outcomes.estimates():
            for gauge, found in ((rates, outcome.rate), (lifts, outcome.lift)):
                for name, value in zip(Estimate._fields, found or (), strict=False):
                    if value is not None:
                        gauge.add_metric([str(outcome.number), outcome.name, name], value)
        yield from (events, rates, lifts)
