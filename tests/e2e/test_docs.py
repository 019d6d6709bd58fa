"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from coldrank.spec import Spec, load_spec
from coldrank_training.data.dataset import load_dataset
from docs_support import ROOT, blocks, run_examples
from support import serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_serving_examples_run(bundle_path, tmp_path):
    (tmp_path / "bundle").symlink_to(bundle_path)
    with serving(bundle_path, "--timeout-ms", 60_000) as client:
        printed = run_examples("docs/serving.md", tmp_path, skip=["coldrank serve"], client=client)
        printed += run_examples("README.md", tmp_path, "On your own log", skip=["coldrank serve"], client=client)
    assert len(printed) >= 6
    assert all(printed)


def test_the_example_spec_loads_and_shows_the_real_defaults(spec_path, tmp_path):
    [example] = blocks("docs/spec.md", "yaml")
    (tmp_path / "spec.yaml").write_text(example)
    spec = load_spec(tmp_path / "spec.yaml")
    assert len(load_dataset(spec, spec_path.parent).train) == 16_000
    page = (ROOT / "docs/spec.md").read_text()
    for name, default in Spec.model_fields["train"].default:
        assert f"| `train.{name}` | {default if isinstance(default, int | float) else ''}".rstrip() in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
