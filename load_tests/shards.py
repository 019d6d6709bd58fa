"""What each process holds when the catalog is sharded, beside one server: python load_tests/shards.py FOLDER

FOLDER gets the reference bundle. Memory is read after requests for all items, which touch every item's terms. It fails
unless the shards give the one server's answers. It needs Linux.
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path

import psutil
from reference import VARIANTS, build

from coldrank.bench.measure import bodies_for
from coldrank.bench.server import Server, serving
from coldrank.bench.tables import markdown

REQUESTS = 3
FLAGS = ["--device=cpu", "--threads=1", "--timeout-ms=600000"]


def ask(server: Server, bodies: list[bytes]) -> tuple[list[tuple[int, bytes]], str]:
    """The replies, and the median ms."""
    replies, times = [], []
    for body in bodies:
        started = time.perf_counter()
        replies.append(server.call("/score", body))
        times.append(1000 * (time.perf_counter() - started))
    return replies, f"{statistics.median(times):,.0f}"


def memory(process: psutil.Process) -> list[str]:
    """Resident MiB: the item terms, the bundle's other files, and the whole process."""
    files = [each for each in process.memory_maps() if "coldrank-bundles" in each.path]
    terms = sum(each.rss for each in files if "/catalog/" in each.path)
    sizes = terms, sum(each.rss for each in files) - terms, process.memory_info().rss
    return [f"{size / 2**20:,.0f}" for size in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bundle", choices=VARIANTS, default="cold-2m")
    parser.add_argument("--shards", type=int, default=2)
    options = parser.parse_args()
    bundle = build(options.folder, options.bundle)
    listed = bodies_for(bundle, 1000)[:REQUESTS]
    for_all = [json.dumps(json.loads(body) | {"items": "all", "top_k": 100}).encode() for body in listed]

    with serving(bundle, [*FLAGS, "--drain-s=0"]) as server:
        expected, times = zip(ask(server, for_all), ask(server, listed), strict=True)
        rows = [["One server", *memory(server.process), *times]]
    with serving(bundle, [*FLAGS, f"--shards={options.shards}"], command="cluster") as server:
        found, times = zip(ask(server, for_all), ask(server, listed), strict=True)
        for process in server.process.children(recursive=True):
            if name := re.search(r"ServeReplica:coldrank:(\w+)", "".join(process.cmdline())):
                rows.append([name[1], *memory(process), *(times if name[1] == "Front" else ("", ""))])
    header = ["", "Item terms, MiB", "Other tables", "Whole process", 'Median ms, "all"', "1,000 listed"]
    print(markdown(header, [rows[0], *sorted(rows[1:])]))
    if found != expected or {status for replies in found for status, _ in replies} != {200}:
        raise SystemExit("the shards did not give the answers of one server")


if __name__ == "__main__":
    main()
