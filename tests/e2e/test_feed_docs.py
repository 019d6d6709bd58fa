"""The manual's examples for a feed, on simulated logs."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from docs_support import blocks, run_examples
from feed_support import with_outcomes, with_ranker, with_slots

pytestmark = pytest.mark.slow


def write(folder, log, *names):
    columns = {name: log[name] for name in ("time", "user_id", "item_id", "click", *names)}
    pq.write_table(pa.table(columns), folder / "log.parquet")


def test_several_objectives(tmp_path):
    write(tmp_path, with_outcomes(500), "buy", "watch")
    reply = json.loads(run_examples("docs/objectives.md", tmp_path)[-1])
    shown = yaml.safe_load(blocks("docs/objectives.md", "yaml")[0])["data"]
    assert shown.items() <= yaml.safe_load((tmp_path / "spec.yaml").read_text())["data"].items()
    blends = [100 * buy + watch for buy, watch in zip(*map(reply["objectives"].get, ("buy", "watch")), strict=True)]
    assert reply["rank_values"] == pytest.approx(sorted(blends, reverse=True))


def test_position(tmp_path):
    write(tmp_path, with_slots(500), "slot")
    run_examples("docs/ranked-logs.md", tmp_path, "Position")
    assert json.loads((tmp_path / "run" / "spec.json").read_text())["data"]["position"] == "slot"


def test_the_ranker_as_teacher(tmp_path):
    write(tmp_path, with_ranker(200), "page", "ranker")
    printed = run_examples("docs/ranked-logs.md", tmp_path, "Your ranker as the teacher")[-1]
    assert printed.count("ranker's recall") >= 3
