"""The steps of a selection, from a recipe and a budget to a refitted run."""

from dataclasses import dataclass, replace

from pydantic import RootModel

from coldrank.errors import ColdrankError
from coldrank.features.values import Array
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.fit import Fit
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.models.cold import Cold
from coldrank_training.refit import refit
from coldrank_training.run import Run
from coldrank_training.selection import table
from coldrank_training.selection.bootstrap import resampled
from coldrank_training.selection.gates import mean_gates
from coldrank_training.selection.record import MARGIN, SELECTED, Budget, Selection, Shape, ShapeTrial, Timing
from coldrank_training.selection.search import Effort, Search, crosses, everything, smallest, without_crosses
from coldrank_training.selection.timing import ModelTimer

_Gates = RootModel[dict[str, float]]


class BudgetError(ColdrankError):
    """No model is fast enough."""

    def __init__(self, budget: Budget, shape: Shape, timing: Timing) -> None:
        super().__init__(
            f"no model meets {budget}. The nearest miss has {shape}, and measured {timing}; with the margin it needs "
            f"p99 {budget.p99_ms / MARGIN:g} ms and {budget.qps * MARGIN:,g} QPS flat out. "
            "Raise --p99-ms, lower --qps or --candidates, or use a quieter or faster machine"
        )


@dataclass(frozen=True)
class Outcome:
    selection: Selection
    run: Run  # refitted on the held-out rows
    measured: Run  # before that
    two_tower: Run  # from the same recipe and teacher as `measured`


class Selector:
    def __init__(self, recipe: Recipe, timer: ModelTimer, effort: Effort) -> None:
        self._recipe, self._timer, self._effort = recipe, timer, effort
        self._spec, self._budget, self._say = recipe.spec, timer.budget, recipe.trainer.console.print
        self._for_the_table: dict[Shape, tuple[EncodedDataset, Fit]] = {}

    def select(self) -> Outcome:
        recipe, spec = self._recipe, self._spec
        if self._budget.enforced:
            self._check_the_smallest()
        full = recipe.encode("cold")
        self._say(f"Finding the L2 strength on all {len(full.encoder.features)} features")
        fits = recipe.search(full, "cold")
        setting, best = next(iter(fits.items()))
        self._for_the_table[everything(spec)] = full, best
        teacher = None if not spec.is_taught else recipe.teacher(full, setting, list(fits.values()))

        gates = self._gates(full, setting)
        search = Search(spec, gates, lambda shapes: self._assess(shapes, setting), self._budget.enforced, self._effort)
        while shape := search.choose():
            data = self._encode(shape)
            # Before the default recipe, which a miss would waste.
            timing = self._timer.time("cold", Cold(data.encoder), data.snapshot, final=True)
            self._say(f"The choice ({shape}), timed for longer: {timing}")
            if self._allows(timing):
                self._say("Training it with the default recipe")
                measured = recipe.train("cold", data, teacher)
                run = refit(recipe, measured)
                timing = self._timer.confirm("cold", run.model, run.snapshot, timing)
            search.tried[shape] = search.tried[shape].model_copy(update={"timing": timing})
            if self._allows(timing):
                break
        else:
            nearest = min(search.tried.values(), key=lambda each: each.timing.excess(self._budget))
            raise BudgetError(self._budget, nearest.shape, nearest.timing)

        self._say("Training the two-tower with the same recipe, and the table's other models")
        tower = recipe.train("two-tower", teacher=teacher)
        names = {without_crosses(spec): "COLD without crosses", everything(spec): "COLD with everything"}
        colds = {name: self._for_the_table[each] for each, name in names.items() if each.features}
        table_teacher = teacher if self._effort.distils_table else None
        rows = table.other_rows(recipe, self._timer, table_teacher, setting, colds, full)
        rows.insert(len(colds) - 1, table.run_row(SELECTED, measured, timing))
        rows.insert(0, table.run_row("Two-tower", tower, self._timer.time("two-tower", tower.model, tower.snapshot)))
        ties = search.ties(search.allowed())
        selection = Selection(
            selected=shape.features,
            hidden=shape.hidden,
            timing=timing,
            budget=self._budget,
            hardware=self._timer.hardware,
            gates=gates,
            candidates=[each.model_copy(update={"tied": each.shape in ties}) for each in search.tried.values()],
            table=[*rows, table.teacher_row(recipe, teacher, run.summary.recall is not None)] if teacher else rows,
        )
        return Outcome(selection, run, measured, tower)

    def _allows(self, timing: Timing) -> bool:
        return timing.fits or not self._budget.enforced

    def _encode(self, shape: Shape) -> EncodedDataset:
        return self._recipe.encode("cold", shape.features, self._spec.with_settings("model", hidden=shape.hidden))

    def _check_the_smallest(self) -> None:
        """Before any training, since weights hardly change the cost."""
        shape = smallest(self._spec, list(self._spec.all_features()))
        self._say(f"Timing the smallest model ({shape}) against {self._budget}")
        data = self._encode(shape)
        timing = self._timer.time("cold", Cold(data.encoder), data.snapshot)
        if not timing.fits:
            raise BudgetError(self._budget, shape, timing)

    def _gates(self, full: EncodedDataset, setting: Setting) -> dict[str, float]:
        progress, run = self._timer.progress, self._recipe.trainer.run
        gates = progress.remember(progress.step("gates"), _Gates, lambda: _Gates(mean_gates(full, setting.l2, run)))
        self._say("Mean gates: " + ", ".join(f"{name} {gate:.2f}" for name, gate in gates.root.items()))
        return gates.root

    def _assess(self, shapes: list[Shape], setting: Setting) -> list[tuple[ShapeTrial, Array]]:
        encoded = {shape: self._encode(shape) for shape in shapes if shape not in self._for_the_table}
        jobs = [replace(self._recipe.job(each, "cold", setting), name=str(shape)) for shape, each in encoded.items()]
        fitted = self._for_the_table | dict(
            zip(encoded, zip(encoded.values(), self._recipe.run(jobs), strict=True), strict=True)
        )
        if (plain := without_crosses(self._spec)) in fitted:
            self._for_the_table[plain] = fitted[plain]
        assessed = []
        for shape in shapes:
            data, fit = fitted[shape]
            timing = self._timer.time("cold", fit.model, data.snapshot)
            self._say(f"{shape}: {timing}{'' if timing.fits else '; over budget'}")
            count = len(crosses(self._spec, shape.features))
            candidate = ShapeTrial(shape=shape, crosses=count, valid=fit.valid, timing=timing)
            assessed.append((candidate, resampled(data.evaluator, fit.logits, "gauc")))
        return assessed
