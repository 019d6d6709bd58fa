"""Pre-ranking after COLD. `Ranker` scores in-process; this package needs no torch."""

import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this when it is imported; its Python switch comes too late for the first event.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from coldrank.ranker import Ranker, Ranking

__all__ = ["Ranker", "Ranking"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from coldrank import ranker

        return getattr(ranker, name)
    raise AttributeError(f"module 'coldrank' has no attribute {name!r}")
