"""Tokens, logs, metrics and the server's own documentation."""

import re

import httpx
import pytest

from coldrank.bundle.bundle import Bundle
from coldrank.http.settings import SECRETS, Settings
from live_support import TOKEN, altered, event, log_lines, metric, writable
from support import coldrank, serving

SCORE_TOKEN = "score-secret-77c2"
ODD = 'br"and\\}\n<script>'  # the name of the column `brand` here
SCORING = {"authorization": f"Bearer {SCORE_TOKEN}"}
WRITES = [("PUT", "/items"), ("PUT", "/users"), ("DELETE", "/items/1"), ("DELETE", "/users/1"), ("POST", "/feedback")]


@pytest.fixture(scope="module")
def server(bundle_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    bundle = altered(bundle_path, folder / "b", lambda _, text: text.replace('"brand"', r'"br\"and\\}\n<script>"'))
    variables = {"COLDRANK_SCORE_TOKEN": SCORE_TOKEN, "COLDRANK_ACCESS_LOG": "1", "COLDRANK_TIMEOUT_MS": "100000"}
    with writable(bundle, folder / "state", env=variables) as client:
        yield client


@pytest.mark.parametrize(("method", "path"), [*WRITES, ("POST", "/score"), ("GET", "/model")])
def test_each_token_opens_only_its_own_endpoints(server, method, path):
    right, other = (TOKEN, SCORE_TOKEN) if (method, path) in WRITES else (SCORE_TOKEN, TOKEN)
    for value in ("", "Bearer", f"Bearer {other}", f"Bearer {right[:-1]}", f"Bearer {right}x", f"Basic {right}"):
        reply = server.request(method, path, headers={"authorization": value})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert server.request(method, path, headers={"authorization": f"bearer {right}"}).status_code in (200, 422)


def test_probes_need_no_token(server):
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"):
        assert httpx.get(server.base_url.join(path), trust_env=False, verify=False, timeout=120).status_code == 200


@pytest.mark.parametrize("has", ["token", "state"])
def test_writes_are_off_without_both_a_token_and_state(bundle_path, tmp_path, has):
    variables = {"COLDRANK_TOKEN": TOKEN} if has == "token" else {"COLDRANK_TOKEN": "", "COLDRANK_STATE": str(tmp_path)}
    with serving(bundle_path, "--drain-s", 0, env=variables) as client:
        for token in (f"Bearer {TOKEN}", "Bearer"):
            assert {client.request(*write, headers={"authorization": token}).status_code for write in WRITES} == {403}
        assert "Writes are off" in client.log()


def test_every_setting_is_a_flag_and_a_variable_but_tokens_are_never_shown(monkeypatch):
    monkeypatch.setenv("COLDRANK_TOKEN", TOKEN)
    text = re.sub(r"\s+", "", coldrank("serve", "--help").stdout)
    for name in Settings.model_fields.keys() - {"bundle"}:
        assert f"COLDRANK_{name.upper()}" in text
        assert (f"--{name.replace('_', '-')}" in text) == (name not in SECRETS)
    assert TOKEN not in text + repr(Settings(bundle="b"))


def test_logs_are_json_with_request_ids_and_no_values(server):
    made = server.post("/score", json={"user": {"age": "private"}, "items": [1]}, headers=SCORING)
    given = server.delete("/users/private?private", headers={"x-request-id": "trace-1"})
    server.put("/items", json={"items": [{"item_id": "private", "private": 1}]}, headers={"x-request-id": "a b"})
    server.get("/private")
    lines = {line.get("request_id"): line for line in log_lines(server)}
    assert lines[made.headers["x-request-id"]].items() >= {"status": 422, "route": "/score"}.items()
    assert (given.headers["x-request-id"], lines["trace-1"]["status"], "a b" in lines) == ("trace-1", 200, False)
    assert not re.search(f"private|{TOKEN}|{SCORE_TOKEN}", server.log())


def test_skew_metrics_count_what_the_model_is_fed(server, bundle_path):
    def counts():
        values = (metric(server, "coldrank_feature_values_total", feature=ODD, state=s) for s in ("missing", "unknown"))
        return [value or 0 for value in (*values, metric(server, "coldrank_score_count"))]

    before = counts()
    items = [{"item_id": "a"}, *[{"item_id": "b", ODD: "'; DROP TABLE rows; --"}] * 3]
    server.put("/items", json={"items": items}).raise_for_status()
    server.post("/score", json={"items": ["a", "b", "b", "b"], "top_k": 1}, headers=SCORING).raise_for_status()
    assert [now - was for now, was in zip(counts(), before, strict=True)] == [1, 3, 4]
    assert metric(server, "coldrank_feature_training_share", feature=ODD, state="missing") == 0
    assert metric(server, "coldrank_model_age_seconds") > 0
    gaps = Bundle(bundle_path).snapshot.origin.gaps
    assert 0 < gaps["item_id"].unknown < 0.05  # items that were shown once
    assert 0 < gaps["clicked"].missing < 0.2  # rows before a user's first click


def test_the_documents_examples_work_and_its_page_loads_nothing(server):
    document = server.get("/openapi.json").json()
    assert {
        (method.upper(), path.replace("{id}", "1")) for path, each in document["paths"].items() for method in each
    } > {*WRITES}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            example = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
            headers = SCORING if operation.get("security") == [{"scoring": []}] else {}
            assert server.request(method, path, json=example, headers=headers).status_code == 200, path
    assert server.post("/feedback", json={"events": [event("example")]}).json()["duplicates"] == 1
    page = server.get("/docs").text
    assert ("openapi.json" in page, re.findall(r"https?:|[\"']//", page)) == (True, [])
