"""The search for the embeddings' L2 strength and the learning rate, in as few fits as will do."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_high

from coldrank_training.fitting.fit import Fit, validation_score
from coldrank_training.fitting.stopping import CLEAR

DEFAULT_L2 = 20.0
DRAWN_L2 = 200.0  # for a log of positives, whose events each make many rows
SLOW = 0.3  # the lower learning rate, as a share of the spec's
_EARLY_PEAK = 4  # epochs
_SMALL_STEP, _LARGE_STEP = 2.5, 10  # factors of the L2 strength
_MOST_STEPS = 4  # in one walk


@dataclass(frozen=True)
class Setting:
    l2: float
    ranker_share: float = 0.0  # the share of each target that comes from `train.teacher_column`
    lr_factor: float = 1.0


def steadiest(fits: Mapping[Setting, Fit]) -> Setting:
    """A setting in the midst of those that tie with the best, since the best may only have been lucky.

    It has the lower learning rate if any of them has, because such fits vary less.
    """
    ties = _ties(fits)
    return replace(ties[0], l2=median_high(each.l2 for each in ties), lr_factor=min(each.lr_factor for each in ties))


def _ties(fits: Mapping[Setting, Fit]) -> list[Setting]:
    """Those that are not clearly worse than the best, best first."""
    ranked = sorted(fits, key=lambda setting: -fits[setting].score)
    return [setting for setting in ranked if fits[setting].score >= fits[ranked[0]].score - CLEAR]


@dataclass
class L2Search:
    """`fit` makes a fit for each of some settings. It is also given the fits so far, best first."""

    fit: Callable[[Sequence[Setting], Sequence[Fit]], list[Fit]]
    fits: dict[Setting, Fit] = field(default_factory=dict)  # best first

    @property
    def best(self) -> Setting:
        return next(iter(self.fits))

    def attempt(self, *settings: Setting) -> None:
        new = [setting for setting in settings if setting not in self.fits]
        fits = self.fits | dict(zip(new, self.fit(new, list(self.fits.values())), strict=True))
        self.fits = dict(sorted(fits.items(), key=lambda entry: -entry[1].score))

    def go_on(self) -> None:
        """From the first fit. One that is at its best early overfits, and may want a far stronger L2."""
        [(first, fit)] = self.fits.items()
        if max(fit.curve, key=lambda point: validation_score(point.valid)).epoch > _EARLY_PEAK:
            self.attempt(strong := Setting(first.l2 * _SMALL_STEP))
            gain = self.fits[strong].score - fit.score
            if gain < -CLEAR:
                self._walk(first.l2, 1 / _SMALL_STEP)
            else:  # where a small step makes no difference, a large one may
                self._walk(strong.l2, _SMALL_STEP if gain > CLEAR else _LARGE_STEP)
            return
        self.attempt(strong := Setting(first.l2 * _LARGE_STEP), Setting(first.l2, lr_factor=SLOW))
        if self.fits[strong].score < fit.score - CLEAR:
            self._walk(first.l2, 1 / _SMALL_STEP)
            return
        if self.fits[strong].score > max(self.fits[each].score for each in self.fits if each != strong) + CLEAR:
            self._walk(strong.l2, _LARGE_STEP)
        # A strong L2 that merely ties leaves its fits undertrained, so the last try is beside the weakest that ties.
        weakest = min(setting.l2 for setting in _ties(self.fits))
        beside = next(each.l2 for each in self.fits if 1 < max(each.l2 / weakest, weakest / each.l2) < 2 * _LARGE_STEP)
        self.attempt(replace(steadiest(self.fits), l2=math.sqrt(weakest * beside)))

    def go_on_broadly(self) -> None:
        """From the first fit, in large steps alone. That suits drawn rows, whose fits are long and differ little."""
        [first] = self.fits
        self._walk(first.l2, _LARGE_STEP)
        if self.best == first:
            self._walk(first.l2, 1 / _LARGE_STEP)

    def _walk(self, l2: float, step: float) -> None:
        """Away from `l2`, for as long as each step clearly gains."""
        for steps in range(1, _MOST_STEPS + 1):
            before = self.fits[self.best].score
            self.attempt(replace(steadiest(self.fits), l2=l2 * step**steps))
            if self.fits[self.best].score < before + CLEAR:
                break
