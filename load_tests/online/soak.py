"""Scoring, writes, learning and swaps together. Lower --qps and raise --every to share the machine.

It prints the course of latency, memory and disk, and the failed requests by status and reason. FOLDER gets every
failure in `soak-failures.jsonl`, and every reading in `soak-readings.jsonl`.
"""

import json
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path

import common
import httpx
import numpy as np

from coldrank.bench.tables import markdown
from coldrank.bundle.registry import ModelRegistry

TASTE_SECONDS = 120  # after which the taste turns round, so that there is always something to learn and publish
DELETION_SECONDS = 300  # between two deletions of a user

parser = common.parser(__doc__)
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--qps", type=float, default=100)
parser.add_argument("--candidates", type=int, default=1000)
parser.add_argument("--every", type=float, default=20, help="Seconds between the learner's rounds")
parser.add_argument("--write-every", type=float, default=0.5, help="Seconds between the turns of four writes")
parser.add_argument("--keep-minutes", type=float, default=2, help="Of learned events. The state grows for this long")
parser.add_argument("--full-every", help="The learner's flag")
parser.add_argument("--timeout-ms", type=float, help="Each request's deadline; raise it on a busy machine")
parser.add_argument("--parts", type=int, default=6, help="Rows of the table")
options = parser.parse_args()
(run, bundle), random = common.built(options.folder), np.random.default_rng(0)


def megabytes(folder: Path) -> float:
    total = 0
    with suppress(FileNotFoundError):  # a version may be pruned meanwhile
        for file in folder.rglob("*"):
            total += file.lstat().st_size
    return total / 2**20


def writes(second: float, delete_user: bool) -> list[tuple[str, str, dict | None]]:
    gone, *items = random.integers(2 * common.ITEMS, size=51).tolist()
    user, events = gone % common.USERS, common.traffic(random, 100, liked_tabs=int(second // TASTE_SECONDS))
    return [
        ("POST", "/feedback", {"events": events}),
        ("PUT", "/items", {"items": common.item_rows(random, items)}),
        ("DELETE", f"/users/{user}", None)
        if delete_user
        else ("PUT", "/users", {"users": [{"user_id": user, "age": 30}]}),
        ("DELETE", f"/items/{gone}", None),
    ]


def called(client: httpx.Client, method: str, path: str, body: dict | None, second: float) -> dict:
    """The reply's body, which is empty after a failure."""
    try:
        reply = client.request(method, path, json=body)
        if reply.status_code == 200:
            return reply.json()
        reason = f"HTTP {reply.status_code} {reply.text}"
    except httpx.TransportError as error:
        reason = repr(error)
    failures.append({"second": second, "route": f"{method} /{path.split('/')[1]}", "reason": reason})
    return {}


readings, failures, sent = [], [], 0
learner_flags = ["--every", str(options.every), "--keep-hours", str(options.keep_minutes / 60)]
learner_flags += ["--full-every", options.full_every] if options.full_every else []
with common.scratch() as (models, state):
    ModelRegistry.create(models).publish(bundle)
    (copies := models.with_name("copies")).mkdir()
    with (
        common.live_server(models, state, env={"TMPDIR": str(copies)}) as (server, client),
        common.learner(run, state, models, *learner_flags) as learner,
        ThreadPoolExecutor(1) as pool,
    ):
        target = common.target_of(server, bundle, options.candidates, options.timeout_ms)
        arrivals, model, deleted_at = common.steady(options.qps, 60 * options.minutes), None, 0.0
        load, started = pool.submit(target.trace, arrivals), time.monotonic()
        for turn in count(1):
            second = time.monotonic() - started
            if delete_user := second > deleted_at + DELETION_SECONDS:
                deleted_at = second
            for write in writes(second, delete_user):
                sent, _ = sent + 1, called(client, *write, second)
            earlier, model = model, called(client, "GET", "/readyz", None, second).get("model", model)
            readings.append({"second": second, "Swaps": int(earlier not in (None, model))})
            if turn % 4 == 1:
                readings[-1] |= {
                    "Server MiB": common.resident_mb(server),
                    "Learner MiB": learner.process.memory_info().rss / 2**20,
                    "Open files": server.process.num_fds(),
                    "State MiB": megabytes(state),
                    "MODELS MiB": megabytes(models),
                    "Private copies MiB": megabytes(copies),
                    "cpu_seconds": server.cpu_seconds() + sum(learner.process.cpu_times()[:2]) + time.process_time(),
                }
            if load.done():
                break
            time.sleep(max(started + second + options.write_every - time.monotonic(), 0))
        trace = load.result()

failures += [{"second": arrivals[at], "route": "POST /score", "reason": text} for at, text in trace.failures.items()]
failures.sort(key=lambda failure: failure["second"])
for name, lines in (("failures", failures), ("readings", readings)):
    (options.folder / f"soak-{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

full = [each for each in readings if "cpu_seconds" in each]
levels, table = [name for name in full[0] if name not in ("second", "Swaps", "cpu_seconds")], []
edges = np.linspace(0, 60 * options.minutes, options.parts + 1)
for start, end in pairwise(edges):
    latency = 1000 * trace.latency[(start < arrivals) & (arrivals <= end)]
    answered = latency[np.isfinite(latency)]
    percentiles = [f"{each:.1f}" for each in np.percentile(answered, [50, 99])] if len(answered) else ["", ""]
    own = [each for each in readings if start <= each["second"] < end]
    highest = [f"{max((each.get(name, 0) for each in own), default=0):.0f}" for name in levels]
    counts = f"{len(latency):,}", len(latency) - len(answered)
    table.append([f"{start / 60:g}-{end / 60:g}", *counts, *percentiles, sum(each["Swaps"] for each in own), *highest])
print(markdown(["Minutes", "Requests", "Failed", "p50 ms", "p99 ms", "Swaps", *levels], table))

cores = (full[-1]["cpu_seconds"] - full[0]["cpu_seconds"]) / max(full[-1]["second"] - full[0]["second"], 1)
print(
    f"\n{sent:,} writes. {len(failures):,} failures on all routes. Server, learner and load took {cores:.2f} cores.\n"
)
alike = defaultdict(list)
for failure in failures:
    alike[failure["route"], re.sub(r"(?<!HTTP )\b\d[\d,.]*", "N", failure["reason"])].append(failure["second"])
if alike:
    rows = [[*kind, f"{len(seconds):,}", f"{seconds[0]:.0f}-{seconds[-1]:.0f}"] for kind, seconds in alike.items()]
    print(markdown(["Route", "Status and reason", "Failures", "Seconds"], rows))
