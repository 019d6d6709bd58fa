"""A sample whose users, contexts and candidate values are nobody's."""

import numpy as np

from coldrank.bundle.sample import Row, Sample
from coldrank.features.encoder import Encoder
from coldrank.features.state import Inputs
from coldrank.spec import Section


def with_made_up_users(sample: Sample, encoder: Encoder) -> Sample:
    """Each column is drawn by itself, and the user's id is left out. Items stay as they are."""
    spec, random = encoder.spec, np.random.default_rng(0)
    inputs = Inputs(spec, encoder.statistics)

    def made_up(section: Section, real: list[Row]) -> list[Row]:
        columns = {
            name: inputs.kinds[name].made_up([row.get(name) for row in real], inputs.fitted[name], random)
            for name in spec.columns(section)
            if name != spec.data.user_id and real
        }
        return [{name: each[at] for name, each in columns.items() if each[at] is not None} for at in range(len(real))]

    drawn = {"users": made_up("user", sample.users), "contexts": made_up("context", sample.contexts)}
    return sample.model_copy(update=drawn | {"candidates": made_up("candidate", sample.candidates)})
