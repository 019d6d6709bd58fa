"""A feed with several labels, slots and unshown candidates at once, on its way through feedback and back into a log."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import DataError, RequestError
from coldrank.live.export.files import export_events
from coldrank.request import ScoreRequest
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.online.follow import replay
from coldrank_training.online.learner import Learner
from coldrank_training.online.settings import Settings
from feed_support import with_ranker, write_feed
from live_support import Live, event
from support import train_quickly

pytestmark = pytest.mark.slow
DATA = {"label": ["click", "watch"], "objectives": {"watch": {"kind": "number", "after": "click"}}, "position": "slot"}


def feed(pages, seed=0):
    log = with_ranker(pages, seed, retrieved=8)
    return log | {"watch": log["click"].filled(False) * (log["item_id"] % 7 + 1.5), "time": log["time"] + seed * 10**5}


@pytest.fixture
def model(built):
    def make(folder):
        run = train_quickly(write_feed(folder, feed(300), DATA, {"teacher_column": "ranker", "epochs": 1}))
        run.save(folder / "run")
        run.export(folder / "bundle")

    return built("whole feed", make)


@pytest.fixture
def live(model, tmp_path):
    return Live(model / "bundle", tmp_path / "state")


def test_a_replayed_log_is_exported_as_its_shown_rows_with_all_their_outcomes(model, live, tmp_path):
    later, registry = feed(20, seed=1), ModelRegistry.create(tmp_path / "models")
    pq.write_table(pa.table(later), tmp_path / "later.parquet")
    registry.publish(model / "bundle")
    replay(Learner(model / "run", live.store, registry, Settings(label_window=0)), str(tmp_path / "later.parquet"))
    exported = pq.read_table(export_events(live.store, tmp_path / "feedback.parquet").file)
    for name in ("item_id", "click", "watch", "slot"):
        assert exported[name].to_pylist() == later[name][~later["click"].mask].tolist()


def test_an_unshown_candidate_is_no_feedback(live):
    with pytest.raises(RequestError, match=r"events\[1\]\.click"):
        live.send(event("a", 0, ranker=90, watch=0), event("b", None, ranker=40, watch=0))
    assert live.send(event("a", 1, ranker=90), event("a", None, ranker=90, watch=12)) == (1, 1, 0)


def test_unshown_candidates_without_a_teacher_column_point_to_it(tmp_path):
    with pytest.raises(DataError, match=r"data row 5: an empty value is no label.*--teacher-column"):
        load_dataset(load_spec(write_feed(tmp_path, feed(20))), tmp_path)


def test_a_deleted_item_has_no_higher_value_than_the_others_in_a_negative_blend(live):
    live.writer.delete("item", 2)
    request = ScoreRequest.of({"items": [1, 2, 3], "rank_by": {"sum": {"watch": -1}}})
    ranking = live.version.rank(request)
    assert ranking.scores[1] == 0
    assert ranking.rank_values[1] == -np.max(ranking.objectives["watch"])
