"""Opening the engine that the options ask for, or the best one for the device and the model."""

import logging

from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import Engine, EngineOptions
from coldrank.engines.native.choice import matching_paths
from coldrank.engines.native.engine import NativeEngine
from coldrank.engines.native.lowering import NoPlan
from coldrank.engines.ort import OrtEngine
from coldrank.errors import DeviceError
from coldrank.native import library

log = logging.getLogger("coldrank")


def open_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    if options.native_path and library.core:
        matching_paths(options.native_path)  # a mistake in it is reported, whichever engine this model gets
    if options.engine == "torch":
        try:
            from coldrank.engines.torch.engine import TorchEngine
        except ModuleNotFoundError as error:
            raise DeviceError(f"--engine torch needs {error.name}: pip install torch") from error
        return TorchEngine(bundle, options)
    if options.engine == "native":
        if options.device == "cuda":
            raise DeviceError("--engine native runs on the CPU; leave it out to use --device cuda")
        options = options.model_copy(update={"device": "cpu"})
    graphs = OrtEngine(bundle, options)
    if options.engine == "onnxruntime" or graphs.device != "cpu":
        return graphs
    if library.core is None:
        reason = f"{library.problem}; {library.REMEDY}"
    else:
        try:
            return NativeEngine(graphs, bundle, options)
        except NoPlan as error:
            reason = f"this {bundle.card.model} model cannot use the native engine: {error}"
    log.warning("Scoring on ONNX Runtime, which is slower than the native engine, because %s", reason)
    graphs.note = "; ".join(filter(None, (graphs.note, reason)))
    return graphs
