"""The page: what a run learned and, after a selection, what it cost."""

from collections.abc import Collection, Iterator, Mapping
from importlib.resources import files

import numpy as np
import torch

from coldrank.spec import Spec
from coldrank_export.staged import Batch
from coldrank_training.data.log import Log
from coldrank_training.fitting.fit import logits_of
from coldrank_training.fitting.problem import encode_log
from coldrank_training.metrics import Judge
from coldrank_training.report import charts
from coldrank_training.report.markup import Html, table, tag
from coldrank_training.report.rows import PAPER_HEAD, paper_cells, reported_split
from coldrank_training.run import Run
from coldrank_training.selection.permutation import permutation_importance
from coldrank_training.selection.record import SELECTED, Selection

REPORT = "report.html"
_MOST_ROWS = 200_000
_SPLITS = {"valid": "validation", "test": "test"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(run: Run, selection: Selection | None = None) -> str:
    spec, summary = run.assets.spec, run.summary
    layers = "-".join(map(str, spec.model.hidden))
    kept = f"{len(run.assets.encoder.features)} of {len(spec.all_features())} features"
    title = f"coldrank: {summary.model}, {kept}, layers {layers}"
    about = f"Trained on {summary.train_rows:,} rows of {spec.data.train}, to predict {spec.data.label}."
    if not spec.data.user_id:
        about += " The log has no user id, so AUC stands in for GAUC."
    parts = [*_selection(spec, selection)] if selection else [*_permutation(run)]
    body = tag("body", tag("h1", title), tag("p", about), *parts, *_training(run))
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    style = Html(files("coldrank_training.report").joinpath("style.css").read_text(encoding="utf-8"))
    return "<!doctype html>" + tag("html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en")


def _selection(spec: Spec, selection: Selection) -> Iterator[Html]:
    budget, rows = selection.budget, selection.table
    yield tag("h2", "Accuracy and speed")
    yield tag(
        "p",
        f"Budget: {budget}{'' if budget.enforced else ' (not enforced)'}. Measured over HTTP on {selection.hardware}. "
        f"GAUC and AUC are on the {_SPLITS[reported_split(rows[0].quality)]} rows. Recall is of the teacher's top 10 "
        "in the model's top 100 of 1,000. Usable QPS is the highest load within the budget's p99; RT is at its load.",
    )
    lines = [[tag("div", row.name, tag("small", row.about)), *paper_cells(row)] for row in rows]
    yield table(["Model", *PAPER_HEAD], lines, [at for at, row in enumerate(rows) if row.name == SELECTED])

    yield tag("h2", "GAUC against latency")
    yield tag(
        "p",
        "Each candidate is one fit, without the SE block or a teacher. Of those that tie with the best within noise, "
        "the one with the fewest features is kept, then the faster.",
    )
    lines = [
        [
            str(number),
            str(len(each.shape.features)),
            str(each.crosses),
            "-".join(map(str, each.shape.hidden)),
            f"{each.valid.gauc:.4f}",
            f"{each.timing.p99_ms:.1f}",
            f"{each.timing.usable_qps:,.0f}",
            "tied" if each.tied else "worse" if each.timing.fits or not budget.enforced else "too slow",
        ]
        for number, each in enumerate(selection.candidates, 1)
    ]
    chosen = [at for at, each in enumerate(selection.candidates) if each.shape == selection.shape]
    lines[chosen[0]][-1] = "selected"
    listing = table(["", "Features", "Crosses", "Layers", "GAUC", "p99 ms", "QPS", ""], lines, chosen)
    yield tag("div", Html(charts.latency_chart(selection)), listing, class_="pair")

    yield tag("h2", "Feature importance")
    yield tag("p", "The SE block's mean gate on the validation rows. Features in grey were dropped.")
    yield _bars(spec, selection.gates, selection.selected, 2)


def _permutation(run: Run) -> Iterator[Html]:
    x, log = _encoded(run, "valid")
    rises = permutation_importance(run.model, x, torch.tensor(log.labels))
    yield tag("h2", "Feature importance")
    yield tag("p", "The rise in validation logloss when a feature's embedding comes from another row.")
    yield _bars(run.assets.spec, rises, rises, 4)


def _bars(spec: Spec, values: Mapping[str, float], kept: Collection[str], digits: int) -> Html:
    sections = {name: section for section, name, _ in spec.features.placed()}
    longest = max([*values.values(), 1e-9])
    lines = (
        tag(
            "div",
            tag("span", name),
            tag("small", sections[name]),
            tag("span", tag("i", style=f"width:{max(value, 0) / longest:.1%}")),
            tag("span", f"{value:z.{digits}f}"),
            class_="dropped" * (name not in kept),
        )
        for name, value in values.items()
    )
    return tag("div", *lines, class_="bars")


def _training(run: Run) -> Iterator[Html]:
    summary = run.summary
    yield tag("h2", "Learning curves")
    yield tag("p", f"The recipe kept: {summary.chosen}.")
    curves = (
        Html(charts.learning_chart(summary.trials, summary.chosen, metric, label))
        for metric, label in (("gauc", "GAUC"), ("logloss", "logloss"))
    )
    yield tag("div", *curves, class_="pair")

    split = reported_split(run.holdouts)
    x, log = _encoded(run, split)
    bins = charts.reliability(Judge.of(log, run.assets.spec), logits_of(run.model.probabilities, x))
    scorers = {
        summary.model: summary.quality,
        "best single fit": summary.undistilled,
        "teacher": summary.teacher_quality,
        "item popularity": summary.popularity,
    }
    lines = [
        [name, _SPLITS[held], *(f"{value:.4f}" for value in (each.gauc, each.auc, each.logloss, each.calibration))]
        for held in summary.quality
        for name, splits in scorers.items()
        if (each := splits.get(held))
    ]
    yield tag("h2", "Calibration and quality")
    recall = f" Recall of the teacher's top 10 in the top 100 of 1,000: {summary.recall or 0:.1%}."
    yield tag("p", "Calibration is the mean score over the click rate.", recall * (summary.recall is not None))
    listing = table(["", "Rows", "GAUC", "AUC", "Logloss", "Calibration"], lines)
    yield tag("div", Html(charts.calibration_chart(bins, _SPLITS[split])), listing, class_="pair")


def _encoded(run: Run, split: str) -> tuple[Batch, Log]:
    log = run.holdouts[split]
    log = log.take(np.random.default_rng(0).permutation(len(log))[:_MOST_ROWS])
    return encode_log(run.assets, log, torch.device("cpu")), log
