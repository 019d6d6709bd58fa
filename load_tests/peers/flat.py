"""The reference model without coldrank: dictionaries for the features, and one flat graph for the network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
Row = dict[str, Any]


class FlatModel:
    """What `flat_export.py` wrote. Each feature's embeddings are a block of one table, and start at its `offset`."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.layout = json.loads((folder / "layout.json").read_text())
        self._places = {
            name: {value: at for at, value in enumerate(feature["values"])}
            for entity in ("user", "item")
            for name, feature in self.layout[entity].items()
            if "values" in feature
        }
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning would count as its CPU
        self._session = onnxruntime.InferenceSession(folder / "flat.onnx", options, ["CPUExecutionProvider"])

    def encode(self, user: Row, items: list[Row]) -> Tensors:
        """A column at a time. The workload has no unknown or missing values, so no time goes on them."""
        tensors, places = {}, {}
        for entity, rows in (("user", [user]), ("item", items)):
            ranks = []
            for name, feature in self.layout[entity].items():
                if "values" in feature:
                    known = self._places[name]
                    places[name] = np.array([known[row[name]] for row in rows], np.int32)
                else:
                    edges = feature["edges"]
                    place = np.interp([row[name] for row in rows], edges, np.arange(len(edges)))
                    places[name] = place.astype(np.int32)
                    ranks.append(place * (3 / (len(edges) - 1)) - 1.5)
            ids = [places[name] + feature["offset"] for name, feature in self.layout[entity].items()]
            tensors |= {f"{entity}_ids": np.stack(ids, 1), f"{entity}_ranks": np.stack(ranks, 1, dtype=np.float32)}
        crosses = [
            cross["offset"] + places[cross["user"]] * len(self._places[cross["item"]]) + places[cross["item"]]
            for cross in self.layout["crosses"]
        ]
        return tensors | {"cross_ids": np.stack(crosses, 1)}

    def scores(self, tensors: Tensors) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, tensors)[0])

    def best(self, tensors: Tensors, top_k: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The positions of the best candidates, and their scores."""
        scores = self.scores(tensors)
        order = np.argsort(-scores)[:top_k]
        return order, scores[order]
