"""What makes a long log fit in memory, tried on a short one by shrinking the parts, windows and thresholds."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch

from coldrank import Ranker
from coldrank.spec import load_spec
from coldrank_training.data import dataset as reading
from coldrank_training.data import sheet
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import optimizer, stream
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.models import MODELS
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.run import Run
from support import train_quickly


def problem_of(spec_path):
    spec = load_spec(spec_path)
    return Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), Trainer()).encode("cold")


def shrink(monkeypatch):
    monkeypatch.setattr(sheet, "BATCH_ROWS", 1700)
    monkeypatch.setattr(StoredLog, "part_rows", 1500)
    monkeypatch.setattr(stream, "BLOCK_ROWS", 100)
    monkeypatch.setattr(stream, "WINDOW_BYTES", 1 << 20)


def epoch(problem, number=0):
    """Its rows as the models read them, in the order of training, and how many windows they came through."""
    steps = problem.train.steps(40, seed=0, done=40 * number)
    taken = [next(steps) for _ in range(40)]
    batches = [step.window.take(step.rows) for step in taken]
    rows = torch.cat([torch.cat([x.double() for name, x in each.items() if name != "uniform"], 1) for each in batches])
    return rows.numpy(), len({id(step.window) for step in taken})


def test_parts_and_windows_change_no_feature_and_an_epoch_has_each_row_once(spec_path, monkeypatch):
    whole = problem_of(spec_path)
    shrink(monkeypatch)
    cut = problem_of(spec_path)
    assert (cut.encoder.statistics, cut.snapshot.origin) == (whole.encoder.statistics, whole.snapshot.origin)
    np.testing.assert_equal(cut.snapshot.users.columns, whole.snapshot.users.columns)
    assert all(torch.equal(cut.valid[name], tensor) for name, tensor in whole.valid.items())
    (expected, one), (first, many), (second, _) = epoch(whole), epoch(cut), epoch(cut, 1)
    assert one == 1 < 4 < many
    assert len(expected) == 16_000
    assert not np.array_equal(first, second)
    for found in (first, second):
        np.testing.assert_array_equal(found[np.lexsort(found.T)], expected[np.lexsort(expected.T)])


def test_a_tally_equals_a_dictionary():
    random, tally, expected = np.random.default_rng(0), KeyCounts(1), Counter()
    for size in (900, 0, 5, 40, 3, 2000, 1):
        keys = random.integers(-500, 500, size)
        tally.count(keys)
        expected.update(keys.tolist())
        assert tally.read(np.arange(-600, 600))[:, 0].tolist() == [expected[key] for key in range(-600, 600)]
    keys, counts = tally.totals()
    assert list(zip(keys.tolist(), counts[:, 0].tolist(), strict=True)) == sorted(expected.items())


def test_long_held_out_splits_are_sampled_and_the_user_is_told(spec_path, monkeypatch):
    monkeypatch.setattr(reading, "HELD_ROWS", 1234)
    shrink(monkeypatch)
    dataset = load_dataset(load_spec(spec_path), spec_path.parent)
    assert (len(dataset.train), len(np.unique(dataset.valid.times)), len(dataset.test)) == (16_000, 1234, 1234)
    assert dataset.notes[0] == "Figures for the validation rows rest on a random 1,234 of the 2,000"


@pytest.mark.parametrize("name", MODELS)
def test_sparse_gradients_equal_dense_ones(spec_path, run_path, name):
    run = Run.load(run_path)
    encoder, log = run.snapshot.encoder, run.holdouts["valid"].take(slice(50))
    x = {key: torch.from_numpy(a) for key, a in encoder.encode(run.snapshot.completed(log.columns), len(log)).items()}
    sparse = copy.deepcopy(dense := MODELS[name](encoder))
    for pooled in sparse.pooled():
        pooled.sparse = True
    for model in (dense, sparse):
        model(x).square().sum().backward()
    pairs = [(a.table.grad, b.table.grad) for a, b in zip(dense.pooled(), sparse.pooled(), strict=True)]
    assert sum(expected is not None for expected, _ in pairs) >= 2
    for expected, found in pairs:
        if expected is not None:
            assert found.is_sparse
            torch.testing.assert_close(found.to_dense(), expected)


@pytest.mark.slow
def test_a_streamed_sparse_run_is_as_good_and_serves_and_learns(spec_path, run_path, tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(optimizer, "SPARSE_FROM", 1)
    run, dense = train_quickly(spec_path), Run.load(run_path).summary
    assert any(name.endswith(":updated") for name in run.optimizer)
    assert run.summary.quality["valid"].auc > dense.quality["valid"].auc - 0.01
    run.export(tmp_path / "bundle")
    with Ranker(tmp_path / "bundle") as ranker:
        assert len(set(ranker.score(user={"user_id": 3}, items=[1, 2, 3]).scores.tolist())) == 3
    log, online_model = run.holdouts["test"], OnlineModel.of(run, 0.001)
    examples = log.with_columns(run.snapshot.completed(log.columns))
    before = online_model.score(examples)
    online_model.learn(examples, seed=0)
    signs = 2 * log.labels - 1
    assert (online_model.score(examples) * signs).mean() > (before * signs).mean()
