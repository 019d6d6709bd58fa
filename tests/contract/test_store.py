"""The contract of a store. A new kind joins by one more parameter of `location`."""

import contextlib
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coldrank.errors import SpecError, StateError
from coldrank.live.opening import open_store
from coldrank.live.store import Backlog, Batch, SeenEvent
from live_support import RedisServer, write


@pytest.fixture(params=["sqlite", "redis"])
def location(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "state"
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


@pytest.fixture
def store(location):
    return open_store(location)


def test_positions_count_events_and_other_writes(store):
    assert store.head() == 0
    assert [write(store, {"item": {1: b"a"}}), write(store, ids="abc"), write(store, {"user": {1: b"b"}})] == [1, 4, 5]
    assert store.seen_events(["c", "z"]) == {"c": SeenEvent(4, None)}


def test_another_opening_sees_the_same_store(store, location):
    write(store, {"item": {-(2**63) + 1: b"\0\xff"}}, "a")
    other = open_store(location)
    assert (other.id, other.head()) == (store.id, 1)
    assert other.rows("item", [-(2**63) + 1, 5]) == {-(2**63) + 1: b"\0\xff"}
    assert other.rows("user", [-(2**63) + 1]) == {}


def test_changed_gives_each_rows_last_value(store):
    write(store, {"item": {1: b"a", 2: b"b"}})
    write(store, {"item": {1: b"c"}, "user": {1: b"d"}})
    assert store.changed(0) == (2, {"user": {1: b"d"}, "item": {1: b"c", 2: b"b"}})
    assert store.changed(1) == (2, {"user": {1: b"d"}, "item": {1: b"c"}})
    assert store.changed(2) == (2, {"user": {}, "item": {}})


def test_changed_is_of_one_moment_while_writes_go_on(store):
    """Each write has its position in a first and a last row, so a torn view would show two."""
    expected = {}
    for start in range(0, 12_000, 1500):
        rows = dict.fromkeys(range(start, start + 1500), b"old")
        expected |= rows
        write(store, {"item": rows})

    def rewrite():
        for position in range(9, 60):
            write(store, {"item": {0: b"%d" % position}, "user": {1: b"%d" % position}})

    with ThreadPoolExecutor(1) as pool:
        writing, head = pool.submit(rewrite), 0
        while head < 59 and not (writing.done() and writing.exception()):
            head, rows = store.changed(0)
            newest = b"%d" % head
            assert head == 8 or rows == {"user": {1: newest}, "item": expected | {0: newest}}
        writing.result()


def test_batches_come_in_order_from_the_one_that_holds_the_next_position(store):
    ends = [write(store, ids=[f"{at}a", f"{at}b"]) for at in range(150)]
    assert [batch.end for batch in store.batches(3)] == ends[1:]
    assert list(store.batches(ends[-1])) == []


def test_many_keys_at_once(store):
    rows, ids = {key: b"%d" % key for key in range(40_000)}, [str(key) for key in range(40_000)]
    write(store, {"item": rows}, ids)
    assert store.rows("item", list(rows)) == rows
    assert len(store.seen_events(ids)) == len(ids)


def test_a_block_that_raises_leaves_nothing(store):
    def fail():
        with store.exclusive():
            store.append({"item": {1: b"a"}}, Batch(1, 1, 0, b""), {"a": SeenEvent(1, None)})
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert (store.head(), store.rows("item", [1]), store.seen_events(["a"]), store.backlog()) == (0, {}, {}, (0, None))


def test_readers_neither_wait_for_a_write_nor_see_it_early(store):
    with ThreadPoolExecutor(1) as reader, store.exclusive():
        store.append({"item": {1: b"a"}})
        assert reader.submit(store.changed, 0).result() == (0, {"user": {}, "item": {}})


def test_writers_take_turns(store, location):
    write(store, {"item": {1: b"0"}})

    def count():
        own = open_store(location)
        for _ in range(20):
            with own.exclusive():
                own.append({"item": {1: b"%d" % (int(own.rows("item", [1])[1]) + 1)}})

    threads = [threading.Thread(target=count) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert store.rows("item", [1]) == {1: b"60"}


def test_only_what_is_both_released_and_old_expires(store):
    for arrived, ids in enumerate(("ab", "cd", "ef")):
        write(store, {"item": {arrived: b"row"}}, ids, arrived)
    assert store.backlog() == Backlog(6, 0)
    store.release(seen=4, released=3, arrived_before=0)
    assert (store.backlog(), len(store.seen_events(list("abcdef")))) == (Backlog(3, 2), 6)
    store.release(seen=0, released=0, arrived_before=9)
    assert store.backlog() == Backlog(3, 2)
    assert (sorted(store.seen_events(list("abcdef"))), [batch.end for batch in store.batches(0)]) == (
        list("cdef"),
        [4, 6],
    )
    assert (len(store.changed(0)[1]["item"]), write(store, ids="g")) == (3, 7)


def test_a_click_expires_with_its_impression_and_not_with_its_own_batch(store):
    write(store, ids=["a", "é\0"])
    with store.exclusive():
        store.append({}, Batch(3, 1, 5.25, b"click"), {"a": SeenEvent(1, 0.5)})
    assert (store.seen_events(["a"]), list(store.batches(2))) == (
        {"a": SeenEvent(1, 0.5)},
        [Batch(3, 1, 5.25, b"click")],
    )
    store.release(2, 2, 9)
    assert store.seen_events(["a", "é\0"]) == {}
    write(store, ids="a")
    store.release(3, 3, 9)
    assert store.seen_events(["a"]) == {"a": SeenEvent(4, None)}


def test_records_are_kept_with_a_write_or_alone_and_take_no_position(store):
    with store.exclusive():
        store.keep({"a": b"\0first", "b": b"second"})
    with store.exclusive():
        store.append({"item": {1: b"row"}}, Batch(1, 1, 0, b"x"), {"e": SeenEvent(1, None)})
        store.keep({"b": b"", "c": b"third"})
    with contextlib.suppress(KeyError), store.exclusive():
        store.keep({"a": b"void"})
        raise KeyError
    assert ([store.record(name) for name in "abc"], store.head()) == ([b"\0first", None, b"third"], 1)
    assert (store.rows("item", [1]), store.seen_events(["e", "c"])) == ({1: b"row"}, {"e": SeenEvent(1, None)})


def test_scrubbing_sqlite_leaves_no_copy_of_a_replaced_row(tmp_path):
    """Rows of changing lengths move between pages, which is what leaves copies."""
    store, random = open_store(tmp_path), np.random.default_rng(0)
    for _ in range(300):
        keys, lengths = random.integers(5000, size=60).tolist(), random.integers(10, 400, 60).tolist()
        write(store, {"user": {key: b"MARK%06d" % key + b"x" * n for key, n in zip(keys, lengths, strict=True)}})
    for start in range(0, 5000, 50):
        write(store, {"user": dict.fromkeys(range(start, start + 50, 2), b"gone")})
    store.scrub()
    left = {int(key) % 2 for file in tmp_path.iterdir() for key in re.findall(rb"MARK(\d{6})", file.read_bytes())}
    assert left == {1}


def test_ids_stay_text(store):
    ids = ["'); DROP TABLE marks; --", "7", "07", "7.0", "a\0b", "a\0c", "%", "é"]
    write(store, ids=ids)
    assert store.seen_events(ids) == {name: SeenEvent(at + 1, None) for at, name in enumerate(ids)}


@pytest.mark.parametrize(
    ("statement", "message"), [("PRAGMA user_version = 9", "format 9"), ("PRAGMA application_id = 1", "not coldrank's")]
)
def test_sqlite_refuses_another_format(tmp_path, statement, message):
    open_store(tmp_path)
    sqlite3.connect(tmp_path / "state.sqlite").execute(statement).connection.close()
    with pytest.raises(StateError, match=message):
        open_store(tmp_path)


def test_unusable_locations_are_explained(tmp_path):
    (tmp_path / "state.sqlite").write_text("some notes " * 100)
    for path in (tmp_path, tmp_path / "state.sqlite"):
        with pytest.raises(StateError, match=r"state\.sqlite"):
            open_store(path)
    assert (tmp_path / "state.sqlite").read_text() == "some notes " * 100
    with pytest.raises(SpecError, match="--state"):
        open_store("ftp://127.0.0.1")
