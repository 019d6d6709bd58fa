"""What a selection asks for and what it found: the contents of `selection.json`."""

from pydantic import Field

from coldrank.bundle.card import Quality
from coldrank.request import MAX_CANDIDATES
from coldrank.spec import Strict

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
    usable_qps: float  # within the budget's p99
    capacity_qps: float  # flat out
    cpu_ms_per_request: float | None = None  # the server's, flat out
    native_path: str | None = None  # None on any other engine
    fits: bool  # the budget, with the margin

    def __str__(self) -> str:
        return f"p99 {self.p99_ms:.1f} ms, usable {self.usable_qps:,.0f} QPS, {self.capacity_qps:,.0f} flat out"

    def excess(self, budget: Budget) -> float:
        """How many times too slow it is."""
        return MARGIN * max(self.p99_ms / budget.p99_ms, budget.qps / self.capacity_qps)


class Shape(Strict):
    """All that a COLD model's cost depends on."""

    features: tuple[str, ...]  # in the spec's order
    hidden: tuple[int, ...]

    def __str__(self) -> str:
        count = len(self.features)
        return f"{count} feature{'s' * (count != 1)}, layers {'-'.join(map(str, self.hidden))}"


class ShapeTrial(Strict):
    """One plain fit, exported and timed."""

    shape: Shape
    crosses: int
    valid: Quality
    timing: Timing
    tied: bool = False  # it is allowed, and within noise of the best that is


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
    timing: Timing  # of the final model
    budget: Budget
    hardware: str
    gates: dict[str, float]  # mean on validation rows, highest first
    candidates: list[ShapeTrial]
    table: list[Row]

    @property
    def shape(self) -> Shape:
        return Shape(features=self.selected, hidden=self.hidden)
