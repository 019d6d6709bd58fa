"""The manual's examples for a feed, on simulated logs."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from docs_support import run_examples
from feed_support import with_ranker, with_slots

pytestmark = pytest.mark.slow


def write(folder, log, *names):
    columns = {name: log[name] for name in ("time", "user_id", "item_id", "click", *names)}
    pq.write_table(pa.table(columns), folder / "log.parquet")


def test_position(tmp_path):
    write(tmp_path, with_slots(500), "slot")
    run_examples("docs/ranked-logs.md", tmp_path, "Position")
    assert json.loads((tmp_path / "run" / "spec.json").read_text())["data"]["position"] == "slot"


def test_the_ranker_as_teacher(tmp_path):
    write(tmp_path, with_ranker(200), "page", "ranker")
    printed = run_examples("docs/ranked-logs.md", tmp_path, "Your ranker as the teacher")[-1]
    assert printed.count("ranker's recall") >= 3
