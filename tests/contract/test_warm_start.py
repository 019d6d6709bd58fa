"""`train --from`, and how a run that was trained on exports takes over from the live state."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import DataError, SpecError
from coldrank.features.values import key_of, to_keys
from coldrank.live.features import LiveFeatures
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.simulate import Simulation
from coldrank_training.fitting.encoded import encode_log
from coldrank_training.fitting.fit import logits_of
from coldrank_training.online.learner import learning
from coldrank_training.online.settings import Settings
from coldrank_training.warm_start import continued_spec
from live_support import event, taste
from retrain_support import CPU, DAY, State, first_day, trained, with_data
from timed_support import feed

pytestmark = pytest.mark.slow
BOTH = ["log-000.parquet", "feedback"]


def counters(run, store):
    """Every row of every counter, as a server of this run has them now."""
    snapshot = LiveFeatures.of(run.snapshot, {}, store).caught_up(store).snapshot
    return {
        (name, key): row
        for name, counts in snapshot.merged_counts().items()
        for key, row in zip(counts.index.keys.tolist(), counts.totals[:-1], strict=True)
    }


def assert_same_counters(first, second, store):
    ours, theirs = counters(first, store), counters(second, store)
    assert ours.keys() == theirs.keys()
    for key, row in ours.items():
        differ = row != theirs[key]  # faded counts are the bits of floats, and are summed in another order
        assert (abs(row[differ]) > 2**32).all(), key
        np.testing.assert_allclose(row[differ].view(float), theirs[key][differ].view(float), rtol=1e-9)


def late_clicks(rows):
    return [{"event_id": row["event_id"], "click": 1} for row in rows if not row["click"]]


@pytest.mark.parametrize(("kind", "warm"), [("plain", False), ("plain", True), ("timed", True), ("positives", True)])
def test_no_event_is_lost_or_counted_twice_over_two_days(built, tmp_path, kind, warm):
    spec, first = first_day(built, tmp_path, kind)
    state, run, has_label = State(first, tmp_path / "state"), first, kind != "positives"
    with_data(spec, train=BOTH)

    def send(count, prefix, start):
        rows = feed(count, label=has_label, prefix=prefix, start=start, seed=start)
        state.send(rows := [{k: v for k, v in row.items() if k != "page" or kind != "plain"} for row in rows])
        return rows

    for day in (0, 1):
        rows = send(500, f"day{day}-", day * DAY)
        state.send(late_clicks(rows[:5]) if has_label else rows[:5])
        state.export(tmp_path / "feedback")
        # These arrive before the run is written, and are no later than its last row.
        send(20, f"meanwhile{day}-", day * DAY + 1)
        state.send(late_clicks(rows[5:15]) if has_label else rows[:5])
        run = trained(spec, run if warm else None)
        assert run.snapshot.origin.position < state.store.head()
        send(20, f"after{day}-", day * DAY + 5000)
        assert_same_counters(run, first, state.store)
    if kind == "plain":
        logged = pq.read_table(tmp_path / "log-000.parquet").num_rows
        views = sum(row[1] for (name, _), row in counters(run, state.store).items() if name == "user_rate")
        assert views == logged + 2 * 540


def test_held_impressions_written_items_and_a_returning_user_carry_over(built, tmp_path):
    spec, first = first_day(built, tmp_path)
    state = State(first, tmp_path / "state")
    state.writer.put("item", [{"item_id": "new", "brand": "acme"}, {"item_id": "unshown", "brand": "acme"}])
    state.writer.delete("user", 3)
    state.writer.delete("item", 5)
    state.send([event(f"e{at}", 0, at % 30, "new", at) for at in range(600)])
    state.send([{"event_id": f"e{at}", "click": 1} for at in range(0, 600, 50)])
    state.send([event("held", user=3, item="new", at=10)])
    assert len(state.export(tmp_path / "all.parquet")) == 601
    run = trained(with_data(spec, train="all.parquet"), first)
    assert run.summary.train_rows + run.summary.refit.rows == 600
    state.send([event("tomorrow", at=2 * DAY)])

    live = LiveFeatures.of(run.snapshot, {}, state.store).caught_up(state.store).snapshot
    assert live.totals("brand_rate", to_keys(["acme"])).tolist() == [[12, 601]]
    assert live.totals("user_rate", np.r_[live.aliases(np.array([3])), 3]).tolist() == [[0, 21], [0, 0]]
    assert first.snapshot.encoder.bags["user"].knows("user_id", np.array([3]))
    assert not run.snapshot.encoder.bags["user"].knows("user_id", np.array([3]))
    assert live.stored("item", to_keys(["unshown"]))["brand"].item() == key_of("acme")
    assert live.is_deleted("item", np.array([5])).all()
    assert {"new", *first.sample.item_ids} == set(run.sample.item_ids)


def test_a_learner_of_the_new_run_goes_on_from_its_position(built, tmp_path):
    spec, first = first_day(built, tmp_path)
    state, rows = State(first, tmp_path / "state"), taste(900)
    for start in range(0, 600, 100):
        state.send(rows[start : start + 100])
    state.export(tmp_path / "feedback")
    run = trained(with_data(spec, train=BOTH), first)
    state.send(rows[600:])
    settings = Settings(label_window=0, min_events=100, max_events=100)
    with learning(tmp_path / "run-1", state.store, ModelRegistry.create(tmp_path / "models"), settings) as learner:
        while learner.round():
            assert learner.features.position >= run.snapshot.origin.position
        assert learner.features.position > run.snapshot.origin.position
        assert_same_counters(learner.features, first, state.store)


def test_late_further_labels_are_merged_and_count_as_no_click(built, tmp_path):
    spec, first = first_day(built, tmp_path, "objectives")
    state = State(first, tmp_path / "state")

    def send(day):
        labels = ({"buy": at % 4 // 3, "watch": at % 2 * at, "like": at % 3 // 2} for at in range(200))
        state.send(
            [event(f"{day}-{at}", at % 2, at % 50, at % 70, day * DAY + at, **each) for at, each in enumerate(labels)]
        )

    send(0)
    state.send([{"event_id": "0-1", "watch": 30.5}])
    assert state.export(tmp_path / "feedback")[1]["watch"] == 30.5
    run = trained(with_data(spec, train=["log.parquet", "feedback"]), first)
    state.send([{"event_id": "0-1", "buy": 1}, {"event_id": "0-0", "like": 1}])
    send(1)
    assert len(state.export(tmp_path / "feedback")) == 202

    rows = load_dataset(load_spec(spec), tmp_path).every_row.read(1600)
    assert len(rows) == 400
    merged = np.c_[rows["label"], *(rows.columns[name] for name in ("buy", "watch", "like"))]
    assert merged[np.argsort(rows["time"])[:2]].tolist() == [[0, 0, 0, 1], [1, 1, 30.5, 0]]
    newer = load_dataset(load_spec(spec), tmp_path, run.snapshot, run.sample)
    assert (len(newer.every_row), len(newer.late_clicks)) == (200, 0)
    assert set(run.summary.quality["valid"].objectives) == {"buy", "watch", "like"}


def test_it_learns_new_ids_and_keeps_what_it_knew(built, tmp_path):
    spec, first = first_day(built, tmp_path)
    spec.write_text(spec.read_text().replace("epochs: 4", "epochs: 20"))
    state = State(first, tmp_path / "state")
    state.send(taste(3000))
    state.export(tmp_path / "feedback")
    run = trained(with_data(spec, train=BOTH), first)
    assert run.summary.quality["valid"].auc > 0.9 > 0.6 > run.summary.earlier["valid"].auc
    old, new = first.snapshot.encoder, run.snapshot.encoder
    assert new.bags["item"].knows("item_id", to_keys(["hit", "dud"])).all()
    assert np.array_equal(new.vocabularies.item.keys[: len(old.vocabularies.item)], old.vocabularies.item.keys)
    before, after = (
        logits_of(each.model, encode_log(each.snapshot, first.holdouts["test"], CPU)) for each in (first, run)
    )
    assert np.corrcoef(before, after)[0, 1] > 0.5

    alone = trained(with_data(spec, train="feedback"), first)
    assert all(np.array_equal(each, run.model.arrays()[name]) for name, each in alone.model.arrays().items())
    with pytest.raises(DataError, match="no row that the earlier run has not counted"):
        trained(spec, run)


def test_a_chain_of_warm_starts_stays_calibrated_while_items_are_replaced(tmp_path):
    """A simulated log in periods of 3,000 rows. Two thirds of the items get a new id in each."""
    spec = Simulation(rows=21_000, users=300, items=300, trends_and_repeats=True).write(tmp_path)
    log, items = (pq.read_table(tmp_path / name) for name in ("log-000.parquet", "items.parquet"))

    def renamed(table, period):
        ids = table["item_id"].to_numpy()
        return table.drop_columns("item_id").append_column("item_id", [ids + 1000 * period * (ids % 3 > 0)])

    for period in range(7):
        pq.write_table(renamed(log[3000 * period :][:3000], period), tmp_path / f"{period}.parquet")
    every = [renamed(items, period).filter((np.arange(300) % 3 > 0) | (not period)) for period in range(7)]
    pq.write_table(pa.concat_tables(every), tmp_path / "items.parquet")
    run, later = trained(with_data(spec, train=["0.parquet", "1.parquet"])), []
    for period in range(2, 6):
        run = trained(with_data(spec, train=f"{period}.parquet", test=f"{period + 1}.parquet"), run)
        later.append((run.summary.quality["test"], run.summary.earlier["test"]))
    # The click rate itself moves by up to 12% from one period to the next.
    levels = [new.calibration for new, _ in later]
    assert (np.mean(levels), levels) == (pytest.approx(1, abs=0.08), pytest.approx([1] * 4, abs=0.25))
    assert sum(new.auc - old.auc for new, old in later) > 0


def test_of_a_log_that_has_grown_only_the_newer_rows_are_counted(built, tmp_path):
    spec, whole = first_day(built, tmp_path)
    log = pq.read_table(tmp_path / "log-000.parquet")
    pq.write_table(log[:2000], tmp_path / "log-000.parquet")
    earlier = trained(spec)
    pq.write_table(log, tmp_path / "log-000.parquet")
    run = trained(spec, earlier)
    assert run.summary.train_rows + run.summary.refit.rows == 1000
    assert_same_counters(run, whole, State(whole, tmp_path / "state").store)
    users = whole.snapshot.users.index.keys
    assert np.array_equal(*(each.snapshot.stored("user", users)["clicked"] for each in (run, whole)))
    assert np.array_equal(run.snapshot.activity.totals[:, :2], whole.snapshot.activity.totals[:, :2])


def test_without_times_the_files_that_it_has_not_read_are_new(built, tmp_path):
    first_day(built, tmp_path)
    log = pq.read_table(tmp_path / "log-000.parquet")
    (tmp_path / "days").mkdir()
    pq.write_table(log[:2000], tmp_path / "days/1.parquet")
    features = {"user": {"user_id": "category"}, "item": {"item_id": "category"}}
    data = {"train": "days", "label": "click", "user_id": "user_id", "item_id": "item_id"}
    (spec := tmp_path / "spec.yaml").write_text(
        yaml.safe_dump({"data": data, "features": features, "train": {"epochs": 1}})
    )
    earlier = trained(spec)
    pq.write_table(log[2000:], tmp_path / "days/2.parquet")
    run = trained(spec, earlier)
    assert run.summary.train_rows + run.summary.refit.rows == 1000


def test_a_spec_with_other_features_or_roles_is_refused(built, tmp_path):
    spec, first = first_day(built, tmp_path)
    spec.write_text(spec.read_text().replace("length: 8", "length: 9"))
    with pytest.raises(
        SpecError, match=r"differs from the earlier run's in data\.negative_rate, features\.user\.clicked\."
    ):
        continued_spec(load_spec(with_data(spec, negative_rate=0.5)), first)
