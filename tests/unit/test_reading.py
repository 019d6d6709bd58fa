"""Files as people have them give the rows of the clean Parquet file, or a message that settles the doubt."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldrank.errors import ColdrankError, DataError
from coldrank.features.table import Table
from coldrank.features.values import MISSING, key_of
from coldrank.spec import Spec
from coldrank_training.data import sheet
from coldrank_training.data.dataset import load_dataset, load_log

ROWS = [
    {
        "user_id": None if i == 4 else i % 7,
        "item_id": 2**53 + 1 + i % 5,
        "time": datetime(2024, 3, 1, 9, 30, tzinfo=UTC) + timedelta(hours=13 * i),
        "zip": ["007", "7", "10001"][i % 3],
        "city": ["Köln", 'Say "hi", #1', "#2"][i % 3],
        "price": None if i == 6 else 2.5 + 411.25 * (i % 5),
        "genres": [["A", "B"], ["B"], []][i % 3],
        "label": i % 2,
    }
    for i in range(40)
]
FEATURES = {"context": {"zip": "category", "city": "category"}, "item": {"price": "number", "genres": "list"}}


def spec_of(train, **settings):
    data = {"train": train, "user_id": "user_id", "item_id": "item_id", "label": "label", "time": "time"}
    return Spec.model_validate({"data": data | {"csv": settings}, "features": FEATURES})


def as_text(delimiter=",", header=str, **spellings):
    """ROWS as CSV, with a function of its own to spell each column that is named."""
    spellings = {"genres": "|".join, "time": "{:%Y-%m-%d %H:%M:%S}".format} | spellings
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(header, ROWS[0]))
    for row in ROWS:
        writer.writerow("" if value is None else spellings.get(name, str)(value) for name, value in row.items())
    return out.getvalue()


def with_times(pattern):
    return as_text(time=lambda time: time.strftime(pattern))


def german(price):
    return f"{price:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    with duckdb.connect() as db:
        db.execute(
            "CREATE TABLE log (user_id INT, item_id BIGINT, time TIMESTAMP, zip TEXT, city TEXT, price DOUBLE, "
            "genres TEXT[], label INT)"
        )
        rows = [list((row | {"time": row["time"].replace(tzinfo=None)}).values()) for row in ROWS]
        db.executemany("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        db.table("log").write_parquet(str(folder / "log.parquet"))
    return load_dataset(spec_of("log.parquet"), folder)


def assert_same(found, clean):
    for ours, theirs in zip(*((each.train.read(), each.valid, each.test) for each in (found, clean)), strict=True):
        np.testing.assert_equal((ours.columns, ours.labels, ours.times), (theirs.columns, theirs.labels, theirs.times))
    for ours, theirs in ((found.users, clean.users), (found.items, clean.items)):
        np.testing.assert_equal((ours.index.keys, ours.columns), (theirs.index.keys, theirs.columns))
    assert found.sample == clean.sample


def test_the_clean_file_holds_its_values(clean):
    log = clean.train.read()
    assert log.columns["user_id"][3:6, 0].tolist() == [3, MISSING, 5]
    assert log.columns["item_id"][:2, 0].tolist() == [2**53 + 1, 2**53 + 2]
    assert log.columns["zip"][:3, 0].tolist() == [key_of("007"), 7, 10001]
    assert log.columns["genres"][:2].tolist() == [[key_of("A"), key_of("B")], [key_of("B"), MISSING]]
    assert (log.times.dtype, log.times[0]) == (np.int64, ROWS[0]["time"].timestamp() * 1e6)
    assert (log.labels.dtype, log.labels[:2].tolist()) == (np.float32, [0, 1])
    assert clean.sample.contexts[0] == {"zip": "007", "city": "Köln"}
    assert clean.sample.item_ids[0] == "9007199254740993"


LINES = as_text().splitlines(keepends=True)
JSON_LINES = "".join(
    json.dumps(row | {"time": row["time"].isoformat(), "zip": row["zip"] if i % 3 == 0 else int(row["zip"])}) + "\n"
    for i, row in enumerate(ROWS)
)
VARIANTS = {
    "plain.csv": as_text(),
    "tabs.tsv": as_text("\t"),
    "semicolons-and-decimal-commas.csv": as_text(";", price=german, user_id="{},0".format, label="{},0".format),
    "quoted-decimal-commas.csv": as_text(price=lambda price: str(price).replace(".", ",")),
    "thousands.csv": as_text(price="{:,.2f}".format),
    "bom-and-crlf.csv": "\ufeff" + as_text().replace("\n", "\r\n"),
    "title.csv": 'Clicks by label, "March\n\n' + as_text(";"),
    "padded-title.csv": "Clicks,,,,,,,\n,,,,,,,\n" + as_text(),
    "blank-rows.csv": "".join([*LINES[:5], "\n", ",,,,,,,\n", "  \n", *LINES[5:], "\n"]),
    "letter-case.csv": as_text(header=lambda name: name.replace("_", " ").title()),
    "day-first.csv": with_times("%d.%m.%Y %H:%M"),
    "month-first.csv": with_times("%m/%d/%y %I:%M %p"),
    "month-names.csv": with_times("%b %d, %Y %H:%M:%S"),
    "time-zone.csv": as_text(time=lambda time: f"{time + timedelta(hours=2):%Y-%m-%dT%H:%M:%S}+02:00"),
    "seconds.csv": as_text(time=datetime.timestamp),
    "milliseconds.csv": as_text(time=lambda time: int(time.timestamp()) * 1000),
    "floats.csv": as_text(user_id=float, label=float),
    "true-false.csv": as_text(label=lambda label: str(bool(label)).upper(), user_id=" {} ".format),
    "not-available.csv": as_text().replace("\n,", "\nNA,").replace(",,A", ",NULL,A"),
    "numpy-lists.csv": as_text(genres=lambda genres: str(np.array(genres))),
    "python-lists.csv": as_text(genres=str),
    "it's [odd].csv.gz": as_text(),
    "events.jsonl": JSON_LINES,
    "events.jsonl.gz": JSON_LINES,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_dataset(name, clean, tmp_path):
    content = VARIANTS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert_same(load_dataset(spec_of(name), tmp_path), clean)


@pytest.mark.parametrize("pattern", ["parts/*.csv", "parts"])
def test_many_files_and_batches_give_the_clean_dataset(pattern, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "BATCH_ROWS", 13)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    (tmp_path / "parts/1.csv").write_text("".join(LINES[:15]), "utf-8")
    (tmp_path / "parts/2.csv").write_text("".join([LINES[0], *LINES[15:]]), "utf-8")
    assert_same(load_dataset(spec_of(pattern), tmp_path), clean)


@pytest.mark.parametrize(
    ("content", "message", "settings"),
    [
        (as_text().encode("cp1252"), "data.csv.encoding", {"encoding": "cp1252"}),
        ("".join(LINES[1:]).encode(), "data.csv.names", {"names": list(ROWS[0])}),
        (with_times("%Hh%M %d%m%Y").encode(), "data.csv.time_format", {"time_format": "%Hh%M %d%m%Y"}),
        (as_text().replace(",,A", ",?,A").encode(), "data row 7: .* got '\\?'.*data.csv.missing", {"missing": ["?"]}),
    ],
    ids=["encoding", "names", "time_format", "missing"],
)
def test_the_setting_in_the_message_settles_it(content, message, settings, clean, tmp_path):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(DataError, match=f"log.csv.*{message}"):
        load_dataset(spec_of("log.csv"), tmp_path)
    assert_same(load_dataset(spec_of("log.csv", **settings), tmp_path), clean)


def read(folder, text, kind="number", data=None, **settings):
    """A log with one feature, x."""
    (folder / "log.csv").write_text(text)
    data = {"train": "log.csv", "label": "label", "csv": settings} | (data or {})
    spec = Spec.model_validate({"data": data, "features": {"context": {"x": kind}}})
    return load_log(spec, folder / "log.csv", Table.empty(), Table.empty())


def test_a_comma_before_three_digits_needs_the_decimal_setting(tmp_path):
    text = "x;label\n1,234;0\n5;1\n"
    with pytest.raises(DataError, match=r"log.csv, column 'x', data row 1: '1,234' may be .* data.csv.decimal"):
        read(tmp_path, text)
    assert read(tmp_path, text, decimal=",").columns["x"].tolist() == [[1.234], [5]]
    assert read(tmp_path, text, decimal=".").columns["x"].tolist() == [[1234], [5]]


def test_a_date_that_reads_both_ways_needs_the_day_first_setting(tmp_path):
    text, data = "x,t,label\n1,01/02/1970,0\n2,02/01/1970,1\n", {"time": "t"}
    with pytest.raises(DataError, match=r"column 't'.*'01/02/1970'.*data.csv.day_first"):
        read(tmp_path, text, data=data)
    day = 86_400_000_000
    assert read(tmp_path, text, data=data, day_first=True).times.tolist() == [31 * day, day]
    assert read(tmp_path, text, data=data, day_first=False).times.tolist() == [day, 31 * day]


def test_a_value_that_spells_the_label_is_no_header(tmp_path):
    assert len(read(tmp_path, "a,0\nlabel,1\nb,0\n", "category", names=["x", "label"])) == 3
    assert len(read(tmp_path, "x,label\na,1\nb,0\n", "category", names=["x", "label"])) == 2


def test_commas_in_a_list_need_its_separator_and_stay_in_a_category(tmp_path):
    text = 'x,label\n"39,68",0\n2,1\n'
    with pytest.raises(DataError, match='separator: ","'):
        read(tmp_path, text, "list")
    assert read(tmp_path, text, {"kind": "list", "separator": ","}).columns["x"].tolist() == [[39, 68], [2, MISSING]]
    assert read(tmp_path, text, "category").columns["x"].tolist() == [[key_of("39,68")], [2]]


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("", {}, "is empty"),
        ("x,label\n", {}, "has no rows"),
        ("x,label\n1,0\n2\n3,1\n", {}, "Line: 3"),
        ("x,label\n1,0\n2,1,5\n3,1\n", {}, "Line: 3"),
        ("x,labels\n1,0\n", {}, "no column 'label' .did you mean 'labels'"),
        ("x,x,label\n1,2,0\n", {}, "2 columns are named 'x'"),
        ("x,label\n1,0\n2,5\n", {}, "column 'label', data row 2: '5' is no label"),
        ("x,label\n1,0\n2,\n", {}, "column 'label', data row 2: an empty value is no label"),
        ("x,label\n1,0\ninf,1\n", {}, "data row 2: expected a number, got 'inf'"),
        ("x,label\n1,1\n2,1\n", {}, "all 2 labels are 1"),
        ("x,t,label\n1,5,0\n2,,1\n", {"time": "t"}, "column 't', data row 2: an empty value is no time"),
        ("x,i,label\n1,5,0\n2,,1\n", {"item_id": "i"}, "column 'i', data row 2: the id is empty"),
        ("x,i,label\n1,9.0072E+15,0\n", {"item_id": "i"}, "scientific notation"),
        ("x,t,label\n1,5,0\n", {"time": "t", "csv": {"time_format": "%Q"}}, "data.csv.time_format"),
        ("x,label\n1,0\n", {"csv": {"encoding": "klingon"}}, "no known text encoding"),
        ("1,0\n", {"csv": {"names": ["label"]}}, "has 2 columns, but data.csv.names lists 1"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, data, message, tmp_path):
    with pytest.raises(ColdrankError, match=message):
        read(tmp_path, text, data=data)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv.gz", "log.jsonl"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(as_text().encode())[:99])
    with pytest.raises(DataError, match=f"{name}: cannot be read"):
        load_dataset(spec_of(name), tmp_path)


def test_times_that_count_from_the_start_of_a_log_keep_their_order(tmp_path):
    times = [5, 9 * 10**10, 2 * 10**11, 3 * 10**11]
    text = "x,t,label\n" + "".join(f"1,{time},{at % 2}\n" for at, time in enumerate(times))
    assert read(tmp_path, text, data={"time": "t"}).times.tolist() == [1000 * time for time in times]


def test_a_further_log_keeps_its_raw_values_as_text_whatever_its_files_types(tmp_path):
    pq.write_table(pa.table({"x": [[1, 2], None], "y": [7, 8], "label": [0, 1]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("x,y,label\nA|B,007,1\n")
    spec = Spec(data={"train": "-", "label": "label"}, features={"context": {"x": "list", "y": "category"}})
    log = load_log(spec, tmp_path, Table.empty(), Table.empty())
    values = {name: column.to_pylist() for name, column in log.values.items()}
    assert values == {"x": ["[1,2]", None, "A|B"], "y": ["7", "8", "007"]}


def test_the_columns_of_a_long_file_stay_in_step_with_many_words_for_no_value(tmp_path):
    rows = np.arange(250_000)
    text = "x,t,label\n" + "".join(f"{row},{row},{row % 3 % 2}\n" for row in range(len(rows)))
    log = read(tmp_path, text, data={"time": "t"}, missing=list("abcdefgh"))
    np.testing.assert_equal((log.columns["x"][:, 0], log.times, log.labels), (rows, rows * 10**6, rows % 3 % 2))
