"""The one parser of labels, for log files and for feedback."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.errors import shown
from coldrank.features.values import Array, BadValue

_CLICK = re.compile(r"\+?1([.,]0*)?(e\+0+)?|true|t|yes|y", re.IGNORECASE)
_NO_CLICK = re.compile(r"(0|-1)([.,]0*)?(e\+0+)?|false|f|no|n", re.IGNORECASE)


def parse_labels(values: pa.Array | pa.ChunkedArray) -> Array:
    """bool [n], from text, numbers or booleans. -1 is read as 0. Raises `BadValue`."""
    distinct = pc.unique(values)
    places, clicks = np.asarray(pc.index_in(values, distinct)), []
    for place, value in enumerate(distinct.to_pylist()):
        text = "" if value is None else str(value).strip()
        clicks.append(bool(_CLICK.fullmatch(text)))
        if not clicks[-1] and not _NO_CLICK.fullmatch(text):
            problem = f"{shown(value) if text else 'an empty value'} is no label; expected 1 or 0, true or false"
            raise BadValue(problem, int((places == place).argmax()))
    return np.asarray(np.array(clicks, bool)[places])
