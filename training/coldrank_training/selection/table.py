"""The paper's table: the selected model beside the two-tower, two other COLDs and the ranker."""

from coldrank_training.fitting.distill import Teacher, recall
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.models.din import Din, behaviours
from coldrank_training.models.network import Network
from coldrank_training.run import Run, Summary
from coldrank_training.selection.record import Row, Shape, Timing
from coldrank_training.selection.search import everything, without_crosses
from coldrank_training.selection.timing import ModelTimer


def other_models(
    recipe: Recipe, full: EncodedDataset, selected: Shape, setting: Setting, *, thorough: bool
) -> dict[str, EncodedDataset]:
    """The data of each model that the table still needs, by its kind. Here "cold" is COLD without crosses.

    They are fitted now, side by side. Whoever asks for the same fit again gets it from the progress folder.
    """
    others, plain = {"two-tower": recipe.encode("two-tower")}, without_crosses(recipe.spec)
    if thorough and plain.features and plain not in (selected, everything(recipe.spec)):
        others["cold"] = others["two-tower"]
    if thorough and behaviours(full.encoder) and not _teachers_din(recipe):
        others = {"din": full} | others  # the slowest starts first
    recipe.run([recipe.job(data, kind, setting) for kind, data in others.items()])
    return others


def _teachers_din(recipe: Recipe) -> Network | None:
    members = recipe.last_teacher.members if recipe.last_teacher else []
    return next((member for member in members if isinstance(member, Din)), None)


def run_row(name: str, run: Run, timing: Timing | None) -> Row:
    """For a model that had the default recipe."""
    summary = run.summary
    shape = Shape(features=tuple(run.snapshot.encoder.features), hidden=run.snapshot.spec.model.hidden)
    return Row(
        name=name,
        about=f"{shape}; {summary.chosen}",
        distilled=summary.teacher is not None and summary.quality != summary.undistilled,
        quality=summary.quality,
        recall=summary.recall,
        timing=timing,
    )


def teacher_rows(teacher: Teacher | None, summary: Summary) -> list[Row]:
    """`summary` is that of one of its students."""
    if teacher is None:
        return []
    about, known = f"{teacher.name} on all features; never served, so not timed", summary.recall and 1.0
    return [
        Row(name="Teacher", about=about, distilled=False, quality=summary.teacher_quality, recall=known, timing=None)
    ]


def din_rows(recipe: Recipe, timer: ModelTimer, full: EncodedDataset, setting: Setting | None) -> list[Row]:
    """DIN as fitted with `setting`, or without one the teacher's, if it has any."""
    teacher = recipe.last_teacher
    din = recipe.run([recipe.job(full, "din", setting)])[0].model if setting else _teachers_din(recipe)
    if din is None:
        return []
    row = Row(
        name="DIN, the ranker",
        about=f"{everything(full.spec)}; one fit{', part of the teacher' * (setting is None)}",
        distilled=False,
        quality=recipe.quality(full, [din]),
        recall=teacher and recall(full, din, teacher),
        timing=timer.time("din", din, full.snapshot),
    )
    return [row]
