"""`coldrank compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer
import yaml

from coldrank.errors import SpecError, shown
from coldrank.spec import Spec
from coldrank_training.commands.common import DataFolder, DeviceOption, Seed, SpecFile, refuse_ranks, seeded_spec
from coldrank_training.progress_bar import ProgressBar, Stage
from coldrank_training.ranking_metrics import NAMES
from coldrank_training.report.rows import print_table

if TYPE_CHECKING:
    from coldrank_training.compare import Comparison, Estimate


def compare(
    spec_file: SpecFile,
    models: Annotated[str, typer.Option(metavar="A,B,...", help="The first is the baseline.")] = "two-tower,cold",
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Fits of each model.")] = 3,
    distil: Annotated[bool, typer.Option("--distil", help="Give each fit the whole default recipe.")] = False,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the spec, as in model.hidden=[32,32]. Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    data: DataFolder = None,
    device: DeviceOption = "auto",
    seed: Seed = None,
) -> None:
    """Train several kinds of model, and compare their accuracy.

    It prints the metrics that fit the log, with 95% intervals from a paired bootstrap.
    """
    refuse_ranks("compare")
    spec = changed(seeded_spec(spec_file, seed), changes or ())
    from coldrank_training import compare as comparing
    from coldrank_training.data.dataset import load_dataset
    from coldrank_training.fitting.encoded import features_for, pick_device
    from coldrank_training.fitting.recipe import Recipe
    from coldrank_training.fitting.trainer import Trainer

    names, chosen = [name.strip() for name in models.split(",")], pick_device(device)
    for name in names:
        features_for(name, spec)
    dataset = load_dataset(spec, data or spec_file.parent)
    plan = [Stage("Comparing", fits=len(names) * (6.5 * seeds if distil else 2 + seeds))]
    with ProgressBar(plan) as bar, Trainer(bar=bar) as trainer:
        for note in dataset.notes:
            trainer.console.print(note)
        comparison = comparing.compare(Recipe(spec, dataset, chosen, trainer), names, seeds, distil=distil)
    if as_json:
        typer.echo(comparison.model_dump_json())
    else:
        _print(comparison, seeds, by_user=bool(spec.data.user_id))


def changed(spec: Spec, changes: Sequence[str]) -> Spec:
    document = spec.model_dump()
    for change in changes:
        path, equals, text = change.partition("=")
        section, _, key = path.partition(".")
        if not (equals and key and section in ("data", "model", "train")):
            raise SpecError(f"--set: expected data.KEY=VALUE, model.KEY=VALUE or train.KEY=VALUE, got {shown(change)}")
        try:
            document[section][key] = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise SpecError(f"--set {path}: {shown(text)} is not a YAML value") from error
    return Spec.model_validate(document)


def _print(comparison: "Comparison", seeds: int, *, by_user: bool) -> None:
    def text(estimate: "Estimate | None", sign: str = "") -> str:
        if estimate is None:
            return ""
        low, high = estimate.interval
        return f"{estimate.mean:{sign}.4f} [{low:{sign}.4f}, {high:{sign}.4f}]"

    baseline = comparison.models[comparison.baseline]
    within = [metric for metric in ("ndcg_at_10", "recall_at_100", "request_auc") if getattr(baseline, metric)]
    metrics = {NAMES[metric]: metric for metric in [*within, "auc", *["gauc"] * by_user, "logloss"]}
    rows, differences = [], []
    for name, result in comparison.models.items():
        figures = [getattr(result, metric) for metric in metrics.values()]
        rows.append([name, f"{result.l2:.3g}", *map(text, figures)])
        differences.append([f"{name} - {comparison.baseline}", "", *(text(each.difference, "+") for each in figures)])
    print_table(["", "L2", *metrics], rows + differences[1:])
    typer.echo(
        f"Means of {seeds} seed{'s' * (seeds > 1)} on {comparison.rows:,} {comparison.split} rows. "
        f"95% intervals resample the {'users' if by_user else 'rows'}{' or requests' * bool(within)} and the seeds; "
        "differences are paired."
    )
