"""Which events were shown together."""

import numpy as np

from coldrank.features.hashing import mix, salt
from coldrank.features.values import MISSING, Array


def request_keys(ids: Array, users: Array | None, own: Array) -> Array:
    """int64 [n], from the keys of the events' request ids and users. The results are spread evenly over int64.

    Different users' events that share an id are different requests. An event without an id is a request by itself,
    which is named after `own`, a key that no other event has.
    """
    shared = ids if users is None else mix(users, salt("user")) + ids
    return np.where(ids == MISSING, mix(own, salt("no request")), mix(shared, salt("request")))


def by_request(requests: Array) -> tuple[Array, Array]:
    """An order of the rows in which a request's are together, where its first one is; and in that order, that row."""
    _, firsts, owners = np.unique(requests, return_index=True, return_inverse=True)
    order = np.argsort(firsts[owners], kind="stable")
    return order, firsts[owners][order]
