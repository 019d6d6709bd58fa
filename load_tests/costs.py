"""The report's sections on what one request costs."""

import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import orjson
import peer_servers
from floor import matmul_floor
from online.common import live_server
from peers.flat import FlatModel
from reference import build
from rig import ONE_THREAD, Rig, engine_of

from coldrank import Ranker
from coldrank.bench.requests import Form
from coldrank.bench.tables import markdown
from coldrank.bundle.bundle import Bundle
from coldrank.native.library import paths
from coldrank.request import ScoreRequest


def floor(rig: Rig) -> str:
    """Server CPU per request, flat out, against the matmul floor for 1,000 candidates"""
    bounds = {100: 0.7, 1000: 1.4, 10_000: 8.5}
    # By flags: whether the floor is held to AVX2 too, and whether the targets apply.
    servers = {"": (False, True)}
    if paths()[0].startswith("avx512"):
        servers["--native-path=avx2"] = True, True
    servers |= dict.fromkeys(("--native-path=int16", "--native-path=fp32", "--engine=onnxruntime"), (False, False))
    floors = {avx2: f"Matmul floor ({matmul_floor(0.01, avx2=avx2)[1]})" for avx2, _ in servers.values()}
    sides = {name: lambda avx2=avx2: matmul_floor(rig.seconds / 5, avx2=avx2)[0] for avx2, name in floors.items()}
    used = {}
    for flags in servers:
        server = rig.serve("cold", flags)
        used[flags] = engine_of(server)
        sides |= {f"{flags} {size}": rig.cpu_ms(rig.warmed(server, rig.bodies(candidates=size))) for size in bounds}
    ms = rig.medians(sides)
    rows = [[name, "", "", f"{ms[name]:.2f} ms", ""] for name in floors.values()]
    for flags, (avx2, judged) in servers.items():
        shares = {size: ms[f"{flags} {size}"] / ms[floors[avx2]] for size in bounds}
        figures = (f"{ms[f'{flags} {size}']:.2f} ms, {shares[size]:.2f}x" for size in bounds)
        rows.append([f"`{f'coldrank serve {flags}'.strip()}`", used[flags], *figures])
        for size, bound in bounds.items() if judged else ():
            rig.judge(f"Server CPU for {size:,} candidates against the floor, on {used[flags]}", shares[size], bound)
    return markdown(("", "Runs on", *(f"{size:,} candidates" for size in bounds)), rows)


def rewritten(rig: Rig) -> str:
    """Server CPU per request after writes to the catalog, at 1,000 candidates"""
    bundle, bodies, random = build(rig.folder, "cold"), rig.bodies(), np.random.default_rng(0)
    ids, sides, seconds = Bundle(bundle, verify=False).sample().item_ids, {}, {}
    for name, share in (("None", 0), ("Half", 0.5), ("All", 1)):
        state = Path(rig.servers.enter_context(tempfile.TemporaryDirectory()))
        server, client = rig.servers.enter_context(live_server(bundle, state, "--device=cpu"))
        chosen, started = random.permutation(ids)[: round(share * len(ids))].tolist(), time.perf_counter()
        for start in range(0, len(chosen), 1000):
            items = [{"item_id": each, "price": random.lognormal(3, 1)} for each in chosen[start : start + 1000]]
            client.put("/items", json={"items": items}).raise_for_status()
        seconds[name] = f"{len(chosen) / (time.perf_counter() - started):,.0f}" if chosen else ""
        sides[name] = rig.cpu_ms(rig.warmed(server, bodies))
    ms = rig.medians(sides)
    rig.judge("CPU per request after every item has been rewritten", ms["All"] / ms["None"], 1.25)
    rows = ([name, f"{ms[name]:.2f}", f"{ms[name] / ms['None']:.2f}x", seconds[name]] for name in ms)
    return markdown(("Items rewritten", "CPU ms", "Against none", "Items written a second"), rows)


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
        "10,000 candidates, sub-batches on 2 cores against one thread", ms["many"] / ms["cores"], 1.7, at_least=True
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
    """Median ms of the network alone, in this process: ONNX Runtime in fp32, one thread and one batch on both sides."""
    flat = FlatModel(peer_servers.flat_model(rig.folder), 1)
    tensors = cycle([flat.encode(row["user"], row["items"]) for row in map(orjson.loads, rig.bodies(form="rows"))])
    ranker = rig.servers.enter_context(
        Ranker(build(rig.folder, "cold-fp32"), device="cpu", engine="onnxruntime", threads=1, sub_batch=1000)
    )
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
    """What each choice buys, at 1,000 candidates"""
    default = rig.serve("cold")
    forms: tuple[Form, ...] = ("ids", "columns", "rows")
    sides: dict[str, Callable[[], float]] = {f: rig.cpu_ms(rig.warmed(default, rig.bodies(form=f))) for f in forms}
    for name in ("fp32", "int8"):
        sides[name] = rig.cpu_ms(rig.warmed(rig.serve(f"cold-{name}", "--engine=onnxruntime"), rig.bodies()))
    ms = rig.medians(sides | _networks(rig))
    choices = [
        ("Items sent as columns against rows", "Server CPU", "rows", "columns"),
        ("Ids against items sent as columns", "Server CPU", "columns", "ids"),
        ("Three stages against a flat graph", "Network alone, on ONNX Runtime", "flat", "staged"),
        ("An int8 export against fp32", "Server CPU, on ONNX Runtime", "fp32", "int8"),
    ]
    rows = ([*words, f"{ms[off]:.2f}", f"{ms[on]:.2f}", f"{ms[off] / ms[on]:.2f}x"] for *words, off, on in choices)
    return markdown(("Choice", "Measured as", "Without, ms", "With, ms", "Gain"), rows)
