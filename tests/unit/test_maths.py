"""The models against their formulas, worked out flat and with loops."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.nn import functional

from coldrank.features.values import MISSING, take
from coldrank_export.checks import encoded
from coldrank_training.models.embeddings import Pooled
from coldrank_training.models.layers import linear_log
from coldrank_training.run import Run

ROWS = 64


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def loaded(path, rows=ROWS):
    run = Run.load(path)
    columns = take(run.holdouts["valid"].columns, slice(rows))
    return run.model, encoded(run.snapshot, columns, rows), columns


def whole(split, fields):
    return functional.linear(fields.flatten(1), torch.cat(list(split.weights), dim=1), split.bias)


def pairwise_products(fields):
    return sum(fields[:, i] * fields[:, j] for i, j in combinations(range(fields.shape[1]), 2))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_linear_log():
    x = torch.tensor([-1e30, -math.e, -1, -0.5, 0, 1, math.e**2])
    same(linear_log(x), torch.tensor([-1 - math.log(1e30), -2, -1, -0.5, 0, 1, 3]))
    assert torch.autograd.gradcheck(
        torch.enable_grad()(linear_log), torch.tensor([-7, -0.5, 0.2, 3]).double().requires_grad_()
    )


def test_colds_three_stages_equal_the_flat_network(run_of):
    model, x, _ = loaded(run_of("cold"))
    fields = model.fields.flat(x)
    user, item, _ = fields.split(model.fields.counts, dim=1)
    product = (model.user_factor(user.flatten(1)) * model.item_factor(item.flatten(1))).sum(dim=1)
    same(model(x), model.rest(whole(model.first, fields))[:, 0] + product)


def test_fm_is_the_sum_over_pairs_of_fields(run_of):
    model, x, _ = loaded(run_of("fm"))
    same(model(x), model.bias + model.weights.flat(x).sum(dim=(1, 2)) + pairwise_products(model.fields.flat(x)).sum(1))


def test_deepfm_is_one_projection_of_three_parts(run_of):
    model, x, _ = loaded(run_of("deepfm"))
    fields = model.fields.flat(x)
    parts = [model.weights.flat(x)[:, :, 0], pairwise_products(fields), model.rest(whole(model.first, fields))]
    projection = torch.cat([*model.first_order.weights, model.projection.weight], dim=1)
    same(model(x), functional.linear(torch.cat(parts, dim=1), projection, model.first_order.bias)[:, 0])


def test_sedeepfm_reweights_the_fields_for_both_parts(run_of):
    model, x, _ = loaded(run_of("sedeepfm"))
    both = model.fields.flat(x)
    gates = 2 * torch.sigmoid(model.excite[2](model.excite[0](both[:, :, :-1].mean(dim=2)).relu()))
    fields = both[:, :, :-1] * gates[:, :, None]
    parts = [both[:, :, -1] * gates, pairwise_products(fields), model.deep(fields.flatten(1))]
    same(model(x), model.head(torch.cat(parts, dim=1))[:, 0])


def test_in_deepfm_a_number_is_a_value_times_one_vector(run_of):
    model, x, _ = loaded(run_of("deepfm"))
    prices = model.fields.flat(x)[:, model.fields.names.index("price")]
    assert torch.linalg.matrix_rank(prices, rtol=1e-4) == 1


def test_din_attends_over_the_items_own_embeddings(run_of):
    run = Run.load(run_of("din"))
    columns = run.snapshot.completed(take(run.holdouts["valid"].columns, slice(ROWS)))
    assert (columns["clicked"][:, 0] != MISSING).all()
    x = encoded(run.snapshot, columns | {"item_id": columns["clicked"][:, :1]}, ROWS)
    known = x["user_ids"][:, run.model.attentions[0].tokens[0]] >= run.snapshot.encoder.bags["user"].reserved
    assert known.sum() > ROWS / 2
    same(linear_log(run.model.user(x)["user_entries0"][known, 0]), run.model.item(x)["item_target0"][known, 0])


def test_a_combine_has_one_embedding_per_frequent_pair_and_zero_for_the_rest(run_of):
    model, x, columns = loaded(run_of("cold"), 1500)
    at = model.fields.names.index("region_x_brand")
    by_pair = {}
    for region, brand, vector in zip(columns["region"], columns["brand"], model.fields.flat(x)[:, at], strict=True):
        by_pair.setdefault((region.item(), brand.item()), set()).add(tuple(vector.tolist()))
    assert all(len(vectors) == 1 for vectors in by_pair.values())
    learned = [vector for (vector,) in by_pair.values() if any(vector)]
    assert len(set(learned)) == len(learned) > 0.8 * len(by_pair)
    unseen = encoded(Run.load(run_of("cold")).snapshot, columns | {"brand": np.arange(1000, 2500)[:, None]}, 1500)
    assert not model.fields.flat(unseen)[:, at].any()


def test_a_match_counts_the_shared_values(run_of):
    model, x, columns = loaded(run_of("cold"), 300)
    shared = torch.tensor(
        [len(set(a) & set(b)) for a, b in zip(columns["liked_genres"], columns["genres"], strict=True)]
    )
    assert shared.any()
    values = torch.stack([shared.clamp(max=1), shared.log1p(), shared / 3], dim=1)
    same(model.fields.flat(x)[:, model.fields.names.index("likes_genre")], values @ model.fields.crosses.vectors[:3])


def test_the_fast_pooling_has_the_gradient_of_plain_indexing():
    torch.manual_seed(0)
    owners = [2, 0, 1, 0, 2, 2]
    pooled, ids, weights = Pooled(9, 4, owners), torch.randint(9, (20, 6), dtype=torch.int32), torch.randn(20, 6)
    with torch.enable_grad():
        rows = pooled.table[ids] * weights[:, :, None]
        plain = torch.stack([rows[:, torch.tensor(owners) == feature].sum(dim=1) for feature in range(3)], dim=1)
        same(*(torch.autograd.grad(out.sin().sum(), pooled.table)[0] for out in (pooled(ids, weights), plain)))
