"""Models side by side on one data set, over several seeds, with paired bootstrap intervals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from coldrank.errors import SpecError
from coldrank.features.values import Array
from coldrank.spec import Strict
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.fit import logits_of
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS
from coldrank_training.models.network import Network
from coldrank_training.selection.bootstrap import DRAWS, interval, resampled


class Estimate(Strict):
    mean: float
    interval: tuple[float, float]  # 95%


class Figure(Estimate):
    seeds: list[float]
    difference: Estimate | None  # this model's minus the first model's, on the same resamples


class Result(Strict):
    l2: float
    auc: Figure
    gauc: Figure
    logloss: Figure
    request_auc: Figure | None = None  # where the log has request ids
    recall_at_100: Figure | None = None  # for a log of positives
    ndcg_at_10: Figure | None = None


class Comparison(Strict):
    split: str
    rows: int
    baseline: str
    distilled: bool
    models: dict[str, Result]


def compare(recipe: Recipe, models: Sequence[str], seeds: int, *, distil: bool = False) -> Comparison:
    """Each model finds its own L2 strength on the validation rows. Test rows, if there are any, are only reported."""
    if not models or len(set(models)) < len(models):
        raise SpecError("--models: name each model once, such as cold,two-tower")
    encoded = {model: recipe.encode(model) for model in models}
    for model, data in encoded.items():
        MODELS[model](data.encoder)  # one that cannot read this spec says so before any training
    (split, log), random = list(recipe.examples.held.items())[-1], np.random.default_rng(0)
    evaluator = Evaluator.of(log, recipe.spec)
    results: dict[str, Result] = {}
    first: dict[str, tuple[float, Array]] = {}
    for model, data in encoded.items():
        l2, networks = (_distilled if distil else _plain)(recipe, data, model, seeds)
        x = data.encode(log)
        scores = [logits_of(network.to(data.device).probabilities, x) for network in networks]
        qualities, figures = [evaluator(each) for each in scores], {}
        for metric in [name for name in Result.model_fields if getattr(qualities[0], name, None) is not None]:
            values = [getattr(quality, metric) for quality in qualities]
            by_seed = np.array([resampled(evaluator, each, metric) for each in scores])
            draws = np.take_along_axis(by_seed, random.integers(seeds, size=(seeds, DRAWS)), axis=0).mean(axis=0)
            mean = float(np.mean(values))
            base, base_draws = first.setdefault(metric, (mean, draws))
            difference = Estimate(mean=mean - base, interval=interval(draws - base_draws)) if results else None
            figures[metric] = Figure(mean=mean, interval=interval(draws), seeds=values, difference=difference)
        results[model] = Result(l2=l2, **figures)
    return Comparison(split=split, rows=len(log), baseline=models[0], distilled=distil, models=results)


def _plain(recipe: Recipe, data: EncodedDataset, model: str, seeds: int) -> tuple[float, list[Network]]:
    setting, best = next(iter(recipe.search(data, model).items()))
    more = recipe.run([recipe.job(data, model, setting, 200 + seed) for seed in range(1, seeds)])
    return setting.l2, [fit.model for fit in (best, *more)]


def _distilled(recipe: Recipe, data: EncodedDataset, model: str, seeds: int) -> tuple[float, list[Network]]:
    """The whole default recipe for each seed. The L2 strength is the first seed's."""
    specs = (recipe.spec.with_settings("train", seed=recipe.spec.train.seed + seed) for seed in range(seeds))
    runs = [replace(recipe, spec=spec, trials=[]).train(model) for spec in specs]
    return runs[0].summary.l2, [run.model for run in runs]
