"""The report's sections on the cost of timed features under feedback, and of ranking the whole catalog."""

import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import orjson
from online.common import live_server
from reference import VARIANTS, build
from rig import Rig, engine_of, in_turns
from timed_workload import feedback
from workload import values_of

from coldrank.bench.measure import Target
from coldrank.bench.server import Server
from coldrank.bench.tables import markdown
from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError

_EVENTS_A_SECOND, _EVENTS_A_WRITE = 1000, 100


@contextmanager
def _fed(client: httpx.Client, bodies: Iterator[bytes]) -> Iterator[None]:
    """Feedback arrives at a steady rate for as long as the block lasts."""
    stop, interval = threading.Event(), _EVENTS_A_WRITE / _EVENTS_A_SECOND

    def feed() -> float:
        """The share of the writes that were due by the end, and had been sent."""
        started, sent = time.monotonic(), 0
        while not stop.wait(started + (sent + 0.5) * interval - time.monotonic()):
            if (reply := client.post("/feedback", content=next(bodies))).is_error:
                raise ColdrankError(f"feedback was refused: {reply.text}")
            sent += 1
        return (sent + 1) * interval / (time.monotonic() - started)

    with ThreadPoolExecutor(1) as thread:
        feeding = thread.submit(feed)
        try:
            yield
        finally:
            stop.set()
    if (share := feeding.result()) < 0.9:
        raise ColdrankError(f"the server took only {share:.0%} of the feedback, so the figures would mislead")


def _cpu_ms_a_second(server: Server, seconds: float) -> float:
    before, started = server.cpu_seconds(), time.monotonic()
    time.sleep(seconds)
    return 1000 * (server.cpu_seconds() - before) / (time.monotonic() - started)


def _with_state(rig: Rig, name: str) -> tuple[Target, httpx.Client]:
    state = Path(rig.servers.enter_context(tempfile.TemporaryDirectory()))
    server, client = rig.servers.enter_context(live_server(build(rig.folder, name), state, "--device=cpu"))
    return rig.warmed(server, rig.bodies(name)), client


def _timed_row(rig: Rig, name: str) -> list[str]:
    (plain, _), (target, client) = _with_state(rig, name), _with_state(rig, f"{name}-timed")
    snapshot = Bundle(build(rig.folder, f"{name}-timed"), verify=False).snapshot
    bodies = feedback(snapshot, _EVENTS_A_WRITE, _EVENTS_A_SECOND)
    for _ in range(20_000 // _EVENTS_A_WRITE):  # so that the counters have changes to look through
        client.post("/feedback", content=next(bodies)).raise_for_status()

    def with_feedback() -> tuple[float, float, float]:
        """CPU ms per request with and without that of the feedback, and the feedback's own per second."""
        with _fed(client, bodies):
            own = _cpu_ms_a_second(target.server, rig.seconds / 2)
            point = rig.burst(target)
        return point.cpu_ms_per_request, point.cpu_ms_per_request - own / point.qps, own

    runs = in_turns({"plain": rig.cpu_ms(plain), "timed": rig.cpu_ms(target), "fed": with_feedback}, 5)
    without, timed = statistics.median(runs["plain"]), statistics.median(runs["timed"])
    whole, net, own = map(statistics.median, zip(*runs["fed"], strict=True))
    layers = "-".join(map(str, VARIANTS[name].hidden))
    rig.judge(f"CPU per request with timed features and 1,000 events a second, COLD {layers}", whole / without, 2)
    costs = (f"{ms:.2f} ms, {ms / without:.2f}x" for ms in (timed, net, whole))
    return [layers, engine_of(target.server), f"{without:.2f} ms", *costs, f"{own:.0f}"]


def timed(rig: Rig) -> str:
    """Server CPU per request with timed features and 1,000 events a second, flat out, at 1,000 candidates"""
    rows = []
    for name in ("cold", "cold-64-32"):
        with rig.servers:
            rows.append(_timed_row(rig, name))
    costs = ("Without timed features", "With them", "And feedback, less its own CPU", "And feedback")
    return markdown(("Layers", "Runs on", *costs, "Feedback's CPU ms a second"), rows)


def catalog(rig: Rig) -> str:
    """Server CPU per request for the best 100 of the whole catalog"""
    wheres = {
        "No `where`": {},
        "90% pass": {"in_stock": True},
        "1% pass": {"in_stock": True, "brand": values_of("brand")[:22], "price": {"min": 20}},
    }
    rows = []
    for name in ("cold-10k", "cold-100k", "cold-10k-timed", "cold-100k-timed"):
        with rig.start(name)() as server:
            requests, sides = [orjson.loads(body) for body in rig.bodies(name, 1)[:8]], {}
            for heading, where in wheres.items():
                bodies = [orjson.dumps(request | {"items": "all", "where": where}) for request in requests]
                sides[heading] = partial(_cpu_ms_in_turn, rig, Target(server, bodies))
                sides[heading]()
            ms, variant = rig.medians(sides, 3), VARIANTS[name]
        rows.append(
            [f"{variant.catalog:,}", "yes" if variant.timed else "no", *(f"{each:.2f} ms" for each in ms.values())]
        )
    return markdown(("Catalog", "Timed features", *wheres), rows)


def _cpu_ms_in_turn(rig: Rig, target: Target) -> float:
    """From two clients, since more of such long requests would be refused for their deadlines."""
    return rig.burst(target, 2).cpu_ms_per_request
