"""The settings of `coldrank events consume`."""

from pathlib import Path

from pydantic import Field

from coldrank.environment import FromEnvironment
from coldrank.live.writer import MAX_UNLEARNED


class ConsumerSettings(FromEnvironment):
    kafka: str | None = Field(None, repr=False, description="The brokers to start from: HOST:PORT, with commas between")
    kafka_config: Path | None = Field(None, description="A file of librdkafka's properties, such as for SASL and TLS")
    group: str | None = Field(None, description="The consumer group (default: one that is named after the state)")
    wait_minutes: float = Field(60, ge=0, description="How long a click waits for an impression that has yet to come")
    max_set_aside_mb: float = Field(256, gt=0, description="Room for rejected messages, and again for waiting clicks")
    max_unlearned: int = Field(MAX_UNLEARNED, ge=1, description="As for `serve`; give both the same")
