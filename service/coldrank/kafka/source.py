"""Reading topics as a member of a consumer group."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from coldrank.errors import ColdrankError, SpecError, shown, suggest
from coldrank.kafka.properties import BROKERS, without_secrets
from coldrank.live.set_aside import Message

log = logging.getLogger("coldrank")
_BATCH, _BATCH_SECONDS = 10_000, 0.1  # a batch ends at so many messages, or after so long
_CONNECT_SECONDS = 30
_DEFAULTS = {
    "client.id": "coldrank",
    "auto.offset.reset": "earliest",
    "fetch.queue.backoff.ms": "20",  # at the default of a second, a full queue runs dry before it is filled again
}
_FIXED = {"enable.auto.commit": "false", "enable.partition.eof": "true"}
_REFUSALS = (KafkaError._AUTHENTICATION, KafkaError._SSL)


class FeedError(ColdrankError):
    """Feedback cannot be read from Kafka."""


class KafkaSource:
    """An offset is committed only by `commit`, so whatever was read after the last one is read again by a successor."""

    def __init__(self, properties: dict[str, str], topics: Sequence[str]) -> None:
        """Raises `FeedError` unless the brokers answer, and have the topics."""
        self._properties = properties
        self._error: KafkaError | None = None  # the last that says why a connection failed
        self._has_joined, self._at_end = False, set[tuple[str | None, int | None]]()
        self.read_to = 0.0  # the last moment at which no message was left to read, in seconds since 1970
        library_log = logging.Logger("librdkafka")
        library_log.addHandler(_Relay(properties))
        callbacks = {"logger": library_log, "error_cb": self._note}
        try:
            self._consumer = Consumer(_DEFAULTS | properties | _FIXED | callbacks)
        except KafkaException as error:
            raise SpecError(f"Kafka's settings: {self._said(error.args[0])}") from None
        try:
            self._check(topics)
        except BaseException:
            self._consumer.close()
            raise
        self._consumer.subscribe(list(topics), on_assign=self._assigned, on_revoke=self._revoked)

    def _said(self, error: KafkaError) -> str:
        return without_secrets(error.str(), self._properties)

    def _note(self, error: KafkaError) -> None:
        """librdkafka logs these itself, and goes on trying."""
        if error.fatal():
            raise FeedError(f"Kafka: {self._said(error)}")
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._error = error

    def _check(self, topics: Sequence[str]) -> None:
        seconds = int(self._properties.get("socket.connection.setup.timeout.ms", 1000 * _CONNECT_SECONDS)) / 1000
        deadline, brokers = time.monotonic() + seconds, self._properties[BROKERS]
        while True:
            try:
                known = self._consumer.list_topics(timeout=min(seconds, 5)).topics
                break
            except KafkaException as error:
                self._consumer.poll(0.1)  # which runs the callbacks
                cause = self._error or error.args[0]
                if cause.code() in _REFUSALS or time.monotonic() > deadline:
                    raise FeedError(f"cannot connect to Kafka at {brokers}: {self._said(cause)}") from None
        for topic in topics:
            if topic not in known:
                problem = f"has no topic {shown(topic)} that this user may read{suggest(topic, known)}"
                raise FeedError(f"Kafka at {brokers} {problem}")

    def _assigned(self, _: Any, partitions: list[TopicPartition]) -> None:
        self._has_joined = True
        log.info("Reading %s", ", ".join(f"{each.topic}[{each.partition}]" for each in partitions) or "no partition")

    def _revoked(self, _: Any, partitions: list[TopicPartition]) -> None:
        self._has_joined = False
        self._at_end -= {(each.topic, each.partition) for each in partitions}

    @property
    def is_at_end(self) -> bool:
        """Whether it has been at the end of each of its partitions."""
        return self._has_joined and all((p.topic, p.partition) in self._at_end for p in self._consumer.assignment())

    def read(self) -> list[Message]:
        """The next batch, which may be empty. A message's time is its timestamp, but never later than now."""
        started = time.time()
        batch: list[Any] = self._consumer.consume(_BATCH, _BATCH_SECONDS)
        messages, now = [], time.time_ns() // 1000
        for each in batch:
            if (error := each.error()) is None:
                sent = 1000 * each.timestamp()[1]
                sent = sent if 0 < sent < now else now
                messages.append(Message(each.topic(), each.partition(), each.offset(), sent, each.value()))
            elif error.code() == KafkaError._PARTITION_EOF:
                self._at_end.add((each.topic(), each.partition()))
            elif error.fatal() or error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise FeedError(f"Kafka, group {self._properties['group.id']}: {self._said(error)}")
            else:
                log.error("Kafka: %s", self._said(error))
        if len(batch) < _BATCH and self._at_end and self.is_at_end:
            self.read_to = started
        return messages

    def commit(self, messages: Sequence[Message]) -> None:
        """A failure loses nothing: the messages come again, and their events are known by then."""
        last = {message[:2]: message.offset for message in messages}
        if offsets := [TopicPartition(topic, partition, offset + 1) for (topic, partition), offset in last.items()]:
            try:
                self._consumer.commit(offsets=offsets, asynchronous=False)
            except KafkaException as error:
                log.warning("The offsets of a stored batch were not committed: %s", self._said(error.args[0]))

    def close(self) -> None:
        self._consumer.close()


class _Relay(logging.Handler):
    """Passes librdkafka's lines on to our own log."""

    def __init__(self, properties: dict[str, str]) -> None:
        super().__init__()
        self._properties = properties

    def emit(self, record: logging.LogRecord) -> None:
        log.log(max(record.levelno, logging.INFO), "Kafka: %s", without_secrets(record.getMessage(), self._properties))
