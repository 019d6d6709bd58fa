"""Peer (b): the flat graph behind MLServer. Its client has already turned the features into tensors."""

import asyncio
import gc
import os
from pathlib import Path
from typing import Any

from flat import FlatModel
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Flat(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self._model = FlatModel(Path(os.environ["FLAT_MODEL"]), int(os.environ["FLAT_THREADS"]))
        gc.freeze()
        return True

    async def predict(self, payload: Any) -> Any:
        tensors = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        order, scores = await asyncio.to_thread(self._model.best, tensors, int(tensors.pop("top_k")[0]))
        outputs = [NumpyCodec.encode_output("positions", order), NumpyCodec.encode_output("scores", scores)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
