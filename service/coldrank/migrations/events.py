"""Batches of events in state format 1: zlib around a line of JSON, and then the arrays that the line describes.

They are read as they are, and never rewritten. They hold keys and numbers, and no raw values.
"""

import zlib
from dataclasses import replace

import numpy as np
import orjson

from coldrank.events.batch import Events
from coldrank.features.counts import Counts
from coldrank.features.layers import Layers
from coldrank.features.store import FeatureStore
from coldrank.features.table import Table

_FACTS = np.dtype(
    [("time", "<i8"), ("view", "?"), ("label", "?"), ("delay", "<f8"), ("arrived", "<f8"), ("position", "<i8")]
)


def is_version_1(payload: bytes) -> bool:
    return payload.startswith(b"\x78")  # zlib's first byte, where zstd's is 0x28


def read_version_1(payload: bytes) -> Events:
    header, _, data = zlib.decompress(payload).partition(b"\n")
    ids, layout = orjson.loads(header)
    facts = np.frombuffer(data, _FACTS, len(ids))
    columns, offset = {}, facts.nbytes
    for name, kind, width in layout:
        columns[name] = np.frombuffer(data, kind, len(ids) * width, offset).reshape(len(ids), width)
        offset += columns[name].nbytes
    others = {name: facts[name] for name in _FACTS.names or () if name != "label"}
    return Events.of(columns, facts["label"], id=ids, clock=facts["arrived"], held=False, bot=False, **others)


def ties_of_version_1(payload: bytes, store: FeatureStore) -> dict[str, Layers]:
    """A learner's checkpoint of format 1 kept its last events of one time. Format 2 keeps the counts before them."""
    if not payload:
        return {}
    events, empty = read_version_1(payload), replace(store, counts=dict.fromkeys(store.counts, Counts.empty()))
    _, alone = empty.replay_counters(events.columns, events["time"], events["label"], events.views)
    ties = {}
    for name, layers in alone.ties.items():
        for table in layers.tables:
            before = store.totals(name, table.index.keys) - alone.totals(name, table.index.keys)
            ties[name] = Layers().plus(Table(table.index, table.columns | {"before": before}))
    return ties
