"""`score --log` and `evaluate`, which read a log a part at a time, against `Ranker` and scikit-learn."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import coldrank
from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError, DataError, SpecError
from coldrank_training.data import sheet
from coldrank_training.data.dataset import load_log
from coldrank_training.data.log import StoredLog
from coldrank_training.evaluation import rows, totals
from coldrank_training.metrics import Evaluator
from content_support import ITEMS, World, content_model
from docs_support import run_examples
from feed_support import LABELS, objectives_model, with_outcomes
from live_support import LATER
from shop_support import shop_id, shop_items, write_shop
from support import invoke
from timed_support import timed_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = 400


@pytest.fixture(scope="module")
def bundle(built):
    return Bundle(timed_model(built, label=True) / "bundle")


@pytest.fixture(scope="module")
def log():
    """Pages of five rows, in no order of time. Some are anonymous, and some items are unknown."""
    random, pages = np.random.default_rng(0), np.arange(ROWS) // 5
    users = random.integers(12, size=ROWS)[pages]
    columns = {"page": pages, "user_id": pa.array(users, mask=users == 11), "item_id": random.integers(160, size=ROWS)}
    columns |= {"tab": pages % 3, "time": LATER + 2000 * random.permutation(ROWS // 5)[pages]}
    columns |= {"arm": random.choice(["old", "new", None], ROWS), "click": random.random(ROWS) < 0.4}
    return pa.table(columns)


@pytest.fixture
def in_small_parts(monkeypatch):
    for owner, name, size in ((StoredLog, "part_rows", 150), (sheet, "BATCH_ROWS", 170), (rows, "_CHUNK", 100)):
        monkeypatch.setattr(owner, name, size)
    monkeypatch.setattr(totals, "_BATCH_ROWS", 25)


def expected(log, scores, own):
    """By scikit-learn, over the rows in a mask."""
    labels, users, pages = (log[name].to_numpy()[own] for name in ("click", "user_id", "page"))
    scores = scores[own].astype(np.float64)

    def aucs(keys):
        mixed = [keys == key for key in np.unique(keys) if len(set(labels[keys == key])) == 2]
        return [roc_auc_score(labels[each], scores[each]) for each in mixed], [each.sum() for each in mixed]

    by_user, weights = aucs(users)
    found = {"rows": own.sum(), "auc": roc_auc_score(labels, scores), "gauc": np.average(by_user, weights=weights)}
    found |= {"logloss": log_loss(labels, scores), "calibration": scores.mean() / labels.mean()}
    return found | {"request_auc": np.mean(aucs(pages)[0])}


@pytest.mark.usefixtures("in_small_parts")
def test_each_row_gets_the_score_of_its_request(bundle, log, tmp_path):
    pq.write_table(log.drop_columns("click"), tmp_path / "log.parquet")
    invoke(
        "score",
        bundle.folder.path,
        "--log",
        tmp_path / "log.parquet",
        "-o",
        tmp_path / "out/s.parquet",
        "--keep",
        "arm",
    )
    scored = pq.read_table(tmp_path / "out/s.parquet")
    assert scored.drop_columns("score") == log.select(["page", "user_id", "item_id", "arm"])
    untimed = coldrank.score_log(bundle, log.select(["user_id", "item_id", "tab"]))
    assert untimed.column_names == ["user_id", "item_id", "score"]
    with coldrank.Ranker(bundle, engine="onnxruntime") as ranker:
        for at, row in enumerate(log.to_pylist()):
            request = {"user": {"user_id": row["user_id"], "tab": row["tab"]}, "items": [row["item_id"]]}
            for table, time in ((scored, row["time"]), (untimed, None)):
                assert table["score"][at].as_py() == pytest.approx(
                    ranker.score(**request, time=time).scores[0], abs=1e-3
                )


@pytest.mark.parametrize("replay", [False, True])
def test_the_figures_of_each_group_are_exact_however_the_log_is_cut(bundle, log, replay, request):
    in_one_part = coldrank.evaluate(bundle, log, by="ARM", replay=replay)
    request.getfixturevalue("in_small_parts")
    found, scores = (
        each(bundle, log, replay=replay, **more)
        for each, more in ((coldrank.evaluate, {"by": "arm"}), (coldrank.score_log, {}))
    )
    assert [group["value"] for group in found["groups"]] == ["new", "old", None]
    arms = np.array(log["arm"].to_pylist())
    masks = [np.ones(ROWS, bool), *(arms == group["value"] for group in found["groups"])]
    for figures, own, whole in zip(
        [found, *found["groups"]], masks, [in_one_part, *in_one_part["groups"]], strict=True
    ):
        right = expected(log, scores["score"].to_numpy(), own)
        assert {name: figures[name] for name in right} == pytest.approx(right, abs=1e-6)
        assert figures["popularity"] == pytest.approx(whole["popularity"])
        assert figures["ndcg_at_10"] == whole["ndcg_at_10"]
        assert figures["logloss"] == pytest.approx(whole["logloss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("in_small_parts")
def test_each_label_has_its_scores_and_its_figures(built, tmp_path):
    """The log kept half of its negatives, and some watch times lie below 0."""
    bundle, columns = Bundle(objectives_model(built) / "bundle"), with_outcomes(60, seed=1)
    columns["watch"][columns["click"] & (columns["user_id"] < 9)] = -3
    pq.write_table(pa.table(columns), file := tmp_path / "log.parquet")
    data = bundle.spec.data.model_copy(update={"negative_rate": 0.5, "request_id": "page"})
    bundle.spec = bundle.spec.model_copy(update={"data": data})
    scored = coldrank.score_log(bundle, pa.table(columns).drop_columns(LABELS))
    assert scored["score"] == scored["score_click"]
    with coldrank.Ranker(bundle, engine="onnxruntime") as ranker:
        served = ranker.score(user={"user_id": columns["user_id"][0]}, items=columns["item_id"][:8]).objectives
    for label in LABELS:
        assert scored[f"score_{label}"][:8].to_numpy() == pytest.approx(served[label], rel=0.01, abs=1e-3)

    scores = np.transpose([scored[f"score_{label}"].to_numpy() for label in LABELS])
    log = load_log(bundle.spec, file, bundle.snapshot.users, bundle.snapshot.items)
    found, in_memory = coldrank.evaluate(bundle, file), Evaluator.of(log, bundle.spec)(scores).objectives
    for label in LABELS[1:]:
        assert found["objectives"][label] == pytest.approx(in_memory[label].model_dump(), abs=1e-5)
    by_hand = roc_auc_score(columns["buy"], scores[:, 1], sample_weight=2 - columns["click"])
    assert (found["objectives"]["buy"]["auc"], found["ndcg_at_10"] > 0) == (pytest.approx(by_hand), True)
    assert "cold: watch" in invoke("evaluate", bundle.folder.path, "--log", file, "--by", "kind").stdout


@pytest.mark.slow
@pytest.mark.usefixtures("in_small_parts")
@pytest.mark.parametrize("replay", [False, True])
def test_candidates_that_were_not_shown_count_only_towards_the_rankers_recall(built, log, replay):
    bundle = Bundle(timed_model(built, label=True) / "bundle")
    bundle.spec = bundle.spec.with_settings("train", teacher_column="ranker")
    random, is_shown = np.random.default_rng(1), np.arange(4 * ROWS) % 20 < 5
    offered = log.take(np.arange(4 * ROWS) // 20 * 5 + np.arange(4 * ROWS) % 5).drop_columns(["item_id", "click"])
    offered = offered.append_column("item_id", [random.random((80, 150)).argsort()[:, :20].ravel()])
    offered = offered.append_column("click", [pa.array(random.random(4 * ROWS) < 0.4, mask=~is_shown)])
    offered = offered.append_column("ranker", [random.random(4 * ROWS)])
    scores = coldrank.score_log(bundle, offered, replay=replay)["score"].to_numpy()
    ours, theirs = (np.argsort(-each.reshape(80, 20))[:, :2] for each in (scores, offered["ranker"].to_numpy()))
    found, shown = (coldrank.evaluate(bundle, each, replay=replay) for each in (offered, offered.filter(is_shown)))
    overlap = np.mean([np.isin(best, top).mean() for best, top in zip(theirs, ours, strict=True)])
    assert (found["ranker_recall"], shown["ranker_recall"]) == (pytest.approx(overlap, abs=0.007), None)
    for name in ("rows", "gauc", "auc", "logloss", "request_auc", "recall_at_100"):
        assert found[name] == pytest.approx(shown[name], abs=1e-3)
        assert found["popularity"].get(name) == pytest.approx(shown["popularity"].get(name))


@pytest.mark.slow
def test_vectors_come_from_the_tables_or_from_the_log(built):
    bundle, world = Bundle(content_model(built, "vectors") / "bundle"), World(("vectors",))
    log = pa.table(world.log(300, seed=2) | {"time": LATER + np.arange(300)})
    found = coldrank.evaluate(bundle, log, replay=True)
    assert (found["auc"] > 0.65, [each for each in found.get("warnings", ()) if "no value" in each]) == (True, [])
    ids = np.arange(ITEMS - 2, ITEMS + 2)
    items = {"item_id": ids, "picture": world.pictures[ids]}
    scored = coldrank.score_log(bundle, pa.table(items | {"picture": list(items["picture"]), "user_id": [3] * 4}))
    with coldrank.Ranker(bundle, engine="onnxruntime") as ranker:
        ranking = ranker.score(user={"user_id": 3}, items=items)
        assert ranker.score(items=ids, exclude=ids, explain=True).explanation["items"] == []
    assert scored["score"].to_numpy() == pytest.approx(ranking.scores, abs=1e-3)


def test_a_group_of_users_ranks_the_catalog_as_its_own_log_would(built, log):
    bundle, users = timed_model(built, label=False) / "bundle", log["user_id"].fill_null(99).to_numpy()
    log = log.append_column("parity", pa.array(users % 2)).drop_columns("click")
    for group in coldrank.evaluate(bundle, log, by="parity")["groups"]:
        alone = coldrank.evaluate(bundle, log.filter(users % 2 == group["value"]))
        assert group == {"value": group["value"]} | {name: alone[name] for name in group if name != "value"}
        assert (group["auc"], group["recall_at_100"] > 0) == (None, True)


def test_groups_by_day_by_bucket_and_by_a_column_of_the_items(built, log, tmp_path):
    shop = built("shop", write_shop)
    ids = [shop_id(each) for each in log["item_id"].to_pylist()]
    log, items = log.set_column(2, "item_id", pa.array(ids)), {row["item_id"]: row for row in shop_items(shop)}
    days = (np.datetime64(0, "s") + log["time"].to_numpy()).astype("datetime64[D]").astype(str).tolist()

    def sizes(by):
        return {group["value"]: group["rows"] for group in coldrank.evaluate(shop / "bundle", log, by=by)["groups"]}

    for by, values in {"time": days, "brand": [items[each]["brand"] for each in ids], "in_stock": [1] * ROWS}.items():
        assert sizes(by) == {value: values.count(value) for value in values}
    prices, buckets = np.array([items[each]["price"] for each in ids]), sizes("price")
    assert sum(buckets.values()) == ROWS
    for title, count in buckets.items():
        low, high = [*map(float, title.split()[1::2]), np.inf][:2] if "from" in title else (0, float(title.split()[1]))
        assert ((low <= prices) & (prices < high)).sum() == count


@pytest.mark.usefixtures("in_small_parts")
def test_a_column_of_many_numbers_is_cut_into_ranges(bundle, log, tmp_path):
    """A third of the rows have a 0, and one has no value. The numbers are text with a decimal comma."""
    spent = np.random.default_rng(0).exponential(30, ROWS).round(4) * (np.arange(ROWS) % 3 > 0)
    written = ["NA", *(str(each).replace(".", ",") for each in spent[1:])]
    options = pyarrow.csv.WriteOptions(delimiter=";")
    pyarrow.csv.write_csv(log.append_column("spent", [written]), tmp_path / "log.csv", options)
    *groups, missing = coldrank.evaluate(bundle, tmp_path / "log.csv", by="spent")["groups"]
    assert (missing["value"], missing["rows"], len(groups)) == (None, 1, 10)
    cuts = [float(group["value"].split()[1]) for group in groups[1:]]
    assert groups[0]["value"] == f"below {cuts[0]}"
    assert max(len(str(cut)) for cut in cuts) <= 5
    sizes, ranges = [group["rows"] for group in groups], np.digitize(spent[1:], cuts)
    assert (sizes, sizes[0]) == (np.bincount(ranges).tolist(), ROWS // 3)
    assert 20 < min(sizes) <= max(sizes[1:]) < 40
    scores = coldrank.score_log(bundle, log)["score"].to_numpy()
    assert groups[4]["auc"] == pytest.approx(
        roc_auc_score(log["click"].to_numpy()[1:][ranges == 4], scores[1:][ranges == 4])
    )


@pytest.mark.parametrize("values", [[f"{at:03}" for at in range(40)], [*map(str, range(39)), "other"]])
def test_codes_that_look_like_numbers_are_not_cut(bundle, log, values):
    groups = coldrank.evaluate(bundle, log.append_column("area", [np.repeat(values, 10)]), by="area")["groups"]
    assert [str(group["value"]) for group in groups] == values


def test_the_command_prints_a_line_per_group(bundle, log, tmp_path):
    pq.write_table(log, file := tmp_path / "log.parquet")
    found = json.loads(invoke("evaluate", bundle.folder.path, "--log", file, "--by", "tab", "--json").stdout)
    lines = invoke("evaluate", bundle.folder.path, "--log", file, "--by", "tab").stdout.splitlines()
    [line] = (line for line in lines if "cold" in line and "tab 2" in line)
    assert (found["by"], f"{found['groups'][2]['gauc']:.4f}" in line) == ("tab", True)


def test_text_files_of_several_days(bundle, log, tmp_path):
    log = log.append_column("note", pa.array(["007"] * 200 + ["7"] * 200))
    for day, part in enumerate((log[:200], log[200:])):
        ids = pa.array(f"{each}.0" if day else str(each) for each in part["item_id"].to_pylist())
        pyarrow.csv.write_csv(part.set_column(2, "item_id", ids), tmp_path / f"day-{day}.csv")
    scored = coldrank.score_log(bundle, tmp_path / "day-*.csv", keep=["note", "user_id"])
    assert scored == coldrank.score_log(bundle, log, keep="note")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score --log {log}", "needs a file for the scores"),
        ("score -o {out}", "--output needs --log"),
        ("score --log {log} -o {out} --engine torch", "--engine does not go with --log"),
        ("score --log {log} -o {log}", "is part of the log"),
        ("score --log {log} -o {out}.csv", "one Parquet file"),
        ("score --log {log} -o {out} --keep amr", "no column 'amr' .did you mean 'arm'"),
        ("score --log {log} -o {out} --keep score", "the scores go by that name"),
        ("evaluate --by tab", "--by needs a --log"),
        ("evaluate --log {log} --by amr", "no column 'amr' .did you mean 'arm'"),
        ("evaluate --log {log} --by genres", "is a list"),
        ("evaluate --log {log} --by page", "is the request id"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(arguments, message, bundle, log, tmp_path):
    files = {"log": tmp_path / "log.parquet", "out": tmp_path / "scores.parquet"}
    pq.write_table(log, files["log"])
    files["out"].write_text("yesterday's")
    name, *options = (word.format(**files) for word in arguments.split())
    with pytest.raises(ColdrankError, match=message):
        invoke(name, bundle.folder.path, *options)
    assert (sorted(tmp_path.iterdir()), files["out"].read_text()) == (sorted(files.values()), "yesterday's")
    assert pq.read_table(files["log"]) == log


def test_too_many_groups_and_a_bad_frame(bundle, log):
    long = pa.concat_tables([log] * 3).append_column("row_id", pa.array(range(3 * ROWS)))
    with pytest.raises(SpecError, match="'row_id' has over 1,000 values"):
        coldrank.evaluate(bundle, long, by="row_id")
    with pytest.raises(DataError, match=r"^the log data frame: no column 'tab'"):
        coldrank.score_log(bundle, log.drop_columns("tab"))


@pytest.mark.slow
def test_the_examples_of_the_manual(bundle_path, log, tmp_path):
    (tmp_path / "bundle").symlink_to(bundle_path)
    pq.write_table(log, tmp_path / "later.parquet")
    _, by_tab, _ = run_examples("docs/evaluation.md", tmp_path)
    assert by_tab.count("tab 1") == 2
    assert pq.read_table(tmp_path / "scores.parquet").column_names == ["user_id", "item_id", "time", "click", "score"]
