"""Columns of times: how they are read, and what `init` makes of them."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from test_awkward_inputs import ITEMS, LOG, ROWS, START, drafted, write

from coldrank.errors import DataError
from coldrank.features.table import Table
from coldrank.features.values import BadValue, to_column
from coldrank.kinds import Fitted, kind_of
from coldrank.spec import Column, Data, Since, Spec
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.data.draft import draft_spec

TIME, DAY = Column(kind="time"), 86_400
MADE = START - DAY * np.arange(1, ITEMS + 1) + 3600  # of the items 1 to 100


def written(pattern):
    return lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def serial(seconds):
    return round(seconds / DAY + 25_569, 6)


def draft_with_items(folder, columns, name="items.csv", time="time", **csv):
    write(folder / "log.csv", LOG)
    write(folder / name, {"item": range(1, ITEMS + 1)} | columns)
    data = Data(train="log.csv", items=name, label="click", user_id="user", item_id="item", time=time, csv=csv)
    return draft_spec(data, folder)


def test_a_request_may_spell_a_time_in_any_clear_way():
    values = [START, START * 1000, float(START), str(START), "2024-03-01", "2024-03-01T02:00:00+02:00", "1 March 2024"]
    blanks = [None, "", " ", float("nan")]
    np.testing.assert_equal(to_column([*values, *blanks], TIME)[:, 0], [START] * 7 + [np.nan] * 4)
    for typed in (pa.array([START, None], pa.timestamp("s")), pa.array([START // DAY, None], pa.date32())):
        np.testing.assert_equal(to_column(typed, TIME)[:, 0], [START, np.nan])
    assert np.isnan(to_column(pa.nulls(2), TIME)).all()


@pytest.mark.parametrize("wrong", ["soon", "01/02/2024", True, [START], {}, 1e30, "x" * 5000])
def test_a_value_that_is_no_time_has_its_position(wrong):
    with pytest.raises(BadValue) as raised:
        to_column([None, START, wrong], TIME)
    assert raised.value.position == 2


def test_a_sample_spells_times_so_that_they_read_back():
    kind, column = kind_of(TIME), to_column(["0001-01-01", "1969-07-20", START + 0.25, "9999-12-31", None], TIME)
    spelt = [kind.to_json(cell, str) for cell in column.tolist()]
    np.testing.assert_equal(to_column(spelt, TIME), column)
    made_up = kind.made_up(spelt, Fitted(scale=(float(START),)), np.random.default_rng(0))
    assert made_up == ["2024-03-01T00:00:00Z"] * 5


SPELLINGS = {
    "typed.parquet": lambda seconds: datetime.fromtimestamp(seconds, UTC),
    "seconds.parquet": int,
    "seconds.csv": int,
    "milliseconds.jsonl": lambda seconds: seconds * 1000,
    "iso.csv": written("%Y-%m-%dT%H:%M:%SZ"),
    "day-first.csv": written("%d.%m.%Y %H:%M"),
    "month-first.csv": written("%m/%d/%y %I:%M %p"),
    "month-names.csv": written("%b %d, %Y %H:%M"),
    "mixed.csv": lambda seconds: written("%Y-%m-%d %H:%M")(seconds) if seconds // DAY % 2 else seconds,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_becomes_the_same_age(name, tmp_path):
    spelt = [None, *map(SPELLINGS[name], MADE[1:].tolist())]
    spec = draft_with_items(tmp_path, {"createdAt": spelt}, name).spec
    assert spec.features.item["since_createdAt"] == Since(since="createdAt")
    np.testing.assert_equal(load_dataset(spec, tmp_path).items.columns["createdAt"][:, 0], [np.nan, *MADE[1:]])


def test_numbers_are_times_only_by_name_and_size(tmp_path):
    columns = {"revenue": MADE + 0.5, "play_time": MADE % 997 + 0.5, "format": MADE + 0.25, "made_ts": MADE}
    columns = draft_with_items(tmp_path, columns).spec.columns("item")
    assert [name for name, column in columns.items() if column == TIME] == ["made_ts"]


def test_without_the_logs_time_a_time_is_a_feature_of_its_own(tmp_path):
    spec = draft_with_items(tmp_path, {"made": list(map(written("%Y-%m-%d"), MADE))}, time=None).spec
    assert spec.features.item["made"] == TIME


def test_a_time_that_was_written_after_the_events_is_set_aside(tmp_path):
    last = [LOG["time"][LOG["item"] == item].max() for item in range(1, ITEMS + 1)]
    edited = np.where(np.arange(ITEMS) % 5, MADE, START + 30 * DAY)
    draft = draft_with_items(tmp_path, {"last_seen": last, "updated_at": edited, "created_at": MADE})
    assert list(draft.ignored) == ["last_seen", "updated_at"]
    assert "since_created_at" in draft.spec.features.item


def test_a_logs_own_times_go_to_their_side_unless_they_came_later(tmp_path):
    columns = {
        "published_at": MADE[LOG["item"] - 1],
        "joined_at": START - 9999 * (LOG["user"] + 1),
        "last_seen": START + 2 * DAY + LOG["user"],
        "closed_at": LOG["time"] + 5,
    }
    write(tmp_path / "log.csv", LOG | columns)
    spec, log, _ = drafted(tmp_path)
    assert set(spec.data.ignore) == {"last_seen", "closed_at"}
    assert (spec.side("since_published_at"), spec.side("since_joined_at")) == ("item", "user")
    assert "{since: joined_at} # the time that has passed" in (tmp_path / "spec.yaml").read_text()
    later = load_log(spec, tmp_path / "log.csv", Table.empty(), Table.empty())
    for column in (log.columns["joined_at"], to_column(later.values["joined_at"], TIME)):
        assert column[:, 0].tolist() == columns["joined_at"].tolist()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (list(map(serial, MADE)), "serial date"),
        ([f"{1 + at % 9:02}/{1 + at % 7:02}/2020" for at in range(ITEMS)], "day or the month first"),
        (["0000-00-00", *map(written("%Y-%m-%d"), MADE[1:])], "data.csv.missing"),
    ],
)
def test_times_that_cannot_be_read_are_named(values, cause, tmp_path):
    draft = draft_with_items(tmp_path, {"release_date": values})
    assert cause in (draft.notes | draft.ignored)["release_date"]
    data = draft.spec.data.model_copy(update={"ignore": ()})
    spec = Spec(data=data, features={"item": {"age": {"since": "release_date"}}})
    with pytest.raises(DataError, match=cause):
        load_dataset(spec, tmp_path)


def test_serial_dates_are_not_taken_for_seconds_in_1970(tmp_path):
    write(tmp_path / "log.csv", LOG | {"time": list(map(serial, LOG["time"]))})
    with pytest.raises(
        DataError, match=r"column 'time', data row 1: '45352\.0' looks like a spreadsheet's serial date"
    ):
        drafted(tmp_path)
    assert drafted(tmp_path, "--time-unit", "s")[1].times[0] == 45_352 * 10**6


def test_a_count_of_seconds_may_pass_through_the_range_of_serial_dates(tmp_path):
    write(tmp_path / "log.csv", LOG | {"time": 30 * np.arange(ROWS)})
    write(tmp_path / "later.csv", LOG | {"time": 40_000 + np.arange(ROWS)})
    later = load_log(drafted(tmp_path)[0], tmp_path / "later.csv", Table.empty(), Table.empty())
    assert later.times[0] == 40_000 * 10**6
