"""The first examples of the pages about data and the spec, on the simulated log that they name."""

import pytest
import yaml

from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from docs_support import blocks, run_examples


@pytest.mark.slow
def test_init_drafts_the_section_that_is_shown_and_the_example_spec_fits_the_files(tmp_path):
    run_examples("docs/data.md", tmp_path)
    shown = yaml.safe_load(blocks("docs/data.md", "yaml")[0])["data"]
    assert shown.items() <= yaml.safe_load((tmp_path / "spec.yaml").read_text())["data"].items()

    [example] = blocks("docs/spec.md", "yaml")
    (tmp_path / "example.yaml").write_text(example)
    assert len(load_dataset(load_spec(tmp_path / "example.yaml"), tmp_path).train) > 10_000
