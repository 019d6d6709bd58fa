"""The reference workload with a simulated 768-wide vector per item, and its similarity to the user's last 20 items."""

from dataclasses import replace

import numpy as np
from workload import Workload

from coldrank.features.encoder import Encoder
from coldrank.features.table import Table
from coldrank.features.vectors import Likeness
from coldrank.kinds.projection import Projection
from coldrank.kinds.vector import DEFAULT_COMPONENTS
from coldrank.spec import Spec

_LENGTH, _RECENT = 768, 20


def with_vectors(workload: Workload) -> Workload:
    plain, random = workload.snapshot, np.random.default_rng(0)
    document = plain.spec.model_dump()
    document["data"]["time"] = "time"
    document["features"]["user"]["recent"] = {"history": "item_id", "length": _RECENT}
    document["features"]["item"]["picture"] = {"kind": "vector", "length": _LENGTH}
    document["features"]["cross"]["likeness"] = {"similarity": ["recent", "picture"]}
    spec, statistics = Spec.model_validate(document), plain.encoder.statistics
    pictures = random.standard_normal((len(plain.items), _LENGTH), np.float32)
    recent = random.choice(plain.items.index.keys, (len(plain.users), _RECENT))
    changes = {
        "features": tuple(spec.all_features()),
        "widths": statistics.widths | {"recent": _RECENT, "picture": _LENGTH},
        "edges": statistics.edges | {"picture": Projection.fit(pictures[:2000], DEFAULT_COMPONENTS).scale},
        "ranges": {"likeness": Likeness.range_of(random.normal(0, [0.04, 0.04, 6], (1000, 3)))},
    }
    snapshot = replace(
        plain,
        encoder=Encoder(spec, statistics.model_copy(update=changes), plain.encoder.vocabularies),
        users=Table(plain.users.index, plain.users.columns | {"recent": recent}),
        items=Table(plain.items.index, plain.items.columns | {"picture": pictures}),
    )
    return replace(workload, snapshot=snapshot)
