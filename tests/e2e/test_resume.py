"""Training goes on where it stopped."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from coldrank.errors import StoreError
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import fit, optimizer, stream
from coldrank_training.fitting.distill import Teacher
from coldrank_training.fitting.progress import Progress, fingerprint
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.refit import refit
from coldrank_training.run import Run
from support import coldrank

CPU = torch.device("cpu")


def test_progress_belongs_to_one_spec_and_data_set(spec_path, tmp_path):
    spec = load_spec(spec_path)
    dataset = load_dataset(spec, spec_path.parent)
    key = fingerprint(spec, dataset, "cpu")
    assert not Progress(tmp_path / "run", key).resumed
    assert Progress(tmp_path / "run", fingerprint(spec, load_dataset(spec, spec_path.parent), "cpu")).resumed
    assert key != fingerprint(spec.with_settings("train", seed=1), dataset, "cpu")
    log = dataset.every_row.read()
    log = log.with_facts(label=log["label"] ^ (np.arange(len(log)) == 0))
    dataset = replace(dataset, every_row=StoredLog.of([log]))
    assert not Progress(tmp_path / "run", fingerprint(spec, dataset, "cpu")).resumed


def test_progress_never_replaces_a_strangers_folder(tmp_path):
    (tmp_path / "run.progress").mkdir()
    (notes := tmp_path / "run.progress" / "notes.txt").write_text("mine")
    with pytest.raises(StoreError, match="holds something else"):
        Progress(tmp_path / "run", "key")
    assert notes.read_text() == "mine"


def test_a_kept_fit_comes_back_whole_and_a_damaged_one_is_redone(spec_path, tmp_path, capsys):
    spec = load_spec(spec_path).with_settings("train", epochs=1)
    with Trainer(Progress(tmp_path / "run", "key")) as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), CPU, trainer)
        problem = recipe.encode("cold")
        job = recipe.job(problem, "cold", Setting(30))
        [first], [kept] = recipe.run([job]), recipe.run([job])
        assert capsys.readouterr().err.count("validation GAUC") == 1
        next(tmp_path.rglob("logits/0.npy")).write_bytes(b"cut")
        [redone] = recipe.run([job])
        assert capsys.readouterr().err.count("validation GAUC") == 1
    for each in (kept, redone):
        assert torch.equal(each.model.probabilities(problem.valid), first.model.probabilities(problem.valid))
        assert (each.valid, each.curve, set(each.optimizer)) == (first.valid, first.curve, set(first.optimizer))


@pytest.mark.parametrize("distils", [False, True])
def test_a_streamed_sparse_fit_resumes_exactly(spec_path, tmp_path, monkeypatch, distils):
    monkeypatch.setattr(stream, "WINDOW_BYTES", 1 << 21)
    monkeypatch.setattr(optimizer, "SPARSE_FROM", 1000)
    spec = load_spec(spec_path).with_settings("train", epochs=2)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), CPU, trainer)
        job = recipe.job(problem := recipe.encode("din"), "din", Setting(30))
        if distils:
            teacher = Teacher.of("one", problem, recipe.run([replace(job, epochs=0.2)]))
            job = replace(recipe.distillation_job(problem, teacher.members[0], teacher, 30, "student"), epochs=2)
    unbroken = fit.Fitting(job).run()

    def stop(epoch):
        if epoch > 1.3:
            raise KeyboardInterrupt

    broken = fit.Fitting(job, tmp_path / "fit")
    with pytest.raises(KeyboardInterrupt):
        broken.run(stop)
    broken.save()
    resumed = fit.Fitting(job, tmp_path / "fit")
    assert 1.3 < resumed.epoch < 1.4
    result = resumed.run()
    assert result.curve == unbroken.curve
    np.testing.assert_equal((result.model.arrays(), result.optimizer), (unbroken.model.arrays(), unbroken.optimizer))


@pytest.mark.slow
def test_train_resumes_after_a_kill(spec_path, run_path, tmp_path):
    train = ["train", str(spec_path), "--quick", "-o", str(tmp_path / "run")]
    eager = "import coldrank.cli, coldrank_training.fitting.fit as f; f.CHECKPOINT_SECONDS = 0; coldrank.cli.main()"
    with subprocess.Popen([sys.executable, "-c", eager, *train], stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("run.progress/fits/[!.]*")):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "run").exists()
    done = coldrank(*train)
    assert "resuming at epoch" in done.stderr, done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["run"]
    spec = load_spec(spec_path)
    with Trainer(quiet=True) as trainer:
        unbroken = refit(Recipe(spec, load_dataset(spec, spec_path.parent), CPU, trainer), Run.load(run_path))
    np.testing.assert_equal(Run.load(tmp_path / "run").model.arrays(), unbroken.model.arrays())
