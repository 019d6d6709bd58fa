"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from coldrank.spec import Spec, load_spec
from coldrank_training.data.dataset import load_dataset
from support import serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.slow
def test_the_serving_examples_run(bundle_path, tmp_path):
    (tmp_path / "bundle").symlink_to(bundle_path)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"}
    examples = [[sys.executable, "-c", code] for code in blocks("docs/serving.md", "python")]
    examples += [["sh", "-ec", code] for code in blocks("docs/serving.md", "sh") if "coldrank serve" not in code]
    examples += [["sh", "-ec", code] for code in blocks("README.md", "sh") if code.startswith("curl")]
    assert len(examples) >= 6
    with serving(bundle_path, "--timeout-ms", 60_000) as client:
        for *program, code in examples:
            code = code.replace("127.0.0.1:8000", f"127.0.0.1:{client.base_url.port}")
            result = subprocess.run([*program, code], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert (result.returncode, bool(result.stdout)) == (0, True), code + result.stdout + result.stderr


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
