"""Which shapes to try when the whole model is over budget, and which to keep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from coldrank.bundle.card import Quality
from coldrank.spec import Spec, is_timed, operands
from coldrank_training.fitting.fit import validation_score
from coldrank_training.fitting.stopping import CLEAR
from coldrank_training.selection.record import Cost, Shape, ShapeTrial

OPEN = 1 / 3  # a gate above this counts as open
_NARROWEST = 16  # first layer
_TIE = 0.001  # of validation score


@dataclass(frozen=True)
class Effort:
    seconds: float = 0.75  # of one probe of load
    thorough: bool = True  # go through every set of features, and train the models that are only shown in the table


QUICK = Effort(0.3, thorough=False)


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
    return [name for name in features if spec.side(name) == "pair"]


def per_candidate(spec: Spec, features: Iterable[str]) -> list[str]:
    """The crosses, a candidate's values, and the item's timed features, which change too often to be cached."""
    known = spec.all_features()
    return [n for n in features if spec.side(n) == "pair" or (spec.side(n) == "item" and is_timed(known[n]))]


def everything(spec: Spec) -> Shape:
    return shape_of(spec, spec.all_features(), spec.model.hidden)


def without_crosses(spec: Spec) -> Shape:
    return shape_of(spec, set(spec.all_features()) - set(crosses(spec, spec.all_features())), spec.model.hidden)


def smallest(spec: Spec, ranking: Sequence[str]) -> Shape:
    """The first feature of each side, at the narrowest width."""
    costly = per_candidate(spec, ranking)
    firsts = {spec.side(name): name for name in reversed(ranking) if name not in costly} or {"pair": ranking[0]}
    return shape_of(spec, firsts.values(), widths(spec.model.hidden)[-1])


@dataclass
class Search:
    spec: Spec
    gates: dict[str, float]  # highest first
    cost: Callable[[Shape], Cost]
    fit: Callable[[Shape], Quality]  # on the validation rows
    effort: Effort = field(default_factory=Effort)
    tried: dict[Shape, ShapeTrial] = field(default_factory=dict)

    def note(self, shape: Shape, cost: Cost, valid: Quality | None = None) -> None:
        """A later cost replaces an earlier one, as when the final weights miss the budget."""
        valid = valid or (self.tried[shape].valid if shape in self.tried else None)
        count = len(crosses(self.spec, shape.features))
        self.tried[shape] = ShapeTrial(shape=shape, crosses=count, valid=valid, **dict(cost))

    def choose(self) -> Shape | None:
        """Give each set of features the widest layers that the budget allows, until one is as good as the whole model.

        The best validation score wins. A tie goes to the earlier set, which has given up less.
        """
        ladder, at, scores = widths(self.spec.model.hidden), 0, dict[Shape, float]()
        whole = self._score(everything(self.spec))
        for features in self._feature_sets():
            at = self._widest(features, ladder, at)
            if self._fits(shape := shape_of(self.spec, features, ladder[at])):
                scores[shape] = self._score(shape)
                if scores[shape] >= whole - CLEAR or (len(scores) > 1 and not self.effort.thorough):
                    break
        if not scores:
            return shape if self._fits(shape := smallest(self.spec, list(self.gates))) else None
        return next(shape for shape, score in scores.items() if score >= max(scores.values()) - _TIE)

    def _feature_sets(self) -> Iterator[frozenset[str]]:
        """Features that are computed per candidate go first, since the others cost little."""
        spec, known = self.spec, self.spec.all_features()
        every, opened = list(self.gates), [name for name, gate in self.gates.items() if gate > OPEN]
        costly, wanted = per_candidate(spec, every), per_candidate(spec, opened)

        def keeping(features: Sequence[str], kept: Sequence[str]) -> frozenset[str]:
            """What a dropped feature read takes its place."""
            dropped = [name for name in features if name in costly and name not in kept]
            read = {name for each in dropped for name in operands(known[each]) if name in known} - set(costly)
            return frozenset(set(features) - set(dropped) | read)

        sets = [(every, costly), (every, wanted), (opened, wanted), (every, wanted[: len(wanted) // 2])]
        sets += [(every, []), (opened, [])]
        return filter(None, dict.fromkeys(keeping(*each) for each in sets))

    def _widest(self, features: frozenset[str], ladder: list[tuple[int, ...]], at: int) -> int:
        """Walk from `ladder[at]` to the widest layers that fit, or else to the narrowest."""

        def fits(step: int) -> bool:
            return self._fits(shape_of(self.spec, features, ladder[step]))

        while not fits(at) and at < len(ladder) - 1:
            at += 1
        while at > 0 and fits(at) and fits(at - 1):
            at -= 1
        return at

    def _fits(self, shape: Shape) -> bool:
        if shape not in self.tried:
            self.note(shape, self.cost(shape))
        return self.tried[shape].fits

    def _score(self, shape: Shape) -> float:
        self._fits(shape)
        valid = self.tried[shape].valid or self.fit(shape)
        self.tried[shape] = self.tried[shape].model_copy(update={"valid": valid})
        return validation_score(valid)
