"""Check `coldrank select` on a real data set: planted noise, two other rankings, and a fresh load test.

    python benchmarks/selection.py DATA [--seed N] [--keep DIR] [--ranking-only]

DATA holds train, valid, test, users and items as Parquet, prepared as docs/data.md describes.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import torch
from scipy.stats import spearmanr

from coldrank.bench.server import COLDRANK
from coldrank.bench.tables import markdown
from coldrank.spec import History, Spec, load_spec, operands
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.ranking_metrics import NAMES, main_metrics
from coldrank_training.selection.gates import mean_gates
from coldrank_training.selection.permutation import permutation_importance
from coldrank_training.selection.search import OPEN

PREFIX = "noise_"
CARDINALITIES = (2, 10, 50, 500)
RANDOM_DRAWS = 4


def coldrank(*arguments: object) -> None:
    print("$ coldrank", *arguments, flush=True)
    subprocess.run([*COLDRANK, *map(str, arguments)], check=True)


def plant_noise(data: Path, scratch: Path, seed: int) -> Path:
    """Give each side table four random categories and two random numbers. Returns the spec that `init` drafts."""
    random = np.random.default_rng(seed)
    for table in ("users", "items"):
        with duckdb.connect() as database:
            database.read_parquet(str(data / f"{table}.parquet")).create_view("side")
            rows, name = len(database.table("side")), f"{PREFIX}{table[:-1]}"
            noise = {f"{name}_of_{size}": random.integers(size, size=rows) for size in CARDINALITIES}
            as_text = ", ".join(f"'{column} ' || {column} as {column}" for column in noise)
            noise |= {f"{name}_normal": random.normal(size=rows), f"{name}_skewed": random.lognormal(size=rows)}
            database.register("noise", noise)
            joined = database.sql(f"select side.*, noise.* replace ({as_text}) from side positional join noise")
            joined.write_parquet(str(scratch / f"{table}.parquet"))
    files = [f"--{split}={data / split}.parquet" for split in ("train", "valid", "test")]
    files += [f"--{table}={scratch / table}.parquet" for table in ("users", "items")]
    roles = ["--label=label", "--user-id=user_id", "--item-id=item_id", "--time=time"]
    coldrank("init", *files, *roles, "--force", "-o", scratch / "spec.yaml")
    return scratch / "spec.yaml"


def is_noise(spec: Spec, name: str) -> bool:
    feature = spec.all_features()[name]
    sources = (feature.history,) if isinstance(feature, History) else operands(feature)
    return name.startswith(PREFIX) or any(is_noise(spec, each) for each in sources if each in spec.all_features())


def compare_rankings(spec_path: Path, seed: int, selection: dict | None) -> None:
    """One plain fit on the top K of each ranking, where K gates are open. Test rows are only reported."""
    spec = load_spec(spec_path).with_settings("train", seed=seed)
    with Trainer() as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer)
        problem = recipe.encode("cold")
        setting, whole = next(iter(recipe.search(problem, "cold").items()))
        gates = selection["gates"] if selection else mean_gates(problem, setting.l2, trainer.run)
        rises = permutation_importance(whole.model, problem.valid, problem.evaluator, 50_000)
        count = max(sum(gate > OPEN for gate in gates.values()), 2)
        random = np.random.default_rng(seed)
        rankings = {"gates": list(gates), "permutation": list(rises)}
        rankings |= {f"random {draw + 1}": random.permutation(list(gates)).tolist() for draw in range(RANDOM_DRAWS)}
        problems = [recipe.encode("cold", ranking[:count]) for ranking in rankings.values()]
        fits = recipe.run([recipe.job(each, "cold", setting) for each in problems])

        rows = [[name, "yes" * is_noise(spec, name), f"{gates[name]:.3f}", f"{rises[name]:.5f}"] for name in gates]
        print("\n" + markdown(("Feature", "Noise", "Mean gate", "Logloss rise when permuted"), rows))
        agreement = spearmanr(list(gates.values()), [rises[name] for name in gates]).statistic
        print(f"\nSpearman correlation of the two: {agreement:.2f}")
        rows, (metric, _) = [], main_metrics(whole.valid)
        for name, each, fit in [*zip(rankings, problems, fits, strict=True), ("all", problem, whole)]:
            features, quality = each.encoder.features, recipe.quality(each, [fit.model])
            noisy = sum(is_noise(spec, feature) for feature in features)
            rows.append([name, len(features), noisy, *(f"{getattr(each, metric):.4f}" for each in quality.values())])
        head = "Features by", "K", "Noise features", f"Validation {NAMES[metric]}", f"Test {NAMES[metric]}"
        print("\n" + markdown(head, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--candidates", type=int, default=1000)
    parser.add_argument("--p99-ms", type=float, default=10)
    parser.add_argument("--qps", type=float, default=200)
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave it")
    parser.add_argument("--ranking-only", action="store_true", help="no `select` and no load test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.keep or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        spec_path, selection = plant_noise(options.data.resolve(), scratch, options.seed), None
        if not options.ranking_only:
            run, bundle = scratch / "run", scratch / "bundle"
            load = [f"--candidates={options.candidates}", f"--p99-ms={options.p99_ms}", f"--qps={options.qps}"]
            started = time.monotonic()
            coldrank("select", spec_path, *load, f"--seed={options.seed}", "-o", run)
            minutes = (time.monotonic() - started) / 60
            cpu_minutes = sum(os.times()[2:4]) / 60
            selection = json.loads((run / "selection.json").read_text(encoding="utf-8"))
            kept, spec = selection["selected"], load_spec(spec_path)
            noisy = [name for name in kept if is_noise(spec, name)]
            print(f"\nselect took {minutes:.1f} minutes, and with init {cpu_minutes:.1f} CPU minutes")
            print(f"It kept {len(kept)} features, {len(noisy)} on noise: {noisy}")
            coldrank("export", run, "-o", bundle)
            coldrank("bench", bundle, *load)
        compare_rankings(spec_path, options.seed, selection)


if __name__ == "__main__":
    main()
