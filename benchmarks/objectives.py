"""One model for three labels beside a model for each, on KuaiRand-Pure as its publisher ships it.

    python benchmarks/objectives.py DATA OUT [--seeds N...] [--no-load]

Runs that OUT already has are not trained again.
"""

import argparse
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import orjson
import yaml

from coldrank.bench.measure import Target, bodies_for
from coldrank.bench.server import COLDRANK, serving
from coldrank.bench.tables import markdown
from coldrank_training.run import Run

LABELS = ("is_click", "long_view", "is_like")
EXAMPLE = Path(__file__).parents[1] / "examples" / "kuairand-pure.yaml"
RANK_BY = {"product": dict(zip(LABELS, (1, 1, 0.5), strict=True))}


def trained(data: Path, out: Path, labels: tuple[str, ...], seed: int) -> Path:
    """A model of its own also has its counters and its history follow its own label."""
    run = out / f"{'+'.join(labels)}-{seed}"
    if not (run / "summary.json").exists():
        spec = yaml.safe_load(EXAMPLE.read_text(encoding="utf-8"))
        spec["data"] |= {"label": list(labels), "ignore": sorted({*spec["data"]["ignore"], *LABELS} - {*labels})}
        (path := out / f"{run.name}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False), encoding="utf-8")
        subprocess.run([*COLDRANK, "train", path, "--data", data, "--seed", str(seed), "-o", run], check=True)
    return run


def figures(run: Path, split: str) -> list[tuple[float, float]]:
    """The GAUC and the AUC of each of its labels, before the refit."""
    quality = Run.load(run).summary.quality[split]
    return [(each.gauc, each.auc) for each in (quality, *quality.objectives.values())]


def accuracy(joint: list[Path], separate: list[list[Path]]) -> str:
    rows = []
    for split in ("valid", "test"):
        together = np.mean([figures(run, split) for run in joint], axis=0)
        apart = np.mean([[figures(run, split)[0] for run in runs] for runs in separate], axis=0)
        for label, one, own in zip(LABELS, together, apart, strict=True):
            cells = (f"{value:.4f}" for value in (one[0], own[0], one[0] - own[0], one[1], own[1]))
            rows.append([split, label, *cells])
    return markdown(("Rows", "Label", "GAUC of one model", "Of its own", "Difference", "AUC", "Of its own"), rows)


def cost(joint: Path, single: Path) -> str:
    """Server CPU per request for the top 100 of 1,000 candidates, flat out. Short turns are compared in pairs."""
    with ExitStack() as servers:
        targets, requests = {}, list[bytes]()
        for name, run, more in (("One label", single, {}), ("Three, by `rank_by`", joint, {"rank_by": RANK_BY})):
            bundle = Run.load(run).export(run.with_name(f"{run.name}-bundle")).folder.path
            requests = requests or bodies_for(bundle, 1000)
            bodies = [orjson.dumps(orjson.loads(body) | more | {"top_k": 100}) for body in requests]
            targets[name] = Target(servers.enter_context(serving(bundle, ["--device=cpu"])), bodies)
        turns = [[target.flat_out(0.4, 16).cpu_ms_per_request for target in targets.values()] for _ in range(25)]
    ms = np.array(turns[4:])  # the first turns touch the pages
    figures = zip(targets, np.median(ms, axis=0), np.median(ms / ms[:, :1], axis=0), strict=True)
    rows = ([name, f"{each:.3f}", f"{ratio:.2f}x"] for name, each, ratio in figures)
    return markdown(("Model", "CPU ms", "Against one label"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--no-load", action="store_true", help="measure only the accuracy")
    options = parser.parse_args()
    data, out = options.data.resolve(), options.out
    out.mkdir(parents=True, exist_ok=True)
    joint = [trained(data, out, LABELS, seed) for seed in options.seeds]
    separate = [[trained(data, out, (label,), seed) for label in LABELS] for seed in options.seeds]
    print(accuracy(joint, separate))
    if not options.no_load:
        print("\n" + cost(joint[0], separate[0][0]))


if __name__ == "__main__":
    main()
