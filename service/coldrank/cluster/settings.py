"""The Ray application's settings."""

from pathlib import Path
from typing import Self

from pydantic import Field

from coldrank.bundle.shard import Shard
from coldrank.http.settings import Settings
from coldrank.s3 import is_s3


class ClusterSettings(Settings):
    """A server's settings, of which `device`, `engine`, `native_path`, `threads` and `sub_batch` are the scorers'."""

    workers: int = Field(1, ge=1, le=256, description="Fronts: the replicas that take requests, split and merge")
    threads: int = Field(1, ge=1, le=1024, description="Scoring threads per scorer, and the CPUs that it reserves")
    shards: int = Field(1, ge=1, le=256, description="Shares of the catalog; a scorer holds the item terms of one")
    replicas: int | None = Field(
        None, ge=1, le=1024, description="Scorers of each shard (default: 2, or 1 with shards)"
    )
    min_part: int = Field(1000, ge=1, description="Fewest candidates that are worth a part of their own")
    gpus: float | None = Field(None, ge=0, le=1, description="GPU share per scorer (default: 1 with --device cuda)")

    @property
    def scorers(self) -> int:
        """Of all the shards together."""
        return self.shards * (self.replicas or (2 if self.shards == 1 else 1))

    def each_shard(self) -> list[Shard]:
        return [Shard(number, self.shards) for number in range(self.shards)]

    def gpu_share(self) -> float:
        return float(self.device == "cuda") if self.gpus is None else self.gpus

    def anchored(self) -> Self:
        """With paths that mean the same in another working folder."""
        state = self.state if not self.state or "://" in self.state else str(Path(self.state).absolute())
        bundle = self.bundle if is_s3(self.bundle) else self.bundle.absolute()
        return self.model_copy(update={"bundle": bundle, "state": state})
