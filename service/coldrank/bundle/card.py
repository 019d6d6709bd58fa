"""What a bundle says about its model."""

from typing import Literal

from coldrank.spec import Strict
from coldrank.tensors import Signature

Stage = Literal["user", "item", "pair"]
STAGES: tuple[Stage, ...] = ("user", "item", "pair")
Precision = Literal["fp16", "fp32", "int8"]
TOLERANCE: dict[Precision, float] = {"fp32": 1e-4, "fp16": 5e-3, "int8": 0.1}  # of a probability, or a label's span


class LabelQuality(Strict):
    """Of a label after the first. A number's AUC is the chance that a random unit of it outranks a random row."""

    mean: float  # of the label
    auc: float
    gauc: float
    request_auc: float | None = None
    logloss: float | None = None  # of a binary label
    rmse: float | None = None  # of a number
    calibration: float | None = None


class Quality(Strict):
    rows: int
    auc: float
    gauc: float
    logloss: float
    calibration: float  # mean score over label rate
    request_auc: float | None = None  # the mean AUC within a request, where the log has request ids
    recall_at_100: float | None = None  # over the whole catalog, for a log of positives
    ndcg_at_10: float | None = None
    mean: float | None = None  # of the main label, where there are others
    objectives: dict[str, LabelQuality] = {}  # noqa: RUF012
    ranker_recall: float | None = None  # where the log has the ranker's scores for candidates that were not shown
    before_refit: bool = False  # measured with an earlier state of the model, which went on to learn these rows


class Card(Strict):
    model: str
    hidden: tuple[int, ...]
    precision: Precision
    stages: dict[Stage, Signature]
    digits: dict[str, int]  # columns of zero-padded codes, such as zip codes, with their length
    quality: dict[str, Quality] = {}  # noqa: RUF012  # by split, scored through these graphs
    checks: dict[str, float] = {}  # noqa: RUF012
