"""For a process that follows a model's features, and never scores."""

import numpy as np

from coldrank.engines.base import Query, Scored
from coldrank.errors import DeviceError
from coldrank.features.encoder import Tensors


class NoEngine:
    name, device, note, concurrency = "none", "cpu", "", 1
    native_path: str | None = None
    seconds_per_candidate: float | None = None

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """A row for each item, with nothing in it."""
        return {"nothing": np.empty((len(encoded["item_ids"]), 0), np.uint8)}

    def score(self, query: Query) -> Scored:
        raise DeviceError("this process has not loaded the model's network")

    def close(self) -> None:
        pass
