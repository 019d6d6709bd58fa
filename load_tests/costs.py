"""The report's sections on what one request costs."""

import statistics
import time
from collections.abc import Callable
from itertools import cycle

import orjson
import peer_servers
from floor import matmul_floor
from peers.flat import FlatModel
from reference import build
from rig import CORES, ONE_THREAD, Rig, markdown

from coldrank import Ranker
from coldrank.bench.requests import Form
from coldrank.request import ScoreRequest


def floor(rig: Rig) -> str:
    """Server CPU per request against the matmul floor"""
    bodies, (_, kernel) = rig.bodies(), matmul_floor(0.01)
    bare, default = f"Matmul floor ({kernel})", "`coldrank serve`, flat out"
    sides = {bare: lambda: matmul_floor(rig.seconds / 5)[0], default: rig.cpu_ms(rig.warmed(rig.serve("cold"), bodies))}
    for flags in (ONE_THREAD, f"--workers={CORES}"):
        sides[f"The same with `{flags}`"] = rig.cpu_ms(rig.warmed(rig.serve("cold", flags), bodies))
    ms = rig.medians(sides)
    rig.judge("Server CPU per request against the matmul floor", ms[default] / ms[bare], 1.6)
    return markdown(("", "CPU ms", "Against the floor"), ([n, f"{ms[n]:.2f}", f"{ms[n] / ms[bare]:.2f}x"] for n in ms))


def scale(rig: Rig) -> str:
    """More candidates, more cores and a larger catalog, one request at a time"""
    one, large, many = rig.serve("cold", ONE_THREAD), rig.serve("cold-2m", ONE_THREAD), rig.bodies(candidates=10_000)
    cases = {
        "base": ("200,000", "1,000", "1", one, rig.bodies()),
        "many": ("200,000", "10,000", "1", one, many),
        "cores": ("200,000", "10,000", "2", rig.serve("cold", "--threads=2"), many),
        "large": ("2,000,000", "1,000", "1", large, rig.bodies("cold-2m")),
    }
    ms = rig.medians({name: rig.latency_ms(rig.warmed(*case[3:])) for name, case in cases.items()})
    rig.judge(
        "10,000 candidates, sub-batches on 2 cores against one thread", ms["many"] / ms["cores"], 1.6, at_least=True
    )
    rig.judge("Time for 10x the candidates", ms["many"] / ms["base"], 11)
    rig.judge("Time with a catalog of 2 million", ms["large"] / ms["base"], 1.3)
    rig.judge("Ready with a catalog of 2 million", large.ready_seconds, 10, form="{:.1f} s")
    rows = ([*case[:3], f"{ms[name]:.2f}", f"{case[3].ready_seconds:.1f}"] for name, case in cases.items())
    return markdown(("Catalog", "Candidates", "Threads", "p50 ms", "Ready in s"), rows)


def memory(rig: Rig) -> str:
    """Memory of a second worker (PSS of all the server's processes, after traffic)"""
    pss = {}
    for name in ("cold-2k", "cold-2m"):
        bodies = rig.bodies(name)
        for workers in (1, 2):
            with rig.start(name, f"--workers={workers}")() as server:
                for _ in range(workers):  # so that each worker touches the catalog
                    rig.warmed(server, bodies)
                pss[name, workers] = server.memory_mb()
    added = {name: pss[name, 2] - pss[name, 1] for name in ("cold-2k", "cold-2m")}
    # What one worker holds for the catalog. It is less than the files, whose raw columns a request by id never reads.
    catalog = pss["cold-2m", 1] - pss["cold-2k", 1]
    share = (added["cold-2m"] - added["cold-2k"]) / catalog
    rig.judge("A second worker at 2 million items, as a share of the catalog's memory", share, 0.25, form="{:.0%}")
    rows = (
        [size, *(f"{mb:,.0f}" for mb in (pss[name, 1], pss[name, 2], added[name]))]
        for name, size in (("cold-2k", "2,000"), ("cold-2m", "2,000,000"))
    )
    return markdown(("Catalog", "One worker, MiB", "Two workers, MiB", "Added, MiB"), rows)


def _networks(rig: Rig) -> dict[str, Callable[[], float]]:
    """Median ms of the network alone, in this process: fp32, one thread and one batch on both sides."""
    flat = FlatModel(peer_servers.flat_model(rig.folder), 1)
    tensors = cycle([flat.encode(row["user"], row["items"]) for row in map(orjson.loads, rig.bodies(form="rows"))])
    ranker = rig.servers.enter_context(Ranker(build(rig.folder, "cold-fp32"), device="cpu", threads=1, sub_batch=1000))
    requests = cycle([ScoreRequest.parse(body) for body in rig.bodies()])

    def flat_seconds() -> float:
        started = time.perf_counter()
        flat.scores(next(tensors))
        return time.perf_counter() - started

    def median_ms(run: Callable[[], float]) -> Callable[[], float]:
        return lambda: 1000 * statistics.median(run() for _ in range(max(round(30 * rig.seconds), 1)))

    return {
        "flat": median_ms(flat_seconds),
        "staged": median_ms(lambda: ranker.rank(next(requests)).seconds["network"]),
    }


def ablation(rig: Rig) -> str:
    """What each choice buys, at 1,000 candidates unless it says otherwise"""
    default, many = rig.serve("cold"), rig.bodies(candidates=10_000)
    forms: tuple[Form, ...] = ("ids", "columns", "rows")
    sides: dict[str, Callable[[], float]] = {f: rig.cpu_ms(rig.warmed(default, rig.bodies(form=f))) for f in forms}
    sides |= {name: rig.cpu_ms(rig.warmed(rig.serve(f"cold-{name}"), rig.bodies())) for name in ("fp32", "int8")}
    for name, flags in (("whole", f"{ONE_THREAD} --sub-batch=10000"), ("pieces", ONE_THREAD)):
        sides[name] = rig.latency_ms(rig.warmed(rig.serve("cold", flags), many))
    sides["spread"] = rig.latency_ms(rig.warmed(default, many))
    ms = rig.medians(sides | _networks(rig))
    rig.judge("CPU for items sent inline as columns, against ids", ms["columns"] / ms["ids"], 2.5)
    cpu, latency = "Server CPU", "Latency, 10,000 candidates"
    choices = [
        ("Columns against rows", cpu, "rows", "columns"),
        ("The catalog against inline columns", cpu, "columns", "ids"),
        ("Three stages against a flat graph", "Network alone", "flat", "staged"),
        ("Sub-batches against one batch, on one thread", latency, "whole", "pieces"),
        (f"Sub-batches on {CORES} cores against one batch", latency, "whole", "spread"),
        ("fp16 against fp32", cpu, "fp32", "ids"),
        ("int8 against fp32", cpu, "fp32", "int8"),
    ]
    rows = ([*words, f"{ms[off]:.2f}", f"{ms[on]:.2f}", f"{ms[off] / ms[on]:.2f}x"] for *words, off, on in choices)
    return markdown(("Choice", "Measured as", "Without, ms", "With, ms", "Gain"), rows)
