"""The interface between `Ranker` and an engine."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import Field

from coldrank.features.encoder import Tensors
from coldrank.features.values import Array
from coldrank.spec import Strict

Device = Literal["auto", "cpu", "cuda"]
EngineName = Literal["auto", "native", "onnxruntime", "torch"]
ENGINE_HELP = "auto is native on a CPU, and onnxruntime on a GPU or for a model that has no plan"
PATH_HELP = "Limit the native engine to an instruction set or a precision, such as avx2 or fp32"


class EngineOptions(Strict):
    device: Device = "auto"
    engine: EngineName = "auto"
    native_path: str | None = Field(None, description=PATH_HELP)
    threads: int | None = Field(None, ge=1, le=1024, description="By default, the cores that the process may use")
    sub_batch: int | None = Field(None, ge=1, description="Most candidates that a thread scores at a time")


@dataclass(slots=True)
class Query:
    """One user against N > 0 candidates, encoded."""

    user: Tensors  # one row each
    rows: Array  # int32 [N]: the candidates' rows in the catalog, or in `items` if that is given
    items: Tensors | None = None  # from `prepare_items`, for items that the catalog does not hold as they are
    pair: Tensors | None = None  # N rows each
    top_k: int | None = None
    bids: Array | None = None  # float64 [N]
    deadline: float | None = None  # on `time.perf_counter`, for an engine that waits on other processes


@dataclass(slots=True)
class Scored:
    """Every candidate's score in order, or with `positions` any subset that holds the best `top_k`."""

    scores: Array  # float32 [N], or with several labels [N, labels]. The best are those of the first
    positions: Array | None = None


class Engine(Protocol):
    name: str
    device: str  # what is really in use: "cpu" or "cuda"
    native_path: str | None  # the native engine's instruction set and precision
    note: str  # why `auto` chose the CPU, or not the native engine
    concurrency: int  # calls of `score` that are worth running at once
    seconds_per_candidate: float | None  # if a call only computes, on the caller's own core, and so can be foreseen

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """What `score` needs of some items, a row each. An engine does here what it can do ahead of any request."""

    def score(self, query: Query) -> Scored:
        """Safe to call from several threads."""

    def close(self) -> None: ...


def described(engine: Engine) -> str:
    path = f", path {engine.native_path}" if engine.native_path else ""
    note = f" ({engine.note})" if engine.note else ""
    return f"engine {engine.name}{path}, device {engine.device}{note}"


def usable_cores() -> int:
    """The cores of this process's affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
