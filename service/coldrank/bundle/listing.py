"""What a MODELS folder says: its versions, and which of them are to be served, compared and kept."""

import time
import uuid
from collections.abc import Iterable
from typing import Any, Literal, Self

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Card, Quality
from coldrank.bundle.folder import Folder
from coldrank.bundle.origin import Origin
from coldrank.errors import StoreError
from coldrank.spec import Strict

INDEX = "models.json"
MAKERS = "`coldrank learn` and `coldrank models publish` make one"


class Rollback(Strict):
    """A pin of a version that was not the newest."""

    version: Literal[1] = 1
    id: str
    to: int


class Arm(Strict):
    """One version of a split."""

    number: int
    model: str  # its id
    share: float  # of the users, in percent


class Split(Strict):
    since: float  # seconds since 1970. It also tells this split from any other
    arms: tuple[Arm, ...]  # oldest first. The first is the control


class Summary(Strict):
    """What `coldrank models list` shows of a version."""

    id: str
    written_at: float
    model: str
    position: int | None  # of the event log, if the learner made it
    quality: Quality | None

    @classmethod
    def of(cls, folder: Folder) -> Self:
        """It needs no base for a delta."""
        card = folder.document("card", Card) if folder.version > 1 else Bundle(folder.path).card
        origin = folder.document("origin", Origin)
        return cls(
            id=folder.id,
            written_at=folder.written_at,
            model=card.model,
            position=origin.position if origin.is_online else None,
            quality=card.quality.get("valid"),
        )


class Listing(Strict):
    """Format 1 had only `pinned`."""

    format: Literal["coldrank models"] = "coldrank models"
    version: Literal[1, 2] = 2
    numbers: tuple[int, ...] = ()  # oldest first
    pinned: int | None = None
    replaced: int | None = None  # what the pinned version was promoted over, and so where a rollback goes
    split: Split | None = None
    shadows: dict[int, float] = {}  # noqa: RUF012  # each one's number, and since when
    columns: tuple[str, ...] = ()  # of the versions that were ever compared. A version without one passes over it
    bases: dict[int, int] = {}  # noqa: RUF012  # by the number of a delta, the version that it changes
    rollback: Rollback | None = None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes | {"version": 2})

    @property
    def chosen(self) -> list[int]:
        """The versions that are served by name: those of the split, or the pinned one."""
        return [arm.number for arm in self.split.arms] if self.split else [self.pinned] if self.pinned else []

    def preferred(self) -> list[int]:
        """The versions, in the order in which a server tries them. A shadow is never among them."""
        ordered = dict.fromkeys([*self.chosen, *reversed(self.numbers)])
        return [number for number in ordered if number in self.numbers and number not in self.shadows]

    def in_service(self) -> list[int]:
        """The served version or those of the split, and then the shadows."""
        named = dict.fromkeys([*self.preferred()[:1], *self.chosen, *self.shadows])
        return [number for number in named if number in self.numbers]

    def compared(self) -> str:
        """The split and the shadows in words, or nothing if there are none."""
        parts = [f"version {arm.number} on {arm.share:g}% of users" for arm in self.split.arms] if self.split else []
        return ", ".join(parts + [f"version {number} as a shadow" for number in self.shadows])

    def with_bases(self, numbers: Iterable[int]) -> set[int]:
        """These versions, and the base of each that is a delta."""
        return {each for number in numbers for each in (number, self.bases.get(number, number))}

    def with_columns(self, columns: Iterable[str]) -> Self:
        return self.but(columns=tuple(sorted({*self.columns, *columns})))

    def with_version(self, base: int | None = None) -> Self:
        if base is not None and base not in self.numbers:
            raise StoreError(f"version {base}, which this delta changes, is no longer in the MODELS folder")
        # One that was deleted by hand keeps its number.
        compared = [*(self.chosen if self.split else ()), *self.shadows]
        number = max([*self.numbers, *compared], default=0) + 1
        bases = {delta: under for delta, under in self.bases.items() if delta in self.numbers}
        return self.but(numbers=(*self.numbers, number), bases=bases | ({} if base is None else {number: base}))

    def pruned(self, keep: int) -> Self:
        """With the `keep` newest versions, those in service, and those that any of them needs."""
        kept = self.with_bases([*self.numbers[-keep:], *self.in_service(), self.replaced or 0])
        return self.but(numbers=tuple(number for number in self.numbers if number in kept))

    def with_pin(self, number: int, replaced: int | None = None) -> Self:
        """It ends any split, and the version's time as a shadow."""
        rollback = Rollback(id=uuid.uuid4().hex, to=number) if number < self.numbers[-1] else self.rollback
        return self._without_shadows([number]).but(pinned=number, replaced=replaced, split=None, rollback=rollback)

    def without_pin(self) -> Self:
        return self.but(pinned=None, replaced=None, split=None)

    def with_split(self, arms: Iterable[Arm]) -> Self:
        """The same split again changes nothing, so its comparison goes on."""
        ordered = tuple(sorted(arms, key=lambda arm: arm.number))
        if self.split and self.split.arms == ordered:
            return self
        since = max(time.time(), self.split.since + 0.001 if self.split else 0)
        listing = self.without_pin()._without_shadows([arm.number for arm in ordered])
        return listing.but(split=Split(since=since, arms=ordered))

    def with_shadow(self, number: int) -> Self:
        if number in self.chosen:
            how = "in the split" if self.split else "pinned"
            raise StoreError(f"version {number} is {how}, so it cannot be a shadow; pin another version first")
        listing = self.but(shadows={number: time.time()} | self.shadows)
        if not listing.preferred():
            raise StoreError("a shadow needs another version to answer the requests; publish that one first")
        return listing

    def with_shadows_ended(self, numbers: list[int]) -> Self:
        """A shadow that is the newest version would then be served, so in that case the served one is pinned."""
        listing, served = self._without_shadows(numbers), self.preferred()[:1]
        return listing.but(pinned=served[0]) if served and listing.preferred()[:1] != served else listing

    def _without_shadows(self, numbers: list[int]) -> Self:
        return self.but(shadows={number: since for number, since in self.shadows.items() if number not in numbers})
