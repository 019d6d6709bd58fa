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
MEANINGS = {  # each completes a sentence that begins with its name
    "gauc": "is the chance that a user's positive row scores above a negative one of theirs; 0.5 is guessing.",
    "auc": "is the chance that a positive row scores above a negative one, whoever's they are; 0.5 is guessing.",
    "logloss": "is the error of the scores as probabilities; lower is better.",
    "rmse": "is the error of a predicted amount, in its own unit; lower is better.",
    "calibration": "is the mean score over the mean label; 1 is right.",
    "request_auc": "is the chance that a positive scores above a negative of the same request; 0.5 is guessing.",
    "recall_at_100": "is the share of the items that a user took which are in their top 100 of the catalog.",
    "ndcg_at_10": "is 1 if a user's top 10 of the catalog starts with what they took, and 0 if it has none of that.",
    "ranker_recall": "is the share of your ranker's best candidates that are in the model's top tenth.",
}


def main_metrics(quality: Quality) -> tuple[str, str]:
    """The two fields that say most about a model on these rows, the more important first."""
    if quality.ndcg_at_10 is not None:
        return "ndcg_at_10", "recall_at_100"
    return ("gauc" if quality.request_auc is None else "request_auc"), "auc"


def headline(quality: Quality, like: Quality | None = None) -> dict[str, Any]:
    """The main metrics and one for each further label, by their titles. `like` may choose them, for a table."""
    like = like or quality
    metrics = [*main_metrics(like), *(["ranker_recall"] if like.ranker_recall is not None else [])]
    figures = {NAMES[metric]: getattr(quality, metric) for metric in metrics}
    for label, each in like.objectives.items():
        metric = "gauc" if each.request_auc is None else "request_auc"
        figures[f"{label} {NAMES[metric]}"] = getattr(quality.objectives.get(label), metric, None)
    return figures


def described(quality: Quality) -> str:
    return ", ".join(f"{title} {figure:.4f}" for title, figure in headline(quality).items())


def explained(metric: str) -> str:
    return f"{NAMES[metric]} {MEANINGS[metric]}"


def against_popularity(model: Mapping[str, Quality], popularity: Mapping[str, Quality]) -> str:
    """Whether the model was worth training, by the main metric on the validation rows. Empty without a baseline."""
    metric = main_metrics(model["valid"])[0]
    if (baseline := getattr(popularity.get("valid"), metric, None)) is None:
        return ""
    own = getattr(model["valid"], metric)
    figures = f"ranking items by popularity: validation {NAMES[metric]} {own:.4f} against {baseline:.4f}."
    if own > baseline:
        return f"The model scores better than {figures}"
    return f"The model scores no better than {figures} It may need a longer log, or more columns as features."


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
