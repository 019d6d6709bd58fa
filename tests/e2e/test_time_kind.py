"""A column of times, from `init` to a served score, on a simulated log in which young items are clicked more."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from coldrank.bundle.bundle import Bundle
from coldrank.spec import Data
from coldrank_training.data.draft import draft_spec
from support import serving, train_quickly

START, DAY, ROWS = 1_709_251_200, 86_400, 6000


def write(path, columns):
    csv.write_csv(pa.table(columns), path)


@pytest.mark.slow
def test_an_items_age_is_learned_and_read_alike_from_files_requests_and_writes(tmp_path):
    random, times = np.random.default_rng(0), START + 900 * np.arange(ROWS)
    made = START + DAY * (np.arange(75) - 10)
    items = (times - START) // DAY + random.integers(10, size=ROWS)
    users, clicks = random.integers(50, size=ROWS), random.random(ROWS) < 0.8 * DAY / (times - made[items])
    write(tmp_path / "log.csv", {"user": users, "item": items, "time": times, "click": clicks.astype(int)})
    dates = [f"{datetime.fromtimestamp(each, UTC):%d.%m.%Y}" for each in made]
    write(tmp_path / "items.csv", {"item": range(75), "made": dates})
    write(tmp_path / "users.csv", {"user": range(50), "joined_at": START - 7 * DAY * np.arange(1, 51)})
    roles = {"label": "click", "user_id": "user", "item_id": "item", "time": "time"}
    spec = draft_spec(Data(train="log.csv", users="users.csv", items="items.csv", **roles), tmp_path).spec
    features = {"user": {"since_joined_at": spec.features.user["since_joined_at"]}}
    features["item"] = {"since_made": spec.features.item["since_made"]}
    spec = spec.model_copy(update={"features": spec.features.model_validate(features)})
    train_quickly(tmp_path / "spec.yaml", spec=spec).export(tmp_path / "bundle")
    sample = Bundle(tmp_path / "bundle").sample()
    assert sample.items[10] == {"item": 10, "made": "2024-03-01T00:00:00Z"}

    with serving(tmp_path / "bundle", "--state", tmp_path / "state", env={"COLDRANK_TOKEN": "t"}) as client:

        def scored(*items):
            body = {"user": sample.users[0], "items": items, "time": int(made[70]) + DAY}
            return client.post("/score", json=body)

        young, old = scored(70, 62).json()["scores"]
        assert young > old + 0.2
        spellings = [int(made[70]), int(made[70]) * 1000, "2024-04-30", "30 April 2024"]
        rows = [{"item": f"new {at}", "made": each} for at, each in enumerate(spellings)]
        assert scored(*rows).json()["scores"] == pytest.approx([young] * 4, abs=0.01)
        assert client.put("/items", json={"items": rows}, headers={"Authorization": "Bearer t"}).status_code == 200
        assert scored(*(row["item"] for row in rows)).json()["scores"] == pytest.approx([young] * 4, abs=0.01)
        refused = scored({"item": 1, "made": "01/02/2024"})
        assert refused.status_code == 422
        assert "day or the month first" in refused.text
