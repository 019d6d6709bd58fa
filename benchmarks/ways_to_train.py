"""GAUC of `train --quick` when streamed, sparse or on two ranks: python benchmarks/ways_to_train.py SPEC OUT

The first two are forced on a short log, by lowering their thresholds. Two ranks get shards of about 3 to 2.
"""

import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

from coldrank.bench.tables import markdown
from coldrank.bundle.folder import Folder
from coldrank.cli import build
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import optimizer, stream
from coldrank_training.run import RUN, Summary

SEEDS = (0, 1, 2)
_TORCHRUN = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_TWO = """
import sys, coldrank.cli
from coldrank_training.data.log import StoredLog
StoredLog.part_rows = int(sys.argv.pop())
coldrank.cli.main()
"""


def main(spec: Path, out: Path) -> None:
    rows, defaults = len(load_dataset(load_spec(spec), spec.parent).train), (stream.WINDOW_BYTES, optimizer.SPARSE_FROM)
    ways = {
        "In memory, dense, one rank": defaults,
        "Streamed through windows of 16 MiB": (16 << 20, defaults[1]),
        "Sparse updates of every table": (defaults[0], 1),
        "Two ranks": None,
    }
    lines = []
    for number, (name, thresholds) in enumerate(ways.items()):
        runs = [out / f"{number}-{seed}" for seed in SEEDS]
        for seed, run in zip(SEEDS, runs, strict=True):
            train = ["train", str(spec), "--quick", f"--seed={seed}", f"--output={run}"]
            if run.exists():
                continue
            if thresholds:
                stream.WINDOW_BYTES, optimizer.SPARSE_FROM = thresholds
                build()(train, standalone_mode=False)
            else:
                launch = [sys.executable, "-m", "torch.distributed.run", *_TORCHRUN, "--no-python", sys.executable]
                part = min(rows // 5, StoredLog.part_rows)
                env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
                subprocess.run([*launch, "-c", _TWO, *train, str(part)], check=True, env=env)
        figures = [Folder(run, RUN).document("summary", Summary).quality for run in runs]
        cells = ([each[split].gauc for each in figures] for split in ("valid", "test"))
        lines.append([name, *(f"{mean(c):.4f} ({' '.join(f'{each:.4f}' for each in c)})" for c in cells)])
    print(markdown(("", "Validation GAUC (by seed)", "Test GAUC (by seed)"), lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
