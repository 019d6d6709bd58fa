"""`coldrank bench`."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from coldrank.bench.requests import Form
from coldrank.engines.base import Device, EngineName
from coldrank.errors import SpecError
from coldrank.request import MAX_CANDIDATES

_SIZES = (100, 1000, 10_000)


def bench(
    bundles: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="What `coldrank export` wrote")],
    candidates: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MAX_CANDIDATES, help="Per request; repeat it for several (default: 100, 1000, 10000)"),
    ] = None,
    p99_ms: Annotated[float, typer.Option(help="The latency limit, which 1% of requests may miss")] = 20,
    qps: Annotated[float | None, typer.Option(help="Offer this one load, and search for none")] = None,
    seconds: Annotated[float, typer.Option(help="How long each load is offered")] = 2,
    form: Annotated[Form, typer.Option(help="How items are sent")] = "ids",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every probe")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw latency against load, as .png, .svg or .pdf")] = None,
    workers: Annotated[int | None, typer.Option(help="As for `serve`")] = None,
    threads: Annotated[int | None, typer.Option(help="As for `serve`")] = None,
    device: Annotated[Device | None, typer.Option(help="As for `serve`")] = None,
    engine: Annotated[EngineName | None, typer.Option(help="As for `serve`")] = None,
    native_path: Annotated[str | None, typer.Option(help="As for `serve`")] = None,
) -> None:
    """Start a server for each bundle, and find its QPS and RT."""
    from coldrank.bench import show
    from coldrank.bench.compare import Searched, compare
    from coldrank.bench.measure import Plan

    plan = Plan.of(p99_ms, qps, seconds, names={"limit_ms": "--p99-ms", "at_qps": "--qps", "seconds": "--seconds"})
    if plot and qps:
        raise SpecError("--plot draws many loads and --qps offers one; leave one of them out")
    if plot:
        show.check_plot(plot)
    flags = {"workers": workers, "threads": threads, "device": device, "engine": engine, "native-path": native_path}
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the server is stopped too
    results = compare(
        bundles,
        list(dict.fromkeys(candidates or _SIZES)),
        plan,
        form=form,
        serve_options=[f"--{name}={value}" for name, value in flags.items() if value is not None],
        curve=plot is not None,
        progress=lambda text: typer.echo(text, err=True),
    )
    if as_json:
        typer.echo(json.dumps([each.model_dump() for each in results], indent=1))
    else:
        Console().print(show.table(results))
        typer.echo("\n".join(["", *show.notes(results)]))
    if plot:
        show.plot([each for each in results if isinstance(each, Searched)], plot)
