"""What becomes of a feed's messages, apart from how they are fetched."""

import json
import os
import time

import pytest

from coldrank.errors import SpecError
from coldrank.kafka.intake import Intake
from coldrank.kafka.properties import read_properties, without_secrets
from coldrank.kafka.settings import ConsumerSettings
from coldrank.live.erasure import erase, is_pending
from coldrank.live.event_log import events_between
from coldrank.live.set_aside import REJECTED, WAITING, Entry, Message, SetAside
from feed_support import objectives_model
from live_support import LATER, Live, event, eventually

SENT = (LATER + 77) * 10**6


@pytest.fixture
def live(bundle_path, tmp_path):
    return Live(bundle_path, tmp_path / "state")


def intake_of(live, **settings):
    return Intake(live.store, live.version.latest, ConsumerSettings(**settings))


def messages(*values):
    raw = [each if each is None or isinstance(each, bytes) else json.dumps(each).encode() for each in values]
    return [Message("feedback", 0, offset, SENT, value) for offset, value in enumerate(raw)]


def stored(live, *facts):
    parts = events_between(live.store, 0, live.store.head())
    return sorted(row for part in parts for row in zip(*(part[fact].tolist() for fact in facts), strict=True))


def entries(live, name=REJECTED):
    return [entry for _, page in SetAside(live.store, name).pages() for entry in page]


BAD = [
    (b"{", "not valid JSON"),
    (None, "not valid JSON"),
    ([event("x")], "expected an event"),
    ({"events": [7]}, "events.0"),
    (event("x", click="perhaps"), "events[0].click"),
    (event("x", prize=3), "did you mean 'price'"),
    (event(None), "events[0].event_id"),
    (event("x", time=5), "check its unit"),
    (event("x", item=""), "an id is required"),
    ({"events": [event("x"), event("y", age="old")]}, "events[1].age"),
    ({"events": [{}] * 10_001}, "past the limit"),
]


def test_each_bad_message_is_kept_with_its_own_reason_and_the_others_are_stored(live):
    sent = messages(*(each for at, (bad, _) in enumerate(BAD) for each in (event(f"good {at:02}"), bad)))
    intake_of(live).take(sent)
    assert stored(live, "id") == [(f"good {at:02}",) for at in range(len(BAD))]
    found = sorted(entries(live))
    assert [entry.message for entry in found] == sent[1::2]
    assert [says in entry.reason for entry, (_, says) in zip(found, BAD, strict=True)] == [True] * len(BAD)


def test_an_event_without_a_time_has_that_of_its_message(live):
    with_bom = json.dumps(event("c", time=None)).encode("utf-8-sig")
    intake_of(live).take(messages(event("a", at=5), {"event_id": "b", "item_id": 2, "click": 0}, with_bom))
    assert stored(live, "id", "time") == [("a", (LATER + 5) * 10**6), ("b", SENT), ("c", SENT)]


def test_a_click_that_overtakes_its_impression_waits_for_it(live):
    clicks = [{"event_id": name, "click": 1} for name in ("same batch", "later", "never")]
    intake_of(live).take(messages(*clicks, event("same batch")))
    successor = intake_of(live)
    successor.retry_waiting(time.time())
    assert (stored(live, "id", "label"), len(entries(live, WAITING))) == ([("same batch", True)], 2)
    successor.take(messages(event("later")))
    successor.retry_waiting(time.time())
    assert stored(live, "id", "label") == [("later", False), ("later", True), ("same batch", True)]
    assert (len(entries(live, WAITING)), entries(live)) == (1, [])
    intake_of(live, wait_minutes=0).retry_waiting(time.time())
    [rejected] = entries(live)
    assert (json.loads(rejected.message.value), entries(live, WAITING)) == (clicks[2], [])


def test_late_clicks_find_their_impressions_in_a_long_batch(live):
    intake_of(live).take(messages(*(event(f"e{at}", item=at, at=at) for at in range(1500))))
    intake_of(live).take(messages(*({"event_id": f"e{at}", "click": 1} for at in (1499, 3))))
    clicks = [row[1:] for row in stored(live, "label", "id", "time") if row[0]]
    assert clicks == [(f"e{at}", (LATER + at) * 10**6) for at in (1499, 3)]


@pytest.mark.slow
def test_a_further_label_may_overtake_its_impression_too(built, tmp_path):
    live = Live(objectives_model(built) / "bundle", tmp_path)
    intake = intake_of(live)
    intake.take(messages(*({"event_id": name, "click": 1, "buy": 1} for name in "ab"), event("a"), event("c")))
    intake.take(messages(event("b")))
    intake.retry_waiting(time.time())
    parts = events_between(live.store, 0, live.store.head())
    bought = {name for part in parts for name in part["id"][part.columns["buy"][:, 0] > 0]}
    assert (bought, entries(live), entries(live, WAITING)) == ({"a", "b"}, [], [])


def test_deleting_a_user_erases_the_messages_that_may_be_theirs(live):
    theirs, others = event("a", user=5, age="old"), event("b", user=6, age="old")
    clicks = {"event_id": "c", "click": 1, "user_id": 5}, {"event_id": "d", "click": 1}
    intake = intake_of(live)
    intake.take(messages(theirs, others, b'{"user_id": 5', {"event_id": "e", "userId": 5}, *clicks))
    live.writer.delete("user", "5")
    eventually(lambda: not is_pending(live.store))
    assert [entry.message.offset for entry in entries(live) if entry.message.value] == [1]
    assert [entry.message.offset for entry in entries(live) if "old" in entry.reason] == [1]
    intake.retry_waiting(time.time())
    assert [entry.message.offset for entry in entries(live, WAITING)] == [5]


def test_a_deleted_users_click_is_not_rejected_with_its_text_while_erasing_lags(live, monkeypatch):
    monkeypatch.setattr("coldrank.live.erasure.Eraser.start", lambda *_, **__: None)
    intake = intake_of(live, wait_minutes=0)
    intake.take(messages(*({"event_id": user, "click": 1, "user_id": user} for user in (5, 6))))
    live.writer.delete("user", "5")
    intake.retry_waiting(time.time())
    erase(live.store, live.version.latest)
    assert [entry.message.offset for entry in entries(live) + entries(live, WAITING) if entry.message.value] == [1]


def test_no_value_in_any_column_stops_the_feed(live):
    deep = json.loads("[" * 300 + "]" * 300)
    odd = [None, True, -1, 2**63, 2**64 - 1, 1e308, "", " ", "\0", "9" * 400, [], [None], [{}], {"a": 1}, deep]
    names = [*event("x"), "age", "price", "genres", "clicked", "model", "", "events"]
    sent = [event(f"{name} {at}") | {name: value} for name in names for at, value in enumerate(odd)]
    intake = intake_of(live)
    intake.take(messages(*sent, event("last")))
    intake.retry_waiting(time.time())
    assert intake.counts.total() == len(sent) + 1
    assert ("last",) in stored(live, "id")


def test_past_the_limit_the_oldest_messages_go(live):
    for offset in range(10):
        entry = Entry(Message("feedback", 0, offset, SENT, os.urandom(50_000)), "why", 0.0, 0, None)
        SetAside(live.store, REJECTED).add([entry], 170_000)
    assert [entry.message.offset for entry in entries(live)] == [7, 8, 9]
    assert live.store.record(f"{REJECTED} 1") is None


def test_properties_come_from_the_file_then_variables_then_flags(tmp_path, monkeypatch):
    lines = ["# a comment", "", "bootstrap.servers=file:1", " sasl.username = me ", "sasl.password=old", "group.id=a=b"]
    (tmp_path / "file").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("COLDRANK_KAFKA_CONFIG", str(tmp_path / "file"))
    monkeypatch.setenv("COLDRANK_KAFKA_SASL_PASSWORD", "p#ss=word\n")
    properties = read_properties(ConsumerSettings(kafka="flag:2"))
    assert properties == {
        "bootstrap.servers": "flag:2",
        "sasl.username": "me",
        "sasl.password": "p#ss=word",
        "group.id": "a=b",
    }
    assert without_secrets("me and p#ss=word", properties) == "me and ***"


@pytest.mark.parametrize(
    ("kafka", "text", "says"), [("me:hunter2@host:1", "", "--kafka"), ("host:1", "\nhunter2", "line 2")]
)
def test_a_misplaced_password_is_refused_and_not_quoted(tmp_path, kafka, text, says):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SpecError, match=says) as refusal:
        read_properties(ConsumerSettings(kafka=kafka, kafka_config=tmp_path / "file"))
    assert "hunter2" not in str(refusal.value)
