"""Simulated logs as Spark, Hive, pandas, numpy and RecBole write them, through `init` and the reader."""

import csv
import json
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from coldrank.errors import DataError
from coldrank.features.table import Table
from coldrank.features.values import MISSING, key_of
from coldrank.kinds import KINDS
from coldrank.kinds.number import Number
from coldrank.request import Reader
from coldrank.spec import Column, Data, Spec, load_spec
from coldrank_training.commands.init import init
from coldrank_training.data import profile
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.data.draft import draft_spec

APP = typer.Typer()
APP.command()(init)
ROWS, ITEMS, START = 1200, 100, 1_709_251_200
_RANDOM = np.random.default_rng(0)
LOG = {
    "user": _RANDOM.integers(40, size=ROWS),
    "item": _RANDOM.integers(1, ITEMS + 1, ROWS),
    "time": START + 97 * np.arange(ROWS),
    "click": _RANDOM.integers(2, size=ROWS),
}
SURFACES = _RANDOM.choice(["feed", "mail", "a/b"], ROWS)
PRICES = _RANDOM.lognormal(3, 1, ITEMS).round(2)
TAGS = [_RANDOM.choice(np.arange(1, 21), _RANDOM.integers(1, 5), replace=False).tolist() for _ in range(ITEMS)]


def write(path, columns, rows=slice(None), **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {name: np.array(values, object)[rows].tolist() for name, values in columns.items()}
    if path.suffix in ("", ".parquet"):
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        path.write_text("\n".join(lines))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])


def drafted(folder, *options, train="log.csv"):
    """The spec that init wrote, and every row and item as the spec reads them."""
    roles = ["--label", "click", "--user-id", "user", "--item-id", "item", "--time", "time"]
    arguments = ["--train", folder / train, "-o", folder / "spec.yaml", "--force", *roles, *options]
    CliRunner().invoke(APP, list(map(str, arguments)), catch_exceptions=False)
    spec = load_spec(folder / "spec.yaml")
    dataset = load_dataset(spec, folder)
    log = dataset.every_row.read()
    return spec, log.take(np.argsort(log.times)), dataset.items.columns


def with_items(folder, values, name="items.csv", **dialect):
    """The spec, and the values' column as it is read, for an item table with one column."""
    write(folder / "log.csv", LOG)
    write(folder / name, {"item": range(1, ITEMS + 1), "x": values}, **dialect)
    spec, _, items = drafted(folder, "--items", folder / name)
    return spec, items.get("x")


def assert_is_the_log(log):
    found = log.columns["user"][:, 0], log.columns["item"][:, 0], log.times / 1e6, log.labels
    np.testing.assert_equal(found, tuple(LOG.values()))


def lists_in(column):
    return [[key for key in row if key != MISSING] for row in column.tolist()]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_partition_folders_are_columns_and_never_replace_one_of_the_file(suffix, tmp_path):
    for surface in set(SURFACES):
        folder = tmp_path / "log/user=999" / f"surface={surface.replace('/', '%2F')}"
        write(folder / f"part-0{suffix}", LOG, surface == SURFACES)
    spec, log, _ = drafted(tmp_path, train="log")
    assert_is_the_log(log)
    assert list(spec.features.context) == ["surface"]
    assert log.columns["surface"][:, 0].tolist() == list(map(key_of, SURFACES))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_column_that_the_first_files_lack_is_missing_there(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_MOST_ROWS", 500)
    write(tmp_path / f"log/0{suffix}", LOG, slice(700))
    write(tmp_path / f"log/1{suffix}", {"surface": SURFACES} | LOG, slice(700, None))
    write(tmp_path / f"items/0{suffix}", {"item": range(1, ITEMS + 1)}, slice(30))
    write(tmp_path / f"items/1{suffix}", {"price": PRICES, "item": range(1, ITEMS + 1)}, slice(30, None))
    _, log, items = drafted(tmp_path, "--items", tmp_path / "items", train="log")
    assert_is_the_log(log)
    assert log.columns["surface"][:, 0].tolist() == [MISSING] * 700 + list(map(key_of, SURFACES[700:]))
    np.testing.assert_equal(items["price"][:, 0], [np.nan] * 30 + PRICES[30:].tolist())


def test_a_column_that_no_file_has_is_refused(tmp_path):
    for name in ("0.csv", "1.csv"):
        write(tmp_path / name, LOG)
    (tmp_path / "2.csv").touch()
    spec = Spec(data={"train": "-", "label": "click"}, features={"context": {"tim": "category"}})
    with pytest.raises(DataError, match=r"no column 'tim' \(did you mean 'time'"):
        load_log(spec, tmp_path, Table.empty(), Table.empty())


def test_init_names_the_file_and_its_own_row(tmp_path):
    write(tmp_path / "log/0.csv", LOG, slice(700))
    write(tmp_path / "log/1.csv", LOG | {"click": np.where(np.arange(ROWS) == 704, 7, LOG["click"])}, slice(700, None))
    with pytest.raises(DataError, match=r"1\.csv, column 'click', data row 5: '7' is no label"):
        drafted(tmp_path, train="log")


@pytest.mark.parametrize("pattern", ["log", "log/*", "log/**", "lo*"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet", ""])
def test_a_jobs_markers_and_empty_parts_are_skipped(pattern, suffix, tmp_path):
    write(tmp_path / f"log/000001_0{suffix}", LOG, slice(700))
    write(tmp_path / f"log/000003_0{suffix}", LOG, slice(700, None))
    write(tmp_path / f"log/_temporary/000003_0{suffix}", LOG, slice(700, None))
    (tmp_path / f"log/000002_0{suffix}").touch()
    (tmp_path / "log/_SUCCESS").write_text('{"committer": "magic"}')
    assert_is_the_log(drafted(tmp_path, train=pattern)[1])


def test_quotes_may_be_escaped_with_a_backslash(tmp_path):
    sizes = ['27" wide, "flat"' if item == ITEMS - 1 else f"{item % 3} m" for item in range(ITEMS)]
    spec, column = with_items(tmp_path, sizes, doublequote=False, escapechar="\\")
    assert (spec.data.formats["items"].escape, column[:, 0].tolist()) == ("\\", list(map(key_of, sizes)))


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_labels_may_be_minus_one_and_one_but_not_beside_a_zero(name, tmp_path):
    write(tmp_path / name, LOG | {"click": 2 * LOG["click"] - 1})
    assert_is_the_log(drafted(tmp_path, train=name)[1])
    write(tmp_path / name, LOG | {"click": np.arange(ROWS) % 3 - 1})
    with pytest.raises(DataError, match="data row 2: the log has both 0 and -1"):
        drafted(tmp_path, train=name)


def test_numpys_savetxt_is_read_unless_it_rounded_the_ids(tmp_path):
    table = np.stack(list(LOG.values()), axis=1)
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header=",".join(LOG))
    assert_is_the_log(drafted(tmp_path)[1])
    np.savetxt(tmp_path / "log.csv", table + np.array([0, 10**10, 0, 0]), "%.9e", ",", header=",".join(LOG))
    with pytest.raises(DataError, match=r"column 'item'.* loses digits"):
        drafted(tmp_path)


def test_double_colons_and_a_side_table_without_a_header(tmp_path):
    np.savetxt(tmp_path / "log.dat", np.stack(list(LOG.values()), axis=1), "%d", "::")
    films = (f"{at + 1}::Film {at}: A, B (1999)::{'|'.join(map(str, tags))}\n" for at, tags in enumerate(TAGS))
    (tmp_path / "items.dat").write_text("".join(films))
    options = ("--names", ",".join(LOG), "--items", tmp_path / "items.dat", "--item-names", "item,title,tags")
    _, log, items = drafted(tmp_path, *options, train="log.dat")
    assert_is_the_log(log)
    assert lists_in(items["tags"]) == TAGS


def test_ids_that_pandas_stored_as_a_range(tmp_path):
    def read(name):
        index = {"kind": "range", "name": name, "start": ITEMS, "stop": 0, "step": -1}
        table = pa.table({"price": PRICES}, metadata={"pandas": json.dumps({"index_columns": [index]})})
        pq.write_table(table, tmp_path / "items.parquet")
        return drafted(tmp_path, "--items", tmp_path / "items.parquet")[1]

    write(tmp_path / "log.csv", LOG)
    np.testing.assert_equal(read("item").columns["price"][:, 0], PRICES[ITEMS - LOG["item"]])
    with pytest.raises(DataError, match=r"reset_index\(\)"):
        read(None)


def test_float32_ids_are_read_only_while_they_are_exact(tmp_path):
    pq.write_table(pa.table(LOG | {"item": LOG["item"].astype(np.float32)}), tmp_path / "log.parquet")
    assert_is_the_log(drafted(tmp_path, train="log.parquet")[1])
    pq.write_table(pa.table(LOG | {"item": (LOG["item"] + 2**24).astype(np.float32)}), tmp_path / "log.parquet")
    with pytest.raises(DataError, match=r"column 'item', data row 1: .* too large to be exact as a float32"):
        drafted(tmp_path, train="log.parquet")


@pytest.mark.parametrize(
    "other", [lambda time: time * 1000, lambda time: datetime.fromtimestamp(time, UTC).isoformat()], ids=["ms", "ISO"]
)
def test_times_in_seconds_among_others(other, tmp_path):
    write(tmp_path / "log.jsonl", LOG | {"time": [other(t) if t % 3 else t for t in LOG["time"].tolist()]})
    assert_is_the_log(drafted(tmp_path, train="log.jsonl")[1])


@pytest.mark.parametrize("mark", [" ", "^", "/", ":", "-", "+", "#", "\x02"])
@pytest.mark.parametrize("prefix", ["", "g"])
def test_any_character_that_joins_recurring_parts_makes_a_list(mark, prefix, tmp_path):
    spec, column = with_items(tmp_path, [mark.join(f"{prefix}{tag}" for tag in tags) for tags in TAGS])
    assert spec.features.item["x"] == Column(kind="list", separator=mark)
    assert lists_in(column) == [[key_of(f"{prefix}{tag}") for tag in tags] for tags in TAGS]


@pytest.mark.parametrize(
    "values",
    [
        ["New York", "York", "San Jose", "San Diego", "New Delhi"],
        [f"{day:02}/{month:02}/2024" for day in range(1, 6) for month in range(1, 6)],
        [f"{major}.{minor}.{minor + 1}" for major in range(5) for minor in range(5)],
        ["0-5", "5-10", "10-15", "15-20", "20"],
        [f"{language}-{land}" for language in ("en", "fr") for land in ("CA", "US", "FR")],
    ],
    ids=["places", "dates", "versions", "ranges", "locales"],
)
def test_names_with_a_mark_in_them_stay_categories(values, tmp_path):
    assert with_items(tmp_path, np.resize(values, ITEMS))[0].features.item["x"].kind == "category"


@pytest.mark.parametrize("filler", [0, -1, "<pad>"])
@pytest.mark.parametrize("left", [True, False])
def test_padding_is_no_value(filler, left, tmp_path):
    padded = [[filler] * (100 - len(tags)) * left + tags + [filler] * (100 - len(tags)) * (not left) for tags in TAGS]
    if filler == "<pad>":
        spec, column = with_items(tmp_path, [" ".join(map(str, tags)) for tags in padded])
    else:
        spec, column = with_items(tmp_path, padded, "items.parquet")
    assert (str(spec.features.item["x"].padding), lists_in(column)) == (str(filler), TAGS)


def test_a_zero_among_the_values_is_no_padding(tmp_path):
    lists = np.random.default_rng(0).integers(3, size=(ITEMS, 5)).tolist()
    assert lists_in(with_items(tmp_path, lists, "items.parquet")[1]) == lists


@pytest.mark.parametrize("stray", ["inf", "-Infinity", "#DIV/0!", "#VALUE!", "$", "tbd"])
def test_a_stray_text_among_numbers_is_no_value(stray, tmp_path):
    spec, column = with_items(tmp_path, [*PRICES[:-1], stray])
    assert spec.features.item["x"] == Column(kind="number", missing=(stray,))
    np.testing.assert_equal(column[:, 0], [*PRICES[:-1], np.nan])
    np.testing.assert_equal(Reader(spec, ["x"], {}).items([{"item": 1, "x": stray}]).columns["x"], [[np.nan]])


def test_a_stray_text_among_numbers_stays_a_value_in_other_columns(tmp_path):
    plans = ["free", "trial", "paid", "gold"] * (ITEMS // 4)
    write(tmp_path / "log.csv", LOG)
    write(tmp_path / "items.csv", {"item": range(1, ITEMS + 1), "price": [*plans[:2], *PRICES[2:]], "plan": plans})
    items = drafted(tmp_path, "--items", tmp_path / "items.csv")[2]
    np.testing.assert_equal(items["price"][:, 0], [np.nan, np.nan, *PRICES[2:]])
    assert items["plan"][:, 0].tolist() == list(map(key_of, plans))


@pytest.mark.parametrize(
    ("trained", "later", "seconds"),
    [
        ([f"{13 + at // 100}/03/2024" for at in range(ROWS)], "02/03/2024", START + 86_400),
        ([f"{13 + at // 100}/03/2024" for at in range(ROWS)], "03/21/2024", START + 20 * 86_400),
        (200_000_000 * np.arange(ROWS), 5000, 5),
    ],
    ids=["either way", "the other way", "milliseconds from the start"],
)
def test_a_later_log_takes_the_training_logs_times_only_where_its_own_are_open(trained, later, seconds, tmp_path):
    write(tmp_path / "log.csv", LOG | {"time": trained})
    write(tmp_path / "later.csv", LOG | {"time": [later] * ROWS})
    log = load_log(drafted(tmp_path)[0], tmp_path / "later.csv", Table.empty(), Table.empty())
    assert set(log.times / 1e6) == {seconds}


@pytest.mark.parametrize(("written", "amount"), [("$12.50", 12.5), ("-$1,200.5", -1200.5), ("7 €", 7)])
def test_the_sign_of_a_currency_is_left_out(written, amount, tmp_path):
    assert with_items(tmp_path, [*PRICES[:-1], written])[1][:, 0].tolist() == [*PRICES[:-1], amount]


def test_a_rare_word_among_a_few_codes_is_a_value(tmp_path):
    assert with_items(tmp_path, [*np.resize([36, 38, 40], ITEMS - 1), "XL"])[1][-1, 0] == key_of("XL")


def test_a_column_that_varies_within_a_request_is_no_context(tmp_path):
    random, request = np.random.default_rng(1), np.arange(ROWS) // 4
    buckets = np.array(["skip", "short", "long"])[random.integers(2, size=ROWS) + LOG["click"] * (request % 2)]
    shown = {"user": LOG["user"][request], "time": LOG["time"][request], "surface": SURFACES[request]}
    write(tmp_path / "log.csv", LOG | shown | {"watched": buckets})
    spec = drafted(tmp_path)[0]
    assert (list(spec.features.context), spec.data.ignore) == (["surface"], ("watched",))


def test_slips_of_logging_and_repeated_rows_do_not_blur_what_is_context(tmp_path):
    random, request = np.random.default_rng(1), np.arange(ROWS) // 4
    surfaces = np.where(random.random(ROWS) < 0.08, SURFACES, SURFACES[request])
    shown = {"user": LOG["user"][request], "time": LOG["time"][request], "surface": surfaces}
    watched = random.choice(["skip", "short", "long"], ROWS)
    for repeats in (1, 10):
        write(tmp_path / "log.csv", LOG | shown | {"watched": watched}, np.arange(ROWS).repeat(repeats))
        assert drafted(tmp_path)[0].data.ignore == ("watched",)


def test_an_added_kind_of_amount_is_placed_as_a_number_is(tmp_path, monkeypatch):
    class Duration(Number):
        name = "duration"

        @classmethod
        def recognises(cls, values):
            return pa.types.is_floating(values.type)

    monkeypatch.setitem(KINDS, "duration", Duration)
    seconds = np.random.default_rng(1).exponential(10, ROWS).round(1)
    write(tmp_path / "log.parquet", LOG | {"seconds": seconds})
    assert drafted(tmp_path, train="log.parquet")[0].data.ignore == ("seconds",)


@pytest.mark.parametrize("times", [START + np.arange(ROWS) // 20, START + 86_400 * (np.arange(ROWS) // 40)])
def test_rows_that_share_a_coarse_time_are_no_request(times, tmp_path):
    write(tmp_path / "log.csv", LOG | {"time": times, "surface": SURFACES})
    assert list(drafted(tmp_path)[0].columns("context")) == ["surface"]


def test_the_buckets_of_a_measurement_are_set_aside_with_it(tmp_path):
    seconds = np.random.default_rng(1).exponential(10, ROWS).round(1)
    buckets = np.array(["skip", "short", "long"])[np.digitize(seconds, [3, 12])]
    write(tmp_path / "log.csv", LOG | {"watched": buckets, "seconds": seconds, "surface": SURFACES})
    assert drafted(tmp_path)[0].data.ignore == ("watched", "seconds")


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_no_test_row_shapes_the_spec(order, tmp_path):
    is_test = np.arange(ROWS) >= 0.9 * ROWS
    steady = {"surface": SURFACES, "version": np.full(ROWS, "a"), "brand": LOG["item"] % 7}
    changed = {name: np.where(is_test, LOG["user"] % 5 + 9, values) for name, values in steady.items()}
    specs = []
    for columns in (steady, changed):
        write(tmp_path / "log.csv", LOG | columns, slice(None, None, order))
        specs.append(drafted(tmp_path)[0])
    assert specs[0] == specs[1]
    assert ("brand" in specs[1].features.item, specs[1].data.ignore) == (True, ("version",))


def test_files_with_different_decimal_marks_make_one_column_of_numbers(tmp_path):
    prices = np.random.default_rng(0).integers(100, 999, 400) / 10
    for part, mark in enumerate(".,"):
        rows = (f"{at};{at % 3 // 2};{str(prices[at]).replace('.', mark)}\n" for at in [*range(part, 400, 2)] * 3)
        (tmp_path / f"log-{part}.csv").write_text("item;click;price\n" + "".join(rows))
    spec = draft_spec(Data(train="log-*.csv", label="click", item_id="item"), tmp_path).spec
    items = load_dataset(spec, tmp_path).items
    assert items.columns["price"][:, 0].tolist() == prices[items.index.keys].tolist()


def test_without_an_item_id_a_column_that_varies_within_a_request_is_kept(tmp_path):
    random = np.random.default_rng(0)
    rows = (
        f"{at // 5 % 50},{1_790_000_001 + at // 5 * 7},{random.choice(list('abcdef'))},{at % 3 // 2}\n"
        for at in range(8000)
    )
    (tmp_path / "log.csv").write_text("user,ts,genre,click\n" + "".join(rows))
    spec = draft_spec(Data(train="log.csv", label="click", user_id="user", time="ts"), tmp_path).spec
    assert "genre" in spec.features.context
