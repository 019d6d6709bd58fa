"""The tutorial and the how-tos work as they are written, from an empty folder."""

import json
import re
import shlex

import numpy as np
import pytest
import yaml

from coldrank import Ranker
from coldrank.bundle.registry import ModelRegistry
from coldrank_training.shop.logs import Shop
from docs_support import ROOT, blocks, follow

TUTORIAL = "docs/tutorial.md"


def by_command(page, printed):
    """Returns a function that gives what each of the blocks with some text in it printed."""
    pairs = list(zip(blocks(page, "sh"), printed, strict=True))
    return lambda text: [output for code, output in pairs if text in code]


def figures(table, scorer):
    """The numbers on the first line of a scorer."""
    return [float(each) for each in re.findall(r"\d\.\d{4}", re.search(rf"^ {scorer} .*", table, re.M)[0])]


def error_today(bundle):
    """Against the shop's true click rates. Visitors come at random, so figures on a few of their clicks are noisy."""
    shop = Shop()
    items = shop.items["item_id"]
    with Ranker(bundle, device="cpu") as ranker:
        errors = [
            ranker.score(user={"user_id": user}, context={"tab": 1}, items=items).scores
            - shop.chances_today(user, items, 1)
            for user in range(100)
        ]
    return np.square(errors).mean()


@pytest.fixture(scope="module")
def tutorial(built):
    """A clone in which the tutorial has been followed."""
    return built("tutorial", lambda clone: (clone / "printed.json").write_text(json.dumps(follow(TUTORIAL, clone))))


def follow_after_the_first_model(page, tutorial, clone, instead=None):
    """The page begins with the very commands of the tutorial, so their files are copied rather than made again."""
    first_model = blocks(page, "sh")[1]
    assert first_model == "".join(blocks(TUTORIAL, "sh")[1:5])
    copy = f"cp -Rp {shlex.quote(str(tutorial / 'coldrank-tutorial'))}/{{*.parquet,spec.yaml,run,bundle}} .\n"
    return by_command(page, follow(page, clone, {first_model: copy} | (instead or {})))


@pytest.mark.slow
def test_the_tutorial(tutorial):
    printed = by_command(TUTORIAL, json.loads((tutorial / "printed.json").read_text()))
    assert blocks(TUTORIAL, "text")[0] in printed("coldrank init")[0]
    assert "scores better than ranking items by popularity" in printed("coldrank train")[0]
    assert len(json.loads(printed("/score")[0])["items"]) == 2
    assert json.loads(printed("/items")[0])["written"] == json.loads(printed("/feedback")[0])["stored"] == 1
    [before], after = (re.findall(r"Model (\w+) chose ([\d,]+) .* ([\d.]+)%", each) for each in printed("visitors"))
    assert before[0] not in [model for model, _, _ in after]
    clicks = sum(int(items.replace(",", "")) * float(percent) for _, items, percent in after)
    assert clicks / 8000 > float(before[2])
    for log in ("server.log", "learner.log"):
        lines = (tutorial / "coldrank-tutorial" / log).read_text().splitlines()
        assert [line for line in lines if json.loads(line)["level"] != "info"] == []


@pytest.mark.slow
def test_a_purchase_log(tmp_path):
    printed = by_command(page := "docs/purchases.md", follow(page, tmp_path))
    model, popularity = (figures(printed("evaluate")[0], scorer) for scorer in ("cold", "popularity"))
    assert [own > other for own, other in zip(model, popularity, strict=True)] == [True, True]
    assert len(set(json.loads(printed("/score")[0])["items"]) - {14, 15}) == 5


@pytest.mark.slow
def test_a_feed_with_several_objectives(tmp_path):
    printed = by_command(page := "docs/objectives.md", follow(page, tmp_path))
    spec = yaml.safe_load((tmp_path / "coldrank-feed/spec.yaml").read_text())
    assert yaml.safe_load(blocks(page, "yaml")[0])["data"].items() <= spec["data"].items()
    assert (set(spec["features"]["candidate"]), spec["features"]["item"]["title"]) == (
        {"recall_score", "source"},
        "text",
    )
    reply = json.loads(printed("/score")[0])
    blends = [100 * buy + watch for buy, watch in zip(*map(reply["objectives"].get, ("buy", "watch")), strict=True)]
    assert reply["rank_values"] == pytest.approx(sorted(blends, reverse=True))


@pytest.mark.slow
def test_retraining_every_day(tutorial, tmp_path):
    [job] = follow_after_the_first_model("docs/retraining.md", tutorial, tmp_path)("events export")
    assert "4,000 rows" in job
    assert len(figures(job, "cold")) == len(figures(job, "earlier run"))
    folder = tmp_path / "coldrank-retraining"
    assert error_today(folder / "bundle-2") < 0.85 * error_today(folder / "bundle")
    assert ModelRegistry(folder / "models").pinned() == 1


@pytest.mark.slow
def test_comparing_two_models(tutorial, tmp_path):
    shadow, split, as_json = follow_after_the_first_model("docs/comparing.md", tutorial, tmp_path)("models report")
    assert "same top 10" in shadow
    assert re.search(r"^ +2 +\w+ +shadow ", shadow, re.M)
    assert "Version 1 is the control" in split
    old, new = json.loads(as_json)["versions"]
    assert (old["share"], new["share"], old["events"] + new["events"]) == (50, 50, 8000)
    assert f"Model {new['model']} chose {new['events']:,} items" in split
    assert ModelRegistry(tmp_path / "coldrank-comparing/models").pinned() == 1


@pytest.mark.slow
def test_going_to_production(tutorial, tmp_path):
    page = "docs/production.md"
    [start] = (code for code in blocks(page, "sh") if "--timeout-ms 200" in code)
    patient = {start: start.replace("--timeout-ms 200", "--timeout-ms 60000")}  # the machine may be busy
    printed = follow_after_the_first_model(page, tutorial, tmp_path, patient)
    model, popularity = (figures(printed("evaluate")[0], scorer) for scorer in ("cold", "popularity"))
    assert model[0] > popularity[0]
    assert "worse than popularity" in (tmp_path / "errors.log").read_text()
    refused, answered = map(json.loads, printed("/score"))
    assert "COLDRANK_SCORE_TOKEN" in refused["detail"]
    assert answered["items"] == [3, 14]
    assert 'status="200"} 1.0' in printed("/metrics")[0]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text().partition("## Manual")[2]))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
