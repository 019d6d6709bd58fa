"""The optional `model` and `train` sections."""

from typing import Annotated, Literal

from pydantic import Field

from coldrank.spec.base import Strict
from coldrank.spec.durations import Duration

Width = Annotated[int, Field(ge=1, le=8192)]


class Model(Strict):
    embedding_size: int = Field(16, ge=1, le=512)
    hidden: tuple[Width, ...] = Field((256, 128, 64), min_length=1, max_length=12)


class Train(Strict):
    epochs: int = Field(20, ge=1, description="The most passes of one fit; early stopping may end it sooner")
    batch_size: int | None = Field(None, ge=2, description="By default it grows with the log")
    learning_rate: float = Field(0.005, gt=0, le=1)
    l2: float | None = Field(None, ge=0, description="Penalty on the embeddings; by default found on validation rows")
    min_count: int = Field(2, ge=1, description="Training rows that a value needs for an embedding of its own")
    min_pair_count: int = Field(20, ge=1, description="The same for a tuple of a `combine`")
    teacher: Literal["ensemble", "din", "none"] = "ensemble"
    teacher_column: str | None = Field(None, description="A log column with your ranker's scores")
    horizon: Duration | None = Field(
        None, description="How far past its newest event a model is trained to score; by default, the validation period"
    )
    seed: int = Field(0, ge=0, lt=2**31)
