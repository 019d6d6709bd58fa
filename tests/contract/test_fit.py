"""`coldrank.fit` is `init` and `train`, on data frames or files."""

import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import coldrank
from candidate_support import impressions
from coldrank.cli import build
from coldrank.errors import DataError, SpecError
from coldrank_training.run import Run
from docs_support import run_examples

ROLES = {"label": "click", "user_id": "user", "item_id": "item"}
QUICKLY = {"model": "lr", "quick": True, "quiet": True}
RANDOM = np.random.default_rng(0)
ITEMS = {"item": list(range(40)), "genre": ["pop", "jazz"] * 20, "tags": [["a"], ["a", "b"], [], None] * 10}
LOG = {"user": RANDOM.integers(20, size=1500).tolist(), "item": RANDOM.integers(40, size=1500).tolist()}
LOG |= {"click": [bool(RANDOM.random() < 0.1 + 0.7 * (item % 2)) for item in LOG["item"]]}


@pytest.fixture(scope="module")
def by_commands(tmp_path_factory):
    """A folder with the files, and the spec and the run that the commands made of them."""
    folder = tmp_path_factory.mktemp("fit")
    pl.DataFrame(LOG).write_csv(folder / "log.csv")
    pl.DataFrame(ITEMS).write_parquet(folder / "items.parquet")
    roles = "--label click --user-id user --item-id item"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in (
            f"init --train log.csv --items items.parquet {roles}",
            "train spec.yaml --model lr --quick -o run",
        ):
            assert CliRunner().invoke(build(), line.split(), catch_exceptions=False).exit_code == 0
    return folder


TABLES = {
    "pandas": lambda _: (
        pd.DataFrame(LOG, index=np.arange(1500)[::-1] ** 2),
        pd.DataFrame(ITEMS).astype({"genre": "category"}).drop(columns="item").rename_axis("item"),
    ),
    "polars": lambda _: (
        pl.DataFrame(LOG),
        pl.DataFrame(ITEMS).cast({"genre": pl.Categorical, "tags": pl.List(pl.Categorical)}),
    ),
    "arrow": lambda _: (duckdb.connect().from_arrow(pa.table(LOG)), pa.table(ITEMS)),
    "paths": lambda folder: (folder / "log.csv", str(folder / "items.parquet")),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_trains_what_the_commands_do(kind, by_commands, tmp_path, capsys):
    log, items = TABLES[kind](by_commands)
    capsys.readouterr()
    run, theirs = coldrank.fit(log, items=items, **ROLES, **QUICKLY), Run.load(by_commands / "run")
    assert (run.spec.features, run.quality) == (theirs.snapshot.spec.features, theirs.summary.quality)
    assert (run.quality["test"].auc > 0.75, "genre" in run.notes, capsys.readouterr().err) == (True, True, "")
    run.save(tmp_path / "run")
    assert sorted(each.name for each in (tmp_path / "run").iterdir()) == sorted(
        each.name for each in (by_commands / "run").iterdir()
    )
    assert "coldrank-" not in Run.load(tmp_path / "run").snapshot.spec.model_dump_json()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model ranks the whole catalog")
def test_a_given_spec_with_changes_and_another_log(by_commands):
    changes = {"features": {"item": {"tags": None}}, "train": {"epochs": 1}}
    run = coldrank.fit(pa.table(LOG)[:1000], spec=by_commands / "spec.yaml", changes=changes, seed=3, **QUICKLY)
    assert (list(run.spec.features.item), run.spec.train.epochs, run.spec.train.seed) == (["item", "genre"], 1, 3)
    assert run.summary.train_rows == 800
    later = pa.table(LOG)[1000:]
    scores = run.score(later)["score"].to_numpy()
    assert run.evaluate(later)["calibration"] == pytest.approx(scores.mean() / np.mean(LOG["click"][1000:]))
    assert run.evaluate()["rows"] == 100
    with coldrank.Ranker(run.bundle) as ranker:
        ranking = ranker.score(user={"user": LOG["user"][1000]}, items=LOG["item"][1000:1001])
    assert ranking.scores[0] == pytest.approx(scores[0], abs=0.01)


@pytest.mark.slow
def test_a_warm_start_trains_what_the_command_does(by_commands, tmp_path, monkeypatch):
    later, items = pl.DataFrame(LOG | {"click": [not each for each in LOG["click"]]}), pl.DataFrame(ITEMS)
    later.write_csv(tmp_path / "log.csv")
    items.write_parquet(tmp_path / "items.parquet")
    monkeypatch.chdir(by_commands)
    line = f"train spec.yaml --data {tmp_path} --from run -o {tmp_path}/run"
    assert CliRunner().invoke(build(), line.split(), catch_exceptions=False).exit_code == 0
    theirs, first = Run.load(tmp_path / "run").summary, coldrank.fit(pa.table(LOG), items=items, **ROLES, **QUICKLY)
    for start in (first, "run", first):  # the third shows that the first has left its run as it was
        summary = coldrank.fit(later, items=items, start=start, quiet=True).summary
        assert (summary.model, summary.quality, summary.earlier) == ("lr", theirs.quality, theirs.earlier)
    assert theirs.quality["valid"].logloss < theirs.earlier["valid"].logloss
    with pytest.raises(SpecError, match="Pass one as `items` again"):
        coldrank.fit(later, start=first)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model ranks the whole catalog")
def test_several_labels_a_position_and_candidate_columns():
    log = pd.DataFrame(impressions(340))[["page", "time", "user_id", "item_id", "recall_score", "source", "click"]]
    log = log.assign(slot=log.index % 10, buy=log["click"] * (log["item_id"] % 3 == 0))
    roles = {"label": ["click", "buy"], "position": "slot", "candidate": ["recall_score", "source"]}
    ids = {"user_id": "user_id", "item_id": "item_id", "request_id": "page"}
    run, later = coldrank.fit(log[:3000], **roles, **ids, **QUICKLY), log[3000:]
    assert (run.spec.data.position, list(run.spec.features.candidate)) == ("slot", roles["candidate"])
    groups = run.evaluate(later, by="source")["groups"]
    assert {each["value"]: each["objectives"]["buy"]["mean"] for each in groups} == pytest.approx(
        later.groupby("source")["buy"].mean().to_dict()
    )
    assert [each["value"] for each in run.evaluate(later, by="slot")["groups"]] == list(range(10))
    page, scored = later[:10], run.score(later.drop(columns=["click", "buy", "slot"]))
    with coldrank.Ranker(run.bundle, engine="onnxruntime") as ranker:
        ranking = ranker.score(user={"user_id": page["user_id"].iloc[0]}, items=page[["item_id", *roles["candidate"]]])
    assert ranking.objectives["buy"] == pytest.approx(scored["score_buy"][:10].to_numpy(), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lable": "click"}, SpecError, "lable: unknown key"),
        ({"label": "clik"}, DataError, r"^the train data frame: no column 'clik' \(did you mean 'click'"),
        ({"items": pd.DataFrame({"item": [1, "a"]})}, DataError, "the items data frame cannot be read: .*item"),
        ({"items": pl.LazyFrame(ITEMS)}, DataError, r"items: expected a data frame or a path.*collect\(\)"),
        ({"items": ITEMS}, DataError, "got a dict"),
        ({"model": "bert"}, SpecError, "choose from cold"),
        ({"device": "gpu"}, SpecError, "device: expected one of"),
        ({"spec": "spec.yaml"}, SpecError, "is no option of `fit` with a spec"),
        ({"start": "run"}, SpecError, "is no option of `fit` with `start`"),
        ({"changes": {"train": {"epoch": 1}}}, SpecError, "train.epoch: unknown key"),
        ({"changes": {"features": {"item": {"iten": None}}}}, SpecError, "no 'iten' to remove"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        coldrank.fit(pa.table(LOG), **ROLES | arguments)


@pytest.mark.slow
def test_training_is_imported_only_when_it_is_called_and_a_missing_extra_is_named():
    code = """
import sys
import coldrank
coldrank.Ranker
assert "coldrank_training" not in sys.modules
from coldrank import *
assert not {"torch", "duckdb"} & set(sys.modules)
sys.modules["torch"] = None
fit("log.csv", label="click")
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith("ModuleNotFoundError: coldrank.fit needs torch; install coldrank with its [train] extra\n")


@pytest.mark.slow
def test_the_examples_of_the_manual(tmp_path):
    fitted, simpler, _, by_device, means, _ = run_examples("docs/python.md", tmp_path)
    assert float(fitted.split()[-1]) > 0.65
    assert simpler.startswith("<lr run of 4,000 rows")
    assert all(device in by_device for device in ("phone", "desktop"))
    unclicked, clicked = (float(line.split()[1]) for line in means.splitlines()[1:3])
    assert clicked > 1.3 * unclicked
