"""`explain` shows the values that a request was scored with."""

import json
import math
from collections import Counter

import pyarrow.parquet as pq
import pytest

from coldrank import Ranker
from coldrank.errors import RequestError
from coldrank.features.values import key_of
from coldrank.request import ScoreRequest
from docs_support import run_examples
from live_support import LATER, TOKEN, Live, event, writable
from shop_support import shop_items, write_shop
from support import serving
from timed_support import timed_model

BODY = {"user": {"user_id": 7}, "items": [1, 2], "explain": True}


@pytest.fixture(scope="module")
def shop(built):
    return built("shop", write_shop)


@pytest.fixture(scope="module")
def ranker(shop):
    with Ranker(shop / "bundle") as ranker:
        yield ranker


@pytest.mark.parametrize(
    "asked", [{"items": "all", "top_k": 5}, {"items": ["5A", "3", 8, "10A"], "top_k": 2, "exclude": [3]}]
)
def test_each_item_of_the_reply_has_the_values_of_its_table(asked, ranker, shop):
    ranking = ranker.score(user={"user_id": 7}, context={"tab": 2}, explain=True, **asked)
    plain = ranker.score(user={"user_id": 7}, context={"tab": 2}, **asked)
    assert (ranking.scores.tolist(), plain.explanation) == (plain.scores.tolist(), None)
    assert "explain" not in plain.reply()
    [user] = (row for row in pq.read_table(shop / "users.parquet").to_pylist() if row["user_id"] == 7)
    items, shown = {row["item_id"]: row for row in shop_items(shop)}, ranking.explanation
    assert (shown["user"]["values"]["age"], shown["user"]["values"]["tab"]) == (user["age"], 2)
    for identifier, explained in zip(ranking.items, shown["items"], strict=True):
        values, row = explained["values"], items[str(identifier)]
        assert str(values["item_id"]) == str(identifier)
        assert [values[name] for name in ("brand", "price", "genres")] == [row["brand"], row["price"], row["genres"]]
        assert values["listed"] == row["listed"].isoformat() + "Z"
        assert values["age_x_price"] == [user["age"], row["price"]]
    features = {*shown["user"]["values"], *shown["items"][0]["values"]}
    assert features >= set(ranker.bundle.snapshot.encoder.features)


def test_sent_values_and_what_the_model_has_never_seen(ranker, shop):
    items = [{"item_id": "new", "brand": "Ünknown", "genres": ["g1", "g2"]}, {"item_id": "1", "price": 2.5}]
    user, time = {"user_id": "stranger", "liked_genres": ["g2", "g3"]}, "2026-01-02T09:30:00Z"
    shown = ranker.score(user=user, items=items, time=time, explain=True).explanation
    new, old = shown["items"]
    assert (shown["time"], shown["user"]["values"]["hour"], shown["user"]["values"]["age"]) == (time, 9, None)
    assert (shown["user"]["values"]["user_id"], "user_id" in shown["user"]["unseen"]) == ("stranger", True)
    assert (new["values"]["brand"], new["values"]["price"], new["values"]["days"]) == ("Ünknown", None, None)
    assert (new["unseen"], new["values"]["likes_genre"]) == (["item_id", "brand"], {"shared": ["g2"]})
    assert (old["values"]["price"], "brand" in old["unseen"]) == (2.5, False)
    assert old["values"]["days"]["minutes"] == pytest.approx((32 * 24 + 8.5) * 60, rel=1e-5)
    views = Counter(pq.read_table(shop / "log-000.parquet")["item_id"].to_pylist())
    assert 0 < old["values"]["item_rate"]["views"] <= views["1"]


def test_live_counters_and_writes(built, tmp_path):
    live = Live(timed_model(built, label=True) / "bundle", tmp_path)
    live.writer.put("item", [{"item_id": "fresh", "brand": "unheard of"}])
    live.send(event("a", 1, item="fresh"), event("b", 0, item="fresh", at=600))
    live.version.latest()
    request = {"user": {"user_id": 1}, "items": ["fresh", "never"], "time": LATER + 660, "explain": True}
    shown = live.version.rank(ScoreRequest.of(request)).explanation
    fresh, never = (each["values"] for each in shown["items"])
    assert fresh["trend"] == {
        "views": {"10m": pytest.approx(1.5)},
        "clicks": {"10m": pytest.approx(0.5)},
        "minutes_since": pytest.approx({"first": 11, "last": 1, "last_click": 11, "newest_event": 1}, abs=1e-3),
    }
    assert fresh["repeats"]["views"]["1h"] == pytest.approx(1 + math.pow(0.5, 1 / 6), rel=1e-5)
    assert (fresh["brand_rate"], fresh["brand"]) == ({"clicks": 1, "views": 2}, {"key": str(key_of("unheard of"))})
    assert shown["user"]["values"]["clicked"][0] == "fresh"
    assert never["trend"]["minutes_since"] == {"first": None, "last": None, "last_click": None, "newest_event": 1}
    assert never["goes_with"] == {"sums": {"1d": 0, "30d": 0}, "largest": 0}


@pytest.mark.parametrize("items", ['["never seen"]', '{"item_id": ["never seen"], "price": [2]}'])
def test_ids_that_stay_in_the_body_are_spelt(ranker, items):
    ranking = ranker.rank(ScoreRequest.parse(f'{{"items": {items}, "explain": true}}'.encode()))
    assert ranking.explanation["items"][0]["values"]["item_id"] == "never seen"


def test_no_items_and_too_many(ranker):
    assert ranker.score(items=["1"], exclude=["1"], explain=True).explanation["items"] == []
    assert ranker.score(items="all", top_k=3, where={"brand": []}, explain=True).explanation["items"] == []
    assert len(ranker.score(items=list(range(1001)), top_k=3, explain=True).explanation["items"]) == 3
    with pytest.raises(RequestError, match="explain: covers up to 1,000 items"):
        ranker.score(items=list(range(1001)), explain=True)


def status(client, token, body=BODY):
    return client.post("/score", json=body, headers={"authorization": f"Bearer {token}".strip()}).status_code


@pytest.mark.slow
def test_only_the_write_token_opens_it(bundle_path, tmp_path):
    slow = {"COLDRANK_TIMEOUT_MS": "100000"}
    with writable(bundle_path, tmp_path, env=slow | {"COLDRANK_SCORE_TOKEN": "scorer"}) as client:
        assert [status(client, token) for token in ("", "scorer", TOKEN)] == [401, 401, 200]
        assert [status(client, token, BODY | {"explain": False}) for token in ("scorer", TOKEN)] == [200, 401]
        reply = client.post("/score", json=BODY, headers={"authorization": f"Bearer {TOKEN}"}).json()
    with Ranker(bundle_path) as ranker:
        assert reply["explain"] == ranker.score(**BODY).explanation
    with serving(bundle_path, env=slow) as client:
        assert [status(client, token) for token in ("", TOKEN)] == [403, 403]


@pytest.mark.slow
def test_the_example_of_the_manual(bundle_path, tmp_path):
    (tmp_path / "bundle").symlink_to(bundle_path)
    [reply] = map(json.loads, run_examples("docs/explain.md", tmp_path))
    new = reply["explain"]["items"][1]
    assert (new["values"]["price"], new["values"]["likes_genre"], new["unseen"]) == (4.5, {"shared": []}, ["item_id"])
