"""Time and peak memory of `evaluate` and `score --log` as a log grows: python benchmarks/scoring_logs.py FOLDER

The logs are simulated, with the same 2,000 users and 5,000 items at every length, and each is one Parquet file. The
model is COLD on the simulator's spec. FOLDER keeps the logs and the bundle.
"""

import argparse
from multiprocessing import get_context
from pathlib import Path

from coldrank.bench.tables import markdown
from large_logs import measured

TRAINING_ROWS = 30_000


def simulate(lengths: list[int], folder: Path) -> None:
    import duckdb

    from coldrank_training.data.simulate import Simulation

    Simulation(TRAINING_ROWS).write(folder / "train")
    Simulation(TRAINING_ROWS + max(lengths)).write(folder / "later")
    log = duckdb.read_parquet(str(folder / "later/log-*.parquet"))
    for rows in lengths:
        log.limit(rows, offset=TRAINING_ROWS).write_parquet(str(folder / f"{rows}.parquet"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 4_000_000, 16_000_000])
    options = parser.parse_args()
    folder, bundle, table = options.folder, options.folder / "bundle", []
    if not all((folder / f"{rows}.parquet").exists() for rows in options.rows):
        with get_context("spawn").Pool(1) as pool:  # in its own process, since a child starts from its parent's peak
            pool.apply(simulate, (options.rows, folder))
    if not bundle.exists():
        measured("train", folder / "train/spec.yaml", "--quick", "-o", folder / "run")
        measured("export", folder / "run", "-o", bundle)
    commands = {"evaluate": ("--by", "tab"), "score": ("-o", folder / "scores.parquet")}
    for rows in options.rows:
        figures = [
            measured(name, bundle, "--log", folder / f"{rows}.parquet", *more) for name, more in commands.items()
        ]
        table.append([f"{rows:,}", *(f"{seconds:.0f} s, {peak:.2f} GB" for seconds, peak in figures)])
    print(markdown(("Simulated rows", "`evaluate --by tab`", "`score --log`"), table))


if __name__ == "__main__":
    main()
