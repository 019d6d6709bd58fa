"""Live items and users. The independent answer is a plain `Ranker` that is given the same values in the request."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest

from coldrank import Ranker
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.live import checkpoints
from coldrank.request import ScoreRequest
from coldrank.spec import Spec, load_spec
from live_support import Live, altered, event, writable
from support import train_quickly

BLANK = {"brand": "", "price": "", "genres": [], "noise_colour": "", "noise_weight": ""}


@pytest.fixture(scope="module")
def plain(bundle_path):
    with Ranker(bundle_path, device="cpu", threads=1) as ranker:
        yield lambda items, **user: pytest.approx(
            ranker.score(user={"user_id": 1} | user, items=items).scores, abs=1e-6
        )


@pytest.fixture
def live(bundle_path, tmp_path):
    return Live(bundle_path, tmp_path / "state")


@pytest.fixture(scope="module")
def server(bundle_path, tmp_path_factory):
    with writable(bundle_path, tmp_path_factory.mktemp("state"), "--workers", 2) as client:
        yield client


def test_layers_agree_with_a_dict():
    random, layers, expected, asked = np.random.default_rng(0), Layers(), {}, np.arange(30_000)
    for step, size in enumerate([20_000, 1500, *random.integers(1, 200, 60), 9000, 3]):
        keys, width = random.choice(30_000, size, replace=False), step % 3 + 1
        earlier = layers, layers.over(asked, {"a": np.full((len(asked), 1), -1)})["a"]
        layers = layers.plus(Table(KeyIndex(keys), {"a": np.full((size, width), step)}))
        expected |= dict.fromkeys(keys.tolist(), step)
        assert len(layers.tables) <= 4
    assert layers.over(asked, {"a": np.full((30_000, 1), -1)})["a"][:, 0].tolist() == [
        expected.get(k, -1) for k in asked
    ]
    assert np.array_equal(earlier[0].over(asked, {"a": np.full((30_000, 1), -1)})["a"], earlier[1])


def test_put_merges_and_null_is_missing(live, plain):
    live.writer.put("item", [{"item_id": 2, "price": 900}, {"item_id": "new", "brand": 3}])
    live.writer.put("item", [{"item_id": "2", "brand": None}, {"item_id": "new", "genres": "g1|g2", "play_time": 1}])
    expected = [{"item_id": 1}, {"item_id": 2, "price": 900, "brand": ""}]
    ranking = live.rank([1, 2, "new", "other"])
    assert ranking.scores == plain(
        [*expected, {"item_id": "new", "brand": 3, "genres": ["g1", "g2"]}, {"item_id": "other"}]
    )
    assert ranking.unknown_items == 1


def test_the_request_beats_a_live_value(live, plain):
    live.writer.put("item", [{"item_id": key, "price": 900, "brand": 1} for key in (2, 3)])
    expected = [{"item_id": 2, "price": 1, "brand": 1}, {"item_id": 3, "price": 900, "brand": 1}]
    assert live.rank([{"item_id": 2, "price": 1}, {"item_id": 3}]).scores == plain(expected)


def test_delete_hides_the_bundles_row_for_good(live, plain):
    live.writer.delete("item", "2")
    assert (live.rank([2]).unknown_items, live.rank([2]).scores) == (1, 0)
    live.writer.put("item", [{"item_id": 2, "price": 5}])
    assert (live.rank([2]).unknown_items, live.rank([2]).scores) == (0, plain([{"item_id": 2} | BLANK | {"price": 5}]))


def test_users(live, plain):
    live.writer.put("user", [{"user_id": 1, "age": 70, "clicked": [5, 6]}])
    assert live.rank([1, 2]).scores == plain([1, 2], age=70, clicked=[5, 6])
    live.writer.delete("user", 1)
    assert [live.inputs()[name] for name in ("age", "region", "clicked")] == [[], [], []]


def test_writes_outlive_a_swap_to_a_model_that_reads_other_columns(bundle_path, tmp_path, plain):
    """The first model ignores `price`, and has the kinds of `brand` and `noise_weight` the other way round."""

    def other_columns(name, text):
        text = text.replace('"price"', '"cost"').replace('"brand"', "\0")
        text = text.replace('"noise_weight"', '"brand"').replace("\0", '"noise_weight"')
        if name == "spec.json":
            spec = json.loads(text)
            spec["data"]["ignore"].append("price")
            return json.dumps(spec)
        return text

    first = Live(altered(bundle_path, tmp_path / "first", other_columns), tmp_path / "state")
    first.writer.put("item", [{"item_id": 2, "price": 900, "brand": 4, "noise_weight": "heavy"}])
    second = Live(bundle_path, tmp_path / "state")
    assert second.rank([2]).scores == plain([{"item_id": 2, "price": 900, "brand": 4, "noise_weight": ""}])


def test_scoring_goes_on_while_the_store_is_locked(live, bundle_path, tmp_path, plain):
    other = Live(bundle_path, tmp_path / "state")
    other.writer.put("item", [{"item_id": 2, "price": 900}])
    with ThreadPoolExecutor(1) as scorer, other.store.exclusive():
        assert scorer.submit(live.rank, [2]).result().scores == plain([{"item_id": 2, "price": 900}])


def scores(client, items):
    reply = client.post("/score", json={"user": {"user_id": 1}, "items": items, "timeout_ms": 1e5})
    return reply.raise_for_status().json()["scores"]


def test_a_write_shows_whole_and_at_once_on_every_worker(server, plain):
    ids, writing = [f"twin {at}" for at in range(50)], True

    def watch():
        with httpx.Client(base_url=server.base_url, trust_env=False, timeout=120) as client:
            seen = [np.ptp(scores(client, ids))]
            while writing and len(seen) < 500:
                seen.append(np.ptp(scores(client, ids)))
            return max(seen)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            for brand in range(25):
                server.put("/items", json={"items": [{"item_id": i, "brand": brand} for i in ids]}).raise_for_status()
                with httpx.Client(base_url=server.base_url, trust_env=False, timeout=120, verify=False) as anywhere:
                    assert np.array(scores(anywhere, ids[:1])) == plain([{"item_id": ids[0], "brand": brand}])
        finally:
            writing = False
        assert watcher.result() < 1e-6


def test_a_frozen_worker_fails_no_write_and_misses_none(server, plain):
    workers = [each for each in psutil.Process(server.process.pid).children() if each.net_connections()]
    with ExitStack() as stack:
        clients = {}
        while len(clients) < 2:  # one connection to each worker
            client = stack.enter_context(
                httpx.Client(base_url=server.base_url, headers=server.headers, trust_env=False, timeout=120)
            )
            address = client.get("/healthz").extensions["network_stream"].get_extra_info("client_addr")
            [worker] = (each for each in workers if address in [tuple(own.raddr) for own in each.net_connections()])
            clients[worker] = client
        (frozen, its_client), (_, writer) = clients.items()
        frozen.suspend()
        try:
            for brand in (1, 2, 3):
                assert writer.put("/items", json={"items": [{"item_id": "ice", "brand": brand}]}).status_code == 200
        finally:
            frozen.resume()
        assert np.array(scores(its_client, ["ice"])) == plain([{"item_id": "ice", "brand": 3}])


def test_an_id_with_a_slash_can_be_deleted(server):
    def unknown():
        return server.post("/score", json={"items": ["a/b c"], "timeout_ms": 1e5}).json()["unknown_items"]

    assert (server.put("/items", json={"items": [{"item_id": "a/b c"}]}).json(), unknown()) == ({"written": 1}, 0)
    assert (server.delete("/items/a%2Fb%20c").status_code, unknown()) == (200, 1)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"item_id": 8, "price": "cheap"}, "items[1].price"),
        ({"item_id": 8, "prize": 1}, "items[1].prize"),
        ({"item_id": 8, "age": 1}, "items[1].age"),
        ({"price": 1}, "items[1].item_id"),
        ({"item_id": 8, "genres": [["g1"]]}, "items[1].genres"),
        ({"item_id": 8, "play_time": "x" * 70_000}, "items[1]"),
        ({"item_id": 8, "play_time": json.loads("[" * 300 + "]" * 300)}, "items[1]"),
        (8, "items.1"),
    ],
)
def test_a_bad_row_voids_its_batch(server, row, field):
    before = scores(server, [7])
    reply = server.put("/items", json={"items": [{"item_id": 7, "price": 900}, row]})
    assert (reply.status_code, reply.json()["field"], scores(server, [7])) == (422, field, before)


def test_limits_on_writes(server):
    reply = server.put("/users", json={"users": [{"user_id": "many"}] * 10_001})
    assert (reply.status_code, "10,000" in reply.text) == (422, True)
    assert server.put("/users", json={"users": []}).json() == {"written": 0}
    assert [server.put("/users", content=body).status_code for body in (b"", b"[]", b"{")] == [422] * 3
    assert server.delete("/users/").status_code == 422


def test_rewritten_items_are_not_encoded_again_for_a_request(live, plain, monkeypatch):
    """Through many rewrites, which move the items' tensors to new arrays while an older snapshot is still read."""
    random, prices, ids = np.random.default_rng(0), {}, list(range(1200))
    snapshots = []
    for size in (1, 700, 3, 1200, 900, 1200, 40):
        written = {int(key): float(random.integers(1, 500)) for key in random.choice(1200, size, replace=False)}
        live.writer.put("item", [{"item_id": key, "price": price} for key, price in written.items()])
        prices |= written
        expected = plain([{"item_id": key, "price": prices.get(key)} for key in ids])
        assert live.rank(ids).scores == expected
        snapshots.append((live.version.live, expected))
    assert len(live.version.live.tensors["item_hidden"]) <= 4 * len(ids)
    monkeypatch.delattr(live.version.ranker.engine, "prepare_items")
    request = ScoreRequest.of({"user": {"user_id": 1}, "items": ids})
    for snapshot, expected in snapshots:
        assert live.version.ranker.rank(request, snapshot).scores == expected


@pytest.mark.parametrize("engine", ["native", "onnxruntime", "torch"])
def test_counters_reach_written_items_and_those_of_the_bundle(built, spec_path, tmp_path, engine):
    """The answer comes from items that are encoded for the request, because it gives their price."""

    def export(path):
        spec = load_spec(spec_path).model_dump(exclude_defaults=True)
        spec["features"]["item"]["item_rate"] = {"counter": ["item_id"]}
        train_quickly(spec_path, spec=Spec.model_validate(spec).with_settings("train", epochs=1)).export(path)

    live = Live(built("counted", export), tmp_path / "state", engine=engine)
    ids = [1, 2, 3, 4, "new", "stranger"]
    live.writer.put("item", [{"item_id": key, "brand": "rare"} for key in (2, "new")])
    seen = [live.rank(ids).scores]
    for turn, item in enumerate(ids):
        live.send(*(event(f"{turn}-{at}", 1, user=9, item=item) for at in range(30)))
        seen.append(live.rank(ids).scores)
        assert seen[-1][turn] != seen[-2][turn]
        stored = live.version.ranker.inputs(ScoreRequest.of({"items": ids}), live.version.live)["item"]["price"][:, 0]
        inline = [
            {"item_id": key, "price": "" if np.isnan(price) else price}
            for key, price in zip(ids, stored.tolist(), strict=True)
        ]
        assert seen[-1] == pytest.approx(live.rank(inline).scores, abs=1e-4)
    assert live.rank(ids).unknown_items == 1
    checkpoints.save(live.version.latest(), live.store)
    assert Live(live.bundle.folder.path, live.folder, engine=engine).rank(ids).scores == pytest.approx(
        seen[-1], abs=1e-4
    )
