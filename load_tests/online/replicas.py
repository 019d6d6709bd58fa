"""Two replicas that share a Redis: the time for a write on one to show on the other, and item updates a second."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import common
import numpy as np
import orjson
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from coldrank.bench.tables import markdown

parser = common.parser(__doc__)
parser.add_argument("--trials", type=int, default=100)
parser.add_argument("--seconds", type=float, default=2, help="Of writing, per batch size")
options = parser.parse_args()
bundle, random = options.folder / "bundle", np.random.default_rng(0)
if not bundle.exists():
    common.built(options.folder)


@contextmanager
def redis_server():
    """Its file is in the folder, since a temporary one may be in memory, where a sync costs nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always --logfile log --save"
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        subprocess.Popen(["redis-server", *flags.split(), ""], cwd=folder) as process,
    ):
        try:
            redis.Redis("127.0.0.1", port, retry=Retry(ConstantBackoff(0.05), 200)).ping()
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


def wait_until_known(client, item) -> None:
    deadline = time.monotonic() + 30
    while client.post("/score", json={"items": [item], "timeout_ms": 1e4}).json()["unknown_items"]:
        if time.monotonic() > deadline:
            raise SystemExit(f"item {item} did not show within 30 s")
        time.sleep(0.001)


def put(writer, ids) -> float:
    """The seconds that its request took."""
    body, started = orjson.dumps({"items": common.item_rows(random, ids)}), time.monotonic()
    writer.put("/items", content=body).raise_for_status()
    return time.monotonic() - started


def shown_ms(writer, reader, ids) -> float:
    """From the write's acknowledgement, to the other replica's first answer that has it."""
    time.sleep(random.uniform(0, 0.02))  # out of step with the reader's polling
    put(writer, ids)
    started = time.monotonic()
    wait_until_known(reader, ids[-1])
    return 1000 * (time.monotonic() - started)


def fresh(count: int) -> list[int]:
    global written
    written += count
    return list(range(common.ITEMS + written - count, common.ITEMS + written))


written, lines = 0, []
with redis_server() as url:
    with common.live_server(bundle, url) as (_, writer), common.live_server(bundle, url) as (_, reader):
        for size, trials in ((1, options.trials), (100, options.trials // 4), (1000, options.trials // 5)):
            delays = [shown_ms(writer, reader, fresh(size)) for _ in range(max(trials, 1))]
            seconds = []
            while sum(seconds) < options.seconds:
                seconds.append(put(writer, fresh(size)))
            wait_until_known(reader, common.ITEMS + written - 1)
            rate = size * len(seconds) / sum(seconds)
            lines.append([f"{size:,}", f"{rate:,.0f}", f"{np.median(delays):.0f}", f"{max(delays):.0f}", len(delays)])
    with common.live_server(bundle, url) as (late, client):
        wait_until_known(client, common.ITEMS + written - 1)

header = ("Items in a write", "Updates a second", "Shown on the other replica, median ms", "Longest", "Trials")
print(markdown(header, lines))
print(f"\nA third replica was ready {late.ready_seconds:.1f} s after its start, with all {written:,} items.")
