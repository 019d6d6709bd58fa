"""Which shapes to try, and which to keep."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from coldrank.features.values import Array
from coldrank.spec import Spec, operands
from coldrank_training.selection.bootstrap import interval
from coldrank_training.selection.record import Shape, ShapeTrial

_OPEN = 1 / 3  # a gate above this counts as open
_NARROWEST = 16  # first layer


@dataclass(frozen=True)
class Effort:
    shares: tuple[float, ...] = (0.5, 0.75, 1, 1.25)  # each K, as a share of the open gates
    widths: int = 3  # tried even if the widest fits
    seconds: float = 0.75  # of one probe of load
    distils_table: bool = True  # distil the COLDs that are only shown in the table, and measure their recall


QUICK = Effort((0.75, 1), 2, 0.3, distils_table=False)


def widths(hidden: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The spec's layers, then each time half as wide."""
    ladder = [hidden]
    while ladder[-1][0] >= 2 * _NARROWEST:
        ladder.append(tuple(max(width // 2, min(width, 4)) for width in ladder[-1]))
    return ladder


def shape_of(spec: Spec, features: Iterable[str], hidden: tuple[int, ...]) -> Shape:
    wanted = set(features)
    return Shape(features=tuple(name for name in spec.all_features() if name in wanted), hidden=hidden)


def crosses(spec: Spec, features: Iterable[str]) -> list[str]:
    """Those that are computed per candidate."""
    return [name for name in features if spec.side(name) == "pair"]


def everything(spec: Spec) -> Shape:
    return shape_of(spec, spec.all_features(), spec.model.hidden)


def without_crosses(spec: Spec) -> Shape:
    return shape_of(spec, set(spec.all_features()) - set(crosses(spec, spec.all_features())), spec.model.hidden)


def smallest(spec: Spec, ranking: Sequence[str]) -> Shape:
    """The first feature of each side, at the narrowest width."""
    firsts = {spec.side(name): name for name in reversed(ranking) if spec.side(name) != "pair"}
    return shape_of(spec, firsts.values(), widths(spec.model.hidden)[-1])


@dataclass
class Search:
    spec: Spec
    gates: dict[str, float]  # highest first
    assess: Callable[[list[Shape]], list[tuple[ShapeTrial, Array]]]  # each with its GAUC on the resampled users
    enforced: bool = True
    effort: Effort = field(default_factory=Effort)
    tried: dict[Shape, ShapeTrial] = field(default_factory=dict)
    _draws: dict[Shape, Array] = field(default_factory=dict)

    def allowed(self) -> list[Shape]:
        return [shape for shape, each in self.tried.items() if each.timing.fits or not self.enforced]

    def ties(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Those that the best of `shapes` does not beat beyond noise, with the one to keep first."""
        if not shapes:
            return []
        best = max(shapes, key=lambda shape: self.tried[shape].valid.gauc)
        near = [shape for shape in shapes if interval(self._draws[shape] - self._draws[best])[1] >= 0]
        return sorted(near, key=lambda shape: (len(shape.features), self.tried[shape].timing.p50_ms))

    def choose(self) -> Shape | None:
        """Find the features, then their width. Only if the budget costs accuracy, trade crosses for width."""
        spec, ranking, ladder = self.spec, list(self.gates), widths(self.spec.model.hidden)
        opened = max(sum(gate > _OPEN for gate in self.gates.values()), 2)
        counts = sorted({max(round(share * opened), 2) for share in self.effort.shares})
        first = [everything(spec), without_crosses(spec)]
        first += [shape_of(spec, ranking[:count], ladder[:2][-1]) for count in counts]
        self._try(first)
        kept = self.ties([shape for shape in first if shape.features])[0].features
        self._try([shape_of(spec, kept, hidden) for hidden in ladder[: self.effort.widths]])

        start = 0
        for features in self._fewer_crosses(kept):
            if set(self.ties(list(self.tried))) & set(self.allowed()):
                break
            start = max(self._widest(features, ladder, start) - 1, 0)  # with fewer crosses, a wider one may fit
        if not self.allowed():
            self._try([smallest(spec, ranking)])
        return next(iter(self.ties(self.allowed())), None)

    def _widest(self, features: set[str], ladder: list[tuple[int, ...]], at: int) -> int:
        """Walk from `ladder[at]` to the widest layers that are allowed, or else to the narrowest."""

        def fits(step: int) -> bool:
            self._try([shape := shape_of(self.spec, features, ladder[step])])
            return shape in self.allowed()

        while not fits(at) and at < len(ladder) - 1:
            at += 1
        while at > 0 and fits(at) and fits(at - 1):
            at -= 1
        return at

    def _fewer_crosses(self, features: Sequence[str]) -> list[set[str]]:
        """With all, half and none of their crosses. What a dropped cross read takes its place, at almost no cost."""
        ranked, known = crosses(self.spec, (name for name in self.gates if name in features)), self.spec.all_features()
        return [
            set(features) - set(ranked[count:]) | {name for cross in ranked[count:] for name in operands(known[cross])}
            for count in dict.fromkeys((len(ranked), len(ranked) // 2, 0))
        ]

    def _try(self, shapes: list[Shape]) -> None:
        new = [shape for shape in dict.fromkeys(shapes) if shape.features and shape not in self.tried]
        for shape, (candidate, draws) in zip(new, self.assess(new) if new else [], strict=True):
            self.tried[shape], self._draws[shape] = candidate, draws
