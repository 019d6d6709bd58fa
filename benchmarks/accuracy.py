"""The figures of docs/accuracy.md: python benchmarks/accuracy.py DATA OUT [--seeds 0 1 2] [--models cold two-tower]

DATA is one prepared data set of docs/data.md. Each model is trained from the unedited spec of `coldrank init` by the
real commands, and scored on the test rows over HTTP. The peers `lightgbm` and `als` need the extra `benchmarks`.

Finished steps are kept in OUT, so the script can be interrupted, and several processes may each run other models or
seeds into one OUT. The tables cover all that has finished there; `--models` with no name only prints them.
"""

import argparse
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from coldrank.bench.server import COLDRANK
from quality.logs import Log
from quality.results import Result, tables
from quality.served import served_figures


def coldrank(output: Path, *arguments: object) -> None:
    """Runs a command, and adds what it prints to the file `output`."""
    with output.open("a") as file:
        if subprocess.run([*COLDRANK, *map(str, arguments)], stdout=file, stderr=file).returncode:
            raise SystemExit(f"coldrank {arguments[0]} failed; see {output}")


class Trial:
    """One model and seed."""

    def __init__(self, log: Log, spec: Path, model: str, seed: int) -> None:
        self._log, self._spec, self._folder = log, spec, spec.parent / f"{model}-{seed}"
        self._folder.mkdir(exist_ok=True)
        self._result = Result.load(self._folder, model, seed)

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Adds up the CPU seconds of this process and its children, also over attempts that were interrupted."""
        result, before = self._result, sum(os.times()[:4])
        print(f"{self._folder.name}: {name}", flush=True)
        try:
            yield
        finally:
            result.cpu_seconds[name] = result.cpu_seconds.get(name, 0) + sum(os.times()[:4]) - before
            result.save(self._folder)

    def run(self, quick: bool) -> None:
        result = self._result
        if result.quick not in (None, quick):
            raise SystemExit(f"{self._folder} was run {'without' if quick else 'with'} --quick; choose another OUT")
        result.quick = quick
        if result.figures:
            return
        if result.model == "als":
            from quality.als import als_figures

            with self._step("all"):
                result.figures, result.settings = als_figures(self._log, result.seed)
        elif result.model == "lightgbm":
            from quality.trees import lightgbm_figures

            with self._step("all"):
                result.figures, result.settings = lightgbm_figures(self._log, self._spec, result.seed, quick)
        else:
            self._train_and_serve(quick)

    def _train(self, run: Path, output: Path, quick: bool) -> None:
        options = [f"--model={self._result.model}", f"--seed={self._result.seed}", *["--quick"] * quick]
        with self._step("train"):
            coldrank(output, "train", self._spec, *options, "-o", run)

    def _train_and_serve(self, quick: bool) -> None:
        run, bundle, output = (self._folder / name for name in ("run", "bundle", "output.txt"))
        if not run.exists():
            self._train(run, output, quick)
        if not bundle.exists():
            with self._step("export"):
                coldrank(output, "export", run, "-o", bundle)
        with self._step("score"):
            self._result.figures = served_figures(self._log, bundle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--models", nargs="*", default=["cold", "two-tower"], help="Models of `train`, or peers")
    parser.add_argument("--quick", action="store_true", help="Only a trial: no search, no teacher and few trees")
    options = parser.parse_args()
    log, spec = Log(options.data), options.out / "spec.yaml"
    if log.has_label and "als" in options.models:
        parser.error("als is a peer for logs of positives, and this log has a label")
    options.out.mkdir(parents=True, exist_ok=True)
    with FileLock(options.out / "spec.lock"):
        if not spec.exists():
            coldrank(options.out / "init.txt", "init", *log.init_options(), "-o", spec)
    for seed in options.seeds:
        for model in options.models:
            Trial(log, spec, model, seed).run(options.quick)
    print(tables(options.out))


if __name__ == "__main__":
    main()
