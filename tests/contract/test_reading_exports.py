"""Exports beyond a plain `train`: measuring on them, those of older states, and a chain of warm starts."""

import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from coldrank.bundle.bundle import Bundle
from coldrank.cli import build
from coldrank.errors import DataError, SpecError, StoreError
from coldrank.events.batch import Events
from coldrank.live.erasure import is_pending
from coldrank.live.opening import open_store
from coldrank.live.served_models import note_served, served_location
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.files import Source
from coldrank_training.data.log_reader import FurtherLog, sides_of
from coldrank_training.evaluate import measure
from coldrank_training.fitting.encoded import encode_log
from coldrank_training.fitting.fit import logits_of
from coldrank_training.online.follow import replay
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run
from content_support import content_model
from live_support import event, eventually
from retrain_support import CPU, DAY, State, first_day, trained, with_data


def clicks(*names):
    return [{"event_id": name, "click": 1} for name in names]


@pytest.mark.slow
def test_evaluate_counts_each_impression_of_a_period_once(built, day, state, tmp_path):
    bundle = Bundle(built("first-day-bundle", day[1].export))

    def figures(name, by=None):
        found = measure(bundle, str(tmp_path / name), by=by)
        return found.whole.rows, found.whole.mean, found.warnings

    state.send([event(f"e{at}", user=at % 30, at=at) for at in range(600)])
    state.send(clicks(*(f"e{at}" for at in range(0, 600, 50))))
    state.send([event("held", at=700), event("held and clicked", at=701)])
    state.send(clicks("held and clicked"))
    state.export(tmp_path / "feedback")
    [first] = (tmp_path / "feedback").iterdir()
    state.export(tmp_path / "every.parquet")
    rows, mean, warnings = figures("every.parquet")
    assert (rows, mean) == (600, pytest.approx(12 / 600))
    assert "Left out 2 rows that are still waiting for their clicks" in warnings

    state.send([event("tomorrow", at=2 * DAY)])
    state.send(clicks("e1", "e2"))
    state.export(tmp_path / "feedback")
    for files in ("feedback", "**/eve*.parquet"):
        assert figures(files)[:2] == (602, pytest.approx(15 / 602))
    first.unlink()
    rows, mean, warnings = figures("feedback")
    assert (rows, mean) == (2, 0.5)
    assert "Left out 2 rows that repeat an impression from before these files" in warnings
    with pytest.raises(DataError, match="no column 'modle'"):
        figures("feedback", by="modle")


@pytest.mark.slow
def test_each_measured_row_of_a_written_item_has_its_vector(built, tmp_path):
    run = Run.load(content_model(built, "vectors") / "run")
    features, state = run.snapshot, State(run, tmp_path / "state")
    [(name, column)] = features.spec.vectors("item").items()
    state.writer.put("item", [{"item_id": "new", name: [0.5] * column.length}])
    state.send([{"event_id": at, "user_id": 1, "item_id": "new" if at else 1, "click": at % 2} for at in range(6)])
    state.export(tmp_path / "all.parquet")
    log = FurtherLog(Source.log(features.spec.data, tmp_path, "all.parquet"), features.spec)
    [rows] = log.batches(sides_of(features.spec, features.users, features.items))
    np.testing.assert_equal(rows.columns[name][:, -1], [np.nan, *[0.5] * 5])


def test_an_export_is_not_replayed_into_the_state_that_it_came_from(state, tmp_path):
    state.send([event("a"), event("b", 1)])
    state.export(tmp_path / "all.parquet")
    learner = SimpleNamespace(store=state.store, features=state.latest(), settings=Settings())
    with pytest.raises(DataError, match="would count twice"):
        replay(learner, str(tmp_path / "all.parquet"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_state_of_an_earlier_release_is_exported_before_any_server_has_run_on_it(tmp_path, version):
    with tarfile.open(Path(__file__).with_name("formats") / f"v{version}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    command = f"events export --state {tmp_path}/state -o {tmp_path}/before.parquet"
    CliRunner().invoke(build(), command, catch_exceptions=False)
    State(run := Run.load(tmp_path / "run"), tmp_path / "state").export(tmp_path / "after.parquet")
    spec, sides = run.snapshot.spec, sides_of(run.snapshot.spec, run.snapshot.users, run.snapshot.items)
    before, after = (
        Events.stack(list(FurtherLog(Source.log(spec.data, tmp_path, name), spec).batches(sides)))
        for name in ("before.parquet", "after.parquet")
    )
    assert len(before) > 500
    np.testing.assert_equal(*((each.labels, each.times, each.columns) for each in (before, after)))


@pytest.mark.parametrize("erased", [False, True])
def test_such_a_state_never_gives_away_a_deleted_user(state, tmp_path, monkeypatch, erased):
    if not erased:
        monkeypatch.setattr("coldrank.live.erasure.Eraser.start", lambda *_, **__: None)
    state.send([event("theirs", user=7), event("other", user=8, at=1)])
    state.writer.delete("user", 7)
    eventually(lambda: is_pending(state.store) != erased)
    with state.store.exclusive():
        state.store.keep({"spec": b""})
    if erased:
        assert [row["event_id"] for row in state.export(tmp_path / "all.parquet")] == ["other"]
    else:
        with pytest.raises(StoreError, match="Start `coldrank serve` on it"):
            state.export(tmp_path / "all.parquet")


def test_a_consumer_says_why_it_cannot_find_the_served_models(day, tmp_path, monkeypatch):
    monkeypatch.setattr("coldrank.live.served_models._WAIT_SECONDS", 0)
    store = open_store(tmp_path / "state")
    with pytest.raises(SpecError, match="no server of this release has run"):
        served_location(store)
    note_served(store, tmp_path / "elsewhere", day[1].snapshot.spec)
    with pytest.raises(SpecError, match="elsewhere, which does not exist here"):
        served_location(store)
    note_served(store, Path("s3://bucket/models"), day[1].snapshot.spec)
    assert served_location(store) == Path("s3://bucket/models")


@pytest.mark.slow
def test_a_warm_start_forgets_a_user_who_came_back_and_was_deleted_again(day, state, tmp_path):
    spec, run = with_data(day[0], train=["log-000.parquet", "feedback"]), day[1]
    aliases = []
    for number in (0, 1):
        state.writer.delete("user", 7)
        aliases.append(state.latest().snapshot.aliases(np.array([7])))
        state.send([event(f"{number}-{at}", at % 3 == 0, at % 30, at=number * DAY + at) for at in range(600)])
        state.export(tmp_path / "feedback")
        run = trained(spec, run)
    features = run.snapshot
    assert [features.totals("user_rate", each)[0, 1] for each in aliases] == [0, 20]
    assert [features.encoder.bags["user"].knows("user_id", each)[0] for each in aliases] == [False, True]
    assert [each[0] in features.users.index.keys for each in aliases] == [False, True]


@pytest.mark.slow
def test_a_day_without_a_purchase_leaves_the_level_of_that_label_alone(built, tmp_path):
    spec, first = first_day(built, tmp_path, "objectives")
    state = State(first, tmp_path / "state")
    state.send(
        [event(f"e{at}", at % 2, at % 50, at % 70, at, watch=at % 2 * at, like=at % 3 // 2) for at in range(200)]
    )
    state.export(tmp_path / "feedback")
    run = trained(with_data(spec, train=["log.parquet", "feedback"]), first)
    assert set(run.summary.quality["valid"].objectives) == {"watch", "like"}
    buy = first.snapshot.spec.data.labels.index("buy")
    assert run.model.calibration[:, buy].tolist() == first.model.calibration[:, buy].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("output", ["feedback", "all.parquet"])
def test_a_warm_start_allows_for_the_purchases_that_are_still_to_come(built, tmp_path, output):
    """A fifth of the impressions lead to a purchase, and three in four of those come only on the next day."""
    spec, run = first_day(built, tmp_path, "objectives")
    state, spec = State(run, tmp_path / "state"), with_data(spec, train=["log.parquet", output])
    for number in (0, 1):
        state.send([{"event_id": f"0-{at}", "buy": 1} for at in range(0, 400, 5) if at % 20] * number)
        rows = [
            event(f"{number}-{at}", at % 5 < 2, at % 49, at % 69, number * DAY + at, buy=int(at % 20 == 0))
            for at in range(400)
        ]
        state.send(rows)
        state.export(tmp_path / output)
        earlier, run = run, trained(spec, run)
    new = load_dataset(load_spec(spec), tmp_path, earlier.snapshot, earlier.sample).every_row.read()
    scores = logits_of(run.model.probabilities, encode_log(run.snapshot, new, CPU))
    assert scores[:, run.snapshot.spec.data.labels.index("buy")].mean() == pytest.approx(0.2, abs=0.03)
