"""The versions that a worker has loaded, and which of them answers a request."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coldrank.bundle.listing import Listing
from coldrank.features.values import MISSING
from coldrank.request import Reader, ScoreRequest
from coldrank.traffic.assignment import Assignment
from coldrank.traffic.usage import Stint, stint_of
from coldrank.version import Version


@dataclass(frozen=True, slots=True)
class Route:
    version: Version
    stint: Stint | None  # under which its requests are counted, while it is being compared
    foreign: frozenset[str]  # the columns that only other versions have

    def adapted(self, request: ScoreRequest) -> ScoreRequest:
        """Without the foreign columns, which this version would refuse."""
        if not self.foreign:
            return request
        return request.model_copy(
            update={key: self._own(getattr(request, key)) for key in ("user", "context", "items")}
        )

    def _own(self, values: Any) -> Any:
        if isinstance(values, dict) and not self.foreign.isdisjoint(values):
            return {name: value for name, value in values.items() if name not in self.foreign}
        if isinstance(values, list) and values and isinstance(values[0], dict):
            return [self._own(row) if isinstance(row, dict) else row for row in values]
        return values


class Routing:
    """It never changes. The *main* version is the served one or, in a split, the control."""

    def __init__(self, number: int, versions: Mapping[int, Version], listing: Listing) -> None:
        """`number` is the main version's. The users of a version that is not among `versions` get the main one."""
        self.number, self.versions, self.listing = number, versions, listing
        routes = {each: self._route(each) for each in versions}
        self.main = routes[number]
        self.shadows = [routes[each] for each in listing.shadows if each in routes and each != number]
        self._arms = [routes.get(arm.number, self.main) for arm in listing.split.arms] if listing.split else []
        self._assign = Assignment(listing.split) if listing.split else None
        if self._assign:
            bundle = self.main.version.ranker.bundle
            self._user_id = bundle.spec.data.user_id or ""
            self._reader = Reader(bundle.spec, (), bundle.card.digits, bundle.snapshot.encoder.bags.values())

    def _route(self, number: int) -> Route:
        version = self.versions[number]
        foreign = frozenset(self.listing.columns) - version.ranker.bundle.spec.accepted_columns()
        return Route(version, stint_of(self.listing, number), foreign)

    def answering(self) -> list[Version]:
        """All but the shadows."""
        return list(dict.fromkeys(route.version for route in (self.main, *self._arms)))

    def choose(self, request: ScoreRequest) -> Route:
        """A request that names no user is assigned at random. Raises `RequestError`."""
        if self._assign is None:
            return self.main
        user, name = MISSING, self._user_id
        for field in (request.user, request.context):
            if field and field.get(name) is not None:
                user = int(self._reader.user({name: field[name]}, None).keys[0])
                break
        return self._arms[self._assign(random.getrandbits(63) if user == MISSING else user)]
