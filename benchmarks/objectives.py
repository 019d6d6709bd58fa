"""One model for three labels beside a model for each, on KuaiRand-Pure as its publisher ships it.

    python benchmarks/objectives.py DATA OUT [--seeds N...] [--until SHARE] [--no-load]

Runs that OUT already has are not trained again, so give each `--until` a folder of its own.
"""

import argparse
import subprocess
from collections import ChainMap
from contextlib import ExitStack
from pathlib import Path

import duckdb
import numpy as np
import orjson
import yaml

from coldrank.bench.measure import Target, bodies_for
from coldrank.bench.server import COLDRANK, serving
from coldrank.bench.tables import markdown
from coldrank_export.staged import to_torch
from coldrank_training.fitting.fit import logits_of
from coldrank_training.run import Run
from quality.figures import Figure, difference, gauc

LABELS = ("is_click", "long_view", "is_like")
EXAMPLE = Path(__file__).parents[1] / "examples" / "kuairand-pure.yaml"
RANK_BY = {"product": dict(zip(LABELS, (1, 1, 0.5), strict=True))}


def split_by_time(data: Path, out: Path, until: float) -> dict[str, str]:
    """The log as three files, since `train` ends by learning all rows but those of a file that is named as `test`."""
    log = duckdb.read_csv(str(data / "log_standard_*_pure.csv*"))
    ranked = log.select("*, (rank() over (order by time_ms) - 1) / count(*) over () as share")
    splits = {"train": (0, until - 0.2), "valid": (until - 0.2, until - 0.1), "test": (until - 0.1, until)}
    files = {split: out.resolve() / f"{split}.parquet" for split in splits}
    for split, (start, end) in splits.items():
        rows = ranked.filter(f"share >= {start} and share < {end}").order("time_ms, user_id, video_id")
        rows.select("* exclude (share)").write_parquet(str(files[split]))
    return {split: str(path) for split, path in files.items()}


def trained(data: Path, files: dict[str, str], out: Path, labels: tuple[str, ...], seed: int) -> Path:
    """A model of its own also has its counters and its history follow its own label."""
    run = out / f"{'+'.join(labels)}-{seed}"
    if not (run / "summary.json").exists():
        spec = yaml.safe_load(EXAMPLE.read_text(encoding="utf-8"))
        ignored = sorted({*spec["data"]["ignore"], *LABELS} - {*labels})
        spec["data"] |= files | {"label": list(labels), "ignore": ignored}
        (path := out / f"{run.name}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False), encoding="utf-8")
        subprocess.run([*COLDRANK, "train", path, "--data", data, "--seed", str(seed), "-o", run], check=True)
    return run


def figures(path: Path) -> list[Figure]:
    """For each of a run's labels, every user's AUC on the test rows."""
    run = Run.load(path)
    test, snapshot, found = run.holdouts["test"], run.snapshot, []
    sides = snapshot.encoder.encode_sides(snapshot.completed(test.columns), len(test)).values()
    predictions = logits_of(run.model.probabilities, to_torch(dict(ChainMap(*sides)))).reshape(len(test), -1)
    outcomes = [test.labels, *(test.columns[name][:, 0] for name in snapshot.spec.data.further_labels)]
    for labels, scores in zip(outcomes, predictions.T, strict=True):
        pairs = zip(test.columns["user_id"][:, 0].tolist(), labels.tolist(), strict=True)
        found.append(gauc([{"user_id": user, "label": label} for user, label in pairs], scores))
    return found


def accuracy(joint: list[Path], separate: list[list[Path]]) -> str:
    together = zip(*map(figures, joint), strict=True)
    apart = zip(*([figures(run)[0] for run in runs] for runs in separate), strict=True)
    rows = []
    for label, one, own in zip(LABELS, together, apart, strict=True):
        gap, low, high = difference(one, own)
        means = (f"{np.mean([each.mean() for each in seeds]):.4f}" for seeds in (one, own))
        rows.append([label, str(len(one[0].users)), *means, f"{gap:+.4f} ({low:+.4f} to {high:+.4f})"])
    return markdown(("Label", "Users", "GAUC of one model", "Of its own", "Difference (95% interval)"), rows)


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
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--until", type=float, default=1, help="leave out the rows after this share of the log")
    parser.add_argument("--no-load", action="store_true", help="measure only the accuracy")
    options = parser.parse_args()
    data, out = options.data.resolve(), options.out
    out.mkdir(parents=True, exist_ok=True)
    files = split_by_time(data, out, options.until)
    joint = [trained(data, files, out, LABELS, seed) for seed in options.seeds]
    separate = [[trained(data, files, out, (label,), seed) for label in LABELS] for seed in options.seeds]
    print(accuracy(joint, separate))
    if not options.no_load:
        print("\n" + cost(joint[0], separate[0][0]))


if __name__ == "__main__":
    main()
