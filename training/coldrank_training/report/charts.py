"""The report's charts, as inline SVG. No user's text is drawn here: names go in the page's tables."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coldrank.features.values import Array
from coldrank_training.metrics import Evaluator
from coldrank_training.ranking_metrics import NAMES
from coldrank_training.run import Trial
from coldrank_training.selection.record import Selection

_BLUE, _ORANGE, _GREY = "#1f6fb2", "#c8500f", "#9aa3ab"
_BINS = 10
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 10,
    "text.parse_math": False,  # a label's name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def _svg(x_label: str, y_label: str, draw: Callable[[Axes], None], size: tuple[float, float] = (5, 3.4)) -> str:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": x_label + y_label}):  # the salt keeps each chart's ids apart
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        draw(axes)
        axes.legend()
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (cost, accuracy) points that no cheaper one matches, cheapest first."""
    best: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not best or point[1] > best[-1][1]:
            best.append(point)
    return best


def cost_chart(selection: Selection, metric: str) -> str:
    """The candidates that were fitted. Points carry their place in `selection.candidates`, from 1."""
    fitted = {number: each for number, each in enumerate(selection.candidates, 1) if each.valid}
    points = np.array([(each.cpu_ms_per_request, getattr(each.valid, metric)) for each in fitted.values()])
    fits = np.array([each.fits for each in fitted.values()])
    chosen = np.array([each.shape == selection.shape for each in fitted.values()])

    def draw(axes: Axes) -> None:
        steps = np.array(frontier([(x, y) for x, y in points]))
        axes.step(*steps.T, where="post", color=_GREY, linewidth=1, label="frontier")
        for among, face, label in ((fits, _BLUE, "within budget"), (~fits, "white", "over budget")):
            if among.any():
                axes.scatter(*points[among].T, facecolors=face, edgecolors=_BLUE, zorder=3, label=label)
        x, y = points[chosen].T
        axes.scatter(x, y, s=190, facecolors="none", edgecolors=_ORANGE, linewidths=2, label="selected")
        for number, point in zip(fitted, points, strict=True):
            axes.annotate(str(number), point, xytext=(8, -10), textcoords="offset points", fontsize=9)
        axes.margins(0.08, 0.12)

    return _svg("CPU per request (ms)", f"validation {NAMES[metric]}", draw, (5, 4))


def learning_chart(trials: Sequence[Trial], chosen: str, metric: str) -> str:
    def draw(axes: Axes) -> None:
        others = "the recipe's other fits"
        best = next((trial for trial in trials if trial.name == chosen), None)  # the teacher's fits may repeat a name
        for trial in trials:
            curve = [point.epoch for point in trial.curve], [getattr(point.valid, metric) for point in trial.curve]
            if trial is best:
                axes.plot(*curve, ".-", color=_BLUE, linewidth=2, zorder=3, label="the best model")
            else:
                axes.plot(*curve, ".-", color=_GREY, linewidth=1, markersize=3, label=others)
                others = ""

    return _svg("epoch", f"validation {NAMES[metric]}", draw)


def reliability(evaluator: Evaluator, scores: Array) -> Array:
    """[bins, 2]: the mean score and the mean label of each tenth of the rows, by score."""
    both, weights = np.stack([scores, evaluator.labels], axis=1), evaluator.weights
    order = np.argsort(scores, kind="stable")
    bins = np.array_split(order[weights[order] > 0], min(_BINS, int(np.count_nonzero(weights))))
    return np.array([np.average(both[rows], axis=0, weights=weights[rows]) for rows in bins])


def calibration_chart(bins: Array, split: str, label: str | None) -> str:
    def draw(axes: Axes) -> None:
        axes.plot([0, bins.max()], [0, bins.max()], "--", color=_GREY, linewidth=1, label="perfect")
        axes.plot(*bins.T, "o-", color=_BLUE, label=f"tenths of the {split} rows")

    return _svg("mean score", f"mean of {label}" if label else "share of positives", draw)
