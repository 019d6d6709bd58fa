"""The process behind `coldrank events consume`: read a batch, store it, and only then commit its offsets."""

import gc
import logging
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from coldrank import garbage
from coldrank.bundle.private import private_bundle
from coldrank.bundle.shard import WITHOUT_TERMS
from coldrank.engines.absent import NoEngine
from coldrank.errors import BacklogError, ColdrankError, StateError
from coldrank.kafka.intake import Intake
from coldrank.kafka.properties import read_properties
from coldrank.kafka.settings import ConsumerSettings
from coldrank.kafka.source import KafkaSource
from coldrank.live.opening import open_store
from coldrank.live.served_models import served_location
from coldrank.live.set_aside import REJECTED, WAITING
from coldrank.ranker import Ranker
from coldrank.serving import Serving

log = logging.getLogger("coldrank")
_RETRY_SECONDS, _REPORT_SECONDS = 1.0, 10.0
# A chore rests for at least this many times its own length. Even a few clicks cost a write of their own.
_REST, _RETRY_REST = 10, 25
_OBJECTS_PER_COLLECTION = 200_000  # more than a batch makes; at Python's default, collecting takes a tenth of the time
_OUTCOMES = ("stored", "upgraded", "duplicates", WAITING, REJECTED)


def consume(
    bundle: Path | None, state: str, topics: Sequence[str], settings: ConsumerSettings, until_end: bool
) -> None:
    """Until SIGTERM or SIGINT. With `until_end`, until it has reached the end of all its partitions."""
    properties, store = read_properties(settings), open_store(state)
    # Two states that shared a group would each get only a part of the events.
    group = properties.setdefault("group.id", f"coldrank-{store.id}")
    serving = Serving(bundle or served_location(store), _without_network, store)
    with closing(KafkaSource(properties, topics)) as source:
        log.info("Consuming in group %s, with the spec of model %s", group, serving.version.ranker.version)
        garbage.settle()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        consumer = _Consumer(source, serving, Intake(store, serving.latest, settings, serving.others))
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: consumer.stop())
        consumer.run(until_end)


def _without_network(path: Path) -> Ranker:
    return Ranker(private_bundle(path, shard=WITHOUT_TERMS), engine=lambda _: NoEngine())


class _Consumer:
    def __init__(self, source: KafkaSource, serving: Serving, intake: Intake) -> None:
        self._source, self._serving, self._intake = source, serving, intake
        self._is_stopping, self._reported = False, intake.counts.copy()
        self._models_problem = ""

    def stop(self) -> None:
        """The batch in hand is finished first."""
        self._is_stopping = True

    def run(self, until_end: bool) -> None:
        follow_models = _Chore(self._follow_models, self._serving.poll_seconds)
        retry_waiting = _Chore(lambda: self._retry_waiting(self._source.read_to), _RETRY_SECONDS, _RETRY_REST)
        report = _Chore(self._report, _REPORT_SECONDS)
        while not self._is_stopping and not (until_end and self._source.is_at_end):
            messages = self._source.read()
            follow_models()
            if messages and self._persist(partial(self._intake.take, messages)):
                self._source.commit(messages)
            retry_waiting()
            report()
        if not self._is_stopping:
            self._retry_waiting(time.time())
        self._report(is_last=True)

    def _retry_waiting(self, read_to: float) -> None:
        self._persist(partial(self._intake.retry_waiting, read_to))

    def _persist(self, action: Callable[[], None]) -> bool:
        """Try until the state takes it. False if the process was told to stop first."""
        problem = None
        while True:
            try:
                action()
            except (StateError, BacklogError) as error:
                if type(error) is not problem:
                    log.error("Waiting to store feedback: %s", error)
                problem = type(error)
                if self._is_stopping:
                    return False
                time.sleep(_RETRY_SECONDS)
            else:
                if problem:
                    log.info("The state takes feedback again")
                return True

    def _follow_models(self) -> None:
        """Whatever is wrong with the folder, the present version goes on."""
        problem = ""
        try:
            self._serving.follow_models()
        except (ColdrankError, OSError) as error:
            if (problem := str(error)) != self._models_problem:
                log.error("%s", problem)
        self._models_problem = problem

    def _report(self, is_last: bool = False) -> None:
        """Totals since the start. A reason may quote a value, so the log says only where a rejected message is."""
        counts, message = self._intake.counts, self._intake.last_rejected
        if message and (rejected := counts[REJECTED] - self._reported[REJECTED]):
            place = f"{message.topic}[{message.partition}] at offset {message.offset}"
            log.warning("Rejected %d messages, the last from %s. `coldrank events rejected` says why", rejected, place)
        if is_last or counts != self._reported:
            totals = {outcome: counts[outcome] for outcome in _OUTCOMES}
            log.info("Stopped" if is_last else "Consumed", extra={"fields": totals})
        self._reported = counts.copy()


class _Chore:
    """Calling it does the work, if that is due."""

    def __init__(self, work: Callable[[], object], seconds: float, rest: float = _REST) -> None:
        self._work, self._seconds, self._rest, self._due = work, seconds, rest, 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._due:
            started = time.thread_time()
            self._work()
            self._due = time.monotonic() + max(self._seconds, self._rest * (time.thread_time() - started))
