"""From a trained model to a checked bundle."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.card import Card, Precision, Quality
from coldrank.bundle.folder import Draft, writing
from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.engines.native.constants import constants_of
from coldrank.engines.native.lowering import NoPlan, lower
from coldrank.engines.session import Session
from coldrank.errors import ExportError
from coldrank.features.crosses import ENTITIES
from coldrank.features.values import Array, Columns, take
from coldrank.kinds import kind_of
from coldrank.spec import Spec
from coldrank.tensors import Signature
from coldrank_export import checks
from coldrank_export.graphs import export_graphs, save_graph
from coldrank_export.made_up import with_made_up_users
from coldrank_export.offline import catalog_chunks, pair_calls, score_rows
from coldrank_export.quantize import quantize
from coldrank_export.staged import Batch, Staged

INT8_GAUC_LOSS = 0.001
_BATCH = 4096


@dataclass(frozen=True)
class Holdout:
    """Raw log rows to check the export on, and how to measure scores for them."""

    columns: Columns
    count: int
    evaluator: Callable[[Array], Quality]
    earlier: Quality | None = None  # for rows that the model has learned, the figures from before that

    def batches(self, snapshot: FeatureSnapshot) -> Iterator[Batch]:
        for start in range(0, self.count, _BATCH):
            size = min(_BATCH, self.count - start)
            yield checks.encoded(snapshot, take(self.columns, slice(start, start + size)), size)


def write_bundle(
    path: Path,
    name: str,
    model: Staged,
    snapshot: FeatureSnapshot,
    sample: Sample,
    holdouts: dict[str, Holdout],
    precision: Precision = "fp16",
    patchable: Collection[str] = (),
) -> Bundle:
    """Nothing appears at `path` unless every check passes. int8 takes its scales from the holdout `valid`.

    `patchable` names the parameters and buffers that deltas of this bundle may change.
    """
    model = model.cpu().eval()
    figures = {}
    if precision != "fp32":
        real = [next(held.batches(snapshot)) for held in holdouts.values()]
        figures = checks.check_fp16(model, snapshot, sample, real)
    dtype = torch.float32 if precision == "fp32" else torch.float16
    graphs, sides = export_graphs(model, snapshot.encoder, dtype, patchable)
    with writing(path, BUNDLE) as draft:
        for stage in ENTITIES:
            save_graph(graphs[stage], draft.file(f"{stage}.onnx"))
        if precision == "int8":
            if "valid" not in holdouts:
                raise ExportError("int8 needs validation rows for its scales")
            valid = holdouts["valid"]
            calls = pair_calls(snapshot, _session(draft, "user"), _session(draft, "item"), valid.columns, valid.count)
            graphs["pair"] = quantize(graphs["pair"], (call for _, call in calls))
        save_graph(graphs["pair"], draft.file("pair.onnx"))
        stages = {stage: Signature.of(graph.graph, sides) for stage, graph in graphs.items()}
        _write_plan(draft, stages["pair"])
        _write_catalog(draft, snapshot, stages["pair"])
        snapshot.save(draft)
        draft.document("sample", with_made_up_users(sample, snapshot.encoder))
        spec = snapshot.spec
        card = Card(
            model=name, hidden=spec.model.hidden, precision=precision, stages=stages, digits=code_digits(spec, sample)
        )
        draft.document("card", card)
        draft.seal()

        bundle = Bundle(draft.path, verify=False)
        figures["request_error"] = checks.check_requests(model, bundle, sample)
        quality = {}
        for split, held in holdouts.items():
            quality[split], figures[f"{split}_error"] = judge(split, held, model, bundle)
        draft.document("card", card.model_copy(update={"quality": quality, "checks": figures}), indent=1)
    return Bundle(path, verify=False)


def _session(draft: Draft, stage: str) -> Session:
    return Session(onnx.load(draft.file(f"{stage}.onnx"), load_external_data=False), draft.path, "cpu")


def _write_plan(draft: Draft, pair: Signature) -> None:
    """A model that the native engine cannot run gets none."""
    model = onnx.load(draft.file("pair.onnx"), load_external_data=False)
    with suppress(NoPlan):
        draft.document("plan", lower(model.graph, pair.inputs, constants_of(model, draft.path)), indent=1)


def _write_catalog(draft: Draft, snapshot: FeatureSnapshot, pair: Signature) -> None:
    tables: dict[str, Array] = {}
    for rows, tensors in catalog_chunks(snapshot, _session(draft, "item")):
        for name in pair.item_inputs():
            array = tensors[name]
            if name not in tables:
                shape = (len(snapshot.items), *array.shape[1:])
                tables[name] = np.lib.format.open_memmap(draft.file(f"catalog/{name}.npy"), "w+", array.dtype, shape)
            if not np.isfinite(array).all():
                raise ExportError(f"the item stage overflows on the catalog ({name}); use --precision fp32")
            tables[name][rows] = array[: rows.stop - rows.start]


@torch.no_grad()
def judge(split: str, held: Holdout, model: Staged, bundle: Bundle) -> tuple[Quality, float]:
    scores = score_rows(bundle, held.columns, held.count)
    expected = torch.cat([model.probabilities(batch) for batch in held.batches(bundle.snapshot)]).numpy()
    error = checks.compare(f"the {split} rows", expected, scores, bundle.card.precision, model)
    quality = held.evaluator(scores)
    if bundle.card.precision == "int8" and split == "valid":
        exact = held.evaluator(expected)
        losses = (each.gauc - quality.objectives[name].gauc for name, each in exact.objectives.items())
        loss = max([exact.gauc - quality.gauc, *losses])
        if loss > INT8_GAUC_LOSS:
            raise ExportError(
                f"int8 loses {loss:.4f} of validation GAUC, more than {INT8_GAUC_LOSS}; use --precision fp16"
            )
    return held.earlier or quality, error


def code_digits(spec: Spec, sample: Sample) -> dict[str, int]:
    """Columns of codes that have one length and may start with 0. A client that sends one as a number loses the 0."""
    rows, found = sample.users + sample.contexts + sample.candidates + sample.items, {}
    for name, column in spec.columns().items():
        if kind_of(column).raw_form == "code" and name not in (spec.data.user_id, spec.data.item_id):
            codes = [text for row in rows if re.fullmatch("[0-9]+", text := str(row.get(name)))]
            lengths = [len(code) for code in codes if len(code) > 1 and code[0] == "0"]
            if lengths and min(map(len, codes)) == max(lengths):
                found[name] = lengths[0]
    return found
