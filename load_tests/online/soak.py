"""Scoring, writes, learning and swaps together. Lower --qps and raise --every to share the machine."""

import time
from concurrent.futures import ThreadPoolExecutor

import common
import numpy as np

from coldrank.bundle.registry import ModelRegistry

parser = common.parser(__doc__)
parser.add_argument("--minutes", type=float, default=15)
parser.add_argument("--qps", type=float, default=100)
parser.add_argument("--candidates", type=int, default=1000)
parser.add_argument("--every", type=float, default=20, help="Seconds between the learner's rounds")
parser.add_argument("--timeout-ms", type=float, help="Each request's deadline; raise it on a busy machine")
options = parser.parse_args()
(run, bundle), random = common.built(options.folder), np.random.default_rng(0)

with common.scratch() as (models, state):
    ModelRegistry.create(models).publish(bundle)
    with (
        common.live_server(models, state) as (server, client),
        common.learner(run, state, models, "--every", str(options.every)),
        ThreadPoolExecutor(1) as pool,
    ):
        arrivals = common.steady(options.qps, 60 * options.minutes)
        load = pool.submit(
            common.target_of(server, bundle, options.candidates, options.timeout_ms).latencies_ms, arrivals
        )
        statuses, versions, memory = [], set(), []
        while not load.done():
            ids = random.integers(2 * common.ITEMS, size=51).tolist()
            replies = (
                client.post("/feedback", json={"events": common.traffic(random, 100)}),
                client.put("/items", json={"items": common.item_rows(random, ids[1:])}),
                client.put("/users", json={"users": [{"user_id": ids[0], "age": 30}]}),
                client.delete(f"/items/{ids[0]}"),
            )
            statuses += [reply.status_code for reply in replies]
            versions.add(client.get("/readyz").json()["model"])
            memory.append(common.resident_mb(server))
            time.sleep(0.5)
        latency = load.result()

common.print_row(
    {
        "Minutes": f"{options.minutes:g}",
        "Requests": f"{len(latency):,}",
        "Failed requests": np.isinf(latency).sum(),
        "p99 ms": f"{common.p99(latency):.1f}",
        "Writes": f"{len(statuses):,}",
        "Failed writes": len(statuses) - statuses.count(200),
        "Swaps": len(versions) - 1,
        "Server MiB, by fifths": common.by_fifths(memory),
    }
)
