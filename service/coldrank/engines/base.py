"""The interface between `Ranker` and an engine."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from coldrank.bundle.bundle import Bundle
from coldrank.errors import DeviceError
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array
from coldrank.spec import Strict

Device = Literal["auto", "cpu", "cuda"]
EngineName = Literal["onnxruntime", "torch"]


class EngineOptions(Strict):
    device: Device = "auto"
    engine: EngineName = "onnxruntime"
    threads: int | None = Field(None, ge=1, le=1024, description="By default, the cores that the process may use")
    sub_batch: int | None = Field(None, ge=1, description="Most candidates per graph call; by default, by device")


@dataclass(slots=True)
class Query:
    """One user against N > 0 candidates, encoded."""

    user: Tensors  # one row each
    rows: Array  # int32 [N]: the candidates' rows in the catalog, or in `items` if that is given
    items: Tensors | None = None  # items that the catalog does not hold as they are
    pair: Tensors | None = None  # N rows each
    top_k: int | None = None
    bids: Array | None = None  # float64 [N]


@dataclass(slots=True)
class Scored:
    """Every candidate's score in order, or with `positions` any subset that holds the best `top_k`."""

    scores: Array  # float32
    positions: Array | None = None


class Engine(Protocol):
    device: str  # what is really in use: "cpu" or "cuda"
    note: str  # why `auto` chose the CPU, if it did
    concurrency: int  # calls of `score` that are worth running at once

    def score(self, query: Query) -> Scored:
        """Safe to call from several threads."""

    def close(self) -> None: ...


def usable_cores() -> int:
    """The cores of this process's affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def open_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    if options.engine == "torch":
        try:
            from coldrank.engines.torch.engine import TorchEngine
        except ModuleNotFoundError as error:
            raise DeviceError(f"--engine torch needs {error.name}: pip install torch") from error
        return TorchEngine(bundle, options)
    from coldrank.engines.ort import OrtEngine

    return OrtEngine(bundle, options)
