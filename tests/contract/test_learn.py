"""The online learner."""

import json
import shutil
import sqlite3
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import DataError, StoreError
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, key_of
from coldrank.live.bodies import read_events
from coldrank_training.online.follow import follow, replay
from coldrank_training.online.learner import Learner, learning
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run
from live_support import Live, event, taste
from support import coldrank


@pytest.fixture
def live(bundle_path, tmp_path):
    return Live(bundle_path, tmp_path / "state")


@pytest.fixture
def registry(bundle_path, tmp_path):
    registry = ModelRegistry.create(tmp_path / "models")
    registry.publish(bundle_path)
    return registry


@pytest.fixture
def start(run_path, live, registry):
    return lambda **settings: Learner(run_path, live.store, registry, Settings(**{"label_window": 0} | settings))


def examples(run, live, rows):
    events = read_events(run.snapshot.spec, {}, rows)
    return events.with_columns(run.snapshot.completed(events.columns))


def views(snapshot, user):
    return snapshot.totals("user_rate", np.array([key_of(user)]))[0].tolist()


def unpublishable(count, prefix="e"):
    """Only clicks, so that the gate declines, and no export is paid for."""
    return [row | {"click": 1} for row in taste(count, prefix)]


def test_a_published_version_has_learned_and_counts_nothing_twice(live, registry, start, tmp_path):
    live.writer.put(
        "item", [{"item_id": "hit", "price": 3}, {"item_id": "dud", "price": 3}, {"item_id": 5, "brand": 1}]
    )
    live.writer.delete("item", 6)
    live.writer.delete("user", 7)
    live.send(*taste(6000))
    learner = start(keep_hours=0, learning_rate=0.001)
    assert learner.round()
    number, bundle = registry.current()
    assert (number, bundle.snapshot.origin.position, bundle.card.quality["valid"].rows) == (2, 3 + 4500, 1500)

    live.send(event("after the round", 1, 3))
    swapped = Live(bundle.folder.path, tmp_path / "state")
    (hit, dud), (old_hit, old_dud) = (each.rank(["hit", "dud"]).scores for each in (swapped, live))
    assert old_hit == pytest.approx(old_dud, abs=0.2)
    assert hit - dud > 0.4
    assert all(swapped.inputs(user) == live.inputs(user) for user in range(20))
    assert swapped.rank([5, 6, "hit"]).unknown_items == 1
    items = bundle.snapshot.items
    assert items.read("brand", items.index.find(np.array([5, 6])))[:, 0].tolist() == [1, MISSING]
    assert live.store.backlog().events == 1501


@pytest.mark.parametrize("model", ["cold", "deepfm"])
def test_admitting_values_appends_and_changes_no_score(run_of, live, model):
    run = Run.load(run_of(model))
    rows = [event(at, at % 2, f"user {at % 3}", f"item {at % 4}", region="north", brand="new") for at in range(40)]
    batch, online_model = examples(run, live, [*rows, event("once", item="rare")]), OnlineModel.of(run, 1e-12)
    before = online_model.score(batch)
    np.testing.assert_allclose(online_model.learn(batch, 0), before, atol=1e-6)
    old, new = run.snapshot.encoder.vocabularies, online_model.encoder.vocabularies
    for was, now in ((old.user.keys, new.user.keys), (old.item.keys, new.item.keys), (old.pairs, new.pairs)):
        assert len(now) > len(was)
        assert np.array_equal(now[: len(was)], was)
    assert (len(new.user) - len(old.user), len(new.item) - len(old.item)) == (3 + 1, 4 + 1)
    online_model.learn(batch.take(slice(-1, None)), 0)
    assert len(online_model.encoder.vocabularies.item) == len(new.item) + 1


def test_it_continues_the_runs_optimizer_and_scores_before_it_learns(run_path, live):
    run = Run.load(run_path)
    online_model, batch = OnlineModel.of(run, 0.01), examples(run, live, taste(200))
    before = online_model.score(batch)
    np.testing.assert_allclose(online_model.learn(batch, 0), before, atol=1e-6)
    assert np.abs(online_model.score(batch) - before).max() > 1e-3
    state = online_model.state()
    assert state["optimizer"]["first.bias:step"] == run.optimizer["first.bias:step"] + 1
    assert not state["weights"]["fields.crosses.combines.pooled.table"][-1].any()


def test_feedback_is_taken_as_unsampled(run_path, live):
    """The shift of a run whose log kept a tenth of its negatives must not be applied to feedback a second time."""
    run = Run.load(run_path)
    run.model.calibration[1] += np.log(0.1)
    rows = [event(at, int(at % 5 == 0), at % 299, at % 997) for at in range(10_000)]
    assert OnlineModel.of(run, 0.001).learn(examples(run, live, rows), 0)[-2000:].mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.slow
def test_it_follows_an_effect_of_the_context_that_turns_round(run_path, live):
    run, random = Run.load(run_path), np.random.default_rng(0)
    online_model = OnlineModel.of(run, Settings().learning_rate)
    for liked in (0, 1):
        users, items, tabs = random.integers([300, 1000, 4], size=(24_000, 3)).T[:, :, None]
        is_liked = tabs[:, 0] % 2 == liked
        columns = run.snapshot.completed({"user_id": users, "item_id": items, "tab": tabs})
        scores = online_model.learn(Events.of(columns, random.random(len(tabs)) < 0.1 + 0.5 * is_liked), 0)[-2000:]
        assert scores[is_liked[-2000:]].mean() - scores[~is_liked[-2000:]].mean() > 0.35


def test_events_wait_out_the_label_window(live, start):
    live.send(*unpublishable(300))
    assert not start(label_window=3600).round()
    assert not start(min_events=301).round()
    assert start().round()


def test_a_full_round_starts_even_below_min_events(live, start):
    for prefix in "abc":
        live.send(*unpublishable(100, prefix))
    assert start(min_events=200, max_events=100).round()


def test_rounds_keep_their_interval_while_nothing_is_published(live, start):
    for prefix in "abc":
        live.send(*unpublishable(100, prefix))
    learner = start(min_events=100, max_events=100, every=3600)
    with mock.patch("coldrank_training.online.follow.time", **{"monotonic.return_value": 0}) as clock:
        clock.sleep.side_effect = [None, None, KeyboardInterrupt]
        with pytest.raises(KeyboardInterrupt):
            follow(lambda: nullcontext(learner), live.store)
    assert [call.args for call in clock.sleep.call_args_list] == [(0,), (3600,), (3600,)]


@pytest.mark.parametrize(("late", "expected"), [(True, [(True, False), (False, True)]), (False, [(True, True)])])
def test_a_click_is_learned_once_whether_in_time_or_late(live, start, monkeypatch, late, expected):
    learner, taught, learn = start(min_events=8), [], OnlineModel.learn
    monkeypatch.setattr(OnlineModel, "learn", lambda model, rows, seed: taught.append(rows) or learn(model, rows, seed))
    live.send(event("a", user="u"), *unpublishable(20))
    assert not late or learner.round()
    live.send({"event_id": "a", "click": 1}, *unpublishable(40, "more"))
    assert learner.round()
    own = Events.stack([rows.take(rows["id"] == "a") for rows in taught])
    assert list(zip(own.views, own.labels, strict=True)) == expected
    assert views(learner.features.snapshot, "u") == [1, 1]


def test_impressions_are_held_out_even_when_their_clicks_come_last(live, registry, start):
    rows = taste(2000)
    live.send(*(row | {"click": 0} for row in rows))
    live.send(*({"event_id": row["event_id"], "click": 1} for row in rows if row["click"]))
    learner = start(label_window=3600, learning_rate=0.001)
    with mock.patch("coldrank_training.online.learner.time", **{"time.return_value": 1e10}):
        assert learner.round()
    number, bundle = registry.current()
    assert (number, bundle.snapshot.origin.position, bundle.card.quality["valid"].rows) == (2, 1500, 500)


def test_a_worse_candidate_is_not_published(live, registry, start):
    rows = taste(2000)
    live.send(*(row | {"click": 1 - row["click"]} for row in rows[:1500]), *rows[1500:])
    assert start(learning_rate=0.003).round()
    assert (registry.numbers(), live.store.backlog()) == ([1], (2000, None))


def test_resuming_equals_never_stopping(run_path, live, registry, start, tmp_path):
    for prefix in "abc":
        live.send(*unpublishable(300, prefix))
    shutil.copytree(registry.path, tmp_path / "twin")
    steady = Learner(run_path, live.store, ModelRegistry(tmp_path / "twin"), Settings(label_window=0, max_events=300))
    for _ in range(3):
        assert steady.round()
        assert start(max_events=300).round()
    resumed = start()
    assert not resumed.round(final=True)
    for part, arrays in steady.online_model.state().items():
        for name, array in arrays.items():
            np.testing.assert_array_equal(resumed.online_model.state()[part][name], array, name)
    assert len(list((registry.path / ".learner").iterdir())) == 1


@pytest.mark.parametrize("to", [1, 2])
@pytest.mark.slow
def test_after_a_rollback_it_goes_on_from_that_version(run_path, live, registry, start, to):
    """The learner is stopped meanwhile, and the pin is gone again by the time it starts."""
    learner, weights = start(learning_rate=0.001), {1: Run.load(run_path).model.arrays()}
    for number in range(2, to + 2):
        live.send(*taste(1200, f"{number}-", seed=number))
        assert (learner.round(), registry.current()[0]) == (True, number)
        weights[number] = {name: array.copy() for name, array in learner.online_model.average.arrays().items()}
    assert registry.roll_back() == to
    registry.unpin()
    for resumed in (start(), learner):
        assert not resumed.round()
        np.testing.assert_equal(resumed.online_model.average.arrays(), weights[to])
        assert resumed.features.position == learner.features.position
    live.send(*unpublishable(300, "last"))
    assert learner.round()
    again = start()
    assert not again.round()
    np.testing.assert_equal(again.online_model.average.arrays(), learner.online_model.average.arrays())


def test_a_learner_that_starts_after_events_were_dropped_has_their_counts(bundle_path, live, start):
    full = Live(bundle_path, live.folder, max_unlearned=200)
    for write in range(10):
        full.send(*(event(f"{write} {at}", 1, "u", at, write) for at in range(100)))
    learner = start()
    learner.round()
    assert learner.features.caught_up(live.store).snapshot.totals("user_rate", np.array([key_of("u")])).tolist() == [
        [1000] * 2
    ]


def test_what_was_learned_after_a_backup_is_refused_to_the_restored_state(run_path, bundle_path, live, registry, start):
    (backup := live.folder.with_name("backup")).mkdir()
    sqlite3.connect(live.folder / "state.sqlite").execute("VACUUM INTO ?", [str(backup / "state.sqlite")])
    live.send(*taste(1200))
    assert (start(learning_rate=0.001).round(), registry.current()[0]) == (True, 2)
    restored = Live(bundle_path, backup)
    restored.send(*taste(1500, "other"))
    with pytest.raises(StoreError, match="has learned writes that --state lacks"):
        Live(registry.folder(2), backup)
    with pytest.raises(StoreError, match="use a new MODELS folder"):
        Learner(run_path, restored.store, registry, Settings())


def test_one_learner_to_a_folder(run_path, live, registry):
    with (
        learning(run_path, live.store, registry, Settings()),
        pytest.raises(StoreError, match="another `coldrank learn`"),
        learning(run_path, live.store, registry, Settings()),
    ):
        pass


@pytest.mark.slow
def test_replaying_a_log_file(run_path, live, start, spec_path, tmp_path):
    """The file is the run's own: its training rows are left out, and a second replay adds nothing."""
    log, run = spec_path.parent / "log-000.parquet", Run.load(run_path)
    done = coldrank("learn", run_path, "--state", tmp_path / "state", "-o", tmp_path / "new", "--log", log)
    assert done.returncode == 0, done.stderr
    messages = [json.loads(line)["message"] for line in done.stderr.splitlines()]
    assert messages[-1] == "Replayed 4000 rows, of which 4000 were new"
    assert ModelRegistry(tmp_path / "new").current()[1].card.model == run.summary.model
    replay(Learner(run_path, live.store, ModelRegistry(tmp_path / "new"), Settings(label_window=0)), str(log))
    assert live.store.head() == 4000
    (tmp_path / "old.csv").write_text("user_id,item_id,tab,click,time\n1,1,1,0,2020-01-01\n1,2,1,1,2020-01-01\n")
    with pytest.raises(DataError, match="nothing to learn"):
        replay(start(), str(tmp_path / "old.csv"))
