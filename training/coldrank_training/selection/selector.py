"""The steps of a selection, from a recipe and a budget to a refitted run."""

from dataclasses import dataclass

from pydantic import RootModel

from coldrank.bundle.card import Quality
from coldrank.errors import ColdrankError
from coldrank_training import stages
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.recipe import Recipe, Setting
from coldrank_training.models.cold import Cold
from coldrank_training.refit import refit
from coldrank_training.run import Run
from coldrank_training.selection import table
from coldrank_training.selection.bootstrap import lead_of
from coldrank_training.selection.gates import mean_gates
from coldrank_training.selection.record import MARGIN, SELECTED, Budget, Cost, Lead, Selection, Shape, Timing
from coldrank_training.selection.search import Effort, Search, everything, smallest
from coldrank_training.selection.timing import ModelTimer

_Gates = RootModel[dict[str, float]]
_DECISIVE = 0.01  # a lead over the two-tower that another L2 strength is unlikely to undo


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
    two_tower: Run  # with the same teacher as `measured`


@dataclass(frozen=True)
class _Finalist:
    measured: Run
    run: Run  # refitted
    cost: Cost


class Selector:
    def __init__(self, recipe: Recipe, timer: ModelTimer, effort: Effort) -> None:
        self._recipe, self._timer, self._effort, self._bar = recipe, timer, effort, recipe.trainer.bar
        self._spec, self._budget, self._say = recipe.spec, timer.budget, recipe.trainer.console.print

    def select(self) -> Outcome:
        """The model that `train` makes is the answer if it meets the budget."""
        recipe, spec, shape = self._recipe, self._spec, everything(self._spec)
        if self._budget.enforced:
            self._check_the_smallest()
        full = recipe.encode("cold")
        chosen = whole = self._confirmed(shape, recipe.train("cold", full))
        setting = recipe.last_setting or Setting(whole.measured.summary.l2)
        gates = self._gates(full, setting)
        path = whole.cost.timing.native_path if whole.cost.timing else None
        search = Search(
            spec, gates, lambda each: self._cost(each, path), lambda each: self._fit(each, setting), self._effort
        )
        summary = whole.measured.summary
        search.note(shape, whole.cost, (summary.undistilled or summary.quality)["valid"])
        while self._budget.enforced and not chosen.cost.fits:
            self._bar.estimate.insert(stages.SHRINKING)
            if (smaller := search.choose()) is None:
                misses = [(each.shape, each.timing) for each in search.tried.values() if each.timing]
                raise BudgetError(self._budget, *min(misses, key=lambda miss: miss[1].excess(self._budget)))
            shape, chosen = smaller, self._confirmed(smaller, self._trained(smaller, setting))
            search.note(shape, chosen.cost)

        self._bar.begin(stages.OTHERS)
        others = table.other_models(recipe, full, shape, setting, thorough=self._effort.thorough)
        tower, lead = self._two_tower(others["two-tower"], setting, chosen.measured)
        plain = recipe.train("cold", others["cold"], setting=setting) if "cold" in others else None
        self._bar.begin(stages.TABLE)
        rows = [table.run_row("Two-tower", tower, self._timer.time("two-tower", tower.model, tower.snapshot))]
        if plain:
            timing = self._timer.time("cold", plain.model, plain.snapshot)
            rows.append(table.run_row("COLD without crosses", plain, timing))
        rows.append(table.run_row(SELECTED, chosen.measured, chosen.cost.timing))
        if chosen is not whole:
            rows.append(table.run_row("COLD with everything", whole.measured, whole.cost.timing))
        rows += table.din_rows(recipe, self._timer, full, setting if "din" in others else None)
        rows += table.teacher_rows(recipe.last_teacher, summary)
        selection = Selection(
            selected=shape.features,
            hidden=shape.hidden,
            timing=chosen.cost.timing,
            budget=self._budget,
            hardware=self._timer.hardware,
            gates=gates,
            candidates=list(search.tried.values()),
            table=rows,
            lead_over_two_tower=lead,
        )
        return Outcome(selection, chosen.run, chosen.measured, tower)

    def _encode(self, shape: Shape) -> EncodedDataset:
        return self._recipe.encode("cold", shape.features, self._spec.with_settings("model", hidden=shape.hidden))

    def _check_the_smallest(self) -> None:
        """Before any training, so that a budget which nothing meets wastes none."""
        self._bar.begin(stages.CHECKING)
        shape = smallest(self._spec, list(self._spec.all_features()))
        self._say(f"Timing the smallest model against {self._budget}")
        if (timing := self._cost(shape, None).timing) and not timing.fits:
            raise BudgetError(self._budget, shape, timing)

    def _cost(self, shape: Shape, native_path: str | None) -> Cost:
        data = self._encode(shape)
        cost = self._timer.cost(Cold(data.encoder), data.snapshot, native_path)
        self._say(f"{shape}: {cost}")
        return cost

    def _fit(self, shape: Shape, setting: Setting) -> Quality:
        self._say(f"Fitting {shape}")
        return self._recipe.run([self._recipe.job(self._encode(shape), "cold", setting)])[0].valid

    def _trained(self, shape: Shape, setting: Setting) -> Run:
        """With the whole model's teacher. The fit that `_fit` has made comes from the progress folder."""
        self._say(f"Training {shape}")
        return self._recipe.train("cold", self._encode(shape), setting=setting)

    def _confirmed(self, shape: Shape, measured: Run) -> _Finalist:
        self._bar.begin(stages.REFITTING)
        run = refit(self._recipe, measured)
        self._bar.begin(stages.CONFIRMING)
        cost = self._timer.confirm(run.model, run.snapshot)
        self._say(f"{shape}, with its final weights: {cost}")
        return _Finalist(measured, run, cost)

    def _two_tower(self, data: EncodedDataset, setting: Setting, cold: Run) -> tuple[Run, Lead]:
        """It takes COLD's setting, and gets a search of its own wherever that might change the verdict."""
        lead = lead_of(cold, tower := self._recipe.train("two-tower", data, setting=setting))
        if lead.interval[0] > 0 and lead.difference < _DECISIVE:
            lead = lead_of(cold, tower := self._recipe.train("two-tower", data))
        return tower, lead

    def _gates(self, full: EncodedDataset, setting: Setting) -> dict[str, float]:
        self._bar.begin(stages.GATES)
        progress, run = self._timer.progress, self._recipe.trainer.run
        gates = progress.remember(progress.step("gates"), _Gates, lambda: _Gates(mean_gates(full, setting.l2, run)))
        self._say("Mean gates: " + ", ".join(f"{name} {gate:.2f}" for name, gate in gates.root.items()))
        return gates.root
