"""Training under the real torchrun, over Gloo on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest

from coldrank.errors import DataError
from coldrank_training.fitting import distributed
from coldrank_training.run import Run
from support import coldrank, train_quickly

# Each step covers every row and nothing is random, so any number of ranks must find the same weights.
EXACT = """
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
import numpy as np, torch
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import distributed, fit, optimizer
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.fitting.trainer import Trainer

def plain(model, step):
    x = step.window.take(step.rows)
    sizes.append(len(step.rows))
    return torch.nn.functional.binary_cross_entropy_with_logits(model(x), x["label"][:, 0])

path, cpu, sizes = Path(sys.argv[1]), torch.device("cpu"), []
StoredLog.part_rows, optimizer.SPARSE_FROM, fit.fast_products = 6000, 1500, lambda device: nullcontext()
spec = load_spec(path).with_settings("train", epochs=6, batch_size=16_000)
with distributed.joining(cpu), Trainer(quiet=True) as trainer:
    recipe = Recipe(spec, load_dataset(spec, path.parent), cpu, trainer)
    [result] = recipe.run([replace(recipe.job(recipe.encode("din"), "din", Setting(20)), objective=plain)])
    sparse = sum(name.endswith(":updated") for name in result.optimizer)
    np.savez(f"{sys.argv[2]}-{distributed.rank()}", rows=sizes[0], sparse=sparse, logits=result.logits)
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def torchrun(*arguments):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
    ]
    command = [sys.executable, *launch, "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK, timeout=400)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_uneven_shards_give_one_ranks_model(spec_path, tmp_path):
    (script := tmp_path / "exact.py").write_text(EXACT)
    subprocess.run([sys.executable, script, spec_path, tmp_path / "one"], check=True)
    torchrun(script, spec_path, tmp_path / "two")
    one, first, second = (np.load(tmp_path / f"{name}.npz") for name in ("one-0", "two-0", "two-1"))
    assert [each["rows"] for each in (one, first, second)] == [16_000, 10_000, 6000]
    assert 0 < one["sparse"] < 3
    assert one["logits"].std() > 0.02
    np.testing.assert_array_equal(first["logits"], second["logits"])
    np.testing.assert_allclose(first["logits"], one["logits"], atol=2e-4)


@pytest.mark.slow
def test_two_ranks_run_the_whole_recipe_and_write_one_run(spec_path, run_path, tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text(spec_path.read_text().replace("epochs: 4", "epochs: 3\n  l2: 20"))
    done = torchrun("-m", "coldrank", "train", spec, "--data", spec_path.parent, "-o", tmp_path / "run")
    assert "2 ranks" in done.stderr
    assert done.stdout.count("Wrote ") == done.stderr.count("cold, distilled: ") == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["run", "spec.yaml"]
    two, one = (Run.load(path).summary for path in (tmp_path / "run", run_path))
    assert (two.train_rows, two.refit.rows) == (one.train_rows, 4000)
    assert two.quality["valid"].auc == pytest.approx(one.quality["valid"].auc, abs=0.03)


@pytest.mark.parametrize("command", ["select -o run", "compare"])
def test_only_train_takes_several_ranks(spec_path, tmp_path, command):
    done = coldrank(*command.split(), spec_path, env={"WORLD_SIZE": "2"}, cwd=tmp_path)
    assert (done.returncode, "without torchrun" in done.stderr) == (1, True)


def test_every_rank_needs_a_row_of_each_split(spec_path, monkeypatch):
    monkeypatch.setattr(distributed, "count", lambda: 2001)
    with pytest.raises(DataError, match="2000 rows is too short for 2001 ranks"):
        train_quickly(spec_path)
