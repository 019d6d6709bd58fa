"""What an export must pass before it is published."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import cycle, islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import TOLERANCE, Precision
from coldrank.bundle.sample import Row, Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import ExportError, StoreError
from coldrank.features.respell import Respeller
from coldrank.features.values import Array, Columns, to_column
from coldrank.heads import spans_of
from coldrank.kinds import kind_of
from coldrank.kinds.base import OddValues
from coldrank.native import library
from coldrank.ranker import Ranker
from coldrank.spec import Column, Spec
from coldrank_export.graphs import in_precision
from coldrank_export.staged import Batch, Staged, to_torch

FP16_LIMIT = 65504 / 4  # a GPU may add in another order, and live requests may go further than ours
_MANY = 1500
Case = tuple[str, Row, Row, list[Row]]


def cases(spec: Spec, sample: Sample) -> Iterator[Case]:
    """Named requests (user, context, items): real rows and odd ones, each side against the other."""
    user_id, item_id = spec.data.user_id, spec.data.item_id

    def odd(columns: dict[str, Column], id_column: str | None) -> dict[str, Row]:
        stranger = {id_column: "never seen"} if id_column else {}
        rows = {
            case: {n: getattr(kind_of(c).odd_values, case) for n, c in columns.items()} for case in OddValues._fields
        }
        return {case: row | stranger for case, row in rows.items()} | {"missing": stranger}

    real = sample.as_candidates(list(islice(cycle(sample.items or [{}]), _MANY)))
    odd_items, odd_contexts = odd(spec.inputs("item", "candidate"), item_id), odd(spec.inputs("context"), None)
    user, context = (sample.users or [{}])[0], (sample.contexts or [{}])[0]
    if item_id:
        ids = [{item_id: each} for each in sample.item_ids[:: len(sample.item_ids) // _MANY + 1]]
        yield "real ids", {user_id: user[user_id]} if user_id in user else {}, context, ids
    yield "real rows", user, context, real
    for case, row in odd_items.items():
        yield f"{case} item values", user, context, [row]
    for case, row in odd(spec.inputs("user"), user_id).items():
        yield f"{case} user values", row, odd_contexts[case], [*odd_items.values(), *real[:50]]


def _flat(snapshot: FeatureSnapshot, case: Case) -> Batch:
    """A request as flat training rows, built without the server's code for requests."""
    _, user, context, items = case
    respell, columns = Respeller(snapshot.spec.data, snapshot.encoder.bags.values()), Columns()
    shared = snapshot.spec.inputs("user", "context")
    for name, column in snapshot.spec.inputs().items():
        rows, repeats = ([user | context], len(items)) if name in shared else (items, 1)
        columns[name] = to_column(respell(name, [row.get(name) for row in rows]), column).repeat(repeats, axis=0)
    return to_torch(snapshot.encoder.encode(snapshot.completed(columns, fill_gaps=True), len(items)))


def encoded(snapshot: FeatureSnapshot, columns: Columns, count: int) -> Batch:
    return to_torch(snapshot.encoder.encode(snapshot.completed(columns), count))


def compare(what: str, expected: Array, actual: Array, precision: Precision, model: Staged) -> float:
    error = float(np.abs((expected - actual) / spans_of(model.heads)).max(initial=0))
    if not error <= TOLERANCE[precision]:
        advice = "" if precision == "fp32" else "; try --precision fp32"
        raise ExportError(
            f"on {what}, {precision} scores differ from torch's by {error:.2g}, "
            f"and at most {TOLERANCE[precision]:g} is allowed{advice}"
        )
    return error


@torch.no_grad()
def check_requests(model: Staged, bundle: Bundle, sample: Sample) -> float:
    """The largest error of the server's own path, at one candidate and at many, through the graphs and the plan.

    The plan is run in fp32. Whether a narrower precision is close enough is for the serving machine to find out.
    """
    errors = []
    with ExitStack() as stack:
        rankers = [stack.enter_context(Ranker(bundle, device="cpu", engine="onnxruntime"))]
        if library.core and bundle.plan():
            rankers.append(stack.enter_context(Ranker(bundle, engine="native", native_path="fp32")))
        for case in cases(bundle.spec, sample):
            what, user, context, items = case
            expected = model.probabilities(_flat(bundle.snapshot, case)).numpy()
            for ranker, count in product(rankers, {1, len(items)}):
                try:
                    actual = ranker.score(user=user, context=context, items=items[:count]).predictions
                except StoreError as error:
                    raise ExportError(f"on {what}, the graphs gave a score that is not a number") from error
                errors.append(compare(what, expected[:count], actual, bundle.card.precision, model))
    return max(errors)


class _Peak(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """The largest magnitude that any operation produces."""

    value = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel() and not func.is_view:
            self.value = max(self.value, float(result.abs().nan_to_num(torch.inf, torch.inf).max()))
        return result


@torch.no_grad()
def check_headroom(model: Staged, batches: list[Batch], weights: Iterable[Array]) -> tuple[list[Tensor], float]:
    """The model's predictions, and the largest magnitude among `weights` and the values on the way to them."""
    with _Peak() as peak:  # type: ignore[no-untyped-call]
        logits = [model(batch) for batch in batches]  # what follows them is fp32
    largest = max(peak.value, *(float(np.abs(each).max(initial=0)) for each in weights))
    if not largest <= FP16_LIMIT:
        raise ExportError(
            f"a value inside the network reaches {largest:.3g}, too near fp16's limit of 65504; use --precision fp32"
        )
    return [model.predictions(model.calibrated(each)) for each in logits], largest


@torch.no_grad()
def check_fp16(model: Staged, snapshot: FeatureSnapshot, sample: Sample, real: list[Batch]) -> dict[str, float]:
    """ONNX Runtime computes in fp32 on a CPU, so overflow and rounding in fp16 are looked for here, in torch."""
    batches = [_flat(snapshot, case) for case in cases(snapshot.spec, sample)] + real
    expected, largest = check_headroom(model, batches, (each.detach().numpy() for each in model.parameters()))
    half = copy.deepcopy(model).half()
    half.calibration = model.calibration
    errors = []
    for batch, scores in zip(batches, expected, strict=True):
        few = in_precision({name: tensor[:256] for name, tensor in batch.items()}, torch.float16)
        errors.append(compare("fp16 arithmetic", scores[:256].numpy(), half.probabilities(few).numpy(), "fp16", model))
    return {"fp16_largest_value": largest, "fp16_arithmetic_error": max(errors)}
