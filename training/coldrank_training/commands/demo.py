"""`coldrank demo`."""

import shlex
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldrank.errors import ColdrankError
from coldrank_training import stages
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.report.rows import print_table
from coldrank_training.selection.record import Budget

if TYPE_CHECKING:
    from coldrank_training.data.simulate import Simulation
    from coldrank_training.selection.selector import Outcome

# Not enforced, so that the demo also works on a slow or busy machine.
BUDGET = Budget(candidates=1000, p99_ms=20, qps=100, enforced=False)
_BRISK = {"batch_size": 512, "epochs": 10, "l2": 100}  # for both models alike
_PROBE_SECONDS, _LOAD_SECONDS, _LOAD_USERS = 0.15, 2, 4
_STAGE_SECONDS = 6  # about the longest that a stage takes here beside its fits, for the progress bar
_REQUEST = '{"user": {"user_id": 7}, "context": {"tab": 1}, "items": "all", "top_k": 3}'


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to work in.")] = Path("coldrank-demo"),
    load_test: Annotated[bool, typer.Option(help="End with locust, which needs the [load] extra.")] = True,
) -> None:
    """Compare COLD with a two-tower on a simulated log.

    It trains both models, serves them, load-tests them, and prints their accuracy and speed.
    """
    if load_test and find_spec("locust") is None:
        raise ColdrankError("the demo's load test needs locust; install the [load] extra, or pass --no-load-test")
    from coldrank_training.data.simulate import Simulation

    run_demo(Simulation(rows=30_000, users=300, items=1200, trends_and_repeats=True), output, load_test=load_test)


def run_demo(simulation: "Simulation", folder: Path, *, load_test: bool) -> None:
    outcome, lines, replies = _train(simulation, folder), [], {}
    _print_gates(outcome.selection.gates)
    for name, run in (("cold", outcome.run), ("two-tower", outcome.two_tower)):
        typer.echo(f"Exporting and serving {folder / name}")
        quality = run.export(folder / name).card.quality["test"]
        replies[name], speeds = _serve(folder / name, load_test=load_test)
        lines.append([name, f"{quality.gauc:.4f}", f"{quality.auc:.4f}", *speeds])

    typer.echo("\nAccuracy is on the simulated log's test rows, before COLD was refitted on them.")
    if load_test:
        typer.echo(
            f"QPS and RT are from locust, with {_LOAD_USERS} users and {BUDGET.candidates:,} candidates a request."
        )
    print_table(["", "GAUC", "AUC", "QPS", "RT p50 ms", "RT p99 ms"][: len(lines[0])], lines)
    typer.echo(outcome.selection.lead_over_two_tower)
    typer.echo(f"The report is {folder / 'cold-run' / 'report.html'}")
    command = Path(sysconfig.get_path("scripts"), "coldrank")  # after `make demo`, it is not on the shell's PATH
    typer.echo(f"\nStart a server:\n\n  {shlex.join([str(command), 'serve', str(folder / 'cold')])}")
    typer.echo("\nThen, in another terminal, ask it for the three best items for user 7:\n")
    typer.echo(f"  curl -s http://127.0.0.1:8000/score -d {shlex.quote(_REQUEST)}\n  # {replies['cold']}")


def _print_gates(gates: dict[str, float]) -> None:
    from coldrank_training.selection.search import OPEN

    typer.echo(f"\nCOLD's SE block has a use for: {', '.join(name for name in gates if gates[name] > OPEN)}")
    typer.echo(f"It has little or none for: {', '.join(name for name in gates if gates[name] <= OPEN)}\n")


def _serve(bundle: Path, *, load_test: bool) -> tuple[str, list[str]]:
    """The answer to the example request, and locust's figures."""
    from coldrank.bench.locust import run_locust
    from coldrank.bench.server import serving

    # With so long a deadline, a pause of the machine shows in the RT, and no request is refused for it.
    with serving(bundle, ["--drain-s", "0", "--timeout-ms", "60000"]) as server:
        status, reply = server.call("/score", _REQUEST.encode())
        if status != 200:
            raise ColdrankError(f"the server of {bundle} answered {status}: {reply.decode(errors='replace')}")
        if not load_test:
            return reply.decode(), []
        load = run_locust(server.url, bundle, candidates=BUDGET.candidates, users=_LOAD_USERS, seconds=_LOAD_SECONDS)
    if load.failures:
        raise ColdrankError(f"{load.failures} of locust's requests to the server of {bundle} failed")
    return reply.decode(), [f"{load.qps:,.0f}", f"{load.p50_ms:.2f}", f"{load.p99_ms:.2f}"]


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
    from coldrank_training.selection.search import Effort

    for name in ("cold", "two-tower"):
        check_replaceable(folder / name, BUNDLE)
        check_replaceable(folder / f"{name}-run", RUN)
    data = folder / "simulated"
    with writing(data, Format("simulated log", 1, "coldrank demo")) as draft:
        spec = load_spec(simulation.write(draft.path)).with_settings("train", **_BRISK)
    typer.echo(
        f"Simulated {simulation.rows:,} views in {data}. Clicks follow trends, repeats, and the crosses "
        f"{' and '.join(PLANTED_CROSSES)}. The noise_ columns have no effect."
    )
    # Paths from `folder`, so that the reports name the log as simulated.
    paths = {key: f"{data.name}/{getattr(spec.data, key)}" for key in ("train", "users", "items")}
    spec = spec.model_copy(update={"data": spec.data.model_copy(update=paths)})
    plan = [replace(stage, seconds=min(stage.seconds, _STAGE_SECONDS)) for stage in stages.of_selection(spec)]
    with ProgressBar(plan) as bar:
        effort = Effort(_PROBE_SECONDS, thorough=False)
        outcome = select(spec, load_dataset(spec, folder), BUDGET, folder / "cold-run", "auto", effort, bar)
    outcome.two_tower.save(folder / "two-tower-run", {REPORT: render(outcome.two_tower)})
    return outcome
