"""A server's settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from coldrank.engines.base import ENGINE_HELP, PATH_HELP, Device, EngineName
from coldrank.environment import FromEnvironment
from coldrank.live.writer import MAX_UNLEARNED
from coldrank.request import MAX_CANDIDATES

SECRETS = ("token", "score_token")


Token = Annotated[SecretStr, AfterValidator(lambda token: SecretStr(token.get_secret_value().strip()))]


class Settings(FromEnvironment):
    """Each is a `COLDRANK_*` variable, and a flag of `coldrank serve` unless it is secret: anyone can see a flag."""

    bundle: Path
    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on")
    workers: int = Field(1, ge=1, le=256, description="Processes; they share the catalog's memory")
    device: Device = Field("auto", description="cuda fails unless CUDA is really in use")
    engine: EngineName = Field("auto", description=ENGINE_HELP)
    native_path: str | None = Field(None, description=PATH_HELP)
    threads: int | None = Field(
        None, ge=1, le=1024, description="Scoring threads per worker (default: cores / workers, or 4 on a GPU)"
    )
    sub_batch: int | None = Field(
        None, ge=1, description="Most candidates that a thread scores at a time (default: by engine)"
    )
    max_candidates: int = Field(MAX_CANDIDATES, ge=1, description="Most candidates in a request")
    max_body_mb: float = Field(
        32, gt=0, description="Largest request body, in MiB; the memory for requests grows with it"
    )
    max_queue: int = Field(1024, ge=0, description="Most requests waiting to be scored, per worker")
    timeout_ms: float = Field(1000, gt=0, description="A request's deadline, unless it gives its own")
    client_timeout_s: float = Field(10, gt=0, description="For a client to send headers, send a body or read a reply")
    drain_s: int = Field(1, ge=0, description="How long new requests are still answered after SIGTERM")
    state: str | None = Field(
        None,
        repr=False,
        description="Folder or redis:// URL for live items, users and feedback; writes need COLDRANK_TOKEN",
    )
    max_unlearned: int = Field(MAX_UNLEARNED, ge=1, description="Most stored events that the served model lacks")
    access_log: bool = Field(False, description="Log every request, and not only those that fail")
    token: Token = SecretStr("")
    score_token: Token = SecretStr("")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)
