"""What one model and seed scored, on disk, and the tables of all that have finished."""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Self

from pydantic import BaseModel

from coldrank.bench.tables import markdown
from quality.figures import Figure, difference

_FILE = "result.json"


class Result(BaseModel):
    model: str
    seed: int
    quick: bool | None = None  # None until a step has started
    cpu_seconds: dict[str, float] = {}  # by step
    settings: str = ""  # what a peer's search chose
    figures: dict[str, Figure] = {}  # empty until the model has been scored

    @classmethod
    def load(cls, folder: Path, model: str, seed: int) -> Self:
        path = folder / _FILE
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls(model=model, seed=seed)

    def save(self, folder: Path) -> None:
        (folder / f"{_FILE}.new").write_text(self.model_dump_json())
        (folder / f"{_FILE}.new").replace(folder / _FILE)


def tables(out: Path) -> str:
    by_model: dict[str, list[Result]] = defaultdict(list)
    for path in sorted(out.glob(f"*/{_FILE}")):
        if (result := Result.model_validate_json(path.read_bytes())).figures:
            by_model[result.model].append(result)
    if not by_model:
        return "No model has been scored yet."
    metrics = list(next(iter(by_model.values()))[0].figures)
    lines = [_line(results, metrics) for results in by_model.values()]
    found = [markdown(("", "Seeds", *metrics, "CPU seconds", "Settings"), lines)]
    if "cold" in by_model and len(by_model) > 1:
        gaps = [
            [model, *(_gap(by_model["cold"], results, metric) for metric in metrics)]
            for model, results in by_model.items()
            if model != "cold"
        ]
        found.append(markdown(("COLD minus (95% interval)", *metrics), gaps))
    return "\n\n".join(found)


def _line(results: list[Result], metrics: list[str]) -> list[str]:
    def cell(metric: str) -> str:
        means = [result.figures[metric].mean() for result in results]
        return f"{mean(means):.4f}" + f" ({' '.join(f'{each:.4f}' for each in means)})" * (len(means) > 1)

    first, seeds = results[0], " ".join(str(result.seed) for result in results)
    costs = (f"{step} {mean(result.cpu_seconds[step] for result in results):.0f}" for step in first.cpu_seconds)
    return [
        first.model,
        seeds,
        *map(cell, metrics),
        ", ".join(costs),
        " ".join([first.settings, *["(--quick)"] * any(result.quick for result in results)]),
    ]


def _gap(ours: list[Result], theirs: list[Result], metric: str) -> str:
    gap, low, high = difference(*([result.figures[metric] for result in each] for each in (ours, theirs)))
    return f"{gap:+.4f} ({low:+.4f} to {high:+.4f})"
