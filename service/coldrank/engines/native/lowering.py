"""From the pair stage's ONNX graph to its plan.

The graph is walked back from its outputs. Each float tensor becomes a *view*: an integer array with the shape that the
tensor has for one candidate, whose entries say which column of which step holds each value. Reshaping, slicing and
concatenating then only rearrange views, and cost nothing when the plan runs.
"""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import onnx
from onnx import TensorProto, helper

from coldrank.bundle.plan import (
    Arithmetic,
    Binary,
    Columns,
    Constant,
    Dense,
    Keys,
    Lookup,
    Overlap,
    Plan,
    Present,
    Read,
    Step,
    Unary,
)
from coldrank.engines.native.fusion import fused
from coldrank.features.values import Array
from coldrank.tensors import ROWS, Role

_STEP = 1 << 32  # an entry of a view is step * _STEP + column
_MAX_WIDTH = 1 << 16  # the core's
# The core pads a row to whole vectors, but packs a single column. So this many columns, such as a model's heads, are
# quicker one by one.
_FEW_COLUMNS = 7
_RESHAPES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


class NoPlan(Exception):
    """The graph does something that a plan cannot say."""


def lower(graph: onnx.GraphProto, inputs: dict[str, Role], constants: dict[str, Array]) -> Plan:
    """Raises `NoPlan`."""
    lowering = _Lowering(graph, inputs, constants)
    try:
        outputs = {value.name: lowering.step_of(lowering.view(value.name)) for value in graph.output}
    except (ValueError, LookupError, TypeError, RecursionError) as error:  # shapes and operands of another kind
        raise NoPlan(f"its pair stage has a form that the native engine does not know ({error})") from error
    return fused(lowering.steps, outputs)


def _attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _require(condition: object, node: onnx.NodeProto) -> None:
    if not condition:
        raise NoPlan(f"its pair stage has a {node.op_type} that the native engine cannot run")


class _Lowering:
    def __init__(self, graph: onnx.GraphProto, inputs: dict[str, Role], constants: dict[str, Array]) -> None:
        self._inputs, self._constants = inputs, constants
        self._makers = {name: node for node in graph.node for name in node.output}
        self._views: dict[str, Array] = {}
        self._numbers: dict[Step, int] = {}
        self.steps: list[Step] = []

    def _add(self, step: Step) -> Array:
        """The view of a step's columns. A step that is already there is not added again."""
        if step.width > _MAX_WIDTH:
            raise NoPlan(f"its pair stage holds {step.width:,} values at once, past the limit of {_MAX_WIDTH:,}")
        if self._numbers.setdefault(step, len(self.steps)) == len(self.steps):
            self.steps.append(step)
        return self._numbers[step] * _STEP + np.arange(step.width)

    def _sum_of(self, views: Sequence[Array]) -> Array:
        """Views of one size added up, in as few moves as their order allows."""
        moves = []
        for flat in map(np.ravel, views):
            starts = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist()]
            for start, end in zip(starts, [*starts[1:], len(flat)], strict=True):
                moves.append((*divmod(int(flat[start]), _STEP), start, end - start))
        if len(moves) == 1 and moves[0][3] == self.steps[moves[0][0]].width:
            return np.ravel(views[0])
        return self._add(Columns(width=views[0].size, moves=tuple(moves)))

    def step_of(self, view: Array) -> int:
        """The step that holds exactly a view's columns, in its order."""
        return int(self._sum_of([view])[0]) // _STEP

    def _number(self, value: float) -> Array:
        return self._add(Constant(width=1, value=float(value)))

    def _lies_apart(self, view: Array) -> bool:
        """Whether it is a few columns, each of which is a step of its own."""
        return 1 < view.size <= _FEW_COLUMNS and all(self.steps[at].width == 1 for at in view.ravel() // _STEP)

    def _arithmetic(self, operation: Any, *views: Array) -> Array:
        shape = np.broadcast_shapes(*(view.shape for view in views))
        if any(self._lies_apart(view) for view in views if view.shape == shape):
            columns = zip(*(np.broadcast_to(view, shape).reshape(-1, 1) for view in views), strict=True)
            return np.concatenate([self._arithmetic(operation, *each) for each in columns]).reshape(shape)

        def operand(view: Array) -> int:
            is_number = view.size == 1 and isinstance(self.steps[int(view.flat[0]) // _STEP], Constant)
            return self.step_of(view if is_number else np.broadcast_to(view, shape))

        width = int(np.prod(shape))
        return self._add(Arithmetic(operation=operation, width=width, operands=tuple(map(operand, views)))).reshape(
            shape
        )

    def _dot(self, left: Array, right: Array) -> Array:
        operands = self.step_of(left), self.step_of(right)
        return self._add(Arithmetic(operation="dot", width=1, operands=operands)).reshape(1, 1)

    def view(self, name: str) -> Array:
        if name not in self._views:
            self._views[name] = self._new_view(name)
        return self._views[name]

    def _new_view(self, name: str) -> Array:
        if name in self._constants:
            constant = self._constants[name]
            return self._add(Constant(width=constant.size, value=name)).reshape(constant.shape)
        if tensor := self._input(name):
            shape = 1, *self._inputs[tensor].shape
            return self._add(Read(width=int(np.prod(shape)), tensor=tensor)).reshape(shape)
        node = self._makers[name]
        if node.op_type.lower() in (*get_args(Unary), *get_args(Binary)):
            _require(len(node.input) == (1 if node.op_type.lower() in get_args(Unary) else 2), node)
            return self._arithmetic(node.op_type.lower(), *map(self.view, node.input))
        method = getattr(self, f"_op_{node.op_type}", None)
        _require(method, node)
        return np.asarray(method(node))  # type: ignore[misc]

    # ---- Inputs, and the integer arithmetic on them ----

    def _origin(self, name: str) -> str:
        """The tensor that this one is a cast or a reshaping of."""
        while name in self._makers and self._makers[name].op_type in _RESHAPES:
            name = self._makers[name].input[0]
        return name

    def _operands(self, name: str, op_type: str) -> list[str]:
        """The origins of the inputs of the node that made a tensor, which has to be of this type."""
        node = self._makers[self._origin(name)]
        _require(node.op_type == op_type, node)
        return [self._origin(each) for each in node.input]

    def _input(self, name: str) -> str | None:
        """The graph's input that a tensor is, or that it gathers the candidates' rows of."""
        node = self._makers.get(name)
        if node and node.op_type == "Gather" and self._origin(node.input[1]) == ROWS:
            return str(node.input[0]) if node.input[0] in self._inputs else None
        return name if name in self._inputs else None

    def _keys(self, name: str) -> Keys:
        name = self._origin(name)
        if tensor := self._input(name):
            return Keys(tensor=tensor, start=0, count=self._inputs[tensor].shape[0])
        whole = self._keys(self._operands(name, "Slice")[0])
        kept = self._sliced(self._makers[name], np.arange(whole.count)[None])[0]
        return Keys(tensor=whole.tensor, start=whole.start + int(kept[0]), count=len(kept))

    def _user_and_item(self, names: Sequence[str]) -> list[Keys]:
        return sorted(map(self._keys, names), key=lambda keys: self._inputs[keys.tensor].side != "user")

    def _op_Gather(self, node: onnx.NodeProto) -> Array:
        table = self._constants.get(node.input[0])
        if table is None:
            return self.view(node.input[0]).take(self._constants[node.input[1]], _attribute(node, "axis", 0))
        magnitude, last = self._operands(node.input[1], "Min")
        owner, codes = self._operands(self._operands(magnitude, "Abs")[0], "Add")
        slots, place = self._operands(owner, "GatherElements")
        hashed, size = self._operands(place, "Mod")
        sizes = self._constants[last].item() + 1, self._constants[size].item()
        _require(hashed == codes and sizes == (len(table), len(self._constants[slots])), node)
        is_joined = codes in self._makers and self._makers[codes].op_type == "Concat"
        parts = self._operands(codes, "Concat") if is_joined else [codes]
        return np.concatenate([self._lookup(part, slots, node.input[0]) for part in parts], axis=1)

    def _lookup(self, codes: str, slots: str, table: str) -> Array:
        """The embeddings of the candidates' own codes, or of the sums of the user's and the items'."""
        if codes in self._inputs:
            user, item = None, self._keys(codes)
        else:
            user, item = self._user_and_item(self._operands(codes, "Add"))
        width, user_codes = item.count * self._constants[table].shape[1], user.tensor if user else None
        step = Lookup(width=width, user_codes=user_codes, item_codes=item.tensor, slots=slots, table=table)
        return self._add(step).reshape(1, item.count, -1)

    def _count(self, comparison: onnx.NodeProto) -> Array:
        if comparison.op_type == "Equal":
            user, item = self._user_and_item(comparison.input)
            return self._add(Overlap(width=1, user=user, item=item))
        _require(self._constants[comparison.input[1]].item() == 0, comparison)
        return self._add(Present(width=1, user=self._keys(comparison.input[0])))

    # ---- Rearranging ----

    def _op_Cast(self, node: onnx.NodeProto) -> Array:
        _require(_attribute(node, "to") in _FLOATS, node)
        return self.view(node.input[0])

    def _op_Identity(self, node: onnx.NodeProto) -> Array:
        return self.view(node.input[0])

    def _op_Reshape(self, node: onnx.NodeProto) -> Array:
        view = self.view(node.input[0]).reshape(self._constants[node.input[1]])
        _require(len(view) == 1, node)
        return view

    def _op_Unsqueeze(self, node: onnx.NodeProto) -> Array:
        return np.expand_dims(self.view(node.input[0]), tuple(self._constants[node.input[1]].ravel()))

    def _op_Squeeze(self, node: onnx.NodeProto) -> Array:
        return self.view(node.input[0]).squeeze(tuple(self._constants[node.input[1]].ravel()))

    def _op_Transpose(self, node: onnx.NodeProto) -> Array:
        return self.view(node.input[0]).transpose(_attribute(node, "perm"))

    def _op_Concat(self, node: onnx.NodeProto) -> Array:
        return np.concatenate([self.view(name) for name in node.input], _attribute(node, "axis"))

    def _op_Slice(self, node: onnx.NodeProto) -> Array:
        return self._sliced(node, self.view(node.input[0]))

    def _sliced(self, node: onnx.NodeProto, array: Array) -> Array:
        starts, ends, axes, *steps = (self._constants[name].tolist() for name in node.input[1:])
        _require(0 not in axes and all(step == 1 for each in steps for step in each), node)
        for start, end, axis in zip(starts, ends, axes, strict=True):
            array = array.take(np.arange(array.shape[axis])[start:end], axis)
        return array

    # ---- Sums and products ----

    def _op_Clip(self, node: onnx.NodeProto) -> Array:
        view = self.view(node.input[0])
        for operation, bound in zip(("max", "min"), node.input[1:], strict=False):
            view = self._arithmetic(operation, view, self.view(bound)) if bound else view
        return view

    def _op_ReduceSum(self, node: onnx.NodeProto) -> Array:
        (axis,) = self._constants[node.input[1]].ravel().tolist()
        maker = self._makers.get(self._origin(node.input[0]))
        if maker and maker.op_type in ("Equal", "GreaterOrEqual"):
            total = self._count(maker)
        else:
            terms = np.moveaxis(self.view(node.input[0]), axis, 0)
            total = self._sum_of(list(terms)).reshape(terms.shape[1:])
        _require(axis != 0, node)
        return np.expand_dims(total, axis) if _attribute(node, "keepdims", 1) else total

    def _op_MatMul(self, node: onnx.NodeProto) -> Array:
        left, right = node.input
        if left not in self._constants:
            return self._product(node, left, right, transposed=False)
        # A matrix of ones and zeros on the left pools each cross's tokens.
        pool, (tokens,) = self._constants[left], self.view(right)
        _require(np.isin(pool, (0, 1)).all(), node)
        fields = [tokens[row == 1] for row in pool.reshape(-1, len(tokens))]
        return np.stack([self._sum_of(list(field)) if len(field) > 1 else field[0] for field in fields])[None]

    def _op_Gemm(self, node: onnx.NodeProto) -> Array:
        _require(_attribute(node, "alpha", 1) == _attribute(node, "beta", 1) == 1, node)
        product = self._product(node, node.input[0], node.input[1], bool(_attribute(node, "transB")))
        return self._arithmetic("add", product, self.view(node.input[2])) if node.input[2:] else product

    def _product(
        self, node: onnx.NodeProto, left: str, right: str, transposed: bool, scales: tuple[str, ...] = ()
    ) -> Array:
        view, weights = self.view(left), self._constants.get(right)
        _require(view.ndim == 2 and not _attribute(node, "transA"), node)
        if weights is None or weights.size == view.size:
            _require(self.view(right).size == view.size and not scales, node)
            return self._dot(view, self.view(right))
        width = weights.shape[0 if transposed else 1]
        if width <= _FEW_COLUMNS and not scales and weights.size <= _MAX_WIDTH:
            columns = self.view(right) if transposed else self.view(right).T
            return np.concatenate([self._dot(view, column) for column in columns], axis=1)
        step = Dense(width=width, source=self.step_of(view), weights=right, transposed=transposed, scales=scales)
        return self._add(step)[None]

    # ---- An int8 export. Its activations keep their range and are not rounded, which only brings them nearer to the
    # trained model's. The engine picks the precision of the products, as it does for any other bundle. ----

    def _in_range(self, view: Array, scale: str, zero: str) -> Array:
        step, offset = self._constants[scale].item(), self._constants[zero].item()
        if offset == 0:
            view = self._arithmetic("relu", view)
        else:
            view = self._arithmetic("max", view, self._number(-offset * step))
        return self._arithmetic("min", view, self._number((255 - offset) * step))

    def _op_QuantizeLinear(self, node: onnx.NodeProto) -> Array:
        return self._in_range(self.view(node.input[0]), *node.input[1:])

    def _op_DequantizeLinear(self, node: onnx.NodeProto) -> Array:
        return self.view(node.input[0])

    def _op_QGemm(self, node: onnx.NodeProto) -> Array:
        left, left_scale, _, right, right_scale, right_zero, bias, scale, zero = node.input
        _require(not self._constants[right_zero].any(), node)
        view = self._product(node, left, right, bool(_attribute(node, "transB")), (right_scale,))
        if bias:
            addend = self._add(Constant(width=view.size, value=bias, scales=(left_scale, right_scale)))
            view = self._arithmetic("add", view, addend)
        return self._in_range(view, scale, zero)
