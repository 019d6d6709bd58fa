"""Time and peak memory of `coldrank train --quick` on simulated logs: python benchmarks/large_logs.py FOLDER

Each log is one Parquet file, with a user per 40 rows and an item per 100. The spec is the simulator's, plus a history
and two counters, and trains for one epoch. FOLDER keeps the logs.
"""

import argparse
import os
import subprocess
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import yaml

from coldrank.bench.server import COLDRANK
from coldrank.bench.tables import markdown
from coldrank.bundle.folder import Folder


def simulate(rows: int, folder: Path) -> None:
    import duckdb

    from coldrank_training.data.simulate import Simulation

    path = Simulation(rows, rows // 40, rows // 100).write(folder)
    parts = sorted(folder.glob("log-*.parquet"))
    duckdb.read_parquet(list(map(str, parts))).write_parquet(str(folder / "log.parquet"))
    for part in parts:
        part.unlink()
    spec = yaml.safe_load(path.read_text())
    spec["data"]["train"] = "log.parquet"
    spec["features"]["user"]["clicked"] = {"history": "item_id", "length": 8}
    spec["features"]["item"]["item_rate"] = {"counter": ["item_id"]}
    spec["features"]["cross"]["region_brand_rate"] = {"counter": ["region", "brand"]}
    (folder / "one-epoch.yaml").write_text(yaml.safe_dump(spec | {"train": {"epochs": 1}}, sort_keys=False))


def measured(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""
    started = time.monotonic()
    process = subprocess.Popen([*COLDRANK, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    options = parser.parse_args()
    figures = {}
    for rows in options.rows:
        folder = options.folder / str(rows)
        if not (folder / "one-epoch.yaml").exists():  # in its own process, since a child starts from its parent's peak
            with get_context("spawn").Pool(1) as pool:
                pool.apply(simulate, (rows, folder))
        figures[rows] = measured("train", folder / "one-epoch.yaml", "--quick", "-o", folder / "run")

    from coldrank_training.run import RUN, Summary

    table, (shortest, _) = [], figures[options.rows[0]]
    for rows, (seconds, peak) in figures.items():
        gauc = Folder(options.folder / str(rows) / "run", RUN).document("summary", Summary).quality["test"].gauc
        table.append([f"{rows:,}", f"{seconds:.0f}", f"{seconds / shortest:.1f}x", f"{peak:.2f} GB", f"{gauc:.4f}"])
    print(markdown(("Simulated rows", "Seconds", "Ratio", "Peak memory", "Test GAUC"), table))


if __name__ == "__main__":
    main()
