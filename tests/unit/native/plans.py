"""Made-up plans of awkward sizes, and what numpy says that they compute."""

from dataclasses import dataclass, field

import numpy as np

from coldrank.bundle.plan import Arithmetic, Columns, Constant, Dense, Keys, Lookup, Overlap, Plan, Present, Read
from coldrank.engines.native.program import Program, Tensor

TILE = 24
COUNTS = (0, 1, 3, 5, TILE - 1, TILE, TILE + 1, 4 * TILE - 1, 4 * TILE + 1, 700)
ITEMS = 37
# The largest error, as a share of an output's largest value.
TOLERANCE = {"fp32": 1e-5, "int16": 4e-3, "bf16": 2e-2, "int8": 6e-2}
_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "log": np.log,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "dot": lambda a, b: (a * b).sum(axis=1, keepdims=True),
}


@dataclass
class Case:
    """Each step's values are worked out in float64 as the step is added."""

    count: int
    random: np.random.Generator
    inputs: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    values: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def __post_init__(self):
        self.rows = self.random.integers(ITEMS, size=self.count, dtype=np.int32)
        self.rows[-1:] = ITEMS - 1

    def _add(self, kind, values, **fields):
        self.steps.append(kind(width=values.shape[1], **fields))
        self.values.append(np.broadcast_to(values.astype(np.float64), (self.count, values.shape[1])))
        return len(self.steps) - 1

    def _input(self, side, make):
        name = f"{side}_{len(self.inputs)}"
        array = self.inputs[name] = make({"user": 1, "item": ITEMS, "pair": self.count}[side])
        return name, array[self.rows] if side == "item" else array

    def _constant(self, array):
        self.constants[name := f"constant {len(self.constants)}"] = array
        return name

    def read(self, side, width, dtype=np.float16, values=None):
        make = values or (lambda shape: self.random.normal(size=shape))
        name, array = self._input(side, lambda rows: make((rows, width)).astype(dtype))
        return self._add(Read, array, tensor=name)

    def number(self, value):
        return self._add(Constant, np.array([[value]]), value=value)

    def bias(self, width):
        values = self.random.normal(size=width).astype(np.float16)
        return self._add(Constant, values[None], value=self._constant(values))

    def lookup(self, tokens, size, dtype=np.float16):
        """About half of the pairs of codes have a row of their own."""
        (user, left), (item, right) = (
            self._input(side, lambda rows: self.random.integers(2**29, size=(rows, tokens), dtype=np.int32))
            for side in ("user", "item")
        )
        known = {code % 4096: code for code in (left + self.inputs[item])[::2].ravel().tolist()}
        row_of = {code: row for row, code in enumerate(known.values())}
        slots = np.full(4096, 2**30, np.int32)
        slots[list(known)] = [row - code for code, row in row_of.items()]
        table = self.random.normal(size=(len(known) + 1, size)).astype(dtype)
        rows = [row_of.get(code, len(known)) for code in (left + right).ravel().tolist()]
        names = {"user_codes": user, "item_codes": item, "slots": self._constant(slots), "table": self._constant(table)}
        return self._add(Lookup, table[rows].reshape(self.count, tokens * size), **names)

    def match(self, user_count, item_count):
        user, left = self._input("user", lambda n: self.random.integers(-1, 6, (n, user_count + 2), np.int32))
        item, right = self._input("item", lambda n: self.random.integers(0, 6, (n, item_count + 1), np.int32))
        keys = {"user": Keys(tensor=user, start=2, count=user_count)}
        present = self._add(Present, (left[:, 2:] >= 0).sum(axis=1, keepdims=True), **keys)
        equal = (right[:, 1:, None] == left[:, None, 2:]).sum(axis=(1, 2))[:, None]
        return self._add(Overlap, equal, item=Keys(tensor=item, start=1, count=item_count), **keys), present

    def columns(self, width, *moves):
        result = np.zeros((self.count, width))
        for source, start, to, count in moves:
            result[:, to : to + count] += self.values[source][:, start : start + count]
        return self._add(Columns, result, moves=moves)

    def join(self, *sources):
        widths = [self.steps[source].width for source in sources]
        return self.columns(sum(widths), *((each, 0, sum(widths[:at]), widths[at]) for at, each in enumerate(sources)))

    def dense(self, source, width, *addends, relu=False, weights=None):
        inputs = self.steps[source].width
        weights = self.random.normal(size=(inputs, width)) / inputs**0.5 if weights is None else weights
        weights = weights.astype(np.float16)
        result = self.values[source] @ weights.astype(np.float64) + sum(self.values[each] for each in addends)
        fields = {"source": source, "weights": self._constant(weights.T), "addends": addends, "relu": relu}
        return self._add(Dense, np.maximum(result, 0) if relu else result, transposed=True, **fields)

    def apply(self, operation, *operands):
        with np.errstate(all="ignore"):
            result = _FUNCTIONS[operation](*(self.values[each] for each in operands))
        return self._add(Arithmetic, result, operation=operation, operands=operands)

    def program(self):
        plan = Plan(steps=self.steps, outputs={str(number): step for number, step in enumerate(self.outputs)})
        inputs = {name: Tensor(name[:4], array.dtype, array.shape[1]) for name, array in self.inputs.items()}
        return Program(plan, inputs, self.constants)

    def check(self, result, path):
        tolerance = TOLERANCE[path.rpartition("-")[2] if any(isinstance(s, Dense) for s in self.steps) else "fp32"]
        assert result.shape == (self.count, sum(self.steps[step].width for step in self.outputs))
        for step in self.outputs:
            expected = self.values[step]
            actual, result = np.hsplit(result, [expected.shape[1]])
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(actual, expected, 0, tolerance * largest, err_msg=f"{path}: {self.steps[step]}")

    def serialised(self):
        """As driver.c reads it."""

        def numbers(*values):
            return np.array(values, np.int64).tobytes()

        def array(values, dtype=None):
            return numbers(len(data := np.asarray(values, dtype).tobytes())) + data

        program, given = self.program(), iter(self.inputs.values())
        parts = [numbers(len(program.tensors))]
        parts += [
            numbers(*each.numbers()) + array(next(given) if each.data is None else each.data)
            for each in program.tensors
        ]
        parts.append(numbers(len(program.instructions)))
        parts += [
            numbers(each.operation, each.width) + array(each.arguments, np.int32) for each in program.instructions
        ]
        parts += [array(program.outputs, np.int32), array(self.rows), numbers(self.count * program.output_width)]
        return b"".join(parts)


def network(count, tokens=5, size=16, widths=(96, 40), dtype=np.float16):
    """Like COLD, with dense inputs and two outputs."""
    case = Case(count, np.random.default_rng([count, tokens, size, *widths]))
    inputs = case.join(case.lookup(tokens, size, dtype), case.read("pair", 3, dtype), case.match(4, 2)[0])
    terms = (case.read(side, widths[0], dtype) for side in ("user", "item"))
    hidden = case.dense(inputs, widths[0], *terms, relu=True)
    for width in widths[1:]:
        hidden = case.dense(hidden, width, case.bias(width), relu=True)
    logit = case.apply("add", case.apply("dot", hidden, case.bias(widths[-1])), case.number(0.25))
    case.outputs = [logit, case.dense(hidden, 2), hidden]
    return case


def arithmetic(count, width):
    """Every step but the matrix product, on values of the user's, the item's and the candidate's own."""
    case = Case(count, np.random.default_rng([count, width]))
    user, item, pair = case.read("user", width), case.read("item", width), case.read("pair", width, np.float32)
    for operation in ("add", "sub", "mul", "div", "min", "max"):
        operands = (item, user), (user, pair), (pair, case.number(0.5)), (case.number(-2.0), item), (user, user)
        case.outputs += [case.apply(operation, *each) for each in operands]
    wide = case.apply("mul", pair, case.number(60.0))
    case.outputs += [
        case.apply(name, each) for name in ("abs", "relu", "sigmoid", "log") for each in (user, item, wide)
    ]
    logs = case.apply("log", case.apply("abs", item))  # its padding holds infinities
    case.outputs += [case.apply("dot", *each) for each in ((logs, user), (logs, pair), (user, user))]
    case.outputs += [case.columns(width + 2, (item, 0, 2, width), (user, width - 1, 0, 1), (pair, 0, 1, width))]
    case.outputs += [case.columns(1, (item, width - 1, 0, 1), (pair, 0, 0, 1)), *case.match(width, width // 3 + 1)]
    case.outputs += [case.lookup(3, width), case.lookup(1, width, np.float32)]
    return case


def extreme(inputs):
    """The largest sums that integer products can meet, then a layer of the user's alone, and a row of zeros."""
    case = Case(5, np.random.default_rng(inputs))
    ones = case.read(
        "pair", inputs, np.float32, lambda shape: np.array([[1e4], [-1e4], [1e-6], [0], [1]]) * np.ones(shape)
    )
    weights = np.ones((inputs, 34)) * (-1.0) ** np.arange(34)
    weights[:, 0] = 0
    case.outputs = [case.dense(each, 34, weights=weights) for each in (ones, case.apply("relu", ones))]
    case.outputs.append(case.dense(case.read("user", inputs), 34))
    return case


def cases():
    yield from (network(count) for count in COUNTS)
    yield from (arithmetic(count, 9) for count in COUNTS)
    for width in (1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 256, 257):
        yield arithmetic(TILE + 1, width)
        yield network(TILE + 1, 1, width, (max(width, 2), 1100, max(width, 2)), np.float32)
    yield from (extreme(inputs) for inputs in (64, 1000, 5000))
