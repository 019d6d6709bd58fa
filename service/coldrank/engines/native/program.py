"""A plan as the scoring core takes it: numbered tensors, and steps of integers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from coldrank.bundle.plan import Columns, Constant, Dense, Keys, Lookup, Overlap, Plan, Present, Read, Step
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array
from coldrank.native.library import core, ffi

_ENUMS = {kind: ffi.typeof(f"enum cr_{kind}").relements for kind in ("side", "type", "operation")}


class Tensor(NamedTuple):
    side: str  # "constant", "user", "item" or "pair"
    dtype: np.dtype[Any]
    width: int
    data: Array | None = None  # a constant's

    def numbers(self) -> tuple[int, int, int]:
        return _ENUMS["side"][f"CR_{self.side.upper()}"], _ENUMS["type"][f"CR_{self.dtype.name.upper()}"], self.width


class Instruction(NamedTuple):
    operation: int
    width: int
    arguments: Sequence[int]


class Program:
    """A plan with its names resolved. Raises `ValueError` or `LookupError` if the plan does not fit the tensors."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Tensor], constants: Tensors) -> None:
        self._constants = constants
        self.inputs, self.tensors = dict(inputs), list(inputs.values())
        self.instructions = [self._instruction(step) for step in plan.steps]
        self.outputs = list(plan.outputs.values())
        self.output_width = sum(plan.steps[at].width for at in self.outputs)

    def _input(self, name: str) -> int:
        return list(self.inputs).index(name)

    def _keys(self, keys: Keys) -> list[int]:
        return [self._input(keys.tensor), keys.start, keys.count]

    def _constant(self, matrix: Array) -> int:
        _, width = matrix.shape
        self.tensors.append(Tensor("constant", matrix.dtype, width, np.require(matrix, requirements=["C", "A"])))
        return len(self.tensors) - 1

    def _floats(self, values: Array, scales: Sequence[str]) -> int:
        scale = math.prod(self._constants[name].astype(np.float32) for name in scales)
        return self._constant(values.astype(np.float32) * scale)

    def _instruction(self, step: Step) -> Instruction:
        constants, operation, arguments = self._constants, step.operation, list[int]()
        match step:
            case Read():
                arguments = [self._input(step.tensor)]
            case Constant():
                values = constants[step.value] if isinstance(step.value, str) else np.array(step.value)
                operation, arguments = "read", [self._floats(values.reshape(1, -1), step.scales)]
            case Lookup():
                tables = constants[step.slots].reshape(-1, 1), constants[step.table]
                user = -1 if step.user_codes is None else self._input(step.user_codes)
                arguments = [user, self._input(step.item_codes), *map(self._constant, tables)]
            case Overlap():
                arguments = self._keys(step.user) + self._keys(step.item)
            case Present():
                arguments = self._keys(step.user)
            case Columns():
                arguments = [number for move in step.moves for number in move]
            case Dense():
                weights = constants[step.weights].T if step.transposed else constants[step.weights]
                arguments = [step.source, self._floats(weights, step.scales), step.relu, *step.addends]
            case _:
                arguments = list(step.operands)
        return Instruction(_ENUMS["operation"][f"CR_{operation.upper()}"], step.width, arguments)


@dataclass(frozen=True, slots=True)
class Sharing:
    """How a request's candidates are spread over threads."""

    threads: int = 1  # that the process may keep busy
    candidates_per_thread: int = 1  # with fewer, a further thread is not worth waking
    sub_batch: int = 2**31


class Kernel:
    """A program, loaded on one path. Any number of threads may run it. Its methods raise `ValueError`."""

    def __init__(self, program: Program, path: str) -> None:
        self.program, self.path = program, path  # the core goes on reading the program's tables
        tensors = [
            (*each.numbers(), *((ffi.NULL, 0) if each.data is None else (ffi.from_buffer(each.data), each.data.nbytes)))
            for each in program.tensors
        ]
        arguments = [ffi.new("int32_t[]", each.arguments) for each in program.instructions]
        steps = [(*each[:2], len(own), own) for each, own in zip(program.instructions, arguments, strict=True)]
        outputs, model = program.outputs, ffi.new("cr_model **")
        _check(core.cr_load(path.encode(), tensors, len(tensors), steps, len(steps), outputs, len(outputs), model))
        self._model = ffi.gc(model[0], core.cr_free)
        self.large_layers: int = core.cr_large_layers(self._model)

    def run(self, tensors: Mapping[str, Array], rows: Array, sharing: Sharing) -> Array:
        """float32 [N, the outputs' columns] for the candidates at `rows` of the item tensors."""
        buffers = []
        for name, (_, dtype, width, _) in self.program.inputs.items():
            array = np.ascontiguousarray(tensors[name], dtype)
            if array.size != len(array) * width:
                raise ValueError(f"{name} has the shape {array.shape}, and the plan reads rows of {width}")
            buffers.append(ffi.from_buffer(array))
        count = len(rows)
        result = np.empty((count, self.program.output_width), np.float32)
        problem = core.cr_run(
            self._model,
            buffers,
            list(map(len, buffers)),
            len(buffers),
            ffi.from_buffer("int32_t[]", np.ascontiguousarray(rows, np.int32)),
            count,
            ffi.from_buffer("float[]", result),
            result.size,
            count // sharing.candidates_per_thread or 1,
            sharing.threads,
            sharing.sub_batch,
        )
        _check(problem)
        return result


def _check(problem: Any) -> None:
    if problem:
        raise ValueError(ffi.string(problem).decode())
