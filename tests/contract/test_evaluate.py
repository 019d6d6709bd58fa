"""`coldrank evaluate --log` says when its figures mislead."""

import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from coldrank.bundle.bundle import Bundle
from coldrank.errors import SpecError
from coldrank.events.batch import Events
from coldrank.features.values import take
from coldrank.ranker import Ranker
from coldrank_export.offline import score_rows
from coldrank_training.commands.evaluate import evaluate
from coldrank_training.evaluation.scoring import CatalogScorer
from coldrank_training.examples.replay import Replay

APP = typer.Typer()
APP.command()(evaluate)


def warnings(bundle_path, folder, tab="0", early=0):
    """On 20 rows, of which the first are `early`: no later than the training log."""
    last = Bundle(bundle_path).snapshot.origin.last_time
    rows = (f"{row % 3},{row},{last + 1 + row - early},{tab},{row // 3 % 2}\n" for row in range(20))
    (folder / "log.csv").write_text("user_id,item_id,time,tab,click\n" + "".join(rows))
    result = CliRunner().invoke(APP, [str(bundle_path), "--log", str(folder / "log.csv"), "--json"])
    found = json.loads(result.stdout).get("warnings", [])
    assert result.stderr.splitlines() == [f"Warning: {warning}" for warning in found]
    return found


def test_a_later_log_with_every_column_gets_no_warning(bundle_path, tmp_path):
    assert warnings(bundle_path, tmp_path) == []


def test_an_empty_column_is_named(bundle_path, tmp_path):
    (warning,) = warnings(bundle_path, tmp_path, tab="")
    assert "'tab' has no value on any row" in warning


def test_rows_from_the_time_of_training_are_counted(bundle_path, tmp_path):
    (warning,) = warnings(bundle_path, tmp_path, early=5)
    assert warning.startswith("5 of the 20 rows are no later than the last training row")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--replay"], "needs a --log"),
        (["--log", "x", "--delay", "1m"], "--delay needs --replay"),
        (["--log", "x", "--replay", "--delay", "5"], "--delay: expected a number and one of the units"),
    ],
)
def test_a_bad_option_is_named(options, message, bundle_path):
    with pytest.raises(SpecError, match=message):
        CliRunner().invoke(APP, [str(bundle_path), *options], catch_exceptions=False)


def test_a_replay_ranks_the_catalog_with_the_counters_that_have_moved(bundle_path):
    """The bundle has a plain counter of each brand, so its cached item terms no longer hold."""
    with Ranker(bundle_path, native_path="fp32") as ranker:
        snapshot = ranker.bundle.snapshot
        items = snapshot.items.index.keys[:, None]
        rows = snapshot.joined({"user_id": np.full_like(items, 7), "item_id": items}, len(items))
        times = np.full(len(items), snapshot.origin.last_time + 1)
        store = Replay(snapshot, [Events.of(rows, np.ones(len(items)), time=times)]).before(times[0] + 1)
        scores = [CatalogScorer(ranker)(each, take(rows, slice(1))) for each in (snapshot, store)]
        later = store.completed({"user_id": rows["user_id"], "item_id": items})
        assert scores[1] == pytest.approx(score_rows(ranker.bundle, later, len(items)), abs=0.005)
    assert np.abs(scores[0] - scores[1]).max() > 0.02
