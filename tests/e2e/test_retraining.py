"""The whole loop, with the commands of docs/retraining.md against a real server."""

import json

import pytest
import yaml

from coldrank.bundle.registry import ModelRegistry
from coldrank.live.opening import open_store
from coldrank.traffic.report import report
from docs_support import blocks, run_examples
from live_support import event, eventually, taste, writable
from retrain_support import first_day, with_data

PAGE = "docs/retraining.md"


@pytest.mark.slow
def test_serve_feedback_export_warm_start_shadow_split_promote_and_roll_back(built, tmp_path):
    spec, first = first_day(built, tmp_path)
    (tmp_path / "run-0").rename(tmp_path / "run")
    (tmp_path / "log-000.parquet").rename(tmp_path / "log.parquet")
    spec.write_text(spec.read_text().replace("epochs: 4", "epochs: 20"))
    with_data(spec, **yaml.safe_load(blocks(PAGE, "yaml")[0])["data"])
    registry, sent = ModelRegistry.create(tmp_path / "models"), {}
    registry.publish(built("first-day-bundle", first.export))
    old = registry.summary(1).id

    def follow(section):
        return "".join(run_examples(PAGE, tmp_path, section, client=client))

    def send(rows):
        client.post("/feedback", json={"events": rows}).raise_for_status()
        for row in rows:
            sent[row["event_id"]] = sent.get(row["event_id"], {}) | row

    def score(user=1):
        request = {"user": {"user_id": user}, "items": ["hit", "dud"], "explain": True}
        return client.post("/score", json=request).raise_for_status().json()

    def assert_counted_once(model):
        for user in range(100, 300, 10):  # the first log has none of them
            reply, own = score(user), [row["click"] for row in sent.values() if row["user_id"] == user]
            assert reply["model"] == model
            assert reply["explain"]["user"]["values"]["user_rate"] == {"clicks": sum(own), "views": len(own)}

    def shadowed():
        assert client.post("/score", json={"user": {"user_id": 1}, "items": [1, 2]}).json()["model"] == old
        versions = report(registry, open_store(tmp_path / "state")).versions
        return any(each.role == "shadow" and each.requests for each in versions)

    with writable(tmp_path / "models", tmp_path / "state", "--timeout-ms", 60_000) as client:
        send(taste(3000))
        send([event("clicked late", user=100), event("clicked after the export", user=110)])
        send([{"event_id": "clicked late", "click": 1}])
        printed = follow("The daily job")
        assert "3,002 rows" in printed
        assert "earlier run" in printed
        assert "run-2/report.html" in printed
        send([{"event_id": "clicked after the export", "click": 1}, *taste(300, "meanwhile", seed=1)])
        new = registry.summary(2).id
        eventually(shadowed)
        assert_counted_once(old)

        follow("Try it on some users")
        eventually(lambda: {score(user)["model"] for user in range(100)} == {old, new})
        send(taste(300, "during the split", seed=2))
        assert sum(each.events for each in eventually(lambda: _outcomes(registry, tmp_path))) == 300

        follow("Promote it")
        eventually(lambda: {score(user)["model"] for user in range(30)} == {new})
        hit, dud = score()["scores"]
        assert hit > 0.7 > 0.3 > dud
        assert_counted_once(new)

        send(taste(300, "after the promotion", seed=3))
        follow("Roll back")
        eventually(lambda: score()["model"] == old)
        assert_counted_once(old)
    assert json.loads((tmp_path / "bundle-2/origin.json").read_text())["position"] == 3003


def _outcomes(registry, folder):
    versions = report(registry, open_store(folder / "state")).versions
    return [each for each in versions if each.events]
