"""Usable QPS: the highest offered load at which at most 1% of requests miss the latency limit."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field, ValidationError

from coldrank.bench.generator import Trace, closed_loop, encode_posts, open_loop, poisson
from coldrank.bench.requests import Form, draw_requests, pool_size
from coldrank.bench.search import MISS_SHARE, first_guess, highest_passing
from coldrank.bench.server import Server, serving
from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError, SpecError, problems
from coldrank.features.values import Array
from coldrank.spec import Strict

SECONDS = 2.0
_FEW_REQUESTS = 100  # with fewer, one miss is more than 1%, so a light load runs for up to three times as long
_MOST_REQUESTS = 2_000_000
_CLIENTS = 16
_BUSY_GENERATOR = 0.85  # of a core


class Plan(Strict):
    """What to measure."""

    limit_ms: float = Field(gt=0, le=60_000, allow_inf_nan=False)
    at_qps: float | None = Field(None, ge=0.1, le=1_000_000, allow_inf_nan=False)
    seconds: float = Field(SECONDS, ge=0.05, le=600, allow_inf_nan=False)  # of one probe

    @classmethod
    def of(
        cls, limit_ms: float, at_qps: float | None, seconds: float, names: Mapping[str, str] | None = None
    ) -> "Plan":
        """`names` are what the user calls the fields."""
        try:
            return cls(limit_ms=limit_ms, at_qps=at_qps, seconds=seconds)
        except ValidationError as error:
            field, problem = problems(error)[0]
            raise SpecError(f"{(names or {}).get(field, field)}: {problem}") from error


class Point(Strict):
    """One offered load. Percentiles are over the requests that were answered, from when each was due."""

    qps: float
    requests: int
    p50_ms: float
    p99_ms: float
    miss_share: float  # late, refused or failed
    failures: int  # refused or failed
    cpu_ms_per_request: float
    generator_cpu: float  # share of one core
    generator_bound: bool  # it missed, and the generator was out of CPU or its own lateness made the difference

    @property
    def passed(self) -> bool:
        return self.miss_share <= MISS_SHARE


class Measurement(Strict):
    limit_ms: float
    usable_qps: float
    p50_ms: float  # at the usable load, or of one request at a time if there is none
    p99_ms: float
    idle_ms: float  # the median of one request at a time
    capacity_qps: float  # flat out, whatever the latency
    cpu_ms_per_request: float  # the server's, flat out
    memory_mb: float
    generator_bound: bool  # if so, the server may be able to do more
    at_load: Point | None  # at `at_qps`
    points: list[Point]  # in the order of the search


class Target:
    """A running server and the requests to send to it."""

    def __init__(self, server: Server, bodies: Sequence[bytes], path: str = "/score") -> None:
        self.server, self._posts = server, encode_posts(path, bodies)

    def _run(self, run: Callable[[], Trace], limit_ms: float, qps: float | None = None) -> tuple[Point, str]:
        before = self.server.cpu_seconds()
        trace = run()
        cpu = self.server.cpu_seconds() - before
        done = len(trace.latency) % len(self._posts)
        self._posts = self._posts[done:] + self._posts[:done]  # the next run goes on to other items
        answered = trace.latency[np.isfinite(trace.latency)]
        p50, p99 = np.percentile(answered if len(answered) else [trace.seconds], [50, 99]) * 1000
        missed, without_lag = (np.mean(each > limit_ms / 1000) for each in (trace.latency, trace.latency - trace.lag))
        late = without_lag <= min(MISS_SHARE, missed / 4)
        point = Point(
            qps=qps or len(answered) / trace.seconds,
            requests=len(trace.latency),
            p50_ms=p50,
            p99_ms=p99,
            miss_share=missed,
            failures=len(trace.latency) - len(answered),
            cpu_ms_per_request=max(cpu, 0) * 1000 / max(len(answered), 1),
            generator_cpu=trace.generator_cpu,
            generator_bound=bool(missed > MISS_SHARE and (trace.generator_cpu > _BUSY_GENERATOR or late)),
        )
        return point, trace.failure

    def flat_out(self, seconds: float, clients: int = _CLIENTS) -> Point:
        """A closed loop. Its `qps` is the rate of answers, and only a failure is a miss."""
        point, failure = self._run(lambda: closed_loop(self.server.port, self._posts, clients, seconds), 1e9)
        if point.failures == point.requests:
            raise ColdrankError(f"the server answered no request: {failure}")
        return self.flat_out(seconds, clients // 4) if point.failures and clients >= 4 else point

    def at(self, qps: float, limit_ms: float, seconds: float, *, give_up: bool = False) -> Point:
        """Poisson arrivals. With `give_up`, it ends as soon as the load has plainly failed."""
        count = min(round(max(qps * seconds, min(3 * qps * seconds, _FEW_REQUESTS), 1)), _MOST_REQUESTS)
        arrivals, most = poisson(qps, count), 2 * MISS_SHARE * count if give_up else count
        port, limit = self.server.port, limit_ms / 1000
        return self._run(lambda: open_loop(port, self._posts, arrivals, limit, most), limit_ms, qps)[0]

    def trace(self, arrivals: Array) -> Trace:
        """Of one request at each of these times."""
        return open_loop(self.server.port, self._posts, arrivals, 10)

    def latencies_ms(self, arrivals: Array) -> Array:
        """As `trace`; infinite for any request that failed."""
        return 1000 * self.trace(arrivals).latency

    def warm_up(self, seconds: float = SECONDS) -> None:
        self.flat_out(min(seconds / 4, 0.5))

    def measure(self, plan: Plan) -> Measurement:
        self.warm_up(plan.seconds)
        idle, capacity = self.flat_out(plan.seconds / 8, 1), self.flat_out(plan.seconds / 2)
        points: list[Point] = []

        def passes(qps: float) -> bool:
            points.append(self.at(qps, plan.limit_ms, plan.seconds, give_up=True))
            return points[-1].passed

        slack = (plan.limit_ms - idle.p50_ms) / 1000
        usable = highest_passing(passes, first_guess(capacity.qps, slack)) if slack > 0 else 0
        best = next((point for point in points if point.qps == usable and point.passed), idle)
        ceiling = min((point.qps for point in points if point.qps > usable), default=None)
        failed = [point.generator_bound for point in points if point.qps == ceiling]
        return Measurement(
            limit_ms=plan.limit_ms,
            usable_qps=usable,
            p50_ms=best.p50_ms,
            p99_ms=best.p99_ms,
            idle_ms=idle.p50_ms,
            capacity_qps=capacity.qps,
            cpu_ms_per_request=capacity.cpu_ms_per_request,
            memory_mb=self.server.memory_mb(),
            generator_bound=bool(failed) and all(failed),
            at_load=self.steady(plan.at_qps, plan) if plan.at_qps else None,
            points=points,
        )

    def steady(self, qps: float, plan: Plan) -> Point:
        """One load. If it fails it runs again, in case the machine paused, and the better run counts."""
        first = self.at(qps, plan.limit_ms, plan.seconds)
        runs = [first] if first.passed else [first, self.at(qps, plan.limit_ms, plan.seconds)]
        return min(runs, key=lambda point: point.miss_share)


def bodies_for(bundle: Path, candidates: int, form: Form = "ids", top_k: int | None = 100) -> list[bytes]:
    count = pool_size(candidates if form == "ids" else 8 * candidates)
    return draw_requests(Bundle(bundle, verify=False), candidates, count, top_k=top_k, form=form)


def measure(
    bundle: Path,
    *,
    candidates: int,
    limit_ms: float,
    at_qps: float | None = None,
    seconds: float = SECONDS,
    serve_options: Sequence[str] = (),
) -> Measurement:
    """Start `coldrank serve` and search for its usable QPS. That takes about six times `seconds`."""
    plan, bodies = Plan.of(limit_ms, at_qps, seconds), bodies_for(bundle, candidates)
    with serving(bundle, serve_options) as server:
        return Target(server, bodies).measure(plan)


def at_load(
    bundle: Path,
    *,
    candidates: int,
    limit_ms: float,
    qps: float,
    seconds: float = SECONDS,
    serve_options: Sequence[str] = (),
) -> Point:
    """Start `coldrank serve` and offer it one load."""
    plan, bodies = Plan.of(limit_ms, qps, seconds), bodies_for(bundle, candidates)
    with serving(bundle, serve_options) as server:
        target = Target(server, bodies)
        target.warm_up(seconds)
        return target.steady(qps, plan)
