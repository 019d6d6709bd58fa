"""`"items": "all"`, `where` and `exclude`. The independent answer is a filter in Python, and its ids sent as a list."""

import shutil
import tarfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from coldrank import Ranker
from coldrank.bundle.bundle import BUNDLE
from coldrank.bundle.folder import Draft
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import OverloadError, RequestError
from coldrank.request import ScoreRequest
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from live_support import Live, event, taste
from shop_support import SIZE, shop_id, shop_items, write_shop

USER = {"user_id": 1}
IDS = list(map(shop_id, range(SIZE)))


@pytest.fixture(scope="module")
def shop(built):
    return built("shop", write_shop)


@pytest.fixture(scope="module")
def ranker(shop):
    with Ranker(shop / "bundle", device="cpu", threads=1) as ranker:
        yield ranker


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr("coldrank.all_items.CHUNK", 64)


def ask(live, **keys):
    live.version.latest()
    return live.version.rank(ScoreRequest.of({"user": USER, "items": "all", "top_k": 1000} | keys))


def assert_same(ours, theirs):
    assert list(ours.items) == list(theirs.items)
    assert ours.scores.tolist() == pytest.approx(theirs.scores.tolist(), abs=1e-6)


@pytest.mark.parametrize("engine", ["auto", "onnxruntime", "torch"])
def test_all_is_the_whole_catalog_sent_as_a_list(shop, engine):
    with Ranker(shop / "bundle", device="cpu", engine=engine, threads=1) as ranker:
        for top_k in (1, 10, 100, 10**12):
            ranking = ranker.score(user=USER, items="all", top_k=top_k)
            assert_same(ranking, ranker.score(user=USER, items=IDS, top_k=top_k))
            assert (len(ranking.items), ranking.unknown_items) == (min(top_k, SIZE), 0)


def test_time_is_the_moment_to_score_for_and_by_default_that_of_the_newest_event(ranker):
    def scores(time, items=IDS):
        return ranker.score(user=USER, items=items, top_k=SIZE, time=time).scores.tolist()

    assert scores(None) == scores(ranker.bundle.snapshot.origin.last_time)
    later = scores("2026-01-03T00:30:00Z")
    assert later != scores(None)
    for spelling in (
        "2026-01-03T01:30:00+01:00",
        1767400200,
        1767400200000.0,
        "1767400200",
        datetime(2026, 1, 3, 0, 30),
    ):
        assert scores(spelling) == later
    assert scores(1767400200, "all") == pytest.approx(later, abs=1e-6)


def test_feedback_moves_the_default_time(shop, tmp_path):
    live = Live(shop / "bundle", tmp_path)
    first, second = "2026-01-02T00:30:00Z", "2026-01-02T01:30:00Z"  # the two hours of the day that the log has
    live.send(event("first", time=first), event("second", time=second))
    assert_same(ask(live), ask(live, time=second))
    assert ask(live).scores.tolist() != ask(live, time=first).scores.tolist()


def test_integer_ids_come_back_as_integers(bundle_path):
    with Ranker(bundle_path, device="cpu") as ranker:
        assert sorted(ranker.score(items="all", top_k=5000).items) == list(range(1200))


FILTERS = [
    ({"in_stock": True}, lambda item: True),
    ({"in_stock": False}, lambda item: False),
    ({"brand": 3}, lambda item: item["brand"] == 3),
    ({"brand": []}, lambda item: False),
    ({"brand": list(range(0, 30, 2))}, lambda item: item["brand"] % 2 == 0),
    ({"brand": {"max": 4}}, lambda item: item["brand"] <= 4),
    ({"price": {"min": 5, "max": 20}}, lambda item: 5 <= item["price"] <= 20),
    (
        {"price": {"min": 30, "max": None}, "brand": ["1", 2]},
        lambda item: item["price"] >= 30 and 0 < item["brand"] < 3,
    ),
    ({"genres": ["g1", "g2"]}, lambda item: {"g1", "g2"} & set(item["genres"])),
    ({"shops": "south"}, lambda item: "south" in item["shops"]),
    ({"shops": [None, "east"]}, lambda item: len(item["shops"]) in (0, 3)),
    ({"title": "Mug, no. 3"}, lambda item: item["title"] == "Mug, no. 3"),
    ({"title": None}, lambda item: item["title"] is None),
    ({"rating": 0.1}, lambda item: round(item["rating"], 3) == 0.1),
    ({"rating": [at / 10 for at in range(20)]}, lambda item: item["rating"] < 1.95),
    ({"rating": {"min": 0.7, "max": 1.1}}, lambda item: 0.65 < item["rating"] < 1.15),
    ({"released": {"min": "2025-03-01"}}, lambda item: item["released"] >= datetime(2025, 3, 1)),
    ({"released": {"max": 1735776000000}}, lambda item: item["released"] <= datetime(2025, 1, 2)),
    ({"released": "2025-01-05T01:00:00+01:00"}, lambda item: item["released"] == datetime(2025, 1, 5)),
    ({"item_id": ["5A", 6, "7"]}, lambda item: item["item_id"] in ("5A", "6", "7")),
]


@pytest.mark.parametrize(("where", "passes"), FILTERS, ids=lambda value: str(value)[:40] if type(value) is dict else "")
def test_where_and_exclude_apply_before_top_k(shop, ranker, where, passes):
    kept = [item["item_id"] for item in shop_items(shop) if passes(item)]
    exclude = [*kept[:1], "no such item"]
    for top_k in (3, SIZE):
        expected = ranker.score(user=USER, items=kept[1:], top_k=top_k)
        for items in ("all", IDS):
            assert_same(ranker.score(user=USER, items=items, top_k=top_k, where=where, exclude=exclude), expected)


def test_listed_candidates_that_fail_are_left_out_and_the_rest_keep_their_order(ranker):
    ranking = ranker.score(items=["9", 3, "never seen", "5A", 2], exclude=["3"], where={"in_stock": True})
    assert_same(ranking, ranker.score(items=["9", "5A", 2]))
    assert ranking.unknown_items == 1
    assert ranker.score(items=[1, 2, 3], bids=[100, 0, 1], exclude=[1], top_k=1).items == [3]
    body = b'{"exclude": [2], "where": {"shops": ["north"]}, "items": [4, 3, 2, "1"]}'
    assert list(ranker.rank(ScoreRequest.parse(body)).items) == [3, "1"]


def test_where_reads_a_value_in_the_request_before_the_stored_one(ranker):
    items = [{"item_id": 1, "in_stock": False}, {"item_id": 2, "price": -1}, {"item_id": "new", "in_stock": True}]
    assert ranker.score(items=items, where={"in_stock": True}).items == [2, "new"]
    assert ranker.score(items={"item_id": [1, 2], "price": [None, -1]}, where={"price": {"min": 0}}).items == [1]


@pytest.mark.parametrize(
    ("keys", "field"),
    [
        ({"top_k": None}, "top_k"),
        ({"items": "ALL"}, "items"),
        ({"bids": [1.0]}, "bids"),
        ({"where": [1]}, "where"),
        ({"where": {"prize": 1}}, "where.prize"),
        ({"where": {"{age}": 1}}, "where.{age}"),
        ({"where": {"size": 1}}, "where.size"),
        ({"where": {"on_sale": True}}, "where.on_sale"),
        ({"where": {"price": "cheap"}}, "where.price"),
        ({"where": {"rating": [1, "good"]}}, "where.rating[1]"),
        ({"where": {"brand": [[1]]}}, "where.brand[0]"),
        ({"where": {"price": {}}}, "where.price"),
        ({"where": {"price": {"min": 1, "below": 2}}}, "where.price"),
        ({"where": {"price": {"min": "low"}}}, "where.price.min"),
        ({"where": {"price": {"max": True}}}, "where.price.max"),
        ({"where": {"price": {"max": [1]}}}, "where.price.max"),
        ({"where": {"released": {"max": "soon"}}}, "where.released.max"),
        ({"where": {"title": {"min": 1}}}, "where.title"),
        ({"where": {"brand": list(range(10_001))}}, "where.brand"),
        ({"exclude": 5}, "exclude"),
        ({"exclude": ""}, "exclude"),
        ({"exclude": [1, None]}, "exclude[1]"),
        ({"exclude": [True]}, "exclude[0]"),
        ({"exclude": [{"item_id": 1}]}, "exclude[0]"),
        ({"exclude": [1] * 100_001}, "exclude"),
        *(({"time": value}, "time") for value in ("noon", "", True, [1], 0, -1e10, 1e300, "9999-01-01", 20270115)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_request_names_its_field(ranker, keys, field):
    with pytest.raises(RequestError) as refusal:
        ranker.score(**{"items": "all", "top_k": 5} | keys)
    assert refusal.value.field == field


def test_the_limit_on_candidates_holds_only_for_the_reply(shop):
    with Ranker(shop / "bundle", device="cpu", max_candidates=20) as ranker:
        assert len(ranker.score(items="all", top_k=20).items) == 20
        with pytest.raises(RequestError, match="top_k: 21 is past the limit of 20"):
            ranker.score(items="all", top_k=21)


def test_scoring_stops_once_the_deadline_has_passed(ranker):
    with pytest.raises(OverloadError, match="deadline"):
        ranker.rank(ScoreRequest.of({"items": "all", "top_k": 5}), deadline=time.perf_counter())


def change(live):
    """Returns the ids that there are afterwards."""
    live.writer.put("item", [{"item_id": "new", "price": 3, "title": "Jug"}, {"item_id": 777, "in_stock": True}])
    live.writer.put("item", [{"item_id": 1, "in_stock": False}, {"item_id": "2", "price": 9999, "on_sale": True}])
    live.writer.put("item", [{"item_id": "brief"}, {"item_id": "6", "released": "2030-01-01", "shops": ["west"]}])
    for deleted in ("3", "4", "brief", "never there"):
        live.writer.delete("item", deleted)
    live.writer.put("item", [{"item_id": "4", "price": 1}])
    return [*(each for each in IDS if each != "3"), "new", 777]


def assert_changed(rank, ids):
    def found(**where):
        return set(rank(items="all", where=where).items)

    whole, listed = (rank(items=items) for items in ("all", ids))
    assert dict(zip(whole.items, whole.scores, strict=True)) == pytest.approx(
        dict(zip(listed.items, listed.scores, strict=True)), abs=1e-6
    )
    assert found(in_stock=True) == set(ids) - {"1", "4", "new"} == set(rank(items=ids, where={"in_stock": True}).items)
    assert found(in_stock=None) == {"4", "new"}
    assert found(title=["Jug", "Mug, no. 1"]) == {"new", "1", "41", "81", "121", "161"}
    assert found(price={"min": 9000}) == found(on_sale=True) == {"2"}
    assert found(released={"min": "2029-01-01"}) == found(shops="west") == {"6"}
    assert found(item_id=["new", "3", "brief"]) == {"new"}
    assert set(rank(items="all", exclude=["new", "777", 2]).items) == set(ids) - {"new", 777, "2"}


def test_all_follows_writes_and_feedback_and_a_restart(shop, tmp_path):
    live = Live(shop / "bundle", tmp_path)
    ids = change(live)
    live.send(*(event(f"e{at}", at % 2, item=item) for at, item in enumerate(["8", "new", "3", "stranger", "10A"])))
    for each in (live, Live(shop / "bundle", tmp_path)):
        assert_changed(lambda each=each, **keys: ask(each, **keys), ids)


def test_writes_in_several_layers(shop, tmp_path):
    live = Live(shop / "bundle", tmp_path)
    live.writer.put("item", [{"item_id": f"n{at}", "rating": 9, "price": at} for at in range(1500)])
    live.writer.put("item", [{"item_id": "n5", "rating": 1}, {"item_id": "last", "rating": 9, "on_sale": False}])
    live.writer.delete("item", "n6")
    expected = {*(f"n{at}" for at in range(1500)), "last"} - {"n5", "n6"}
    assert set(ask(live, top_k=5000, where={"rating": 9}).items) == expected
    assert ask(live, where={"on_sale": False}).items == ["last"]


def test_a_wrong_attribute_refuses_the_whole_write(shop, tmp_path):
    live = Live(shop / "bundle", tmp_path)
    with pytest.raises(RequestError, match=r"items\[1\].rating: expected a number"):
        live.writer.put("item", [{"item_id": "new"}, {"item_id": 1, "rating": "good"}])
    assert len(ask(live).items) == SIZE
    live.writer.put("item", [{"item_id": 1, "title": "long " * 2000}])
    assert ask(live, where={"title": "long " * 2000}).items == ["1"]


@pytest.mark.slow
def test_a_published_version_keeps_the_ids_and_attributes(shop, tmp_path):
    live, registry = Live(shop / "bundle", tmp_path / "state"), ModelRegistry.create(tmp_path / "models")
    ids = change(live)
    for round in range(2):  # the second learner starts from the first one's checkpoint
        learner = Learner(shop / "run", live.store, registry, Settings(label_window=0))
        live.send(*taste(600, f"round {round}", round))
        assert learner.round(final=True)
    number, _ = registry.current()
    assert number > 1
    with Ranker(registry.folder(number), device="cpu") as alone:
        assert_changed(lambda **keys: alone.score(user=USER, top_k=1000, **keys), ids)
    swapped = Live(registry.folder(number), tmp_path / "state")
    assert_changed(lambda **keys: ask(swapped, **keys), ids)

    # A version of an earlier format has no attributes. Its sample has the table's ids, and the state has the rest.
    earlier = shutil.copytree(
        registry.folder(number), tmp_path / "earlier", ignore=shutil.ignore_patterns("attributes")
    )
    Draft(earlier, BUNDLE).seal()
    live = Live(earlier, tmp_path / "state")
    assert set(ask(live).items) == set(ids)
    assert ask(live, where={"in_stock": False}).items == ["1"]


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_earlier_formats_rank_their_whole_catalog(name, tmp_path):
    with tarfile.open(Path(__file__).with_name("formats") / f"{name}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    number, _ = (registry := ModelRegistry(tmp_path / "models")).current()
    for bundle in (tmp_path / "bundle", registry.folder(number)):
        live = Live(bundle, tmp_path / "state")
        ranking = ask(live)
        assert set(ranking.items) == {*range(30), "new"} - {3}
        assert np.allclose(ranking.scores, ask(live, items=ranking.items, top_k=None).scores, atol=1e-6)
        assert ask(live, where={"price": 2, "genres": "g2"}).items == ["new"]
