import re
from html.parser import HTMLParser

import numpy as np
import pytest

from coldrank.spec import Spec
from coldrank_training.metrics import Evaluator
from coldrank_training.report.charts import frontier, reliability
from coldrank_training.report.page import render
from coldrank_training.report.rows import about_feedback
from coldrank_training.run import Run
from coldrank_training.selection.record import SELECTED, Budget, Lead, Row, Selection, Shape, ShapeTrial, Timing
from support import invoke

AWKWARD = "<script>alert(1)</script> & $\\x$ 价格"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def check_self_contained(html):
    page = Page(html)
    assert not {"script", "link", "img", "image", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not re.search(r"@import|url\((?!#)", html)


def test_the_frontier_keeps_only_points_that_no_faster_one_matches():
    assert frontier([(3, 0.7), (1, 0.5), (2, 0.5), (1, 0.6), (4, 0.65), (5, 0.8)]) == [(1, 0.6), (3, 0.7), (5, 0.8)]


def test_reliability_counts_each_sampled_negative_for_those_dropped():
    scores, labels = np.repeat(np.arange(10) / 10, 2), np.tile([0.0, 1.0], 10)
    bins = reliability(Evaluator(labels[::-1], None, negative_rate=0.25), scores[::-1])
    assert bins == pytest.approx(np.c_[np.arange(10) / 10, np.full(10, 0.2)])


@pytest.mark.slow
def test_train_writes_a_page_in_which_a_column_name_stays_text(tmp_path):
    random = np.random.default_rng(0)
    useful, useless = random.integers(2, size=(2, 1000))
    rows = np.c_[useless, useful, useful ^ (random.random(1000) < 0.1)]
    np.savetxt(tmp_path / "log.csv", rows, "%d", ",", header=f"tab,{AWKWARD},click", comments="", encoding="utf-8")
    features = f"{{context: {{tab: category}}, item: {{'{AWKWARD}': category}}}}"
    (tmp_path / "spec.yaml").write_text(
        f"data: {{train: log.csv, label: click}}\nfeatures: {features}\nmodel: {{hidden: [8]}}", encoding="utf-8"
    )
    invoke("train", tmp_path / "spec.yaml", "--quick", "--model", "deepfm", "-o", tmp_path / "run")
    html = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    check_self_contained(html)
    page = Page(html)
    assert page.texts.index(AWKWARD) < page.texts.index("tab")  # the more important comes first
    assert page.tags.count("svg") == 3
    assert f"{Run.load(tmp_path / 'run').summary.quality['test'].auc:.4f}" in page.texts
    assert "Accuracy against cost" not in page.texts


def test_a_selections_page_marks_the_budget_the_choice_and_what_was_dropped(run_path):
    run = Run.load(run_path)
    fast, slow = (
        Timing(p50_ms=1, p99_ms=ms, usable_qps=1234, capacity_qps=2000, cpu_ms_per_request=ms / 5, fits=ms < 7)
        for ms in (3.25, 30)
    )
    shapes = Shape(features=("price", "tab"), hidden=(32, 16)), Shape(features=("price",), hidden=(8,))
    quality = run.summary.quality
    selection = Selection(
        selected=("price",),
        hidden=(8,),
        timing=fast,
        budget=Budget(candidates=500, p99_ms=7, qps=90),
        hardware="cpu",
        gates={"price": 0.9, "tab": 0.45},
        candidates=[
            ShapeTrial(
                shape=shape,
                crosses=0,
                valid=quality["valid"],
                timing=timing,
                fits=timing.fits,
                cpu_ms_per_request=timing.cpu_ms_per_request,
            )
            for shape, timing in zip(shapes, (slow, fast), strict=True)
        ]
        + [ShapeTrial(shape=Shape(features=("tab",), hidden=(64,)), crosses=0, fits=False, cpu_ms_per_request=9)],
        lead_over_two_tower=Lead(metric="gauc", difference=0.001, interval=(-0.002, 0.004)),
        table=[
            Row(name=SELECTED, about="small", distilled=True, quality=quality, recall=0.975, timing=fast),
            Row(name="Teacher", about="large", distilled=False, quality=quality, recall=None, timing=None),
        ],
    )
    html = render(run, selection)
    check_self_contained(html)
    assert {"over budget", "too slow", "9.00"} <= set(Page(html).texts)
    assert "A two-tower would do as well" in html
    in_table, among_candidates = (Page(row).texts for row in re.findall('<tr class="marked">.*?</tr>', html))
    figures = [f"{quality['test'].gauc:.4f}", f"{quality['test'].auc:.4f}", "97.5%", "0.65", "1,234", "1.00", "3.25"]
    assert in_table == [SELECTED, "small", "yes", *figures]
    assert (among_candidates[0], among_candidates[-1]) == ("2", "selected")
    assert re.findall('class="dropped"><span>(.*?)<.*?width:(.*?)%', html) == [("tab", "50.0")]


@pytest.mark.parametrize(
    ("test", "counter", "warns"),
    [("t.csv", {"half_lives": ["1d"]}, True), ("t.csv", {}, False), (None, {"half_lives": ["1d"]}, False)],
)
def test_figures_without_feedback_are_set_apart_only_where_timed_features_need_it(test, counter, warns):
    data = {"train": "log.csv", "test": test, "label": "click", "item_id": "item", "time": "time"}
    features = {"item": {"item": "category", "trend": {"counter": ["item"], **counter}}}
    assert ("no feedback" in about_feedback(Spec.model_validate({"data": data, "features": features}))) == warns
