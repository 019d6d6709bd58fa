"""The paper's table: the selected model beside the two-tower, two other COLDs and the ranker."""

from collections.abc import Mapping

from coldrank_training.fitting.distill import Teacher, recall
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.fit import Fit
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.models.din import Din, behaviours
from coldrank_training.models.network import Network
from coldrank_training.run import Run
from coldrank_training.selection.record import Row, Shape, Timing
from coldrank_training.selection.timing import ModelTimer


def _size(features: Mapping[str, object], hidden: tuple[int, ...]) -> Shape:
    return Shape(features=tuple(features), hidden=hidden)


def run_row(name: str, run: Run, timing: Timing) -> Row:
    """For a model that had the default recipe."""
    summary = run.summary
    return Row(
        name=name,
        about=f"{_size(run.snapshot.encoder.features, run.snapshot.spec.model.hidden)}; the default recipe",
        distilled=summary.teacher is not None and summary.quality != summary.undistilled,
        quality=summary.quality,
        recall=summary.recall,
        timing=timing,
    )


def teacher_row(recipe: Recipe, teacher: Teacher, has_recall: bool) -> Row:
    return Row(
        name="Teacher",
        about=f"{teacher.name} on all features; never served, so not timed",
        distilled=False,
        quality=recipe.quality(teacher.data, teacher.members),
        recall=1.0 if has_recall else None,
        timing=None,
    )


def other_rows(
    recipe: Recipe,
    timer: ModelTimer,
    teacher: Teacher | None,
    setting: Setting,
    colds: Mapping[str, tuple[EncodedDataset, Fit]],
    full: EncodedDataset,
) -> list[Row]:
    """A row for each of `colds`, which get the selected model's teacher, then DIN's if `whole` has a history."""

    def row(name: str, kind: str, data: EncodedDataset, model: Network, about: str, distilled: bool = False) -> Row:
        return Row(
            name=name,
            about=f"{_size(data.encoder.features, data.spec.model.hidden)}; {about}",
            distilled=distilled,
            quality=recipe.quality(data, [model]),
            recall=teacher and recall(data, model, teacher),
            timing=timer.time(kind, model, data.snapshot),
        )

    fits = [fit for _, fit in colds.values()]
    if teacher:
        fits = recipe.run(
            [recipe.distillation_job(each, fit.model, teacher, setting.l2, name) for name, (each, fit) in colds.items()]
        )
    rows = [
        row(name, "cold", data, fit.model, "the L2 found on all features", teacher is not None)
        for (name, (data, _)), fit in zip(colds.items(), fits, strict=True)
    ]
    if behaviours(full.encoder):
        members = [member for member in (teacher.members if teacher else []) if isinstance(member, Din)]
        din = members[0] if members else recipe.run([recipe.job(full, "din", setting)])[0].model
        rows.append(row("DIN, the ranker", "din", full, din, "one fit" + ", part of the teacher" * bool(members)))
    return rows
