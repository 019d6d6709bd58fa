"""The figures of docs/accuracy.md: python benchmarks/accuracy.py DATA OUT [--seeds 0 1 2]

DATA holds train, valid, test, users and items as Parquet. The spec is `coldrank init`'s, unedited. Finished runs in OUT
are kept, so the script can be interrupted.
"""

import argparse
import subprocess
import time
from pathlib import Path
from statistics import mean

import torch

from coldrank.bench.server import COLDRANK
from coldrank.bench.tables import markdown
from coldrank.bundle.folder import Folder
from coldrank.spec import Spec, load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.fit import validation_score
from coldrank_training.fitting.recipe import SLOW, Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.run import RUN, Summary


def draft(data: Path, out: Path) -> Path:
    spec = out / "spec.yaml"
    if not spec.exists():
        files = [f"--{name}={data / name}.parquet" for name in ("train", "valid", "test", "users", "items")]
        roles = ["--label=label", "--user-id=user_id", "--item-id=item_id", "--time=time"]
        subprocess.run([*COLDRANK, "init", *files, *roles, "-o", spec], check=True)
    return spec


def settings(spec: Spec, model: str, earlier: list[Summary]) -> dict[str, object]:
    """DeepFM has no teacher, like the peer it is compared with. A baseline keeps what its first seed's search found."""
    changes: dict[str, object] = {"teacher": "none"} if model == "deepfm" else {}
    if model != "cold" and earlier:
        searched = [trial for trial in earlier[0].trials if trial.name.startswith(f"{model}, l2")]
        best = max(searched, key=lambda trial: validation_score(trial.valid))
        changes |= {"l2": best.l2, "learning_rate": spec.train.learning_rate * (SLOW if "slow" in best.name else 1)}
    return changes


def line(name: str, summaries: list[Summary], part: str, recall: str | None = None) -> list[str]:
    valid, test = ([getattr(each, part)[split] for each in summaries] for split in ("valid", "test"))
    return [
        name,
        f"{mean(each.gauc for each in valid):.4f}",
        f"{mean(each.gauc for each in test):.4f} ({' '.join(f'{each.gauc:.4f}' for each in test)})",
        *(f"{mean(getattr(each, figure) for each in test):.4f}" for figure in ("auc", "logloss", "calibration")),
        f"{mean(getattr(each, recall) for each in summaries):.1%}" if recall else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", default=["cold", "two-tower", "deepfm"])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    spec = load_spec(draft(options.data.resolve(), options.out))
    dataset = load_dataset(spec, options.out)
    results: dict[str, list[Summary]] = {model: [] for model in options.models}
    with Trainer() as trainer:
        for seed in options.seeds:
            teacher = None  # COLD's, which the two-tower learns from too
            for model, summaries in results.items():
                path = options.out / f"{model}-{seed}"
                if not path.exists():
                    own = spec.with_settings("train", seed=seed, **settings(spec, model, summaries))
                    recipe, started = Recipe(own, dataset, torch.device("cpu"), trainer), time.process_time()
                    recipe.train(model, teacher=teacher if own.train.teacher != "none" else None).save(path)
                    teacher = teacher or recipe.last_teacher
                    print(f"{path.name}: {time.process_time() - started:.0f} CPU seconds", flush=True)
                summaries.append(Folder(path, RUN).document("summary", Summary))

    first = next(iter(results.values()))
    rows = [line("Item popularity", first, "popularity")]
    for model, summaries in results.items():
        if summaries[0].teacher:
            rows.append(line(f"{model}, not distilled", summaries, "undistilled", "undistilled_recall"))
        rows.append(line(model, summaries, "quality", "recall" if summaries[0].teacher else None))
    if first[0].teacher:
        rows.append(line("Teacher", first, "teacher_quality"))
    print(markdown(("", "Validation GAUC", "Test GAUC (by seed)", "AUC", "Logloss", "Calibration", "Recall"), rows))


if __name__ == "__main__":
    main()
