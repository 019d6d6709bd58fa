"""Feedback: once per id, counted at once, and with the values that offline training computes."""

import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from coldrank.errors import BacklogError, RequestError, StoreError
from coldrank.events.batch import Events
from coldrank.events.times import microseconds
from coldrank.features.values import MISSING, key_of
from coldrank.live.bodies import read_events
from coldrank.live.event_log import events_of
from coldrank.live.features import LiveFeatures
from coldrank.live.opening import open_store
from coldrank.live.retention import note_learner
from coldrank.spec.data import Csv, Format
from live_support import LATER, Live, altered, event, metric, writable


@pytest.fixture
def live(bundle_path, tmp_path):
    return Live(bundle_path, tmp_path)


def stored(live):
    return Events.stack([events_of(batch) for batch in live.store.batches(0)])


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


def test_an_event_keeps_its_raw_values(live):
    live.send(event("a", "yes", "ann", genres=["g1", "g 2"], play_time=1.5), event("b", user=7))
    values = {name: column.to_pylist() for name, column in stored(live).values.items()}
    assert (values["user_id"], values["click"]) == (["ann", "7"], ["yes", "0"])
    assert (values["genres"], values["play_time"]) == (['["g1","g 2"]', None], ["1.5", None])


@pytest.mark.parametrize("stored_by", ["first", "second"])
def test_a_model_with_another_spec_reads_the_raw_values(bundle_path, tmp_path, stored_by):
    """The first model ignores `genres`, and has the kinds of `brand` and `noise_weight` the other way round.

    A write that it has parsed is stored by the second model if a swap comes in between.
    """

    def other_columns(name, text):
        text = text.replace('"genres"', '"tags"').replace('"brand"', "\0")
        text = text.replace('"noise_weight"', '"brand"').replace("\0", '"noise_weight"')
        return text.replace('"play_time"', '"genres"') if name == "spec.json" else text

    first = Live(altered(bundle_path, tmp_path / "first", other_columns), tmp_path / "state")
    second = Live(bundle_path, tmp_path / "state")
    sent = first.version.latest().converter.feedback(
        [event("a", 1, "u", "new", brand=4, genres="g1|g2", noise_weight="heavy")]
    )
    (first if stored_by == "first" else second).writer.record(sent)
    columns = second.version.latest().read(events_of(next(second.store.batches(0)))).columns
    assert (columns["brand"].tolist(), columns["genres"].tolist()) == ([[4]], [[key_of("g1"), key_of("g2")]])
    assert np.isnan(columns["noise_weight"]).all()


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


def test_what_a_batch_model_was_trained_on_is_not_counted_again(live):
    live.send(event("in the log", user="u"), event("after it", user="u", at=10))
    arrived, snapshot = stored(live)["arrived"][0], live.bundle.snapshot
    retrained = replace(
        snapshot,
        origin=snapshot.origin.model_copy(
            update={"last_time": (LATER + 5) * 10**6, "trained_at": np.nextafter(arrived, np.inf)}
        ),
    )
    live.send(event("late", user="u", at=1))
    features = LiveFeatures.of(retrained, {}, live.store).caught_up(live.store)
    assert features.snapshot.counted("user", stored(live).columns)["user_rate"][0].tolist() == [0, 2]


def test_a_copy_of_a_bundle_counts_the_same_events(live, bundle_path, tmp_path):
    """A copy has new file times, which must not make late feedback look like a part of the training log."""
    live.send(event("late", user="u") | {"time": live.bundle.snapshot.origin.last_time // 10**6 - 60})
    copy = shutil.copytree(bundle_path, tmp_path / "copy")
    os.utime(copy / "manifest.json", (2**32, 2**32))
    assert Live(copy, live.folder).inputs("u")["user_rate"] == live.inputs("u")["user_rate"] == [0, 1]


def test_a_bundle_that_goes_by_its_files_time_is_dated_once(bundle_path, tmp_path):
    """As one of format 1 may."""
    undated = altered(bundle_path, tmp_path / "undated", lambda _, text: re.sub(r'"trained_at": [\d.]+,', "", text))
    live = Live(undated, tmp_path / "state")
    live.send(event("late", user="u") | {"time": live.bundle.snapshot.origin.last_time // 10**6 - 60})
    os.utime(undated / "manifest.json", (2**32, 2**32))
    assert Live(undated, live.folder).inputs("u")["user_rate"] == [0, 1]


def test_a_label_is_spelt_as_in_a_log(live):
    spellings = [("y", "n"), ("T", "f"), (" Yes ", "NO"), ("1,0", "0.00"), (True, False), (1.0, 0)]
    live.send(*(event(f"{label!r}", label, user="u") for pair in spellings for label in pair))
    assert live.inputs("u")["user_rate"] == [6, 12]


def test_at_the_cap_a_running_learner_is_waited_for(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path, max_unlearned=3)
    note_learner(live.store, 0)
    live.send(event("a"), event("b"))
    with pytest.raises(BacklogError, match="limit is 3"):
        live.send(event("c"), event("d"))
    assert (live.send(event("a", 1), event("b")), stored(live)["id"].tolist()) == ((0, 1, 1), ["a", "b", "a"])
    note_learner(live.store, 3)  # whether or not its versions are served
    assert (live.send(event("c"), event("d")), len(stored(live))) == ((2, 0, 0), 5)


def test_with_no_learner_the_oldest_events_make_room_and_stay_counted(bundle_path, tmp_path):
    live, idle = Live(bundle_path, tmp_path, max_unlearned=300), Live(bundle_path, tmp_path)
    for write in range(30):
        assert live.send(*(event(f"{write} {at}", 1, "u", at, write) for at in range(50))) == (50, 0, 0)
        assert len(stored(live)) <= 350
    for each in (live, idle, Live(bundle_path, tmp_path)):
        assert each.inputs("u")["user_rate"] == [1500, 1500]


def test_counters_sample_feedback_as_the_training_log_was_sampled(bundle_path, tmp_path):
    sampled = altered(
        bundle_path, tmp_path / "a", lambda _, text: text.replace('"negative_rate": 1.0', '"negative_rate": 0.1')
    )
    live = Live(sampled, tmp_path / "state")
    live.send(*(event(at, int(at < 500), "u") for at in range(5500)))
    assert past(live)[0] == [500, pytest.approx(1000, abs=70)]
    live.send(*({"event_id": at, "click": 1} for at in range(500, 5500)))
    assert past(live)[0] == [5500, 5500]


def test_a_state_is_refused_to_a_model_of_another_label(live, bundle_path, tmp_path):
    other = altered(bundle_path, tmp_path / "other", lambda _, text: text.replace('"click"', '"buy"'))
    early = Live(other, live.folder)
    live.send(event("a"))
    for use in (lambda: Live(other, live.folder), lambda: early.send({"event_id": "b", "item_id": 1, "buy": 1})):
        with pytest.raises(StoreError, match="label 'click', and this model predicts 'buy'"):
            use()


def test_a_history_of_another_column_is_not_read(live, bundle_path, tmp_path):
    other = altered(
        bundle_path, tmp_path / "o", lambda _, text: text.replace('"history": "item_id"', '"history": "brand"')
    )
    live.send(event("a", 1, "u", 7))
    assert (past(live)[1], past(Live(other, live.folder))[1]) == ([7], [])


@pytest.mark.parametrize("time", [0, 20270115, LATER // 60, LATER * 10, "1970-01-02", "2100-01-01", 10**9])
def test_an_absurd_time_is_refused(live, time):
    with pytest.raises(RequestError, match=r"events\[1\]\.time: reads as \d{4}-"):
        live.send(event("a"), event("b", time=time))
    assert live.store.head() == 0


@pytest.mark.parametrize(
    "time",
    [
        *(18 * 10**8, 18 * 10**11, 18 * 10**17, "1800000000.0", "2027-01-15 08:00:00", "2027-01-15T09:00:00+01:00"),
        *("2027/1/15 8:00", "2027-01-15 08:00:00.000 UTC", "15-Jan-27 8:00 AM", "Fri, 15 Jan 2027 09:00:00 +0100"),
        "Friday, January 15, 2027 08:00",
    ],
)
def test_spellings_of_a_time(live, time):
    assert read_events(live.bundle.spec, {}, [event("a", "true", time=time)])["time"].tolist() == [18 * 10**14]


@pytest.mark.parametrize(("day_first", "time"), [(True, "01.02.2027 13:00"), (False, "2/1/27 1:00 PM")])
def test_the_spec_says_whether_the_day_comes_first(day_first, time):
    assert microseconds(time, Csv(day_first=day_first)) == microseconds("2027-02-01T13:00", Csv())


def test_feedback_has_the_order_of_day_and_month_that_init_found(live):
    data = live.bundle.spec.data.model_copy(update={"formats": {"train": Format(day_first=True)}})
    events = read_events(live.bundle.spec.model_copy(update={"data": data}), {}, [event("a", time="01/02/2026")])
    assert events["time"].tolist() == [microseconds("2026-02-01", Csv())]


def test_spellings_of_a_label(live):
    rows = [event(at, label) for at, label in enumerate(("Yes", "no", "TRUE", False, "1.0", 0.0))]
    assert read_events(live.bundle.spec, {}, rows)["label"].tolist() == [True, False] * 3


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
        note_learner(open_store(tmp_path), 0)
        refused = client.post("/feedback", json={"events": [event("c")]})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (
            metric(client, "coldrank_unlearned_events")
            == metric(client, "coldrank_events_total", outcome="stored")
            == 2
        )
        assert metric(client, "coldrank_learner_lag_seconds") > 0
