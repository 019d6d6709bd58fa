"""The reference workload with two simulated values per candidate: a retrieval stage's score, and its source."""

from dataclasses import replace

import numpy as np
from workload import Workload

from coldrank.features.encoder import Encoder
from coldrank.features.values import to_keys
from coldrank.spec import Spec

_SOURCES = ("two_tower", "item_to_item", "following", "popular", "fresh", "search_history")


def with_candidate_values(workload: Workload) -> Workload:
    """The scores are doubles with all their digits, which take the longest to read."""
    plain, random = workload.snapshot.encoder, np.random.default_rng(0)
    scores, sources = random.random(2000).tolist(), random.choice(_SOURCES, 2000).tolist()
    document = plain.spec.model_dump()
    document["features"]["candidate"] = {"recall_score": "number", "source": "category"}
    spec = Spec.model_validate(document)
    changes = {
        "features": tuple(spec.all_features()),
        "widths": plain.statistics.widths | {"recall_score": 1, "source": 1},
        "edges": plain.statistics.edges | {"recall_score": tuple(np.quantile(scores, np.linspace(0, 1, 17)).tolist())},
    }
    encoder = Encoder(spec, plain.statistics.model_copy(update=changes), plain.vocabularies)
    words = encoder.crosses.candidates.words("source", {"source": to_keys(_SOURCES)[:, None]})[:, 0]
    vocabularies = replace(plain.vocabularies, pairs=np.r_[words.astype(np.int32), plain.vocabularies.pairs])
    rows = [{"recall_score": score, "source": source} for score, source in zip(scores, sources, strict=True)]
    return replace(
        workload,
        snapshot=replace(workload.snapshot, encoder=Encoder(spec, encoder.statistics, vocabularies)),
        sample=workload.sample.model_copy(update={"candidates": rows}),
    )
