"""What a selection asks for and what it found: the contents of `selection.json`."""

from pydantic import Field

from coldrank.bundle.card import Quality
from coldrank.request import MAX_CANDIDATES
from coldrank.spec import Strict
from coldrank_training.ranking_metrics import NAMES

SELECTED = "COLD as selected"
MARGIN = 1.25  # a model must be this much faster than its budget, so that it also meets it on another day


class Budget(Strict):
    candidates: int = Field(ge=1, le=MAX_CANDIDATES)
    p99_ms: float = Field(gt=0, le=60_000, allow_inf_nan=False)
    qps: float = Field(ge=0.1, le=1_000_000, allow_inf_nan=False)
    enforced: bool = True  # if not, timings are reported against it and rule nothing out

    def __str__(self) -> str:
        return f"p99 {self.p99_ms:g} ms at {self.qps:,g} QPS, {self.candidates:,} candidates a request"


class Timing(Strict):
    """Whole requests over HTTP."""

    p50_ms: float  # at the budget's load
    p99_ms: float
    usable_qps: float | None  # within the budget's p99, if that was searched for
    capacity_qps: float  # flat out
    cpu_ms_per_request: float  # the server's, flat out
    native_path: str | None = None  # None on any other engine
    fits: bool  # the budget, with the margin

    def __str__(self) -> str:
        return f"p99 {self.p99_ms:.1f} ms, and {self.capacity_qps:,.0f} QPS flat out"

    def excess(self, budget: Budget) -> float:
        """How many times too slow it is."""
        return MARGIN * max(self.p99_ms / budget.p99_ms, budget.qps / self.capacity_qps)


class Cost(Strict):
    """What a request costs, and whether that meets the budget."""

    cpu_ms_per_request: float
    fits: bool
    timing: Timing | None = None  # None if the load tests of other shapes left no doubt

    def __str__(self) -> str:
        loaded = f", {self.timing}" if self.timing else ""
        return f"{self.cpu_ms_per_request:.2f} ms of CPU a request{loaded}; {'within' if self.fits else 'over'} budget"


class Shape(Strict):
    """All that a COLD model's cost depends on."""

    features: tuple[str, ...]  # in the spec's order
    hidden: tuple[int, ...]

    def __str__(self) -> str:
        count = len(self.features)
        return f"{count} feature{'s' * (count != 1)}, layers {'-'.join(map(str, self.hidden))}"


class ShapeTrial(Cost):
    shape: Shape
    crosses: int
    valid: Quality | None = None  # of one plain fit. A shape that is over budget gets none


class Lead(Strict):
    """How far the selected model is ahead of the two-tower on the validation rows."""

    metric: str
    difference: float
    interval: tuple[float, float]  # 95%, from a paired bootstrap

    def __str__(self) -> str:
        low, high = self.interval
        figures = f"{self.difference:+.4f} in validation {NAMES[self.metric]} (95% interval {low:+.4f} to {high:+.4f})"
        if low > 0:
            return f"COLD beats a two-tower on this log, by {figures}."
        verdict = "would do better on this log" if high < 0 else "would do as well, as far as this log can tell"
        advice = "To train one, run `coldrank train --model two-tower`."
        return f"A two-tower {verdict}: COLD differs from it by {figures}. {advice}"


class Row(Strict):
    """A line of the paper's table."""

    name: str
    about: str
    distilled: bool
    quality: dict[str, Quality]  # by split
    recall: float | None  # of the teacher's top 10 in this model's top 100, of 1,000
    timing: Timing | None


class Selection(Strict):
    selected: tuple[str, ...]
    hidden: tuple[int, ...]
    timing: Timing | None  # of the final model
    budget: Budget
    hardware: str
    gates: dict[str, float]  # mean on validation rows, highest first
    candidates: list[ShapeTrial]
    table: list[Row]
    lead_over_two_tower: Lead

    @property
    def shape(self) -> Shape:
        return Shape(features=self.selected, hidden=self.hidden)

    @property
    def reason(self) -> str:
        """Why this shape. The first candidate is the whole model."""
        whole = self.candidates[0]
        if whole.shape != self.shape:
            return f"The whole model was too slow ({whole.timing}), so this is the best that meets the budget."
        if whole.fits:
            return "The whole model meets the budget, so this is the model that `coldrank train` makes."
        return "The whole model missed the budget, which is not enforced."
