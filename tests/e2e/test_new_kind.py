"""A column kind that only `point_kind.py` knows works from `init` to a served score."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import csv
from sklearn.metrics import roc_auc_score

from support import serving

pytestmark = pytest.mark.slow
WITH_POINTS = [sys.executable, str(Path(__file__).with_name("point_kind.py"))]


def points(random, count):
    """Simulated places, and the logit of a click on each. It depends on both axes."""
    places = random.uniform(-50, 50, (count, 2)).round(2)
    return [f"POINT({x} {y})" for x, y in places], (places[:, 0] - places[:, 1]) / 20


@pytest.fixture(scope="module")
def folder(built):
    def make(folder):
        folder.mkdir()
        random = np.random.default_rng(0)
        (shops, logits), (homes, _) = points(random, 2000), points(random, 100)
        users, items = random.integers([100, 2000], size=(8000, 2)).T
        clicks = random.logistic(size=8000) < logits[items]
        tables = {
            "log": {"user_id": users, "item_id": items, "click": clicks.astype(int)},
            "users": {"user_id": range(100), "home": [None, *homes[1:]]},
            "items": {"item_id": range(2000), "shop": shops, "price": random.lognormal(size=2000).round(1)},
        }
        for name, columns in tables.items():
            csv.write_csv(pa.table(columns), folder / f"{name}.csv")
        for command in (
            "init --train log.csv --users users.csv --items items.csv --label click --user-id user_id "
            "--item-id item_id -o spec.yaml",
            "train spec.yaml --quick -o run",
            "export run -o bundle",
        ):
            done = subprocess.run([*WITH_POINTS, *command.split()], cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr

    return built("points", make)


def test_init_recognises_it(folder):
    features = yaml.safe_load((folder / "spec.yaml").read_text())["features"]
    assert (features["user"]["home"], features["item"]["shop"], features["item"]["price"]) == (
        "point",
        "point",
        "number",
    )


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_its_signal_is_learned_and_served(folder, engine):
    shops, logits = points(np.random.default_rng(1), 300)
    stored = csv.read_csv(folder / "items.csv").to_pydict()
    with serving(folder / "bundle", "--engine", engine, "--device", "cpu", command=WITH_POINTS) as http:

        def scores(items, **user):
            return http.post("/score", json={"user": {"user_id": 7} | user, "items": items}).json()["scores"]

        assert f"engine {engine}" in http.log()
        new = scores({"item_id": [f"new{at}" for at in range(300)], "shop": shops}, home="POINT(1 2)")
        assert roc_auc_score(logits > 0, new) > 0.95  # either axis alone gives 0.83
        assert scores(stored["item_id"]) == pytest.approx(scores(stored), abs=2e-3)
        refused = http.post("/score", json={"items": [{"item_id": 1, "shop": "north"}]})
        assert (refused.status_code, "expected POINT(x y)" in refused.text) == (422, True)
