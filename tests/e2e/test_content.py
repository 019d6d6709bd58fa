"""New items are ranked by their vectors and titles, as a client sees it."""

import json

import pytest

from content_support import ITEMS, LENGTH, NEW_ITEMS, World, content_model
from docs_support import run_examples
from live_support import writable

pytestmark = pytest.mark.slow
NEW = list(range(ITEMS, ITEMS + NEW_ITEMS))


def as_objects(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("effect", "tastes", "least"), [("vectors", True, 0.9), ("vectors", False, 0.7), ("text", False, 0.8)]
)
def test_new_items_recover_most_of_the_gap_to_the_true_model(built, tmp_path, effect, tastes, least):
    world = World((effect,))
    with writable(content_model(built, effect, tastes=tastes) / "bundle", tmp_path, "--timeout-ms", 60_000) as http:

        def scores(user, items):
            return http.post("/score", json={"user": {"user_id": user}, "items": items}).json()["scores"]

        assert http.get("/model").json()["engine"] == "native"
        assert abs(world.share_of_gap(lambda user: scores(user, NEW))) < 0.05
        sent = scores(3, world.items(NEW))
        assert http.put("/items", json={"items": as_objects(world.items(NEW))}).status_code == 200
        assert scores(3, NEW) == pytest.approx(sent, abs=1e-4)
        assert world.share_of_gap(lambda user: scores(user, NEW)) > least
        if tastes:
            check_refusals(http)


def check_refusals(http):
    short, holed = [0.5] * (LENGTH - 1), [0.5] * (LENGTH - 1) + [None]
    item = {"item_id": 1, "picture": short}
    for method, route, body, field in (
        ("POST", "/score", {"items": [{"item_id": 2}, item]}, "items[1].picture"),
        ("POST", "/score", {"items": {"item_id": [1], "picture": [holed]}}, "items.picture[0]"),
        ("POST", "/score", {"user": {"taste": ["NaN"] * LENGTH}, "items": [1]}, "user.taste"),
        ("POST", "/score", {"items": [1], "where": {"picture": 1}}, "where.picture"),
        ("PUT", "/items", {"items": [item]}, "items[0].picture"),
        ("PUT", "/users", {"users": [{"user_id": 1, "taste": [1e39] * LENGTH}]}, "users[0].taste"),
        ("POST", "/feedback", {"events": [item | {"event_id": 1, "click": 1}]}, "events[0].picture"),
    ):
        reply = http.request(method, route, json=body)
        assert (reply.status_code, reply.json()["field"]) == (422, field)


def test_the_manuals_example(tmp_path):
    *_, sent, written = run_examples("docs/content.md", tmp_path, "An example")
    assert (json.loads(sent)["items"], json.loads(written)["items"]) == (["near", "far"], ["sale", "plain"])
