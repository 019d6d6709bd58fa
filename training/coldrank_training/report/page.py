"""The page: what a run learned and, after a selection, what it cost. `report.html` is its template."""

from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from coldrank.events.batch import Events
from coldrank_export.staged import Batch
from coldrank_training.fitting.encoded import encode_log
from coldrank_training.fitting.fit import logits_of
from coldrank_training.metrics import Evaluator
from coldrank_training.ranking_metrics import NAMES, against_popularity, explained, lines_of, main_metrics
from coldrank_training.report import charts
from coldrank_training.report.rows import about_feedback, paper_cells, paper_head, reported_split
from coldrank_training.run import Refit, Run
from coldrank_training.selection.permutation import permutation_importance
from coldrank_training.selection.record import SELECTED, Selection

REPORT = "report.html"
_MOST_ROWS = 200_000
_SPLITS = {"valid": "validation", "test": "test"}
_TEMPLATES = Environment(
    loader=PackageLoader("coldrank_training", "report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters |= {"spelt": format, "named": NAMES.get, "explained": explained}


def render(run: Run, selection: Selection | None = None, refit: Refit | None = None) -> str:
    """`run` is from before the `refit`, since the page scores held-out rows with its model."""
    spec, summary, split = run.snapshot.spec, run.summary, reported_split(run.holdouts)
    x, log = _encoded(run, split)
    by_label = Evaluator.of(log, spec).by_label(logits_of(run.model.probabilities, x))
    metrics = main_metrics(summary.quality["valid"])
    scorers = {
        f"{summary.model}, refitted": refit.quality if refit else {},
        summary.model: summary.quality,
        "earlier run": summary.earlier,
        "best single fit": summary.undistilled,
        "teacher": summary.teacher_quality,
        "item popularity": summary.popularity,
    }
    lines = lines_of(scorers)
    page = _TEMPLATES.get_template(REPORT).render(
        spec=spec,
        summary=summary,
        selection=selection,
        refit=refit,
        against_popularity=against_popularity(summary.quality, summary.popularity),
        about_feedback=about_feedback(spec),
        split=split,
        splits=_SPLITS,
        metrics=metrics,
        figures=[name for name in dict.fromkeys([*metrics, *NAMES]) if any(each.get(name) for *_, each in lines)],
        kept_features=len(run.snapshot.encoder.features),
        sections={name: section for section, name, _ in spec.features.placed()},
        learning_charts=[
            charts.learning_chart(summary.trials, summary.chosen, each)
            for each in (metrics[0], "logloss")
            if summary.trials
        ],
        calibration_charts=[
            charts.calibration_chart(charts.reliability(*each), _SPLITS[split], label)
            for label, each in zip(spec.data.labels or [None], by_label, strict=True)
        ],
        qualities=lines,
        **(_about_the_selection(selection, metrics[0]) if selection else _about_the_features(run)),
    )
    return page.lstrip()


def _about_the_selection(selection: Selection, metric: str) -> dict[str, Any]:
    return {
        "paper_head": paper_head(selection.table[0]),
        "paper_cells": paper_cells,
        "selected_row": [row.name for row in selection.table].index(SELECTED),
        "selected_trial": [each.shape for each in selection.candidates].index(selection.shape),
        "cost_chart": charts.cost_chart(selection, metric) if len(selection.candidates) > 1 else None,
    }


def _about_the_features(run: Run) -> dict[str, Any]:
    x, log = _encoded(run, "valid")
    return {"importance": permutation_importance(run.model, x, Evaluator.of(log, run.snapshot.spec))}


def _encoded(run: Run, split: str) -> tuple[Batch, Events]:
    log = run.holdouts[split]
    log = log.take(np.random.default_rng(0).permutation(len(log))[:_MOST_ROWS])
    return encode_log(run.snapshot, log, torch.device("cpu")), log
