"""Results as a table, and as a plot of latency against load."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.table import Column, Table
from rich.text import Text

from coldrank.bench.compare import Offered, Searched
from coldrank.errors import ColdrankError, SpecError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def table(results: Sequence[Searched | Offered]) -> Table:
    first = results[0]
    load = "Usable QPS" if isinstance(first, Searched) else "Missed"
    names = ("Candidates", load, "p50 ms", "p99 ms", "CPU ms", "Memory MiB")
    columns = (Column(name, justify="right", no_wrap=True) for name in names)
    shown = Table(Column("Bundle", overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for each in results:
        figure = f"{each.usable_qps:,.0f}" if isinstance(each, Searched) else f"{each.miss_share:.1%}"
        times = (f"{ms:,.2f}" for ms in (each.p50_ms, each.p99_ms, each.cpu_ms_per_request))
        shown.add_row(Text(each.bundle), f"{each.candidates:,}", figure, *times, f"{each.memory_mb:,.0f}")
    return shown


def notes(results: Sequence[Searched | Offered]) -> list[str]:
    """What the table's figures mean, and which of them to doubt."""
    first = results[0]
    lines = [
        f"Usable QPS: the highest load at which at most 1% of requests miss {first.limit_ms:g} ms.\n"
        "p50 and p99 are at that load. CPU is the server's, per request, flat out."
        if isinstance(first, Searched)
        else f"Missed: at {first.qps:g} QPS, the requests that failed or took over {first.limit_ms:g} ms.\n"
        "CPU is the server's, per request."
    ]
    engines = {each.bundle: f"{each.engine} engine, {each.native_path or each.device}" for each in results}
    lines += [f"{bundle}: {engine}." for bundle, engine in engines.items()]
    for each in results:
        which = f"{each.bundle} at {each.candidates:,} candidates"
        if each.generator_bound:
            lines.append(f"{which}: the load generator was the bottleneck, so the server may do better.")
        if isinstance(each, Searched) and not each.usable_qps:
            lines.append(f"{which}: no load met the limit, so p50 and p99 are of one request at a time.")
        if isinstance(each, Offered) and each.failures:
            lines.append(f"{which}: {each.failures:,} of {each.requests:,} requests were refused or failed.")
    return lines


def check_plot(path: Path) -> None:
    """Fail before anything is measured."""
    if find_spec("matplotlib") is None:
        raise ColdrankError("--plot needs matplotlib; install coldrank with its [load] extra")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise SpecError(f"--plot: expected a name that ends in {', '.join(_PLOT_SUFFIXES)}, got {path.name!r}")
    if not path.parent.is_dir() or path.is_dir():
        raise SpecError(f"--plot: {path} is not a file in a folder that exists")


def plot(results: Sequence[Searched], path: Path) -> None:
    from matplotlib.figure import Figure

    sizes = list(dict.fromkeys(each.candidates for each in results))
    figure = Figure(figsize=(1 + 4 * len(sizes), 4), layout="constrained")
    for size, axes in zip(sizes, figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0], strict=True):
        for each in (each for each in results if each.candidates == size):
            # Of two probes of one load, the better counts.
            best = {point.qps: point for point in sorted(each.points, key=lambda point: (point.qps, -point.miss_share))}
            name = each.bundle.replace("$", r"\$")
            [line] = axes.plot(list(best), [point.p99_ms for point in best.values()], "o-", label=f"p99, {name}")
            medians = [point.p50_ms for point in best.values()]
            axes.plot(list(best), medians, ".:", color=line.get_color(), label=f"p50, {name}")
        axes.axhline(results[0].limit_ms, color="grey", linestyle="--", linewidth=1, label="limit")
        axes.set(title=f"{size:,} candidates", xlabel="Offered load (QPS)", yscale="log", xlim=(0, None))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("Latency (ms)")
    figure.axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=120)
