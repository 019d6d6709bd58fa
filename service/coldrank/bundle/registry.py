"""A MODELS folder: numbered bundles, of which the pinned one is served, or those of a split, or else the newest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.delta import Base
from coldrank.bundle.folder import Folder, name_of
from coldrank.bundle.listing import Arm, Listing, Summary
from coldrank.bundle.listing import Rollback as Rollback
from coldrank.bundle.local_models import LocalModels
from coldrank.bundle.s3_models import S3Models
from coldrank.errors import SpecError, StoreError, shown
from coldrank.s3 import described, is_s3

KEEP = 5
Location = Path | str  # a path, or an s3:// URL


def storage_at(location: Location) -> LocalModels | S3Models:
    return S3Models(location) if is_s3(location) else LocalModels(Path(location))


def local_bundle(location: Location) -> Path:
    """The bundle at a path, or the version that a MODELS folder serves. One in S3 is downloaded."""
    if not is_s3(location) and not ModelRegistry.is_at(location):
        return Path(location)
    if found := ModelRegistry(location).current():
        return found[1].folder.path
    raise StoreError(f"{described(location)} has no version that is whole; `coldrank models list` shows them")


class ModelRegistry:
    name = staticmethod(name_of)

    def __init__(self, location: Location) -> None:
        self.location, self._storage = described(location), storage_at(location)
        self.as_opened = self.listing()

    @property
    def path(self) -> Path:
        """Where the versions lie on this machine."""
        return self._storage.path

    @property
    def workspace(self) -> Path:
        """The local folder in which a learner keeps its own files."""
        self._storage.workspace.mkdir(parents=True, exist_ok=True)
        return self._storage.workspace

    @staticmethod
    def is_at(location: Location) -> bool:
        return storage_at(location).exists()

    @staticmethod
    def is_free(location: Location) -> bool:
        return storage_at(location).is_free()

    @classmethod
    def create(cls, location: Location) -> "ModelRegistry":
        """Open the folder, or start it if it is absent or empty."""
        storage = storage_at(location)
        if not storage.exists():
            if not storage.is_free() and not storage.exists():  # another process may have started it just now
                raise StoreError(
                    f"{described(location)} holds other files, and is no MODELS folder; choose another path"
                )
            storage.start()
        return cls(location)

    def listing(self) -> Listing:
        return self._storage.listing()

    def pinned(self) -> int | None:
        return self.listing().pinned

    def numbers(self) -> list[int]:
        """Oldest first."""
        return list(self.listing().numbers)

    def preferred(self) -> list[int]:
        return self.listing().preferred()

    def in_service(self) -> list[int]:
        return self.listing().in_service()

    def last_rollback(self) -> Rollback | None:
        """It outlasts the pin, so that a learner that was not running at the time still follows it."""
        return self._storage.last_rollback()

    def folder(self, number: int) -> Path:
        """A version on this machine, with its base beside it if it is a delta."""
        return self._storage.folder(number)

    def summary(self, number: int) -> Summary:
        return self._storage.summary(number)

    def current(self) -> tuple[int, Bundle] | None:
        """The first preferred version that is whole. In a split, that is the control."""
        return next(self._whole(self.preferred()), None)

    def _whole(self, numbers: Iterable[int]) -> Iterator[tuple[int, Bundle]]:
        for number in numbers:
            try:
                yield number, Bundle(self.folder(number))
            except (StoreError, OSError):
                continue

    def _find(self, listing: Listing, version: str) -> int:
        """`version` is a number, or the id that `/score` reports."""
        for number in listing.numbers:
            if version in (str(number), name_of(number)):
                return number
        for number in reversed(listing.numbers):
            try:
                if self.summary(number).id == version:
                    return number
            except (StoreError, OSError):
                continue
        raise StoreError(f"{self.location} has no version {shown(version)}; `coldrank models list` shows them")

    def _open(self, listing: Listing, version: str) -> tuple[int, Bundle]:
        number = self._find(listing, version)
        return number, Bundle(self.folder(number))

    def publish(
        self, source: Path, *, keep: int = KEEP, move: bool = False, base: int | None = None, shadow: bool = False
    ) -> int:
        """Add a bundle as the newest version, and prune all but the `keep` newest and those in service.

        A delta names its `base`, which then stays for as long as the delta does.
        """

        def change(listing: Listing) -> Listing:
            listing = listing.with_version(base)
            if shadow:
                listing = self._with_shadow(listing, listing.numbers[-1], Bundle(source, verify=False))
            return listing.pruned(keep)

        files = Folder(source, BUNDLE, verify=not move)
        if base is None and (rests_on := Base.of(files)):
            raise StoreError(
                f"{source} is a delta, which only its own MODELS folder can serve; "
                f"publish its base, version {rests_on.number}"
            )
        return self._storage.add(files, change, move=move)

    def pin(self, version: str) -> int:
        return self._storage.edit(lambda listing: listing.with_pin(self._open(listing, version)[0])).chosen[0]

    def unpin(self) -> None:
        self._storage.edit(Listing.without_pin, repair=True)

    def promote(self, version: str) -> int:
        """Pin a version, and keep the one that it replaces for a rollback."""

        def change(listing: Listing) -> Listing:
            number, _ = self._open(listing, version)
            served = [other for other in listing.chosen or listing.preferred()[:1] if other != number]
            return listing.with_pin(number, served[0] if served else listing.replaced)

        return self._storage.edit(change).chosen[0]

    def roll_back(self) -> int:
        """Pin the control of a split, or what a promotion replaced, or else the whole version before the served one."""

        def change(listing: Listing) -> Listing:
            current, _ = next(self._whole(listing.preferred()), (0, None))
            named = listing.chosen[:1] if listing.split else [listing.replaced] if listing.replaced else []
            earlier = sorted((number for number in listing.preferred() if number < current), reverse=True)
            for number, _ in self._whole([*named, *earlier]):
                return listing.with_pin(number)
            raise StoreError(f"{self.location} has no earlier version to roll back to")

        return self._storage.edit(change).chosen[0]

    def split(self, shares: Mapping[str, float]) -> Listing:
        """Give each version its share of the users, in percent."""
        if len(shares) < 2 or not all(share > 0 for share in shares.values()):
            raise SpecError("a split needs two or more versions, each with a share above 0, such as 12=90 14=10")
        if not math.isclose(total := sum(shares.values()), 100):
            raise SpecError(f"the shares are percentages, and add up to {total:g}, not to 100")

        def change(listing: Listing) -> Listing:
            bundles = dict(self._open(listing, version) for version in shares)
            if len(bundles) < len(shares):
                raise SpecError("a version is named twice")
            arms = [
                Arm(number=number, model=bundle.version, share=share)
                for (number, bundle), share in zip(bundles.items(), shares.values(), strict=True)
            ]
            return _comparing(listing.with_split(arms), bundles)

        return self._storage.edit(change)

    def shadow(self, version: str) -> Listing:
        return self._storage.edit(lambda listing: self._with_shadow(listing, *self._open(listing, version)))

    def _with_shadow(self, listing: Listing, number: int, bundle: Bundle) -> Listing:
        listing = listing.with_shadow(number)
        served = next(self._whole(listing.preferred()), (number, bundle))
        return _comparing(listing, dict([served, (number, bundle)]))

    def end_shadows(self, version: str | None = None) -> Listing:
        """That of one version, or else all."""

        def change(listing: Listing) -> Listing:
            numbers = list(listing.shadows) if version is None else [self._find(listing, version)]
            if not numbers or numbers[0] not in listing.shadows:
                raise StoreError(f"{self.location} has no {'shadow' if version is None else 'such shadow'}")
            return listing.with_shadows_ended(numbers)

        return self._storage.edit(change)


def _comparing(listing: Listing, bundles: Mapping[int, Bundle]) -> Listing:
    """Versions that are served together get the same requests and the same feedback."""
    (first, data), *others = ((number, bundle.spec.data) for number, bundle in bundles.items())
    for number, other in others:
        for key in ("label", "user_id", "item_id"):
            if getattr(data, key) != getattr(other, key):
                raise StoreError(
                    f"versions {first} and {number} cannot be compared: data.{key} is {shown(getattr(data, key))} in "
                    f"one and {shown(getattr(other, key))} in the other"
                )
    return listing.with_columns(name for bundle in bundles.values() for name in bundle.spec.accepted_columns())
