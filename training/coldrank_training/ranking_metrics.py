"""Which of a `Quality`'s figures describe a log best, and what they are called."""

from coldrank.bundle.card import Quality

NAMES = {
    "gauc": "GAUC",
    "auc": "AUC",
    "logloss": "logloss",
    "calibration": "calibration",
    "request_auc": "request AUC",
    "recall_at_100": "recall@100",
    "ndcg_at_10": "NDCG@10",
}


def main_metrics(quality: Quality) -> tuple[str, str]:
    """The two fields that say most about a model on these rows, the more important first."""
    if quality.ndcg_at_10 is not None:
        return "ndcg_at_10", "recall_at_100"
    return ("gauc" if quality.request_auc is None else "request_auc"), "auc"


def described(quality: Quality) -> str:
    return ", ".join(f"{NAMES[metric]} {getattr(quality, metric):.4f}" for metric in main_metrics(quality))
