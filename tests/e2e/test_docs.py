"""The examples of the reference pages run."""

import pytest

from coldrank.spec import Spec, load_spec
from coldrank_training.data.dataset import load_dataset
from docs_support import ROOT, blocks, run_examples
from support import serving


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
