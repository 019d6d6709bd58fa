"""Check and time every engine that can run here: python load_tests/engines.py FOLDER [--json FILE]

FOLDER holds the reference bundles, which are built if they are not there. It needs no install and no web stack.
Times are for `Engine.score`, from encoded arrays on the host to scores on the host, with top_k 100.
"""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "service"))
sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "export"))
sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "training"))

import numpy as np
import torch
from reference import VARIANTS, build

from coldrank.bench.tables import markdown
from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import Engine, EngineOptions, Query, usable_cores
from coldrank.engines.opening import open_engine
from coldrank.engines.torch.engine import TorchEngine
from coldrank.errors import ColdrankError, DeviceError
from coldrank.features.values import Array
from coldrank.native.library import paths

TOP_K = 100
TOLERANCE = 5e-3  # of a probability, against ONNX Runtime on the CPU
CLIENTS = 8
QUERIES = 16  # of each size, so that no run reads the rows of the one before


@dataclass(frozen=True)
class Result:
    bundle: str
    engine: str
    candidates: int
    error: float
    p50_ms: float
    p99_ms: float
    per_second: float  # requests, from CLIENTS threads


def engines(bundle: Bundle) -> Iterator[tuple[str, Callable[[], Engine]]]:
    cpu, cuda = (EngineOptions(device=device, engine="onnxruntime") for device in ("cpu", "cuda"))
    precision = bundle.card.precision
    yield f"onnxruntime cpu {'int8' if precision == 'int8' else 'fp32'}", partial(open_engine, bundle, cpu)
    for path in paths():
        yield f"native cpu {path}", partial(open_engine, bundle, EngineOptions(engine="native", native_path=path))
    yield f"onnxruntime cuda {precision}", partial(open_engine, bundle, cuda)
    if precision == "int8":
        return
    if not torch.cuda.is_available():
        yield "torch cpu fp32 eager", partial(TorchEngine, bundle, cpu)
    for kind in dict.fromkeys(["fp32", precision]):
        for mode in ("eager", "graphs"):
            options = {"half": kind == "fp16", "graphs": mode == "graphs"}
            yield f"torch cuda {kind} {mode}", partial(TorchEngine, bundle, cuda, **options)


def draw_queries(bundle: Bundle, candidates: int) -> list[Query]:
    snapshot, random, queries = bundle.snapshot, np.random.default_rng(candidates), []
    for user in random.integers(len(snapshot.users), size=(QUERIES, 1)):
        tensors = snapshot.encoder.encode_entity(
            "user", snapshot.stored("user", snapshot.users.index.keys[user], user), 1
        )
        queries.append(
            Query(tensors, random.integers(len(snapshot.items), size=candidates, dtype=np.int32), top_k=TOP_K)
        )
    return queries


def largest_error(engine: Engine, queries: list[Query], expected: list[Array]) -> float:
    """Of any score, and of the best TOP_K in order; for queries one by one, and then batched with each other."""
    with ThreadPoolExecutor(CLIENTS) as threads:
        answers = [*map(engine.score, queries), *threads.map(engine.score, queries)]
    errors = []
    for scored, truth in zip(answers, cycle(expected)):
        errors.append(scored.scores - (truth if scored.positions is None else truth[scored.positions]))
        errors.append(np.sort(scored.scores)[-TOP_K:] - np.sort(truth)[-TOP_K:])
    return float(np.abs(np.concatenate(errors)).max())


def latencies(engine: Engine, queries: list[Query], seconds: float) -> list[float]:
    """Of calls back to back. Each has waited for the device by the time it returns."""
    marks, turns = [time.perf_counter()], cycle(queries)
    while marks[-1] < marks[0] + seconds:
        engine.score(next(turns))
        marks.append(time.perf_counter())
    return list(np.diff(marks))


def throughput(engine: Engine, queries: list[Query], seconds: float) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(latencies, engine, queries, seconds) for _ in range(CLIENTS)]
    return sum(len(client.result()) for client in clients) / (time.perf_counter() - started)


def measure(path: Path, sizes: list[int], seconds: float, skipped: dict[str, str]) -> Iterator[Result]:
    bundle = Bundle(path)
    queries = {size: draw_queries(bundle, size) for size in sizes}
    expected: dict[int, list[Array]] = {}
    for name, start in engines(bundle):
        try:
            engine = start()
        except DeviceError as error:
            if not str(error).startswith("CUDA is not in use"):
                raise
            skipped[name] = str(error)
            continue
        for size, asked in queries.items():
            if size not in expected:  # the first engine is the reference
                expected[size] = [engine.score(query).scores for query in asked]
            gap = largest_error(engine, asked, expected[size])  # which also warms it up
            p50, p99 = np.percentile(latencies(engine, asked, seconds), [50, 99]) * 1000
            yield Result(path.name, name, size, gap, p50, p99, throughput(engine, asked, seconds))
        engine.close()
        del engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bundles", nargs="+", choices=VARIANTS, default=["cold-paper", "cold", "two-tower"])
    parser.add_argument("--candidates", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--seconds", type=float, default=1, help="Per measurement")
    parser.add_argument("--json", type=Path, help="Also write the results here")
    options = parser.parse_args()
    if min(*options.candidates, options.seconds) <= 0:
        parser.error("--candidates and --seconds must be above 0")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU in torch"
    machine = f"{gpu}, {usable_cores()} {platform.machine()} cores, torch {torch.__version__}"
    results: list[Result] = []
    skipped: dict[str, str] = {}
    for name in options.bundles:
        for each in measure(build(options.folder, name), options.candidates, options.seconds, skipped):
            results.append(each)
            print(f"{each.bundle}, {each.engine}, {each.candidates:,} candidates", file=sys.stderr)
    header = ("bundle", "engine", "candidates", "error", "p50 ms", "p99 ms", "requests/s")
    forms = ("", "", ",", ".1e", ".3f", ".3f", ",.0f")
    print(machine, markdown(header, (list(map(format, astuple(each), forms)) for each in results)), sep="\n\n")
    for name, reason in skipped.items():
        print(f"Not run: {name}: {reason}")
    if options.json:
        report = {"machine": machine, "results": list(map(asdict, astuple, results)), "not_run": skipped}
        options.json.write_text(json.dumps(report, indent=1))
    if wrong := sorted({each.engine for each in results if not each.error <= TOLERANCE}):  # NaN is wrong too
        sys.exit(f"error: scores differ from the reference's by more than {TOLERANCE}: {', '.join(wrong)}")


if __name__ == "__main__":
    try:
        main()
    except (ColdrankError, OSError) as error:
        sys.exit(f"error: {error}")
