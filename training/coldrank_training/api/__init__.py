"""What `coldrank` offers to Python code from the `train` extra. Importing this needs none of that extra."""

from coldrank_training.api.fitting import FittedRun, fit
from coldrank_training.api.logs import evaluate, score_log

__all__ = ["FittedRun", "evaluate", "fit", "score_log"]
