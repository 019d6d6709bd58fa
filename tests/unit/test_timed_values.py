"""Timed features against plain loops over the events, both in the core and in numpy."""

import math
import pickle
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pytest

from coldrank.errors import SpecError, StoreError
from coldrank.features import decay, hashing, index, related, timed
from coldrank.features.counts import Counts
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.related import Neighbours
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.store import FeatureStore
from coldrank.features.table import Table
from coldrank.features.timed import Range, Standardiser
from coldrank.features.values import MISSING, take
from coldrank.spec import Spec, load_spec

SECONDS = {"90s": 90, "10m": 600, "1h": 3600, "6h": 21_600, "1d": 86_400, "2w": 1_209_600}
FEATURES = {
    "user": {"activity": {"counter": ["user"], "half_lives": ["10m"]}},
    "context": {"hour": {"clock": "hour"}, "weekday": {"clock": "weekday"}},
    "item": {
        "tags": "list",
        "age": {"since": "made"},
        "trend": {"counter": ["item"], "half_lives": list(SECONDS)},
    },
    "cross": {
        "repeats": {"counter": ["user", "item"], "half_lives": ["1h", "1d"]},
        "tastes": {"counter": ["user", "tags"], "half_lives": ["90s", "1h", "6h"]},
        "goes_with": {"related": "item", "length": 5, "half_lives": ["10m", "6h"]},
    },
}
COUNTERS = {name: each for section in FEATURES.values() for name, each in section.items() if "half_lives" in each}
RELATED = COUNTERS.pop("goes_with")
MICROSECONDS, START, DAY, PRIOR = 10**6, 1_767_225_600 * 10**6, 86_400 * 10**6, 0.05
USERS, ITEMS = 12, 40


@pytest.fixture(params=["core", "numpy"])
def path(request, monkeypatch):
    if request.param == "numpy":
        use_numpy(monkeypatch)


def use_numpy(monkeypatch):
    for module in (decay, hashing, index, related, timed):
        monkeypatch.setattr(module, "core", None)


def random_rows(random, count, users=USERS, items=ITEMS):
    """A tenth of the ids and of the times are missing, and a list has up to three values."""

    def ids(most):
        return np.where(random.random((count, 1)) < 0.1, MISSING, random.integers(most, size=(count, 1)))

    tags = random.permuted(np.tile(np.arange(6), (count, 1)), axis=1)[:, :3]
    tags[np.arange(3) >= random.integers(4, size=(count, 1))] = MISSING
    made = np.where(random.random((count, 1)) < 0.1, np.nan, (START + random.normal(0, DAY, (count, 1))) / MICROSECONDS)
    return {"user": ids(users), "item": ids(items), "tags": tags, "made": made}


class Log(NamedTuple):
    columns: dict
    times: np.ndarray
    clicks: np.ndarray
    views: np.ndarray  # an event that is no view is a click that came late

    @classmethod
    def of(cls, count=300, label=True, start=START, **sizes):
        """Times are in whole ten minutes, so many are equal."""
        random = np.random.default_rng(count)
        columns, times = random_rows(random, count, **sizes), start + random.integers(144, size=count) * (DAY // 144)
        clicks = random.random(count) < (0.3 if label else 1)
        return cls(columns, times, clicks, ~clicks | (random.random(count) < (0.8 if label else 1)))

    def into(self, store, *batches):
        for at in batches or [slice(None)]:
            store = store.replay_counters(take(self.columns, at), self.times[at], self.clicks[at], self.views[at])[1]
        return store

    def events(self):
        return list(zip(as_rows(self.columns), *(each.tolist() for each in self[1:]), strict=True))


def as_rows(columns):
    """Each row's ids and lists as sets, which are empty where nothing is given."""
    rows = zip(*(columns[name].tolist() for name in ("user", "item", "tags")), strict=True)
    return [
        {"user": {*user} - {MISSING}, "item": {*item} - {MISSING}, "tags": {*tags} - {MISSING}}
        for user, item, tags in rows
    ]


def random_neighbours(items=ITEMS):
    """A fifth of the items are not among them, and the others have from none to eight."""
    random = np.random.default_rng(0)
    keys = random.permutation(items)[: items * 4 // 5]
    others = np.array([random.choice(len(keys), 8, replace=False) for _ in keys], np.int32)
    others[np.arange(8) >= random.integers(9, size=(len(keys), 1))] = -1
    return Neighbours(KeyIndex(keys), others, random.random(others.shape, np.float32) * (others >= 0))


def empty_store(label=True, horizon=None, items=ITEMS):
    data = {"train": "log.csv", "user_id": "user", "item_id": "item", "time": "time", "label": "y" if label else None}
    spec = Spec.model_validate({"data": data, "features": FEATURES})
    names = tuple(name for name in spec.all_features() if name != "tags")
    widths = dict.fromkeys(spec.inputs("user", "item"), 1)
    encoder = Encoder(
        spec, Statistics(features=names, widths=widths, edges={}, prior=PRIOR, horizon=horizon), Vocabularies()
    )
    each = encoder.timed["user"] | encoder.timed["pair"]
    counts = {name: Counts.empty(each[name].row_width) for name in encoder.tallied}
    neighbours = {"goes_with": random_neighbours(items)}
    return FeatureStore(encoder, Table.empty(), Table.empty(), counts, neighbours=neighbours)


def read(store, columns, times=None):
    return store.timed("user", columns, times) | store.timed("pair", columns, times)


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5, err_msg=name)


# ---- The definitions ----


def faded(since, now, half_life):
    return 0.5 ** (max(now - since, 0) / MICROSECONDS / SECONDS[half_life])


def counter_by_definition(feature, events, row, moment, label):
    newest = max(time for _, time, _, _ in events)
    own = [  # an event counts once for each tuple of values that it shares with the row
        (time, click, view)
        for other, time, click, view in events
        for _ in range(math.prod(len(row[name] & other[name]) for name in feature["counter"]))
    ]
    lives, now = feature["half_lives"], min(moment, newest)
    views = [sum(view * faded(time, now, life) for time, _, view in own) for life in lives]
    clicks = [sum(click * faded(time, now, life) for time, click, _ in own) for life in lives]

    def minutes(since):
        return 1 + max(moment - since, 0) / MICROSECONDS / 60

    def recency(times):
        return max(4 * max(SECONDS[life] for life in lives) / 60 / minutes(max(times)), 1) if times else 1

    times = [time for time, _, _ in own]
    values = [*(1 + each for each in views), minutes(newest), minutes(min(times, default=moment)), recency(times)]
    if label:
        values += [recency([time for time, click, _ in own if click]), *(1 + each for each in clicks)]
        for viewed, clicked in zip(views, clicks, strict=True):  # every key starts with 0.4 clicks at the prior's rate
            odds = (clicked + 0.4) / (max(viewed - clicked, 0) + 0.4 / PRIOR - 0.4)
            values.append(odds / (PRIOR / (1 - PRIOR)))
    return [math.log(value) for value in values]


def related_by_definition(neighbours, events, row, moment):
    keys, now, latest = neighbours.index.keys.tolist(), min(moment, max(time for _, time, _, _ in events)), {}
    for other, time, click, _ in events:
        for item in other["item"] if click and other["user"] & row["user"] else ():
            latest[item] = max(time, latest.get(item, time))
    recent = sorted(latest, key=lambda item: (-latest[item], item))[: RELATED["length"]]

    def similarity(item):
        at = keys.index(item)
        pairs = zip(neighbours.others[at], neighbours.similarities[at].tolist(), strict=True)
        return sum(value for other, value in pairs if other >= 0 and keys[other] in row["item"])

    similarities, sums = [similarity(item) if item in keys else 0 for item in recent], []
    for life in RELATED["half_lives"]:
        weights = [faded(latest[item], now, life) for item in recent]
        sums.append(np.dot(weights, similarities) / math.sqrt(1 + sum(weights)))
    return [math.log1p(20 * value) for value in (*sums, max(similarities, default=0))]


@pytest.mark.parametrize(("label", "start"), [(True, START), (False, START), (True, -DAY // 2)])
def test_counters_and_related_items_follow_their_definitions(path, label, start):
    log, random = Log.of(200, label, start), np.random.default_rng(1)
    store = log.into(log.into(empty_store(label), slice(120)).merged(), slice(120, None))
    rows, events = random_rows(random, 120, USERS + 1, ITEMS + 3), log.events()
    moments = store.newest + random.choice([0, 1, DAY // 100, DAY, 30 * DAY], 120)
    found, asked = read(store, rows, moments), list(zip(as_rows(rows), moments.tolist(), strict=True))
    for name, feature in COUNTERS.items():
        assert_close(found[name], [counter_by_definition(feature, events, *each, label) for each in asked], name)
    expected = [related_by_definition(store.neighbours["goes_with"], events, *each) for each in asked]
    assert np.count_nonzero(expected) >= 20
    assert_close(found["goes_with"], expected)


def test_a_counter_worked_by_hand(path):
    """A view, ten minutes later a click, and ten minutes after that a stranger's view. It is read an hour later."""
    columns = random_rows(np.random.default_rng(0), 3) | {"user": np.array([[7], [7], [8]])}
    log = Log(columns, START + np.array([0, 600, 1200]) * MICROSECONDS, np.array([0, 1, 0], bool), np.ones(3, bool))
    found = log.into(empty_store()).timed("user", {"user": np.array([[7]])}, START + 4800 * MICROSECONDS)
    odds = (0.5 + 0.4) / (0.25 + 7.6) * 19
    assert_close(np.exp(found["activity"], dtype=float) / [1.75, 61, 81, 1, 1, 1.5, odds], np.ones((1, 7)))


def test_ages_and_clocks_follow_the_calendar(path):
    random, epoch = np.random.default_rng(2), datetime(1970, 1, 1, tzinfo=UTC)
    rows, times = random_rows(random, 203), START + random.integers(-9 * DAY, 9 * DAY, 203)
    times[:4], rows["made"][4:6, 0] = [-1, 0, -3 * DAY, START - 1], [-1e13, np.inf]
    found = read(empty_store(), rows, times)
    for at, (time, made) in enumerate(zip(times.tolist(), rows["made"][:, 0].tolist(), strict=True)):
        moment = epoch + timedelta(microseconds=time)
        assert found["hour"][at].tolist() == [hour == moment.hour for hour in range(24)]
        assert found["weekday"][at].tolist() == [day == moment.weekday() for day in range(7)]
        minutes = min(max((moment.timestamp() - made) / 60, 0), 1e9)
        assert_close(found["age"][at], [0, 1] if math.isnan(made) else [math.log1p(minutes), 0])


def test_counters_age_only_to_the_horizon_while_ages_and_clocks_go_on(path):
    store, rows = Log.of().into(empty_store(horizon=3600)), random_rows(np.random.default_rng(3), 30)
    before, at, past = (read(store, rows, store.newest + hours * DAY // 24) for hours in (0, 1, 100))
    assert {name for name in at if not np.array_equal(at[name], past[name])} == {"age", "hour", "weekday"}
    assert not any(np.array_equal(before[name], at[name]) for name in COUNTERS)
    for name, values in read(store, rows).items():
        np.testing.assert_array_equal(values, before[name])


# ---- The core against numpy ----


@pytest.mark.parametrize("label", [True, False])
@pytest.mark.parametrize("count", [0, 1, 3, 257, 1000])
def test_the_core_gives_what_numpy_gives(monkeypatch, label, count):
    """The state has three layers over its table. Candidates repeat, and some of the moments are in the past."""
    log, random = Log.of(30_000, label, users=300, items=400), np.random.default_rng(count)
    store = log.into(empty_store(label, items=400), slice(10_000)).merged()
    store = log.into(store, slice(10_000, -1000), slice(-1000, -40), slice(-40, None))
    assert len(store.changed_counts["repeats"].tables) == 3
    rows, times = random_rows(random, count, 310, 410), store.newest + random.integers(-DAY, DAY, count)
    runs = np.arange(count) // 50
    asked = [
        (rows, times),
        (rows, None),
        (rows | {"user": rows["user"][runs]}, times[runs // 2]),
        *((rows | {"user": np.array([[user]])}, store.newest + DAY) for user in (5, 999, MISSING)),
    ]
    found = [read(store, *each) for each in asked]
    use_numpy(monkeypatch)
    for each, values in zip(asked, found, strict=True):
        for name, expected in read(store, *each).items():
            assert (values[name].dtype, values[name].shape) == (np.float32, expected.shape)
            assert_close(values[name], expected, name)


@pytest.mark.parametrize("shapes", [[(9, 1), (9, 1)], [(1, 3), (9, 2)], [(9, 2), (1, 3), (9, 4)], [(1, 2), (0, 2)]])
def test_the_core_makes_the_keys_of_tuples_that_numpy_makes(monkeypatch, shapes):
    random = np.random.default_rng(0)
    columns = [random.choice([MISSING, MISSING + 1, -1, 0, 7, 2**63 - 1], shape[::-1]).T for shape in shapes]
    keys = hashing.tuples(columns)
    use_numpy(monkeypatch)
    np.testing.assert_array_equal(keys, hashing.tuples(columns), strict=True)


def test_columns_of_different_lengths_are_refused(path):
    rows, store = random_rows(np.random.default_rng(0), 5), Log.of().into(empty_store())
    with pytest.raises(ValueError, match=r"no tuples|broadcast"):
        hashing.tuples([rows["user"][:3], rows["item"]])
    with pytest.raises(ValueError, match=r"do not fit|broadcast"):
        store.timed("pair", rows, np.full(3, START))


def test_an_index_that_has_been_used_can_be_pickled():
    original = KeyIndex(np.array([30, 10, 20]))
    assert original.find(np.array([10])).tolist() == [1]
    assert pickle.loads(pickle.dumps(original)).find(np.array([20, 40, 30])).tolist() == [2, -1, 0]


# ---- Updates ----


@pytest.mark.parametrize("batches", [2, 7, 40])
def test_events_give_the_same_rows_in_any_order_and_any_batches(batches):
    log, random = Log.of(), np.random.default_rng(batches)
    first, *rest = np.array_split(random.permutation(300), batches)
    expected = log.into(empty_store(), np.argsort(log.times)).merged()
    store = log.into(log.into(empty_store(), first).merged(), *rest)
    assert store.newest == expected.newest == log.times.max()
    for name, counts in expected.counts.items():
        assert set(store.merged().counts[name].index.keys) == set(counts.index.keys)
        rows, wanted = store.totals(name, counts.index.keys), counts.totals[:-1]
        exact = 3 if name in COUNTERS else rows.shape[1]  # the stamps and the keys
        np.testing.assert_array_equal(rows[:, :exact], wanted[:, :exact])
        np.testing.assert_allclose(rows[:, exact:].view(float), wanted[:, exact:].view(float), 1e-12, 1e-200)


def test_an_update_leaves_the_store_before_it_as_it_was():
    log, rows = Log.of(), random_rows(np.random.default_rng(0), 30)
    before = log.into(empty_store(), slice(150))
    expected = read(before, rows)
    assert not np.array_equal(read(log.into(before, slice(150, None)), rows)["trend"], expected["trend"])
    for name, values in read(before, rows).items():
        np.testing.assert_array_equal(values, expected[name])


# ---- The training range ----


@pytest.mark.parametrize("width", [1, 3, 4, 5, 8, 13])
def test_values_are_held_within_their_training_range(path, width):
    random = np.random.default_rng(width)
    trained = (random.normal(3, 1, (500, width)) * np.geomspace(0.01, 5, width)).astype(np.float32)
    values = np.r_[trained[:20], random.normal(0, 50, (20, width)), np.full((2, width), [[np.inf], [-np.inf]])]
    target = np.full((42, width + 3), 99, np.float32)
    Standardiser(Range.of(trained)).write(values.astype(np.float32), target, 2)
    for column, seen in enumerate(trained.T.astype(float)):
        held = np.array([min(max(value, seen.min()), seen.max()) for value in values[:, column]])
        assert_close(target[:, 2 + column], (held - seen.mean()) / max(seen.std(), 0.4))
    assert (target[:, [0, 1, -1]] == 99).all()


def test_values_are_not_written_past_the_end_of_a_row(path):
    values = np.zeros((2, 5), np.float32)
    with pytest.raises(ValueError, match=r"do not fit|broadcast"):
        Standardiser(Range.of(values)).write(values, np.empty((2, 8), np.float32), 4)


# ---- Damage ----


def with_slots(table, change):
    return replace(table, index=KeyIndex(table.index.keys, change(table.index.slots)))


INDEX_DAMAGE = {
    "too few slots": lambda table: with_slots(table, lambda slots: slots[:3]),
    "slots past the keys": lambda table: with_slots(table, lambda slots: np.full_like(slots, 10**9)),
    "no empty slot": lambda table: with_slots(table, np.zeros_like),
}
ROW_DAMAGE = INDEX_DAMAGE | {
    "too few rows": lambda table: replace(table, totals=table.totals[:2]),
    "narrow rows": lambda table: replace(table, totals=table.totals[:, 1:].copy()),
    "wide rows": lambda table: replace(table, totals=np.tile(table.totals, 2)),
    "flat rows": lambda table: replace(table, totals=table.totals.ravel()),
    "rows of another type": lambda table: replace(table, totals=table.totals.astype(np.int8)),
}
NEIGHBOUR_DAMAGE = INDEX_DAMAGE | {
    "too few rows": lambda table: Neighbours(table.index, table.others[:2], table.similarities[:2]),
    "no columns": lambda table: Neighbours(table.index, table.others[:, :0], table.similarities[:, :0]),
    "too few similarities": lambda table: replace(table, similarities=table.similarities[:2]),
    "others past the keys": lambda table: replace(table, others=table.others + 10**9),
    "others of another type": lambda table: replace(table, others=table.others.astype(np.int8)),
}


@pytest.mark.parametrize(
    ("field", "name", "damage"),
    [
        *(
            pytest.param("counts", name, ROW_DAMAGE[how], id=f"{name}: {how}")
            for name in ("trend", "goes_with")
            for how in ROW_DAMAGE
        ),
        *(
            pytest.param("neighbours", "goes_with", each, id=f"neighbours: {how}")
            for how, each in NEIGHBOUR_DAMAGE.items()
        ),
    ],
)
def test_a_damaged_table_is_an_error(field, name, damage):
    store = Log.of().into(empty_store()).merged()
    tables = getattr(store, field)
    with pytest.raises(StoreError, match="is damaged; export the bundle again"):
        read(replace(store, **{field: tables | {name: damage(tables[name])}}), Log.of().columns)


@pytest.mark.parametrize("seed", range(5))
def test_rows_of_random_bits_are_read_within_bounds(seed):
    """No check can tell them from real rows. Under the sanitizers, this shows that nothing overflows or strays."""
    store, random = Log.of().into(empty_store()).merged(), np.random.default_rng(seed)
    counts = {
        name: Counts(each.index, random.integers(-(2**63), 2**63 - 1, each.totals.shape))
        for name, each in store.counts.items()
    }
    with np.errstate(all="ignore"):
        found = read(replace(store, counts=counts), Log.of().columns)
    for name in (*COUNTERS, "goes_with"):
        width = found[name].shape[1]
        target, trained = np.empty((300, width), np.float32), np.tile([[0], [2]], width)
        Standardiser(Range.of(trained)).write(found[name], target, 0)
        assert (np.abs(target) <= 1).all()


# ---- The spec ----

DATA = "data: {train: a.csv, label: y, user_id: u, item_id: i, time: t, request_id: r}\n"


def refusal(tmp_path, text):
    (tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(SpecError) as raised:
        load_spec(tmp_path / "spec.yaml")
    return str(raised.value)


@pytest.mark.parametrize(
    ("features", "place", "says"),
    [
        (
            "item: {a: {counter: [i], half_lives: [3 hours]}}",
            "item.a",
            "units s, m, h, d and w, such as 30m, got '3 hours'",
        ),
        ("item: {a: {counter: [i], half_lives: [30]}}", "item.a", "such as 30m"),
        ("item: {a: {counter: [i], half_lives: [-1h]}}", "item.a", "such as 30m"),
        ("item: {a: {counter: [i], half_lives: [0.5s]}}", "item.a", "between 1 second and 100 years"),
        ("cross: {a: {related: i, half_lives: [9999w]}}", "cross.a", "between 1 second and 100 years"),
        ("item: {a: {counter: [i], half_lives: [1s, 2s, 3s, 4s, 5s, 6s, 7s, 8s, 9s]}}", "item.a", "at most 8"),
        ("cross: {a: {related: i, half_lives: [1s, 2s, 3s, 4s, 5s]}}", "cross.a", "at most 4"),
        ("cross: {a: {related: i, half_lives: []}}", "cross.a", "at least 1"),
        ("cross: {a: {related: i, length: 1025}}", "cross.a", "1024"),
        ("user: {a: {counter: [i], half_lives: [1h]}}", "user.a", "belongs under features.cross"),
        ("user: {a: {clock: hour}}", "user.a", "a clock belongs under features.context"),
        ("context: {a: {clock: month}}", "context.a", "'hour' or 'weekday'"),
        ("item: {a: {related: i}}", "item.a", "belong under features.cross"),
        ("item: {tags: list}, cross: {a: {related: tags}}", "cross.a", "'tags' is no category of the item"),
        ("item: {brand: category}, cross: {a: {related: brnd}}", "cross.a", "did you mean 'brand'"),
        ("cross: {a: {since: made}}", "cross.a", "belongs under user, context or item"),
        ("item: {made: number, a: {since: made}}", "item.a", "'made' is a number; make it a time"),
        ("user: {made: time}, item: {a: {since: made}}", "item.a", "'made' is no column of features.item alone"),
        ("item: {a: {since: t}}", "item.a", "'t' has a role under data"),
    ],
)
def test_a_wrong_timed_feature_is_refused_with_its_place(tmp_path, features, place, says):
    message = refusal(tmp_path, f"{DATA}features: {{{features}}}")
    assert f"features.{place}" in message
    assert says in message


@pytest.mark.parametrize(
    ("data", "features", "says"),
    [
        ("label: y, item_id: i", "item: {a: {since: made}}", "features.item.a: needs data.time"),
        ("label: y, item_id: i", "context: {a: {clock: hour}}", "features.context.a: needs data.time"),
        ("label: y, item_id: i, time: t", "cross: {a: {related: i}}", "need data.user_id"),
        ("user_id: u, time: t", "user: {u: category}", "every row is a positive, so data.item_id must name its item"),
        ("item_id: i, negative_rate: 0.5", "item: {i: category}", "data.label: is needed with data.negative_rate"),
    ],
)
def test_a_role_that_is_needed_is_named(tmp_path, data, features, says):
    assert says in refusal(tmp_path, f"data: {{train: a.csv, {data}}}\nfeatures: {{{features}}}")
