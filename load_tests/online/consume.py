"""`coldrank events consume` against librdkafka's mock cluster, which is no real broker: its rate, and SIGKILLs.

Either fails if an event is lost or stored twice.
"""

import itertools
import os
import tempfile
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import common
import numpy as np
import orjson
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition

from coldrank.bench.server import COLDRANK
from coldrank.live.event_log import events_between
from coldrank.live.opening import open_store
from coldrank.live.set_aside import REJECTED, WAITING, SetAside

TOPICS = ["a", "b", "c", "d"]  # the mock cluster gives each four partitions, and keeps only 5 MB of a partition
LATEST_CLICK = 200_000  # impressions after its own
# A successor has to wait until the group gives up on the killed member.
QUICK_REBALANCE = {"COLDRANK_KAFKA_SESSION_TIMEOUT_MS": "3000", "COLDRANK_KAFKA_HEARTBEAT_INTERVAL_MS": "500"}

parser = common.parser(__doc__)
parser.add_argument("what", choices=["rate", "kills"])
parser.add_argument("--events", type=int, help="Of the backlog (default: 600,000), or before each kill (4,000)")
parser.add_argument("--kills", type=int, default=50)
parser.add_argument("--bad", type=float, default=0.001, help="The share of messages that are bad")
parser.add_argument("--ids", choices=["random", "counted"], default="random", help="Random ones are UUIDs")
parser.add_argument("--state", help="An empty Redis, in place of SQLite")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
random = np.random.default_rng(options.seed)


class Feed:
    """Simulated impressions, a message each. Every tenth click follows as a message of its own, on any partition."""

    def __init__(self) -> None:
        self._producer = Producer({"test.mock.num.brokers": 1, "compression.type": "zstd", "log_level": 3})
        [broker] = self._producer.list_topics(timeout=30).brokers.values()
        self.address, self._topics = f"{broker.host}:{broker.port}", itertools.cycle(TOPICS)
        self.clicked: dict[str, bool] = {}
        self.messages = self.bad = 0

    def send(self, count: int) -> None:
        due: list[tuple[float, bytes]] = []  # each message, by its place among the impressions
        for at, (late, delay, bad) in enumerate(random.random((count, 3)).tolist()):
            [event] = common.traffic(random, 1)
            if options.ids == "random":
                event["event_id"] = str(uuid.uuid4())
            self.clicked[event["event_id"]] = bool(event["click"])
            if event["click"] and late < 0.1:
                due.append((at + delay * LATEST_CLICK, orjson.dumps({"event_id": event["event_id"], "click": 1})))
                event["click"] = 0
            due.append((at, orjson.dumps(event)))
            if bad < options.bad:
                due.append((at, orjson.dumps(event | {"click": "perhaps"})))
                self.bad += 1
        for number, (_, value) in enumerate(sorted(due), 1):
            self._producer.produce(next(self._topics), value)
            if (number % 20_000 == 0 or number == len(due)) and self._producer.flush(120):
                raise SystemExit("the mock cluster did not take the messages")
        self.messages += len(due)

    def committed(self) -> int:
        with Consumer({"bootstrap.servers": self.address, "group.id": "benchmark"}) as consumer:
            offsets = consumer.committed([TopicPartition(topic, at) for topic in TOPICS for at in range(4)], 60)
        return sum(max(each.offset, 0) for each in offsets)


@contextmanager
def consumer(*flags: str):
    """The process, from the moment at which it has its partitions."""
    topics = [word for topic in TOPICS for word in ("--topic", topic)]
    command = [*COLDRANK, "events", "consume", bundle, "--kafka", feed.address, "--group", "benchmark", *topics, *flags]
    env = os.environ | {"COLDRANK_STATE": str(state)} | (QUICK_REBALANCE if options.what == "kills" else {})
    with tempfile.NamedTemporaryFile() as log, psutil.Popen(command, stderr=log, env=env) as process:
        process.log = Path(log.name).read_text
        try:
            wait_for(lambda: "Reading" in process.log(), process, 0.01)
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def wait_for(check, process, pause: float) -> None:
    deadline = time.monotonic() + 600
    while not check():
        if (process.poll() is not None and not check()) or time.monotonic() > deadline:
            raise SystemExit(f"the consumer ended or hangs: {process.log()}")
        time.sleep(pause)


def audit() -> dict[str, int]:
    """From the event log itself. A held impression is there twice by design, and only its later copy counts."""
    rows, clicked = Counter(), set()
    for events in events_between(store, 0, store.head()):
        rows.update(zip(events["id"].tolist(), events["view"].tolist(), events["held"].tolist(), strict=True))
        clicked.update(events["id"][events["label"]].tolist())
    shown = {name for name, view, _ in rows if view}
    aside = {
        entry.message for name in (REJECTED, WAITING) for _, page in SetAside(store, name).pages() for entry in page
    }
    return {
        "Lost": sum(name not in shown or click != (name in clicked) for name, click in feed.clicked.items()),
        "Doubled": sum(count - 1 for count in rows.values()),
        "Bad messages not set aside": abs(feed.bad - len(aside)),
        "Not committed": feed.messages - feed.committed(),
    }


def rate() -> dict[str, object]:
    feed.send(options.events or 600_000)
    with consumer("--until-end") as process:
        started, before = time.perf_counter(), sum(process.cpu_times()[:2])
        memory = cpu = 0

        def has_stopped() -> bool:
            nonlocal memory, cpu
            memory, cpu = max(memory, process.memory_info().rss), sum(process.cpu_times()[:2]) - before
            return "Stopped" in process.log()

        wait_for(has_stopped, process, 0.02)
        seconds, events = time.perf_counter() - started, len(feed.clicked)
        process.wait(60)
    return {
        "State": "Redis" if options.state else "SQLite",
        "Ids": options.ids,
        "Events a second": f"{events / seconds:,.0f}",
        "Per second of the consumer's CPU": f"{events / cpu:,.0f}",
        "MiB": memory >> 20,
    }


def kills() -> dict[str, object]:
    """Half come as soon as a write shows, so before its commit as a rule. The others come at any moment of the work."""
    uncommitted = 0
    for number in range(options.kills):
        feed.send(options.events or 4000)
        head, committed = store.head(), feed.committed()
        with consumer() as process:
            if number % 2:
                time.sleep(random.uniform(0, 0.6))
            else:
                wait_for(lambda head=head: store.head() > head, process, 0.001)
        uncommitted += store.head() > head and feed.committed() == committed
    with consumer("--until-end") as process:
        if process.wait(600):
            raise SystemExit(f"the last consumer failed: {process.log()}")
    return {"Kills": options.kills, "Between a write and its commit": uncommitted}


_, bundle = common.built(options.folder)
with common.scratch() as (_, folder):
    feed, store = Feed(), open_store(state := options.state or folder)
    cells, faults = rate() if options.what == "rate" else kills(), audit()
common.print_row(cells | {"Events": f"{len(feed.clicked):,}", "Messages": f"{feed.messages:,}"} | faults)
raise SystemExit(int(any(faults.values())))
