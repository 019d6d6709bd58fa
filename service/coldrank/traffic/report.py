"""How the versions of a split, and the shadows, have done on all the servers that share a state."""

from collections.abc import Iterator
from typing import Any

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import StoreError
from coldrank.live.store import Store
from coldrank.spec import Strict
from coldrank.traffic.intervals import Estimate
from coldrank.traffic.outcomes import Columns, Outcomes
from coldrank.traffic.usage import Role, Stint, Usage, stint_of, stored_usage


class Interval(Strict):
    """The bounds are None while too few users have the outcome."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, estimate: Estimate | None) -> "Interval | None":
        return cls(**estimate._asdict()) if estimate else None


class Result(Strict):
    rate: Interval | None
    lift: Interval | None  # relative to the control


class VersionReport(Strict):
    number: int
    model: str
    role: Role
    since: float
    share: float  # in percent
    requests: int
    failed: int
    skipped: int
    p50_ms: float | None
    p99_ms: float | None
    agreement: float | None  # the share of the served replies' best items that a shadow had among its own
    events: int | None = None
    outcomes: dict[str, Result] = {}  # noqa: RUF012


class Report(Strict):
    versions: list[VersionReport]
    ended: bool  # whether the split is over
    unassigned_events: int


def report(registry: ModelRegistry, store: Store) -> Report:
    """Of the split and the shadows of this moment or, if there are none, of the last split."""
    listing, usage = registry.listing(), stored_usage(store)
    outcomes = None if listing.compared() else Outcomes.stored(store)
    if listing.split and (current := registry.current()):
        outcomes = Outcomes.of(store, listing.split, Columns.of(current[1].spec))
    versions = list(_arms(outcomes, usage)) if outcomes else []
    for number in listing.in_service():
        if (stint := stint_of(listing, number)) and stint.role != "split":
            model, share = registry.summary(number).id, 100 * (stint.role == "served")
            versions.append(VersionReport(number=number, model=model, share=share, **_usage_of(stint, usage)))
    if not versions:
        raise StoreError(f"{registry.location} has no split or shadow; `coldrank models split` or `shadow` starts one")
    return Report(
        versions=versions, ended=not listing.compared(), unassigned_events=outcomes.notes.unassigned if outcomes else 0
    )


def _arms(outcomes: Outcomes, usage: dict[str, Usage]) -> Iterator[VersionReport]:
    split, estimates = outcomes.notes.split, list(outcomes.estimates())
    for arm in split.arms:
        results = {
            each.name: Result(rate=Interval.of(each.rate), lift=Interval.of(each.lift))
            for each in estimates
            if each.number == arm.number
        }
        requests = _usage_of(Stint("split", arm.number, split.since), usage)
        yield VersionReport(**arm.model_dump(), **requests, events=outcomes.events()[arm.number], outcomes=results)


def _usage_of(stint: Stint, stored: dict[str, Usage]) -> dict[str, Any]:
    usage = stored.get(str(stint), Usage())
    return {
        "role": stint.role,
        "since": stint.since,
        "requests": usage["answered"],
        "failed": usage["failed"],
        "skipped": usage["skipped"],
        "p50_ms": usage.milliseconds(0.5),
        "p99_ms": usage.milliseconds(0.99),
        "agreement": usage["agreed"] / usage["compared"] if usage["compared"] else None,
    }
