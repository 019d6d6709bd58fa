"""Feedback: once per id, counted at once, and with the values that offline training computes."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from coldrank.errors import BacklogError, RequestError
from coldrank.events.times import microseconds
from coldrank.features.values import MISSING, with_width
from coldrank.live.bodies import read_events
from coldrank.live.events import Events
from coldrank.live.features import LiveFeatures
from coldrank.spec import load_spec
from coldrank.spec.data import Csv
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.data.timeline import Timeline
from coldrank_training.online.moments import counters_at_arrival, last_tie
from live_support import LATER, Live, event, metric, writable


@pytest.fixture
def live(bundle_path, tmp_path):
    return Live(bundle_path, tmp_path)


def stored(live):
    return Events.stack([Events.unpack(batch.payload) for batch in live.store.batches(0)])


def past(live, user="u"):
    values = live.inputs(user)
    return values["user_rate"], values["clicked"]


def test_an_event_counts_once_and_its_click_once(live):
    assert (live.send(event("a", user="u")), past(live)) == ((1, 0, 0), ([0, 1], []))
    assert (live.send(event("a", user="u", item=9)), past(live)) == ((0, 0, 1), ([0, 1], []))
    assert (live.send({"event_id": "a", "click": 1}), past(live)) == ((0, 1, 0), ([1, 1], [2]))
    assert (live.send(event("a", 1, "u"), event("a", 0, "u")), past(live)) == ((0, 0, 2), ([1, 1], [2]))


def test_any_order_within_a_write_and_a_click_before_its_impression(live):
    rows = [event("a", 0, "u", 3, at=2), event("a", 1, "u", 3), event("a", 1, "u", 3), event("b", 1, "u", 4, at=1)]
    assert (live.send(*rows), past(live)) == ((2, 1, 1), ([2, 2], [3, 4]))
    assert live.send(event("b", 0, "u", 4)) == (0, 0, 1)
    live.send(event("late", 1, "u", 5, at=-1000))
    assert past(live) == ([3, 3], [5, 3, 4])


def test_an_event_keeps_the_values_of_its_arrival(live):
    live.writer.put("item", [{"item_id": 2, "price": 5}])
    live.send(event("a"), event("b", price=6))
    live.writer.put("item", [{"item_id": 2, "price": 7}])
    live.send(event("a", 1))
    assert stored(live).columns["price"][:, 0].tolist() == [5, 6, 5]


def test_written_values_are_read_as_the_log_read_them(live):
    live.writer.put("item", [{"item_id": 2, "brand": "NA"}])
    live.send(event("a", tab="NA"))
    assert [stored(live).columns[name].item() for name in ("brand", "tab")] == [MISSING, MISSING]


def test_a_counter_of_the_item_moves_every_item_that_shares_it(live):
    live.writer.put(
        "item", [{"item_id": "same brand", "brand": int(live.bundle.snapshot.items.columns["brand"][5, 0])}]
    )
    before = live.rank([5]).scores
    live.send(*(event(at, 1, "u", "same brand") for at in range(2000)))
    price = float(live.bundle.snapshot.items.columns["price"][5, 0])
    assert live.rank([5]).scores == live.rank([{"item_id": 5, "price": price}]).scores != before


def test_a_replay_gives_the_values_of_offline_training(live, spec_path):
    """Times are coarsened, so that ties lie across writes, and across the learner's rounds."""
    spec = load_spec(spec_path)
    dataset = load_dataset(spec, spec_path.parent)
    log = dataset.valid.take(np.argsort(dataset.valid.times))
    log = log.with_facts(time=LATER * 10**6 + np.arange(len(log)) // 150)
    offline = Timeline.of(spec, StoredLog.of([*dataset.train, log]), dataset.users).log.read(len(dataset.train))
    ids = {name: log.columns[name] for name in ("user_id", "item_id", "tab")}
    sent = Events.of([str(at) for at in range(len(log))], log.times, log.labels > 0, ids)
    for start in range(0, len(log), 97):
        live.writer.record(sent.take(slice(start, start + 97)))

    overlay, tie = LiveFeatures.of(live.bundle.snapshot, {}, live.store), None
    for start in range(0, len(log), 130):
        events, expected = (each.take(slice(start, start + 130)) for each in (stored(live), offline))
        online = events.columns | counters_at_arrival(overlay, tie, events)
        assert online.keys() == expected.columns.keys()
        for name, column in expected.columns.items():
            np.testing.assert_array_equal(with_width(online[name], column.shape[1]), column, name)
        overlay, tie = overlay.with_events([events]).baked(live.store, 0), last_tie(tie, events)


def test_what_a_batch_model_was_trained_on_is_not_counted_again(live):
    live.send(event("in the log", user="u"), event("after it", user="u", at=10))
    arrived, snapshot = stored(live).facts["arrived"][0], live.bundle.snapshot
    retrained = replace(
        snapshot,
        origin=snapshot.origin.model_copy(
            update={"last_time": (LATER + 5) * 10**6, "trained_at": np.nextafter(arrived, np.inf)}
        ),
    )
    live.send(event("late", user="u", at=1))
    overlay = LiveFeatures.of(retrained, {}, live.store).caught_up(live.store)
    assert overlay.counted("user", stored(live).columns)["user_rate"][0].tolist() == [0, 2]


def test_a_copy_of_a_bundle_counts_the_same_events(live, bundle_path, tmp_path):
    """A copy has new file times, which must not make late feedback look like a part of the training log."""
    live.send(event("late", user="u") | {"time": live.bundle.snapshot.origin.last_time // 10**6 - 60})
    copy = shutil.copytree(bundle_path, tmp_path / "copy")
    os.utime(copy / "manifest.json", (LATER * 2, LATER * 2))
    assert Live(copy, live.folder).inputs("u")["user_rate"] == live.inputs("u")["user_rate"] == [0, 1]


def test_a_label_is_spelt_as_in_a_log(live):
    spellings = [("y", "n"), ("T", "f"), (" Yes ", "NO"), ("1,0", "0.00"), (True, False), (1.0, 0)]
    live.send(*(event(f"{label!r}", label, user="u") for pair in spellings for label in pair))
    assert live.inputs("u")["user_rate"] == [6, 12]


def test_at_the_cap_new_events_are_refused_and_nothing_is_dropped(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path, max_unlearned=3)
    live.send(event("a"), event("b"))
    with pytest.raises(BacklogError, match="limit is 3"):
        live.send(event("c"), event("d"))
    assert (live.send(event("a", 1), event("b")), stored(live).ids.tolist()) == ((0, 1, 1), ["a", "b", "a"])
    live.store.release(3, 3, 0)
    assert live.send(event("c"), event("d")) == (2, 0, 0)


@pytest.mark.parametrize(
    "time",
    [
        *(LATER, LATER * 1000, LATER * 10**9, f"{LATER}.0", "2027-01-15 08:00:00", "2027-01-15T09:00:00+01:00"),
        *("2027/1/15 8:00", "2027-01-15 08:00:00.000 UTC", "15-Jan-27 8:00 AM", "Fri, 15 Jan 2027 09:00:00 +0100"),
        "Friday, January 15, 2027 08:00",
    ],
)
def test_spellings_of_a_time(live, time):
    assert read_events(live.bundle.spec, {}, [event("a", "true", time=time)]).facts[0].tolist()[:3] == (
        LATER * 10**6,
        1,
        1,
    )


@pytest.mark.parametrize(("day_first", "time"), [(True, "01.02.2027 13:00"), (False, "2/1/27 1:00 PM")])
def test_the_spec_says_whether_the_day_comes_first(day_first, time):
    assert microseconds(time, Csv(day_first=day_first)) == microseconds("2027-02-01T13:00", Csv())


def test_spellings_of_a_label(live):
    rows = [event(at, label) for at, label in enumerate(("Yes", "no", "TRUE", False, "1.0", 0.0))]
    assert read_events(live.bundle.spec, {}, rows).facts["click"].tolist() == [True, False] * 3


@pytest.mark.parametrize(
    "wrong",
    [
        *({"event_id": value} for value in (None, "", 1.5, "x" * 257)),
        *({"click": value} for value in (None, 2, "maybe", [1])),
        *({"time": value} for value in ("noon", 1e30, True, {}, "", "31/01/2027", "2027/13/01", "1 Foo 2027")),
        {"item_id": None},
        {"price": "cheap"},
        {"tabb": 1},
    ],
)
def test_a_bad_event_voids_its_batch(live, wrong):
    with pytest.raises(RequestError) as raised:
        live.send(event("a"), event("b") | wrong)
    assert (raised.value.field, live.store.head()) == (f"events[1].{next(iter(wrong))}", 0)


def test_over_http(bundle_path, tmp_path):
    with writable(bundle_path, tmp_path, "--max-unlearned", 2) as client:
        reply = client.post("/feedback", json={"events": [event("a"), event(7), event("7")]})
        assert reply.json() == {"stored": 2, "upgraded": 0, "duplicates": 1}
        refused = client.post("/feedback", json={"events": [event("c")]})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (
            metric(client, "coldrank_unlearned_events")
            == metric(client, "coldrank_events_total", outcome="stored")
            == 2
        )
        assert metric(client, "coldrank_learner_lag_seconds") > 0
