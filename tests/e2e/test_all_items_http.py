"""`"items": "all"` through the server and `coldrank score`."""

import json
from datetime import date

import pytest

from live_support import metric, writable
from shop_support import SIZE, shop_id, write_shop
from support import coldrank, serving

REQUEST = {"user": {"user_id": 1}, "items": "all", "top_k": 5, "where": {"in_stock": True}, "exclude": ["0A"]}


@pytest.fixture(scope="module")
def bundle(built):
    return built("shop", write_shop) / "bundle"


def test_a_shop_takes_an_item_out_of_stock(bundle, tmp_path):
    with writable(bundle, tmp_path / "state") as client:
        reply = client.post("/score", json=REQUEST).json()
        assert reply == client.post("/score", json=REQUEST | {"items": list(map(shop_id, range(SIZE)))}).json()
        assert reply == json.loads(coldrank("score", bundle, input=json.dumps(REQUEST)).stdout)
        assert metric(client, "coldrank_candidates_total") == 2 * SIZE - 1

        assert client.put("/items", json={"items": [{"item_id": reply["items"][0], "in_stock": False}]}).is_success
        assert client.post("/score", json=REQUEST).json()["items"][:4] == reply["items"][1:]
        long = REQUEST | {"exclude": list(range(1000, 60_000)), "where": {"in_stock": False}}
        assert client.post("/score", json=long).json()["items"] == reply["items"][:1]
        assert client.get("/model").json()["attributes"]["released"] == "time"

        for request, field in ((REQUEST | {"where": {"stock": 1}}, "where.stock"), ({"top_k": 5}, "items")):
            refusal = client.post("/score", json=request)
            assert (refusal.status_code, refusal.json()["field"]) == (422, field)
        assert client.post("/score", json=REQUEST | {"timeout_ms": 1e-6}).status_code == 503
        body = client.get("/openapi.json").json()["paths"]["/score"]["post"]["requestBody"]
        keys = body["content"]["application/json"]["schema"]["properties"]
        assert {"where", "exclude", "time"} <= keys.keys()
        assert "all" in [option.get("const") for option in keys["items"]["anyOf"]]


def test_no_request_waits_for_a_module_to_be_imported(bundle_path):
    """pyarrow imports pandas on first use. That would stall every request, and make the queue refuse the next ones."""
    with serving(bundle_path, env={"PYTHONPROFILEIMPORTTIME": "1"}) as client:
        assert "import time:" in (until_ready := client.log())
        for items in ("all", [1], [{"item_id": "new"}], {"item_id": ["new"]}):
            request = {"items": items, "top_k": 1, "exclude": [2], "time": date.today().isoformat()}
            assert client.post("/score", json=request).status_code == 200
        assert client.log() == until_ready
