"""What the online benchmarks share: a run of the demo's size, its simulated traffic, and a learner beside a server."""

import argparse
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import yaml

from coldrank.bench.generator import poisson
from coldrank.bench.measure import Plan, Target, bodies_for
from coldrank.bench.server import COLDRANK, serving
from coldrank.bench.tables import markdown

TOKEN = secrets.token_hex(16)
USERS, ITEMS = 1000, 2000
_numbers = itertools.count()


def parser(description: str) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("folder", type=Path, help="Holds `run` and `bundle`, which are built if they are not there")
    return found


def add_load_options(found: argparse.ArgumentParser) -> None:
    found.add_argument("--bundle", type=Path, help="In place of the folder's")
    found.add_argument("--candidates", type=int, default=1000)
    found.add_argument("--limit-ms", type=float, default=20)
    found.add_argument("--usable-qps", type=float, help="By default it is measured first")


def built(folder: Path, items: int = ITEMS, change=lambda spec, data: None) -> tuple[Path, Path]:
    """The demo's log, with a history and two counters added, since those are what feedback changes."""
    run, bundle = folder / "run", folder / "bundle"
    if not run.exists():
        from coldrank_training.data.simulate import Simulation

        path = Simulation(rows=50_000, users=USERS, items=items).write(folder / "data")
        spec = yaml.safe_load(path.read_text())
        spec["features"]["user"] |= {"clicked": {"history": "item_id"}, "user_rate": {"counter": ["user_id"]}}
        spec["features"]["item"] |= {"item_rate": {"counter": ["item_id"]}}
        change(spec, path.parent)
        path.write_text(yaml.safe_dump(spec, sort_keys=False))
        subprocess.run([*COLDRANK, "train", path, "--quick", "-o", run], check=True, stdout=sys.stderr)
    if not bundle.exists():
        subprocess.run([*COLDRANK, "export", run, "-o", bundle], check=True, stdout=sys.stderr)
    return run, bundle


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "models"), Path(folder, "state")


@contextmanager
def live_server(models: Path, state: Path, *options: str, env: dict[str, str] | None = None):
    """The server, and a client with its token."""
    flags = ["--state", str(state), "--drain-s", "0", *options]
    headers = {"authorization": f"Bearer {TOKEN}"}
    with (
        serving(models, flags, os.environ | {"COLDRANK_TOKEN": TOKEN} | (env or {})) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False) as client,
    ):
        yield server, client


@contextmanager
def learner(run: Path, state: Path, models: Path, *options: str):
    """`coldrank learn`, once it is following the store. It ends by SIGKILL.

    It yields a function that gives the learner's log, and fails if the learner has ended. `process` is on it.
    """
    command = [*COLDRANK, "learn", run, "--state", state, "-o", models, *options]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:

        def check() -> str:
            said = Path(log.name).read_text()
            if process.poll() is not None:
                raise SystemExit(f"the learner ended: {said}")
            return said

        try:
            while "Learning from" not in check():
                time.sleep(0.05)
            check.process = psutil.Process(process.pid)
            yield check
            check()
        finally:
            process.kill()


def traffic(
    random: np.random.Generator,
    count: int,
    item=None,
    rate: float | None = None,
    liked_tabs: int | None = None,
    catalog: int = ITEMS,
) -> list[dict]:
    """New events, with a taste that the run has never seen. Unless a rate is given, even items are liked.

    With `liked_tabs`, it is the tabs of that parity instead.
    """
    items = [item] * count if item else random.integers(catalog, size=count).tolist()
    tabs = random.integers(4, size=count).tolist()
    return [
        {
            "event_id": f"e{next(_numbers)}",
            "user_id": int(random.integers(USERS)),
            "item_id": each,
            "tab": tab,
            "click": int(
                random.random() < (rate or 0.6 - 0.5 * ((each if liked_tabs is None else tab + liked_tabs) % 2))
            ),
        }
        for each, tab in zip(items, tabs, strict=True)
    ]


def item_rows(random: np.random.Generator, ids) -> list[dict]:
    draws = random.integers(30, size=(len(ids), 4)).tolist()
    return [
        {"item_id": each, "brand": a, "price": 1.5 * b, "genres": [f"g{c}", f"g{d}"], "noise_colour": a % 12}
        for each, (a, b, c, d) in zip(ids, draws, strict=True)
    ]


def target_of(server, bundle: Path, candidates: int, timeout_ms: float | None = None) -> Target:
    deadline = {"timeout_ms": timeout_ms} if timeout_ms else {}
    return Target(server, [json.dumps(json.loads(b) | deadline).encode() for b in bodies_for(bundle, candidates)])


def usable_qps(server, bundle: Path, options: argparse.Namespace) -> float:
    target = Target(server, bodies_for(bundle, options.candidates))
    target.warm_up()
    found = options.usable_qps or target.measure(Plan(limit_ms=options.limit_ms)).usable_qps
    if not found:
        raise SystemExit("no load met the limit; raise --limit-ms")
    return found


def steady(qps: float, seconds: float):
    return poisson(qps, max(round(qps * seconds), 1))


def resident_mb(server) -> float:
    return server.process.memory_info().rss / 2**20


def by_fifths(memory: list[float]) -> str:
    """The highest reading in each fifth of the time."""
    return ", ".join(f"{part.max():.0f}" for part in np.array_split(memory, min(5, len(memory))))


def print_row(cells: dict[str, object]) -> None:
    """A table of one row, by its headings."""
    print(markdown(list(cells), [list(cells.values())]))


def p99(latencies) -> float:
    return float(np.percentile(latencies[np.isfinite(latencies)], 99))
