"""`coldrank init`, on a log whose columns were made with known roles."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from coldrank.errors import ColdrankError
from coldrank.features.table import Table
from coldrank.spec import Combine, Counter, Format, History, Match, load_spec
from coldrank_training.commands.init import init
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.data.kinds import integer_kind

APP = typer.Typer()
APP.command()(init)
ROLES = ("--label", "click", "--user-id", "user", "--item-id", "item", "--time", "time")


def write(path, columns, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def run(log, output, *options):
    """The spec that init wrote, and what it said."""
    arguments = map(str, ["--train", log, "-o", output, *options])
    said = CliRunner().invoke(APP, list(arguments), catch_exceptions=False).output
    return load_spec(output), said


def kinds(spec, section):
    return {name: column.kind for name, column in spec.columns(section).items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng, n = tmp_path_factory.mktemp("init"), np.random.default_rng(0), 4000
    user, item, click = rng.integers(1500, size=n), rng.integers(60, size=n), (rng.random(n) < 0.3).astype(int)
    time = 1_700_000_000 + 200 * np.arange(n)
    log = {
        **{"user": user, "item": item, "time": time, "click": click, "event": np.arange(n), "version": [3] * n},
        **{"hour": time // 3600 % 24, "day": time // 86400, "slot": rng.integers(5, size=n)},
        "device": rng.choice(["ios", "android"], n),
        "member": user % 2,
        "length": (rng.random(60) * 100).round(2)[item],
        "a": (rng.random(n) < 0.002).astype(int),
        "b": rng.choice(["yes", "no"], n),
        "c": rng.exponential(10, n).round(1),
        "d": np.where(click, rng.integers(4, 6, n), rng.integers(1, 3, n)),
        "e": np.where(click & (rng.random(n) < 0.2), rng.choice(["share", "save"], n), "nothing"),
        "f": np.where(click, item % 7 + 0.5, None),
    }
    write(folder / "log.csv", log)
    write(folder / "users.csv", {"user": range(1500), "likes": rng.choice(["jazz|pop", "rock", "pop"], 1500)})
    items = {
        "item": range(60),
        "title": [f"Song {i}" for i in range(60)],
        "genre": rng.choice(["jazz", "pop", "rock"], 60),
        "tags": rng.choice(["39,68", "68", "39", "2,39"], 60),
        "fans": rng.choice(["[100,1k)", "[1,100)", "0"], 60),
        "zip": rng.choice(["007", "120"], 60),
        "weight": [*["heavy"] * 9, *rng.integers(30, size=51) / 2],
    }
    write(folder / "items.csv", items)
    return folder


@pytest.fixture(scope="module")
def drafted(folder):
    tables = ("--users", folder / "users.csv", "--items", folder / "items.csv")
    return run(folder / "log.csv", folder / "specs/spec.yaml", *ROLES, *tables)


def test_each_column_gets_its_kind_and_place(drafted):
    spec, said = drafted
    assert kinds(spec, "user") == {"user": "category", "likes": "list", "member": "category"}
    assert kinds(spec, "context") == dict.fromkeys(("hour", "slot", "device"), "category")
    categories = dict.fromkeys(("item", "genre", "fans", "zip", "weight"), "category")
    assert kinds(spec, "item") == categories | {"tags": "list", "length": "number"}
    assert spec.features.item["tags"].separator == ","
    assert "weight\n      looks like numbers, but holds 'heavy'" in said


def test_outcomes_are_set_aside_whatever_their_names_and_each_with_a_reason(drafted, folder):
    spec, said = drafted
    assert set(spec.data.ignore) == {"title", "event", "version", "day", *"abcdef"}
    text = (folder / "specs/spec.yaml").read_text()
    for name in spec.data.ignore:
        reason = text.split(f"    - {name} # ")[1].splitlines()[0]
        assert f"      {reason}\n" in said.split("Set aside")[1]


def test_the_proposals_cover_each_kind_and_the_spec_loads_from_its_own_folder(drafted, folder):
    spec, _ = drafted
    features = spec.all_features().values()
    assert {Combine, Counter, History} <= set(map(type, features))
    assert [feature.match for feature in features if isinstance(feature, Match)] == [("likes", "genre")]
    assert spec.data.train == "../log.csv"
    assert len(load_dataset(spec, folder / "specs").train) == 3200


def test_the_user_overrules_the_rules(folder, tmp_path):
    spec, _ = run(folder / "log.csv", tmp_path / "spec.yaml", *ROLES, "--context", "c", "--ignore", "device")
    assert kinds(spec, "context") == {"c": "number", "hour": "category", "slot": "category"}
    assert "device" in spec.data.ignore


def test_a_log_alone_keeps_its_measurements_unless_they_give_the_label_away(tmp_path):
    rng = np.random.default_rng(0)
    click = rng.integers(2, size=500)
    rows = zip(click, rng.random(500), click + rng.random(500), rng.choice(["x", "y"], 500), strict=True)
    (tmp_path / "log.txt").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    spec, _ = run(tmp_path / "log.txt", tmp_path / "spec.yaml", "--no-header", "--label", "column0")
    assert kinds(spec, "context") == {"column1": "number", "column3": "category"}
    assert spec.data.ignore == ("column2",)


def test_odd_names_stay_text(tmp_path):
    names = ["on", "007", "null", "a: b #c", "x\"'); DROP TABLE sheet; --", "[größe]", "two\nlines", "{*}"]
    rng = np.random.default_rng(0)
    columns = {"click": [0, 1] * 50, "~": ["same"] * 100} | {name: rng.choice(["p", "q"], 100) for name in names}
    spec, _ = run(write(tmp_path / "it's.csv", columns), tmp_path / "spec.yaml", "--label", "click")
    assert (list(spec.features.context), spec.data.ignore) == (names, ("~",))


def test_csv_settings_reach_the_spec_and_an_existing_spec_is_kept(tmp_path):
    log = write(tmp_path / "log.csv", {"click": [0, 1] * 50, "x": [f"1,{100 + i % 7}" for i in range(100)]}, ";")
    output = tmp_path / "spec.yaml"
    with pytest.raises(ColdrankError, match=r"data\.csv\.decimal"):
        run(log, output, "--label", "click")
    output.write_text("mine")
    with pytest.raises(ColdrankError, match="--force"):
        run(log, output, "--label", "click", "--decimal", ",")
    assert output.read_text() == "mine"
    spec, _ = run(log, output, "--label", "click", "--decimal", ",", "--force")
    assert (spec.data.csv.decimal, kinds(spec, "context")) == (",", {"x": "number"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--context", "devise"), "--context: 'devise' .* .did you mean 'device'"),
        (("--users", "users.csv"), "needs data.user_id"),
        (("--decimal", ";"), "csv.decimal"),
    ],
)
def test_a_bad_option_is_named(options, message, folder, tmp_path):
    with pytest.raises(ColdrankError, match=message):
        run(folder / "log.csv", tmp_path / "spec.yaml", "--label", "click", *options)


def test_integer_codes_are_told_from_counts_and_measurements():
    rng, n = np.random.default_rng(0), 5000
    shuffled_zipf = rng.permutation(300)[np.minimum(rng.zipf(1.3, n), 299)]
    amounts = [rng.poisson(1.5, n), rng.lognormal(4, 2, n).round(), rng.integers(18, 80, n), shuffled_zipf * 10]
    codes = [rng.integers(12, size=n), shuffled_zipf]
    assert {integer_kind("x", values.astype(float)).column.kind for values in amounts} == {"number"}
    assert {integer_kind("x", values.astype(float)).column.kind for values in codes} == {"category"}
    assert integer_kind("authorId", rng.integers(10**6, size=n).astype(float)).column.kind == "category"


@pytest.mark.skipif("COLDRANK_DATA" not in os.environ, reason="COLDRANK_DATA does not name the folder of real data")
@pytest.mark.slow
def test_no_outcome_of_the_published_kuairand_log_becomes_a_feature(tmp_path):
    log = Path(os.environ["COLDRANK_DATA"]) / "native/kuairand/log_standard_*"
    roles = ("--label", "is_click", "--user-id", "user_id", "--item-id", "video_id", "--time", "time_ms")
    spec, said = run(log, tmp_path / "spec.yaml", *roles)
    assert set(spec.columns()) == {"user_id", "video_id", "tab", "hourmin", "duration_ms"}
    assert "duration_ms" in spec.features.item
    assert all(name in said.split("Set aside")[1] for name in ("long_view", "is_hate", "play_time_ms"))


def test_init_warns_of_a_model_that_cannot_rank_and_sets_nested_text_aside(tmp_path):
    columns = {"a": list("xyz" * 20), "nested": ['{"k": 1}', '{"k": 2}'] * 30, "vector": ["[0.5, 1]", "[0.25]"] * 30}
    log = write(tmp_path / "log.csv", columns | {"click": [0, 1] * 30})
    spec, said = run(log, tmp_path / "spec.yaml", "--label", "click")
    assert spec.data.ignore == ("nested", "vector")
    assert "No column describes the item" in said


def test_the_guesses_are_shown_and_written_and_bind_no_other_file(tmp_path):
    rows = [f"{'NA' if i == 3 else i % 9};{1 + i // 4:02}.03.2024 1{i % 4}:00;{i % 11},5;{i % 2}\n" for i in range(100)]
    (tmp_path / "log.csv").write_text("Clicks in March\n\nuser;time;price;click\n" + "".join(rows))
    roles = ("--label", "click", "--user-id", "user", "--time", "time", "--context", "price")
    spec, said = run(tmp_path / "log.csv", tmp_path / "spec.yaml", *roles)
    guesses = Format(delimiter=";", skip=2, numeric=["user"], decimal={"price": ","}, day_first=True)
    assert spec.data.formats == {"train": guesses}
    assert guesses.model_dump_json(exclude_defaults=True) in said
    (tmp_path / "log.csv").write_text("A\nB\nuser;time;price;click\n" + "".join(rows[:40]).replace(",5;", ",500;"))
    assert load_dataset(spec, tmp_path).train.read().columns["price"][:2, 0].tolist() == [0.5, 1.5]
    (tmp_path / "later.csv").write_text("click,time,price,user\n0,03/14/2024,1.5,7\n1,03/15/2024,2.5,8\n")
    later = load_log(spec, tmp_path / "later.csv", Table.empty(), Table.empty())
    assert (later.times[0], later.values["price"].to_pylist()) == (1_710_374_400 * 10**6, ["1.5", "2.5"])
