"""A server's settings."""

from pathlib import Path

from pydantic import Field

from coldrank.engines.base import Device, EngineName
from coldrank.request import MAX_CANDIDATES
from coldrank.spec import Strict


class Settings(Strict):
    """Each is a flag of `coldrank serve` and a `COLDRANK_*` variable."""

    bundle: Path
    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on")
    workers: int = Field(1, ge=1, le=256, description="Processes; they share the catalog's memory")
    device: Device = Field("auto", description="cuda fails unless CUDA is really in use")
    engine: EngineName = Field("onnxruntime", description="What runs the graphs")
    threads: int | None = Field(
        None, ge=1, le=1024, description="Scoring threads per worker (default: cores / workers)"
    )
    sub_batch: int | None = Field(None, ge=1, description="Most candidates per graph call (default: by device)")
    max_candidates: int = Field(MAX_CANDIDATES, ge=1, description="Most candidates in a request")
    max_body_mb: float = Field(32, gt=0, description="Largest request body, in MiB")
    max_queue: int = Field(1024, ge=0, description="Most requests waiting to be scored, per worker")
    timeout_ms: float = Field(1000, gt=0, description="A request's deadline, unless it gives its own")
