"""Which of a `Quality`'s figures describe a log best, and what they are called."""

from collections.abc import Mapping
from typing import Any

from coldrank.bundle.card import Quality

NAMES = {
    "gauc": "GAUC",
    "auc": "AUC",
    "logloss": "logloss",
    "rmse": "RMSE",
    "calibration": "calibration",
    "request_auc": "request AUC",
    "recall_at_100": "recall@100",
    "ndcg_at_10": "NDCG@10",
    "ranker_recall": "ranker's recall",
}


def main_metrics(quality: Quality) -> tuple[str, str]:
    """The two fields that say most about a model on these rows, the more important first."""
    if quality.ndcg_at_10 is not None:
        return "ndcg_at_10", "recall_at_100"
    return ("gauc" if quality.request_auc is None else "request_auc"), "auc"


def described(quality: Quality) -> str:
    metrics = [*main_metrics(quality), *(["ranker_recall"] if quality.ranker_recall is not None else [])]
    figures = [f"{NAMES[metric]} {getattr(quality, metric):.4f}" for metric in metrics]
    for label, each in quality.objectives.items():
        metric = "gauc" if each.request_auc is None else "request_auc"
        figures.append(f"{label} {NAMES[metric]} {getattr(each, metric):.4f}")
    return ", ".join(figures)


def lines_of(scorers: Mapping[str, Mapping[str, Quality]]) -> list[tuple[str, str, dict[str, Any]]]:
    """For a table: a name, a split and its figures. Each further label has a line below its scorer's."""
    lines = []
    for split in dict.fromkeys(split for splits in scorers.values() for split in splits):
        for name, qualities in scorers.items():
            if quality := qualities.get(split):
                lines.append((name + ", before the refit" * quality.before_refit, split, quality.model_dump()))
                for label, each in quality.objectives.items():
                    lines.append((f"{name}: {label}", split, each.model_dump() | {"rows": quality.rows}))
    return lines
