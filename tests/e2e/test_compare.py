import json

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from coldrank.errors import SpecError
from coldrank.spec import load_spec
from coldrank_training.commands.compare import changed
from coldrank_training.compare import compare
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from support import coldrank, invoke


@pytest.fixture
def xor_spec(tmp_path):
    """A log with no ids whose label no linear model can predict."""
    random = np.random.default_rng(0)
    left, right = random.integers(2, size=(2, 2000))
    labels = left ^ right ^ (random.random(2000) < 0.1)
    np.savetxt(tmp_path / "log.csv", np.c_[left, right, labels], "%d", ",", header="left,right,click", comments="")
    (tmp_path / "spec.yaml").write_text(
        "data: {train: log.csv, label: click}\n"
        "features: {context: {left: category}, item: {right: category}}\n"
        "model: {embedding_size: 4, hidden: [16]}\n"
        "train: {epochs: 3, l2: 1}\n"
    )
    return tmp_path / "spec.yaml"


def recipe_of(spec_path, trainer):
    spec = load_spec(spec_path)
    return Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer)


@pytest.mark.slow
def test_compare_tells_a_better_model_from_an_equal_one(xor_spec):
    done = coldrank("compare", xor_spec, "--models", "fm, lr,dnn", "--seeds", 2, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["split"], result["rows"], result["baseline"]) == ("test", 200, "fm")
    fm, lr, dnn = result["models"].values()
    assert fm["auc"]["difference"] is None
    assert lr["auc"]["difference"]["interval"][1] < 0 < lr["logloss"]["difference"]["interval"][0]
    low, high = dnn["auc"]["difference"]["interval"]
    assert low <= 0 <= high
    assert len(set(dnn["logloss"]["seeds"])) == 2
    assert dnn["gauc"]["mean"] == dnn["auc"]["mean"] == pytest.approx(np.mean(dnn["auc"]["seeds"]))


@pytest.mark.slow
def test_the_table_has_a_line_per_model_and_per_difference(xor_spec):
    done = invoke("compare", xor_spec, "--models", "lr,fm", "--seeds", 1, "--set", "train.l2=2.5")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert lines[0] == ["L2", "AUC", "logloss"]
    assert [line[:2] for line in lines[1:4]] == [["lr", "2.5"], ["fm", "2.5"], ["fm", "-"]]


@pytest.mark.parametrize("distil", [False, True])
@pytest.mark.slow
def test_the_figures_are_those_of_the_model_that_train_makes(xor_spec, distil):
    with Trainer(quiet=True) as trainer:
        recipe = recipe_of(xor_spec, trainer)
        result = compare(recipe, ["fm"], 1, distil=distil).models["fm"]
        run, test = recipe.train("fm", quick=not distil), recipe.dataset.test
    scores = run.model.probabilities(recipe.encode("fm").encode(test)).numpy()
    assert result.auc.mean == pytest.approx(roc_auc_score(test.labels, scores))
    assert result.logloss.mean == pytest.approx(log_loss(test.labels, scores), rel=1e-5)


@pytest.mark.parametrize(
    ("models", "message"), [(["lr", "lr"], "each model once"), (["lr", "gbdt"], "no model"), (["lr", "din"], "history")]
)
def test_a_bad_list_of_models_fails_before_any_training(xor_spec, models, message):
    recipe = recipe_of(xor_spec, Trainer(quiet=True))
    with pytest.raises(SpecError, match=message):
        compare(recipe, models, 1)
    assert not recipe.trials


@pytest.mark.parametrize("change", ["hidden=[8]", "model.hidden", "features.item=1", "model.hidden=[8"])
def test_a_malformed_change_is_named(xor_spec, change):
    with pytest.raises(SpecError, match="--set"):
        changed(load_spec(xor_spec), [change])
