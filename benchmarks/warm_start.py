"""The figures of docs/retraining.md: python benchmarks/warm_start.py DATA OUT [--seeds 0 1 2]

DATA is one prepared data set of docs/data.md. In the news log, the validation rows are the day after the training rows.
`cold` is trained from scratch on both. `warm` starts from a run that had the training rows alone, whose time is listed
as `earlier`. Both are scored on the test rows over HTTP. Finished steps are kept in OUT, as by accuracy.py.
"""

import argparse
from pathlib import Path

import yaml

from accuracy import Trial, coldrank
from quality.logs import Log
from quality.results import tables


class WarmTrial(Trial):
    def _train(self, run: Path, output: Path, quick: bool) -> None:
        earlier, options = self._folder / "earlier", [f"--seed={self._result.seed}"]
        if not earlier.exists():
            spec = yaml.safe_load(self._spec.read_text())
            del spec["data"]["valid"]
            (without_valid := self._spec.with_name("earlier.yaml")).write_text(yaml.safe_dump(spec, sort_keys=False))
            with self._step("earlier"):
                coldrank(output, "train", without_valid, *options, *["--quick"] * quick, "-o", earlier)
        with self._step("train"):
            coldrank(output, "train", self._spec, "--from", earlier, *options, "-o", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--quick", action="store_true", help="Only a trial: no search and no teacher")
    options = parser.parse_args()
    log, spec = Log(options.data), options.out / "spec.yaml"
    options.out.mkdir(parents=True, exist_ok=True)
    if not spec.exists():
        coldrank(options.out / "init.txt", "init", *log.init_options(), "-o", spec)
    for seed in options.seeds:
        WarmTrial(log, spec, "warm", seed).run(options.quick)
        Trial(log, spec, "cold", seed).run(options.quick)
    print(tables(options.out))


if __name__ == "__main__":
    main()
