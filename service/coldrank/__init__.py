"""Pre-ranking after COLD. `Ranker` scores in-process, and needs no torch. The functions need the `train` extra."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this when it is imported; its Python switch comes too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from coldrank.ranker import Ranker, Ranking
    from coldrank_training.api import evaluate, fit, score_log

__all__ = ["Ranker", "Ranking", "evaluate", "fit", "score_log"]


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that a server never loads the training package."""
    if name in __all__:
        return getattr(
            import_module("coldrank.ranker" if name in ("Ranker", "Ranking") else "coldrank_training.api"), name
        )
    raise AttributeError(f"module 'coldrank' has no attribute {name!r}")
