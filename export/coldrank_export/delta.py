"""From a model that has gone on learning since a full export to a checked delta of that export."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.changes import save_changes
from coldrank.bundle.delta import Base, Delta, Patch
from coldrank.bundle.folder import writing
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank_export import checks
from coldrank_export.graphs import constant_name
from coldrank_export.staged import Staged
from coldrank_export.writer import Holdout, judge


def write_delta(
    path: Path, base: tuple[int, Bundle], model: Staged, snapshot: FeatureSnapshot, delta: Delta, held: Holdout
) -> Bundle:
    """`base` is a version that was written with `patchable` constants, and its number. The patches have the model's
    own names and types. Nothing appears at `path` unless the result scores the held-out rows as the model does.
    """
    number, full = base
    figures, patches = {}, dict(delta.patches)
    if full.card.precision == "fp16":
        weights = {name: patch for name, patch in patches.items() if patch.values.dtype.kind == "f"}
        batch, values = next(held.batches(snapshot)), [patch.values for patch in weights.values()]
        figures["fp16_largest_value"] = checks.check_headroom(model, [batch], values)[1]
        patches |= {name: patch._replace(values=patch.values.astype(np.float16)) for name, patch in weights.items()}
    patches |= {"calibration": Patch(model.calibration.numpy())}  # it stays fp32
    patches = {constant_name(name): patch for name, patch in patches.items()}
    with writing(path, BUNDLE) as draft:
        replace(delta, patches=patches).save(draft, Base(id=full.version, number=number))
        save_changes(draft, snapshot, full.snapshot)
        draft.document("card", full.card)
        draft.seal()
        quality, figures["valid_error"] = judge("valid", held, model, Bundle(draft.path, verify=False, base=full))
        card = full.card.model_copy(update={"quality": {"valid": quality}, "checks": figures})
        draft.document("card", card, indent=1)
    return Bundle(path, verify=False, base=full)
