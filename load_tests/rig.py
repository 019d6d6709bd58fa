"""The rig of the load tests: servers that are warmed and measured in turns, and the targets that they are held to.

`coldrank.bench` starts the servers, offers the load and prints the tables, here and for every other benchmark.
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from reference import build

from coldrank.bench.measure import Measurement, Plan, Point, Target, bodies_for
from coldrank.bench.requests import Form
from coldrank.bench.server import Server, serving
from coldrank.engines.base import usable_cores
from coldrank.errors import ColdrankError

Result = TypeVar("Result")
Start = Callable[[], AbstractContextManager[Server]]
CORES = usable_cores()
ONE_THREAD = "--threads=1"
SETTINGS = list(
    dict.fromkeys([f"--workers=1 --threads={CORES}", f"--workers={CORES} --threads=1", "--workers=1 --threads=1"])
)


def engine_of(server: Server) -> str:
    served = json.loads(server.call("/model")[1])
    return served["native_path"] or served["engine"]


def in_turns(sides: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Every side once per round, in alternating order, so that a drift of the machine falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in reversed(list(sides)) if turn % 2 else sides:
            results[name].append(sides[name]())
    return results


@dataclass
class Rig:
    folder: Path
    seconds: float  # of one probe; every other duration is a share of it
    servers: ExitStack = field(default_factory=ExitStack)  # closed after each section
    targets: list[tuple[str, str, str, str]] = field(default_factory=list)

    def start(self, name: str, flags: str = "", **how: Any) -> Start:
        return partial(serving, build(self.folder, name), ["--device=cpu", *flags.split()], **how)

    def serve(self, name: str, flags: str = "") -> Server:
        return self.servers.enter_context(self.start(name, flags)())

    def bodies(self, name: str = "cold", candidates: int = 1000, form: Form = "ids") -> list[bytes]:
        return bodies_for(build(self.folder, name), candidates, form)

    def warmed(self, server: Server, bodies: Sequence[bytes], path: str = "/score") -> Target:
        """Every request is sent once, as far as two probes' time allows, so that no first touch of a page is timed."""
        target, sent, deadline = Target(server, bodies, path), 0, time.monotonic() + 2 * self.seconds
        while sent < len(bodies) and time.monotonic() < deadline:
            sent += self.burst(target).requests
        return target

    def burst(self, target: Target, clients: int = 16) -> Point:
        point = target.flat_out(self.seconds * (0.4 if clients > 1 else 0.2), clients)
        if point.failures:
            raise ColdrankError(f"{point.failures} of {point.requests} requests failed, so the figures would mislead")
        return point

    def cpu_ms(self, target: Target) -> Callable[[], float]:
        return lambda: self.burst(target).cpu_ms_per_request

    def latency_ms(self, target: Target) -> Callable[[], float]:
        return lambda: self.burst(target, 1).p50_ms

    def medians(self, sides: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in in_turns(sides, rounds).items()}

    def tuned(self, settings: Mapping[str, Start], bodies: Sequence[bytes], path: str = "/score") -> tuple[str, Target]:
        """The setting that answers the most requests flat out. Its server keeps running."""
        with ExitStack() as losers:
            stacks = {name: losers.enter_context(ExitStack()) for name in settings}
            targets = {n: self.warmed(stacks[n].enter_context(start()), bodies, path) for n, start in settings.items()}
            runs = in_turns({name: partial(self.burst, target) for name, target in targets.items()}, 2)
            rates = {name: max(point.qps for point in points) for name, points in runs.items()}
            print(*(f"  {name}: {rate:,.0f} QPS flat out" for name, rate in rates.items()), sep="\n", file=sys.stderr)
            best = max(rates, key=rates.__getitem__)
            self.servers.enter_context(stacks[best].pop_all())
        return best, targets[best]

    def ours_tuned(self, name: str) -> tuple[str, Target]:
        return self.tuned({flags: self.start(name, flags) for flags in SETTINGS}, self.bodies(name))

    def usable(self, targets: Mapping[str, Target], limit_ms: float, rounds: int = 2) -> dict[str, Measurement]:
        """Each side's best search, since noise only ever lowers the figure.

        Its flat-out QPS and its CPU are both those of one further turn: the median one of five, by CPU.
        """
        plan = Plan(limit_ms=limit_ms, seconds=self.seconds)
        searches = in_turns({name: partial(target.measure, plan) for name, target in targets.items()}, rounds)
        found = {}
        for name, points in in_turns(
            {name: partial(self.burst, target) for name, target in targets.items()}, 5
        ).items():
            median = sorted(points, key=lambda point: point.cpu_ms_per_request)[2]
            flat_out = {"capacity_qps": median.qps, "cpu_ms_per_request": median.cpu_ms_per_request}
            found[name] = max(searches[name], key=lambda each: each.usable_qps).model_copy(update=flat_out)
        return found

    def judge(self, what: str, value: float, bound: float, *, at_least: bool = False, form: str = "{:.2f}x") -> None:
        """Add a row to the table of targets."""
        met = value >= bound if at_least else value <= bound
        target = f"{'at least' if at_least else 'at most'} {form.format(bound)}"
        outcome = ("", "not measured") if math.isnan(value) else (form.format(value), "met" if met else "**missed**")
        self.targets.append((what, target, *outcome))


def ratio(top: float, bottom: float) -> float:
    """Not a number if the lower side could not be measured."""
    return top / bottom if bottom else float("nan")


MEASURED = ("Usable QPS", "p50 ms", "p99 ms", "Flat-out QPS", "CPU ms per request", "Memory MiB")


def cells(found: Measurement) -> list[str]:
    usable = f"{found.usable_qps:,.0f}" + (" (generator-bound)" if found.generator_bound else "")
    latencies = [f"{ms:.1f}" for ms in (found.p50_ms, found.p99_ms)]
    return [
        usable,
        *latencies,
        f"{found.capacity_qps:,.0f}",
        f"{found.cpu_ms_per_request:.2f}",
        f"{found.memory_mb:,.0f}",
    ]
