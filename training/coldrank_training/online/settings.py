"""The learner's settings."""

from pydantic import Field

from coldrank.bundle.card import Precision
from coldrank.bundle.registry import KEEP
from coldrank.environment import FromEnvironment


class Settings(FromEnvironment):
    """Each is a flag of `coldrank learn` and a `COLDRANK_*` variable."""

    label_window: float = Field(10, ge=0, description="Seconds that an impression waits for its click")
    every: float = Field(5, ge=0, description="Fewest seconds from the start of one round to the next")
    min_events: int = Field(200, ge=8, description="New events that start a round")
    max_events: int = Field(100_000, ge=8, description="Most new events in a round")
    learning_rate: float = Field(0.0003, gt=0, le=1, description="Adam's step; the embeddings' steps scale with it")
    precision: Precision = Field("fp16", description="Of the published versions")
    full_every: int | None = Field(
        None, ge=0, description="Events between full versions; by default, a quarter of the number of users and items"
    )
    keep: int = Field(KEEP, ge=2, description="Versions to keep, besides those in use and the bases of deltas")
    keep_hours: float = Field(48, ge=0, description="Learned events, and so their ids, are stored for this long")
