"""`events export`, and how `train` reads its files."""

import csv
import sqlite3
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from coldrank.cli import build
from coldrank.errors import ColdrankError, DataError, SpecError, StoreError
from coldrank.features.values import key_of
from coldrank.live.delays import Feed
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.run import Run
from live_support import LATER, RedisServer, event
from retrain_support import DAY, State, with_data

LOGGED = 3000


def labels(rows):
    assert len({row["event_id"] for row in rows}) == len(rows)
    return {row["event_id"]: row["click"] for row in rows}


def click(name):
    return {"event_id": name, "click": 1}


def learned(spec_path, *files):
    """The rows that `train` reads after the end of the first log, and the dataset."""
    dataset = load_dataset(load_spec(with_data(spec_path, train=["log-000.parquet", *files])), spec_path.parent)
    rows = dataset.every_row.read()
    return rows.take(rows["time"] >= LATER * 10**6), dataset


def hold(state):
    """Impressions with a few late clicks and no others, after which the state holds new ones."""
    state.send([event(f"quiet{at}", user=at % 30, at=at) for at in range(600)])
    state.send([click(f"quiet{at}") for at in range(0, 600, 50)])
    state.send([event("held", at=700), event("held and clicked", at=701)])
    state.send([click("held and clicked")])
    assert Feed.of(state.store).held > Feed.of(state.store).settled


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_file_has_each_impression_once_with_its_late_click(day, tmp_path, kind):
    def check(state):
        state.send([event("a", tab=1), event("b", 1, at=1), event("c", at=2, user="ann")])
        state.send([event("a"), click("c"), event("d", at=3)])
        rows = state.export(tmp_path / "events.parquet")
        assert labels(rows) == {"a": 0, "b": 1, "c": 1, "d": 0}
        first = {name: rows[0][name] for name in ("user_id", "item_id", "tab", "time")}
        when = datetime.fromtimestamp(LATER, UTC).replace(tzinfo=None)
        assert first == {"user_id": "1", "item_id": 2, "tab": 1, "time": when}

    if kind == "sqlite":
        check(State(day[1], tmp_path / "state"))
    else:
        with RedisServer(tmp_path / "redis") as server:
            check(State(day[1], server.url))


def test_a_folder_gets_what_is_new_and_train_counts_each_event_once(day, state, tmp_path):
    state.send([event("a"), event("b", at=1)])
    assert labels(state.export(tmp_path / "feedback")) == {"a": 0, "b": 0}
    assert state.export(tmp_path / "feedback") is None
    state.send([click("a"), event("c", at=2)])
    assert labels(state.export(tmp_path / "feedback")) == {"a": 1, "c": 0}
    state.export(tmp_path / "all.parquet")
    for files in (["feedback"], ["all.parquet"], ["all.parquet", "feedback", "feedback/*.parquet", "log-*.parquet"]):
        rows, dataset = learned(day[0], *files)
        assert sorted(zip(rows["time"] // 10**6 - LATER, rows["label"], strict=True)) == [(0, 1), (1, 0), (2, 0)]
        assert len(dataset.every_row) == LOGGED + 3
        assert (dataset.origin.store, dataset.origin.position) == (state.store.id, state.store.head())


def test_an_id_that_is_used_again_after_it_expired_is_another_event(day, state, tmp_path):
    state.send([event("a")])
    state.export(tmp_path / "feedback")
    state.store.release(1, 1, float("inf"))
    state.send([event("a", 1, at=5)])
    state.export(tmp_path / "feedback")
    assert learned(day[0], "feedback")[0]["label"].tolist() == [False, True]


def test_impressions_are_not_learned_until_their_labels_have_matured(day, state, tmp_path):
    hold(state)
    assert len(state.export(tmp_path / "feedback")) == 600
    assert labels(state.export(tmp_path / "all.parquet")[600:]) == {"held": 0, "held and clicked": 1}
    rows, dataset = learned(day[0], "all.parquet")
    assert len(rows) == 600
    assert "Left out 2 rows that are still waiting for their clicks" in dataset.notes

    state.send([event("tomorrow", at=2 * DAY)])
    assert labels(state.export(tmp_path / "feedback")) == {"held": 0, "held and clicked": 1}
    assert len(labels(state.export(tmp_path / "later.parquet"))) == 603
    rows, _ = learned(day[0], "all.parquet", "feedback", "later.parquet")
    assert (len(rows), rows["label"].sum()) == (602, 13)


@pytest.mark.parametrize("erased", [False, True])
def test_what_a_deleted_user_did_is_left_out_of_every_file(day, state, tmp_path, monkeypatch, erased):
    if not erased:
        monkeypatch.setattr("coldrank.live.erasure.Eraser.start", lambda *_, **__: None)
    state.send([event("before", user=7, tab="secret"), event("other", user=8, at=1)])
    state.export(tmp_path / "feedback")
    state.writer.delete("user", 7)
    state.send([click("before"), event("back", user=7, at=2)])
    assert labels(state.export(tmp_path / "all.parquet")) == {"other": 0, "back": 0}
    assert labels(state.export(tmp_path / "feedback")) == {"back": 0}

    rows, dataset = learned(day[0], "feedback")
    alias = state.latest().snapshot.aliases(np.array([7]))[0]
    assert rows.columns["user_id"][:, 0].tolist() == [8, alias]
    theirs = (pq.read_table(tmp_path / "log-000.parquet")["user_id"].to_numpy() == 7).sum()
    assert theirs > 0
    assert len(dataset.every_row) == LOGGED - theirs + 2
    assert 7 not in dataset.users.index.keys


def test_a_bots_events_are_left_out(state, tmp_path):
    state.send(
        [event(f"u{at}", at % 2, user=at) for at in range(20)] + [event(f"b{at}", 1, "bot") for at in range(200)]
    )
    assert {row["user_id"] for row in state.export(tmp_path / "all.parquet")} == set(range(20))


def test_rows_have_the_values_that_a_written_item_had_at_their_time(day, state, tmp_path):
    state.writer.put("item", [{"item_id": "new", "brand": "acme", "price": 1.5, "genres": ["g1", "g2"]}])
    state.writer.put("item", [{"item_id": "gone", "brand": "other", "price": 9}])
    state.send([event("a", item="new"), event("b", item="gone", at=1), event("c", item=2, at=2)])
    state.writer.put("item", [{"item_id": "new", "price": 2.5}])
    state.writer.delete("item", "gone")
    state.send([event("d", item="new", at=3), event("e", item="new", at=4, price=7)])
    exported = state.export(tmp_path / "all.parquet")
    assert [row["price"] for row in exported] == [1.5, 9, None, 2.5, 7]
    assert exported[0]["brand"] == "acme"

    rows, _ = learned(day[0], "all.parquet")
    [listed] = pq.read_table(tmp_path / "items.parquet", filters=[("item_id", "=", 2)]).to_pylist()
    assert rows.columns["price"][:, 0].tolist() == pytest.approx([1.5, 9, listed["price"], 2.5, 7])
    assert rows.columns["brand"][:3, 0].tolist() == [key_of(each) for each in ("acme", "other", listed["brand"])]
    assert rows.columns["genres"][0, :2].tolist() == [key_of("g1"), key_of("g2")]


def test_it_is_read_beside_a_log_in_another_format_whose_rows_describe_the_items(day, state, tmp_path):
    items = {row["item_id"]: row for row in pq.read_table(tmp_path / "items.parquet").to_pylist()}
    rows = [row | items[row["item_id"]] for row in pq.read_table(tmp_path / "log-000.parquet").to_pylist()]
    with (tmp_path / "log.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"price": str(row["price"]).replace(".", ",")} for row in rows)
    seen = rows[0]["item_id"]
    state.send([event("a", 1, "1e+10", price=1.234, genres="x,y"), event("b", item=seen, at=1)])
    state.export(tmp_path / "all.parquet")
    formats = {"train": {"delimiter": ";", "decimal": {"price": ","}}}
    spec = load_spec(with_data(day[0], train=["log.csv", "all.parquet"], items=None, formats=formats))
    new = load_dataset(spec, tmp_path).every_row.read(LOGGED)
    assert new.columns["price"][:, 0].tolist() == pytest.approx([1.234, items[seen]["price"]])
    assert (new.columns["user_id"][0, 0], new.columns["genres"][0, 0]) == (key_of("1e+10"), key_of("x,y"))


def test_a_list_may_mix_types_of_file(day, tmp_path):
    rows = pq.read_table(tmp_path / "log-000.parquet").to_pylist()
    for name, delimiter, part in (("a.csv", ";", rows[:1000]), ("b.tsv", "\t", rows[1000:])):
        with (tmp_path / name).open("w") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(part)
    whole = load_dataset(load_spec(day[0]), tmp_path).every_row.read()
    spec = load_spec(with_data(day[0], train=["a.csv", "b.tsv"], formats={"train": {"delimiter": ";"}}))
    assert load_dataset(spec, tmp_path).every_row.read().to_arrow().equals(whole.to_arrow())
    with pytest.raises(DataError, match=r"/c\.csv: no such file"):
        load_dataset(load_spec(with_data(day[0], train=["a.csv", "c.csv"])), tmp_path)
    with pytest.raises(SpecError, match=r"data\.train: expected the path of a file"):
        load_spec(with_data(day[0], train=[]))


def test_feedback_that_the_log_holds_too_is_counted_once(day, state, tmp_path):
    last = pq.read_table(tmp_path / "log-000.parquet").to_pylist()[-50:]
    sent = [row | {"event_id": at, "time": str(row["time"])} for at, row in enumerate(last)]
    state.send([*sent, sent[0] | {"event_id": "late, and not in the log", "user_id": "ann"}])
    state.export(tmp_path / "all.parquet")
    assert len(learned(day[0], "all.parquet")[1].every_row) == LOGGED + 1


def test_negatives_are_sampled_as_the_log_was(day, state, tmp_path):
    state.send([event(f"e{at}", int(at % 2 == 0), at % 30, at=at) for at in range(1000)])
    state.export(tmp_path / "all.parquet")
    rows, _ = learned(with_data(day[0], negative_rate=0.2), "all.parquet")
    assert rows["label"].sum() == 500
    assert 70 < len(rows) - 500 < 130


def test_a_missing_export_is_refused_and_expired_events_are_reported(day, state, tmp_path):
    for at in range(3):
        state.send([event(f"e{at}", at=at)])
        state.export(tmp_path / "feedback")
    state.send([event("lost", at=4)])
    state.store.release(4, 4, float("inf"))
    state.send([event("kept", at=5)])
    result = CliRunner().invoke(build(), f"events export --state {tmp_path}/state -o {tmp_path}/feedback")
    assert "up to 1 events expired before they were exported" in result.stderr
    assert any("Up to 1 events had expired" in note for note in learned(day[0], "feedback")[1].notes)
    next((tmp_path / "feedback").glob("*-2.parquet")).unlink()
    with pytest.raises(DataError, match=r"goes on from position 2 .* ends at 1\. Add the missing export"):
        learned(day[0], "feedback")


def test_mistakes_are_refused_and_nothing_is_overwritten(state, tmp_path):
    def refusal(arguments):
        error = CliRunner().invoke(build(), f"events export {arguments}").exception
        assert isinstance(error, ColdrankError)
        return str(error)

    assert "holds no live state" in refusal(f"--state {tmp_path}/typo -o {tmp_path}/all.parquet")
    assert not (tmp_path / "typo").exists()
    assert "holds no feedback" in refusal(f"--state {tmp_path}/state -o {tmp_path}/all.parquet")
    state.send([event("a")])
    assert "expected a file named like" in refusal(f"--state {tmp_path}/state -o {tmp_path}/all.csv")
    assert "is no export of feedback" in refusal(f"--state {tmp_path}/state -o {tmp_path}/log-000.parquet")
    assert pq.read_metadata(tmp_path / "log-000.parquet").num_rows == LOGGED


def test_a_state_that_was_restored_from_a_backup_needs_a_new_folder(day, state, tmp_path):
    state.send([event("a")])
    (tmp_path / "backup").mkdir()
    sqlite3.connect(tmp_path / "state/state.sqlite").backup(sqlite3.connect(tmp_path / "backup/state.sqlite"))
    state.send([event("b")])
    state.export(tmp_path / "feedback")
    restored = State(day[1], tmp_path / "backup")
    restored.send([event("c"), event("d")])
    with pytest.raises(StoreError, match="earlier copy"):
        restored.export(tmp_path / "feedback")


def test_held_out_files_that_are_older_than_the_feedback_measure_nothing(day, state, tmp_path):
    log = pq.read_table(tmp_path / "log-000.parquet")
    for name, rows in (("log-000", log[:2000]), ("valid", log[2000:2500]), ("test", log[2500:])):
        pq.write_table(rows, tmp_path / f"{name}.parquet")
    state.send([event(f"e{at}", at % 2, at % 30, at=at) for at in range(500)])
    state.export(tmp_path / "all.parquet")
    _, dataset = learned(with_data(day[0], valid="valid.parquet", test="test.parquet"), "all.parquet")
    assert (len(dataset.train), len(dataset.valid), dataset.test) == (2700, 300, None)
    assert dataset.valid["time"].min() >= LATER * 10**6


def test_init_drafts_a_spec_from_a_log_and_an_export(day, state, tmp_path):
    state.send([event(f"e{at}", 0, at % 30, at % 150, at, tab=1, model=at % 2) for at in range(100)])
    state.send([click(f"e{at}") for at in range(0, 100, 10)])
    state.export(tmp_path / "all.parquet")
    files = f"--train {tmp_path}/log-000.parquet --train {tmp_path}/all.parquet -o {tmp_path}/new/spec.yaml"
    roles = "--label click --user-id user_id --item-id item_id --time time"
    result = CliRunner().invoke(build(), f"init {files} {roles}", catch_exceptions=False)
    spec = load_spec(tmp_path / "new/spec.yaml")
    assert spec.data.train == ("../log-000.parquet", "../all.parquet"), result.output
    assert not spec.columns().keys() & {"event_id", "coldrank", "model"}
    assert len(load_dataset(spec, tmp_path / "new").every_row) == LOGGED + 100


def test_events_of_state_format_1_are_exported_by_their_keys(tmp_path):
    with tarfile.open(Path(__file__).with_name("formats") / "v1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    state = State(Run.load(tmp_path / "run"), tmp_path / "state")
    rows = state.export(tmp_path / "all.parquet")
    assert {row["item_id"] for row in rows} >= {key_of("hit"), key_of("dud")}
    users = np.array([1])
    before, now = (
        each.totals("user_rate", users)[0] for each in (Run.load(tmp_path / "run").snapshot, state.latest().snapshot)
    )
    own = [row["click"] for row in rows if row["user_id"] == 1]
    assert own
    assert (now - before).tolist() == [sum(own), len(own)]
