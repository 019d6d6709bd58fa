"""The service, as a client sees it."""

import ctypes.util
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from coldrank import Ranker
from coldrank_training.metrics import Evaluator
from support import coldrank, serving

REQUEST = {"user": {"user_id": 7, "age": 31}, "context": {"tab": 1}, "items": [5, "68", 99_999], "top_k": 2}
no_gpu = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has an NVIDIA driver")


@pytest.fixture(scope="module")
def client(bundle_path):
    with serving(bundle_path, "--max-body-mb", 2, "--timeout-ms", 60_000) as client:
        yield client


def metric(client, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_the_reply_is_the_rankers(client, bundle_path):
    with Ranker(bundle_path) as ranker:
        expected = ranker.score(**REQUEST)
    assert client.post("/score", json=REQUEST).json() == {
        "model": expected.model,
        "items": expected.items,
        "scores": pytest.approx(expected.scores.tolist()),
        "unknown_items": 1,
    }
    assert client.post("/score", json={"items": []}).json()["scores"] == []


def test_gauc_over_http_equals_the_offline_figure(client, bundle_path, spec_path, tmp_path):
    rows = duckdb.sql(f"from '{spec_path.parent}/log-000.parquet' where user_id < 60 order by time desc limit 400")
    rows.write_csv(str(tmp_path / "log.csv"))
    log = rows.fetchnumpy()
    bodies = (
        {"user": {"user_id": str(user)}, "context": {"tab": int(tab)}, "items": [int(item)]}
        for user, tab, item in zip(log["user_id"], log["tab"], log["item_id"], strict=True)
    )
    served = Evaluator(log["click"], log["user_id"])(
        np.array([client.post("/score", json=b).json()["scores"][0] for b in bodies])
    )
    offline = json.loads(coldrank("evaluate", bundle_path, "--log", tmp_path / "log.csv", "--json").stdout)
    assert [served.gauc, served.auc, served.logloss] == pytest.approx(
        [offline["gauc"], offline["auc"], offline["logloss"]], abs=1e-4
    )


def test_fifty_thousand_candidates(client):
    reply = client.post("/score", json={"items": [at % 1200 for at in range(50_000)]}).json()
    assert len(reply["scores"]) == 50_000
    assert reply["scores"][48_000:49_200] == pytest.approx(reply["scores"][:1200], abs=1e-6)


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"", 422, "body"),
        (b'{"items": [1', 422, "body"),
        (b"\xff\xfe", 422, "body"),
        (b"[]", 422, "body"),
        (b"{}", 422, "items"),
        (b'{"items": [1], "topk": 3}', 422, "topk"),
        (b'{"items": [1], "top_k": "3"}', 422, "top_k"),
        (b'{"items": [1], "user": {"age": NaN}}', 422, "user.age"),
        (b'{"items": [1], "user": {"age": 1e999}}', 422, "user.age"),
        (b'{"items": [1], "user": {"Age": 3}}', 422, "user.Age"),
        (b'{"items": [null]}', 422, "items[0]"),
        (b'{"items": [123456789012345678901234567890]}', 422, "items[0]"),
        (b'{"items": [1], "user": {"region": "%s"}}' % (b"x" * 5000), 422, "user.region"),
        (b'{"items": [1], "user": {"liked_genres": [%s1]}}' % (b"1," * 5000), 422, "user.liked_genres"),
        (b'{"items": [%s]}' % (b"[" * 900 + b"]" * 900), 422, "items[0]"),
        (b"[" * 100_000, 422, "body"),
        (b'{"items": [%s1]}' % (b"1," * 100_000), 422, "items"),
        (b" " * (3 << 20), 413, None),
    ],
    ids=lambda value: str(value[:30] if isinstance(value, bytes) else value),
)
def test_bad_input_gets_a_4xx_that_names_the_field(client, body, status, field):
    reply = client.post("/score", content=body)
    assert (reply.status_code, reply.json().get("field")) == (status, field)
    assert len(reply.content) < 600
    assert "Traceback" not in client.log()


def test_health_and_model(client):
    assert client.get("/healthz").status_code == 200
    model = client.get("/model").json()
    assert model["hidden"] == [32, 16]
    assert {"price", "region_x_brand", "clicked"} <= set(model["features"])
    assert model["version"] == client.get("/readyz").json()["model"]


def test_the_openapi_example_works(client):
    operation = client.get("/openapi.json").json()["paths"]["/score"]["post"]
    reply = client.post("/score", json=operation["requestBody"]["content"]["application/json"]["example"]).json()
    assert (len(reply["scores"]), reply["unknown_items"]) == (2, 0)
    snapshot = re.findall(r'(?:src|href)="(.*?)"', client.get("/docs").text)
    assert [client.get(f"/{path}").status_code for path in snapshot] == [200] * 3


@pytest.mark.slow
def test_metrics_add_up_over_workers(bundle_path):
    with serving(bundle_path, "--workers", 2, "--timeout-ms", 60_000) as client, ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda _: client.post("/score", json=REQUEST, headers={"connection": "close"}), range(40))
        )
        assert len({reply.text for reply in replies}) == 1
        client.post("/score", json={})
        assert [metric(client, "coldrank_requests_total", status=status) for status in ("200", "422")] == [40, 1]
        for stage in ("parse", "queue", "features", "network", "top_k", "reply"):
            assert metric(client, "coldrank_stage_seconds_count", stage=stage) == 40


def test_it_listens_on_loopback_and_talks_to_nobody_else(client):
    client.post("/score", json=REQUEST)
    connections = psutil.Process(client.process.pid).net_connections()
    assert {address.ip for each in connections for address in (each.laddr, each.raddr) if address} == {"127.0.0.1"}


def test_telemetry_is_off_before_the_library_loads():
    check = "import os, sys, coldrank; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", check], env=env, text=True).split() == ["1", "False"]


@no_gpu
def test_auto_says_what_it_chose(client):
    assert "no NVIDIA driver" in client.log()
    assert client.get("/model").json()["device"] == "cpu"


@no_gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_cuda_fails_loudly(bundle_path, workers):
    result = coldrank("serve", bundle_path, "--device", "cuda", "--workers", workers, "--port", 0, timeout=120)
    assert result.returncode == 1
    assert "CUDA is not in use" in result.stderr


@no_gpu
def test_a_silent_fall_back_to_the_cpu_is_caught(bundle_path):
    from coldrank.bundle.bundle import Bundle
    from coldrank.engines.session import Session
    from coldrank.errors import DeviceError

    with pytest.raises(DeviceError):
        Session(Bundle(bundle_path).graph("pair"), bundle_path, "cuda")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(bundle_path, tmp_path):
    with serving(
        bundle_path, "--state", tmp_path / "state", "--timeout-ms", 60_000, env={"COLDRANK_TOKEN": "t" * 20}
    ) as client:
        # Without this, a deadline of a nanosecond would rightly get its 503.
        document = client.get("/openapi.json").json()
        body = document["paths"]["/score"]["post"]["requestBody"]["content"]["application/json"]["schema"]
        del body["properties"]["timeout_ms"]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", str(client.base_url)]
        options = ["--checks", checks, "--seed", "1", "--max-examples", "25", "--phases", "examples,coverage,fuzzing"]
        result = subprocess.run(
            [*command, *options, "-H", f"Authorization: Bearer {'t' * 20}"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert metric(client, "coldrank_requests_total") > 25
