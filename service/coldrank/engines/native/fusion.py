"""Folding sums and ReLUs into the matrix product before them, so that a layer's result is written once."""

from collections import Counter
from collections.abc import Callable, Sequence

from coldrank.bundle.plan import Arithmetic, Columns, Dense, Plan, Step


def _reads(step: Step) -> Sequence[int]:
    if isinstance(step, Columns):
        return [move[0] for move in step.moves]
    if isinstance(step, Dense):
        return step.source, *step.addends
    return step.operands if isinstance(step, Arithmetic) else ()


def _renumbered(step: Step, new: Callable[[int], int]) -> Step:
    if isinstance(step, Columns):
        return step.model_copy(update={"moves": tuple((new(source), *rest) for source, *rest in step.moves)})
    if isinstance(step, Dense):
        return step.model_copy(update={"source": new(step.source), "addends": tuple(map(new, step.addends))})
    return (
        step.model_copy(update={"operands": tuple(map(new, step.operands))}) if isinstance(step, Arithmetic) else step
    )


def _absorbed(step: Step, steps: Sequence[Step], readers: Counter[int]) -> Step:
    """The product that does this step's work too, if the step is its only reader. Otherwise the step itself."""
    if not isinstance(step, Arithmetic) or step.operation not in ("add", "relu"):
        return step
    for at in step.operands:
        dense, others = steps[at], tuple(other for other in step.operands if other != at)
        same_width = all(steps[other].width == step.width for other in step.operands)
        if isinstance(dense, Dense) and not dense.relu and readers[at] == 1 and same_width:
            return dense.model_copy(update={"addends": dense.addends + others, "relu": step.operation == "relu"})
    return step


def fused(steps: Sequence[Step], outputs: dict[str, int]) -> Plan:
    """The plan of these steps, without those that no output needs."""
    readers = Counter([*outputs.values(), *(read for step in steps for read in _reads(step))])
    merged: list[Step] = []
    for step in steps:
        merged.append(_absorbed(step, merged, readers))
    needed = set(outputs.values())
    for at in reversed(range(len(merged))):
        needed.update(_reads(merged[at]) if at in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = tuple(_renumbered(merged[old], numbers.__getitem__) for old in numbers)
    return Plan(steps=kept, outputs={name: numbers[at] for name, at in outputs.items()})
