"""`events consume`, against librdkafka's mock cluster on loopback, which is no real broker."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from coldrank.bundle.registry import ModelRegistry
from coldrank.live.opening import open_store
from coldrank.live.set_aside import WAITING, Entry, Message, SetAside
from live_support import RedisServer, event, eventually, free_port, writable
from support import COLDRANK, coldrank

pytestmark = pytest.mark.slow
SECRET = "kafka-secret-5d1b"


class Kafka:
    def __init__(self):
        self.producer = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        [broker] = self.producer.list_topics(timeout=60).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
        self.producer.list_topics("feedback", timeout=60)  # which makes it

    def send(self, *values):
        for value in values:
            self.producer.produce("feedback", value if isinstance(value, bytes) else json.dumps(value), partition=0)
        assert self.producer.flush(60) == 0

    def committed(self):
        with Consumer({"bootstrap.servers": self.address, "group.id": "mine"}) as consumer:
            return max(consumer.committed([TopicPartition("feedback", 0)], 60)[0].offset, 0)


@pytest.fixture
def kafka():
    return Kafka()


@contextlib.contextmanager
def consuming(kafka, bundle, state, log):
    options = ["--kafka", kafka.address, "--topic", "feedback", "--group", "mine", "--state", state]
    with open(log, "w") as output:
        process = subprocess.Popen([*COLDRANK, "events", "consume", *filter(None, [bundle]), *options], stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def scores(client):
    return client.post("/score", json={"user": {"user_id": 1}, "items": [2, 3, 4], "timeout_ms": 1e5}).json()["scores"]


def test_a_server_scores_as_if_it_had_been_sent_the_feedback(kafka, bundle_path, tmp_path):
    events = [event(f"e{at}", at % 3 == 0, user=at % 2, item=2 + at % 3, at=at) for at in range(60)]
    ModelRegistry.create(tmp_path / "models").publish(bundle_path)
    with writable(bundle_path, tmp_path / "posted") as posted:
        before = scores(posted)
        posted.post("/feedback", json={"events": events}).raise_for_status()
        expected = scores(posted)
    assert expected != before
    state, log = tmp_path / "state", tmp_path / "log"
    with writable(tmp_path / "models", state) as client, consuming(kafka, None, state, log) as process:
        kafka.send(*events[:30], b"\xff{", {"events": events[30:]}, events[0])
        eventually(lambda: (scores(client) == expected and kafka.committed() == 33) or process.poll() is not None)
        process.terminate()
        assert (process.wait(120), scores(client), kafka.committed()) == (0, expected, 33)
    last = next(line for line in map(json.loads, log.read_text().splitlines()) if line["message"] == "Stopped")
    assert (last["stored"], last["duplicates"], last["rejected"]) == (60, 1, 1)
    [line] = map(json.loads, coldrank("events", "rejected", "--state", state, "--clear").stdout.splitlines())
    assert (line["offset"], line["message"], "not valid JSON" in line["reason"]) == (30, "\\xff{", True)
    assert coldrank("events", "rejected", "--state", state).stdout == ""


def test_nothing_is_committed_while_redis_is_down(kafka, bundle_path, tmp_path):
    log = tmp_path / "log"
    with RedisServer(tmp_path / "redis") as redis, consuming(kafka, bundle_path, redis.url, log):
        kafka.send(event("first"))
        eventually(lambda: kafka.committed() == 1)
        with redis.killed():
            kafka.send(event("second"), event("bad", age="old"), [])
            eventually(lambda: "Waiting to store feedback" in log.read_text())
            assert kafka.committed() == 1
        eventually(lambda: kafka.committed() == 4)
        assert redis.client.hexists("coldrank:marks", "second")
        assert len(coldrank("events", "rejected", "--state", redis.url).stdout.splitlines()) == 2
    assert RedisServer.PASSWORD not in log.read_text()


def test_kills_lose_and_double_nothing(run_path, bundle_path, tmp_path):
    (tmp_path / "run").symlink_to(run_path)
    (tmp_path / "bundle").symlink_to(bundle_path)
    script = Path(__file__).parents[2] / "load_tests/online/consume.py"
    command = [sys.executable, script, tmp_path, "kills", "--kills", "3", "--events", "1000", "--bad", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    kills, _, events, _, *faults = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (kills, events, set(faults)) == ("3", "3,000", {"0"})


@pytest.mark.parametrize(
    ("topic", "variables", "says"),
    [
        ("feedbak", {}, "did you mean 'feedback'"),
        ("feedback", {"SASL_PASWORD": SECRET}, '"sasl.pasword"'),
        ("feedback", {"SECURITY_PROTOCOL": "SASL_PLAINTEXT", "SASL_MECHANISM": "PLAIN", "DEBUG": "all"}, "SASL"),
    ],
)
def test_a_mistake_ends_the_command_and_shows_no_secret(kafka, bundle_path, tmp_path, topic, variables, says):
    """The mock cluster has no SASL, so it refuses the third."""
    (tmp_path / "file").write_text(f"bootstrap.servers={kafka.address}\nsasl.username=me\nsasl.password={SECRET}\n")
    options = ["--kafka-config", tmp_path / "file", "--topic", topic, "--state", tmp_path / "state"]
    env = {f"COLDRANK_KAFKA_{name}": value for name, value in variables.items()}
    done = coldrank("events", "consume", bundle_path, *options, env=env)
    assert (done.returncode, says in done.stderr.splitlines()[-1]) == (1, True), done.stderr
    assert SECRET not in done.stderr


def test_brokers_that_do_not_answer_end_the_command(bundle_path, tmp_path):
    options = ["--kafka", f"127.0.0.1:{free_port()}", "--topic", "feedback", "--state", tmp_path]
    done = coldrank(
        "events", "consume", bundle_path, *options, env={"COLDRANK_KAFKA_SOCKET_CONNECTION_SETUP_TIMEOUT_MS": "1000"}
    )
    assert (done.returncode, "cannot connect to Kafka" in done.stderr.splitlines()[-1]) == (1, True)


def test_a_waiting_click_outlasts_hours_in_which_no_consumer_ran(kafka, bundle_path, tmp_path):
    state, clicks = str(tmp_path / "state"), [json.dumps({"event_id": name, "click": 1}) for name in ("read", "never")]
    waiting, long_ago = SetAside(store := open_store(state), WAITING), int(time.time()) - 7200
    messages = [Message("clicks", 0, at, long_ago * 10**6, click.encode()) for at, click in enumerate(clicks)]
    waiting.add([Entry(message, "", long_ago, 0, []) for message in messages], 10**6)
    kafka.send(event("read"))
    with consuming(kafka, bundle_path, state, tmp_path / "log"):
        eventually(lambda: kafka.committed() == 1 and not any(waiting.pages()))
    rejected = coldrank("events", "rejected", "--state", state).stdout.splitlines()
    assert [json.loads(line)["message"] for line in rejected] == clicks[1:]
    assert store.seen_events(["read"])["read"].delay is not None
