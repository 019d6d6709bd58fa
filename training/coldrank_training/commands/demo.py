"""`coldrank demo`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldrank.errors import ColdrankError
from coldrank_training import stages
from coldrank_training.commands.select import print_selection
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.report.rows import print_table
from coldrank_training.selection.record import Budget

if TYPE_CHECKING:
    from coldrank_training.data.simulate import Simulation
    from coldrank_training.selection.selector import Outcome

# Not enforced, so that the demo also works on a slow or busy machine.
BUDGET = Budget(candidates=1000, p99_ms=20, qps=100, enforced=False)
_BRISK = {"batch_size": 1024, "epochs": 16}  # for both models alike
_LOAD_SECONDS = 3
_LOAD_USERS = 4


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to work in.")] = Path("coldrank-demo"),
    load_test: Annotated[bool, typer.Option(help="End with locust, which needs the [load] extra.")] = True,
) -> None:
    """Simulate a click log, select COLD, train the two-tower, serve both, and load-test them."""
    if load_test and find_spec("locust") is None:
        raise ColdrankError("the demo's load test needs locust; install the [load] extra, or pass --no-load-test")
    from coldrank_training.data.simulate import Simulation

    run_demo(Simulation(rows=40_000, users=400, items=1200), output, load_test=load_test)


def run_demo(simulation: "Simulation", folder: Path, *, load_test: bool) -> None:
    from coldrank.bench.locust import run_locust
    from coldrank.bench.requests import draw_requests
    from coldrank.bench.server import serving

    outcome, lines = _train(simulation, folder), []
    print_selection(outcome.selection)
    for name, run in (("cold", outcome.run), ("two-tower", outcome.two_tower)):
        bundle = run.export(folder / name)
        lines.append([name, f"{bundle.card.quality['test'].gauc:.4f}"])
        with serving(folder / name) as server:
            [body] = draw_requests(bundle, 5, 1, top_k=3)
            status, reply = server.call("/score", body)
            if status != 200:
                raise ColdrankError(f"the {name} server answered {status}: {reply.decode(errors='replace')}")
            typer.echo(f"\nServing {folder / name}\nPOST /score {body.decode()}\n-> {reply.decode()}")
            if load_test:
                load = run_locust(
                    server.url, folder / name, candidates=BUDGET.candidates, users=_LOAD_USERS, seconds=_LOAD_SECONDS
                )
                if load.failures:
                    raise ColdrankError(f"{load.failures} of locust's requests to the {name} server failed")
                lines[-1] += [f"{load.qps:,.0f}", f"{load.p50_ms:.2f}", f"{load.p99_ms:.2f}"]

    loaded = f", and locust with {_LOAD_USERS} users and {BUDGET.candidates:,} candidates a request" * load_test
    typer.echo(f"\nThe models on the simulated log's test rows, before COLD was refitted on them{loaded}:")
    print_table(["", "GAUC", "QPS", "RT p50 ms", "RT p99 ms"][: len(lines[0])], lines)
    typer.echo(f"\nThe report: {folder / 'cold-run' / 'report.html'}")
    typer.echo(f"Next: coldrank serve {shlex.quote(str(folder / 'cold'))}")


def _train(simulation: "Simulation", folder: Path) -> "Outcome":
    """Everything that it writes is a sealed folder, which replaces only an earlier one of its kind."""
    from coldrank.bundle.bundle import BUNDLE
    from coldrank.bundle.folder import Format, check_replaceable, writing
    from coldrank.spec import load_spec
    from coldrank_training.data.dataset import load_dataset
    from coldrank_training.data.simulate import PLANTED_CROSSES
    from coldrank_training.report.page import REPORT, render
    from coldrank_training.run import RUN
    from coldrank_training.select import select
    from coldrank_training.selection.search import QUICK

    for name in ("cold", "two-tower"):
        check_replaceable(folder / name, BUNDLE)
        check_replaceable(folder / f"{name}-run", RUN)
    data = folder / "simulated"
    with writing(data, Format("simulated log", 1, "coldrank demo")) as draft:
        spec = load_spec(simulation.write(draft.path)).with_settings("train", **_BRISK)
    typer.echo(
        f"Simulated {simulation.rows:,} views in {data}. The crosses {' and '.join(PLANTED_CROSSES)} are planted, "
        "and the noise_ columns have no effect."
    )
    # Paths from `folder`, so that the reports name the log as simulated.
    paths = {key: f"{data.name}/{getattr(spec.data, key)}" for key in ("train", "users", "items")}
    spec = spec.model_copy(update={"data": spec.data.model_copy(update=paths)})
    with ProgressBar(stages.of_selection(spec)) as bar:
        outcome = select(spec, load_dataset(spec, folder), BUDGET, folder / "cold-run", "auto", QUICK, bar)
    outcome.two_tower.save(folder / "two-tower-run", {REPORT: render(outcome.two_tower)})
    return outcome
