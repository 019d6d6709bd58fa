"""A report, as tables for a terminal."""

from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table

from coldrank.traffic.report import Interval, Report
from coldrank.traffic.shadows import TOP


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, width=140)
    arms = [each for each in report.versions if each.role == "split"]
    if arms:
        since = f"{datetime.fromtimestamp(arms[0].since, UTC):%Y-%m-%d %H:%M:%S}Z"
        console.print(
            f"The split of {since}{', which has ended' * report.ended}. Version {arms[0].number} is the control."
        )
    console.print(_requests(report))
    if not arms:
        return
    table = Table("outcome", "version", "events", "rate", "95% interval", "lift", "95% interval", "", box=None)
    for name in arms[0].outcomes:
        for arm in arms:
            rate, lift = arm.outcomes[name].rate, arm.outcomes[name].lift
            cells = (*_cells(rate, ".5g"), *_cells(lift, "+.1%"), _verdict(lift))
            table.add_row(name, str(arm.number), f"{arm.events:,}", *cells)
    console.print()
    console.print(table)
    if report.unassigned_events:
        console.print(f"Left out {report.unassigned_events:,} events that name another model, or no model and no user.")


def _requests(report: Report) -> Table:
    shadows = ["skipped", f"same top {TOP}"] * any(each.role == "shadow" for each in report.versions)
    table = Table("version", "model", "users", "requests", "failed", "p50 ms", "p99 ms", *shadows, box=None)
    for each in report.versions:
        is_shadow = each.role == "shadow"
        cells = [str(each.number), each.model, "shadow" if is_shadow else f"{each.share:g}%"]
        cells += [f"{each.requests:,}", f"{each.failed:,}", _number(each.p50_ms, ".2f"), _number(each.p99_ms, ".2f")]
        table.add_row(*cells, *[f"{each.skipped:,}", _number(each.agreement, ".0%")] * is_shadow)
    return table


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _cells(interval: Interval | None, form: str) -> tuple[str, str]:
    if interval is None:
        return "", ""
    bounds = "too few users" if interval.low is None else f"{interval.low:{form}} to {_number(interval.high, form)}"
    return format(interval.value, form), bounds


def _verdict(lift: Interval | None) -> str:
    if lift is None or lift.low is None or lift.high is None:
        return ""
    return "higher" if lift.low > 0 else "lower" if lift.high < 0 else "no clear difference"
