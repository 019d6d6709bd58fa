"""The reference pages about serving list what the code has, and their examples of writes run."""

import json
import re

import pytest

from coldrank.cluster.settings import ClusterSettings
from coldrank.http.schema import ModelInfo, ScoreReply
from coldrank.http.settings import SECRETS, Settings
from coldrank.kafka.settings import ConsumerSettings
from coldrank.request import ScoreRequest
from coldrank_training.online.settings import Settings as LearnerSettings
from docs_support import ROOT, run_examples


def table_rows(page):
    """The second cell of each row of the page's tables, by each name in its first."""
    rows = re.findall(r"^\| (.+?) \| ?(.*?) ?\|", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M)
    return {name: second for first, second in reversed(rows) for name in re.findall(r"`([\w-]+)", first)}


@pytest.mark.parametrize(
    ("page", "settings", "elsewhere"),
    [
        ("operations.md", Settings, {"bundle", *SECRETS}),
        ("ray.md", ClusterSettings, Settings.model_fields.keys() - {"workers", "threads"}),
        ("kafka.md", ConsumerSettings, ()),
        ("learner.md", LearnerSettings, ()),
    ],
)
def test_every_option_is_listed_with_its_default(page, settings, elsewhere):
    rows = table_rows(page)
    for name in settings.model_fields.keys() - elsewhere:
        default, shown = settings.model_fields[name].default, rows["--" + name.replace("_", "-")]
        if default not in (None, False):
            assert shown.replace(",", "") == (f"`{default}`" if isinstance(default, str) else f"{default}")


def test_every_key_of_a_request_and_a_reply_is_listed():
    keys = {*ScoreRequest.model_fields, *ScoreReply.model_fields, *ModelInfo.model_fields}
    assert keys <= table_rows("serving.md").keys()


def test_the_metrics_are_those_of_the_server():
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "service/coldrank/http").glob("*.py"))
    listed = {name.removesuffix("_total") for name in table_rows("operations.md") if name.startswith("coldrank_")}
    assert listed == set(re.findall(r'"(coldrank_\w+)"', source))


@pytest.mark.slow
def test_the_examples_of_writes_run(bundle_path, tmp_path):
    page, token = "docs/online.md", {"COLDRANK_TOKEN": "secret"}
    (tmp_path / "bundle").symlink_to(bundle_path)
    printed = "".join(run_examples(page, tmp_path, env=token))
    assert [json.loads(reply) for reply in re.findall(r"{.*?}", printed)] == [
        *[{"written": 1}] * 2,
        {"stored": 1, "upgraded": 0, "duplicates": 0},
        {"stored": 0, "upgraded": 1, "duplicates": 0},
        *[{"written": 1}] * 2,
    ]
