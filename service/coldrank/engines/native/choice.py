"""Choosing the fastest path that scores a bundle's own sample closely enough."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import TOLERANCE
from coldrank.encoding import RequestEncoder
from coldrank.engines.base import Engine, Query
from coldrank.engines.native.lowering import NoPlan
from coldrank.engines.native.program import Kernel, Program
from coldrank.errors import DeviceError, RequestError
from coldrank.features.values import Array
from coldrank.heads import spans_of
from coldrank.native.library import paths
from coldrank.top_k import best_first

SHARE_OF_TOLERANCE = 0.5  # the rest is left for the export's own rounding, and for requests unlike the sample
LEAST_OVERLAP = 0.99  # of the top tenth of the candidates
_USERS, _ITEMS = 16, 1000


def matching_paths(wanted: str | None) -> list[str]:
    """This CPU's paths whose names hold every word of `wanted`, such as `avx2`, `fp32` or `avx512-bf16`."""
    if wanted in paths():
        return [str(wanted)]
    found = [path for path in paths() if all(word in path for word in (wanted or "").lower().split("-"))]
    if not found:
        raise DeviceError(f"--native-path {wanted} is none of this CPU's paths, which are {', '.join(paths())}")
    return found


def sample_queries(bundle: Bundle, engine: Engine) -> list[Query]:
    """A few of the sample's users, each against the same items."""
    sample, encoder, snapshot, item_id = (
        bundle.sample_rows(),
        RequestEncoder(bundle),
        bundle.snapshot,
        bundle.spec.data.item_id,
    )
    nameless = {item_id: "unknown"} if item_id else {}
    try:
        items = encoder.reader.items([nameless | row for row in sample.as_candidates(_spread(sample.items, _ITEMS))])
        contexts = _spread(sample.contexts, _USERS)
        users = [
            encoder.columns(snapshot, "user", encoder.reader.user(user, contexts[at % len(contexts)]))
            for at, user in enumerate(_spread(sample.users or [{}] * len(contexts), _USERS))
        ]
    except RequestError as error:
        raise NoPlan(f"its sample cannot be scored ({error})") from error
    rows, tensors = np.arange(len(items.keys), dtype=np.int32), engine.prepare_items(encoder.items(snapshot, items))
    return [Query(encoder.user(user), rows, tensors, encoder.pair(snapshot, user, items)) for user in users]


def _spread(rows: Sequence[dict[str, object]], most: int) -> Sequence[dict[str, object]]:
    return rows[:: -(-len(rows) // most)] if rows else [{}]


def top_overlap(exact: Array, rough: Array) -> float:
    """The share of each request's top tenth by `rough` that belongs there by `exact`, where a tie counts."""
    count = -(-exact.shape[1] // 10)
    cuts = np.sort(exact)[:, -count]
    picked = [scores[best_first(others, count)] >= cut for scores, others, cut in zip(exact, rough, cuts, strict=True)]
    return float(np.mean(picked))


def choose_kernel(
    program: Program, wanted: str | None, bundle: Bundle, scores_of: Callable[[Kernel], Array], graph_scores: Array
) -> Kernel:
    """`scores_of` gives each of the sample's requests' scores, and `graph_scores` are ONNX Runtime's for the first.

    An fp32 path has to agree with ONNX Runtime, and a narrower one with that fp32 path.
    """
    tolerance, spans = TOLERANCE[bundle.card.precision], spans_of(bundle.snapshot.encoder.heads)

    def exact_kernels(names: Sequence[str]) -> Iterator[tuple[Kernel, Array]]:
        for path in names:
            if path.endswith("fp32"):
                scores = scores_of(kernel := Kernel(program, path))
                if np.abs((scores[: len(graph_scores)] - graph_scores) / spans).max() <= tolerance:
                    yield kernel, scores

    allowed = matching_paths(wanted)
    reference, exact = next(exact_kernels([*allowed, *paths()]), (None, graph_scores))
    if reference is None:
        raise NoPlan("its plan does not give the scores that its graph gives")
    if len(allowed) == 1 and wanted:
        return Kernel(program, allowed[0])
    for path in allowed if reference.large_layers else ():
        if path == reference.path:
            break
        if not path.endswith("fp32"):
            rough = scores_of(kernel := Kernel(program, path))
            near = np.abs((rough - exact) / spans).max() <= SHARE_OF_TOLERANCE * min(tolerance, TOLERANCE["fp16"])
            by_head = zip(*(np.moveaxis(np.atleast_3d(each), 2, 0) for each in (exact, rough)), strict=True)
            if near and all(top_overlap(*head) >= LEAST_OVERLAP for head in by_head):
                return kernel
    return reference
