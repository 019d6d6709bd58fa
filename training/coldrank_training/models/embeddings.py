"""From the encoder's tensors to one embedding per feature: fields [rows, F, D]."""

from collections.abc import Sequence
from itertools import chain, takewhile
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldrank.features.bags import MATCH_WIDTH, BagEncoder
from coldrank.features.crosses import Entity
from coldrank.features.encoder import Encoder
from coldrank.features.hashing import CODE_BITS
from coldrank.features.values import Array
from coldrank_export.staged import Batch
from coldrank_training.models.layers import linear_log

_FREE = 1 << (CODE_BITS + 1)  # in a slot that no pair owns
_INITIAL_SPREAD = 0.02
_TIMED_SPREAD = 0.15  # timed values are standardised and carry much, so the network reads them from its first step


class _BagSum(torch.autograd.Function):
    """`embedding_bag` whose gradient is one sparse matrix product, which on a CPU is many times faster than torch's."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
        ctx.matrix = (weights.numpy(), ids.numpy(), bounds.numpy()), (len(table), len(bounds) - 1)
        return functional.embedding_bag(
            ids, table.detach(), bounds, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.from_numpy(scipy.sparse.csc_array(*ctx.matrix) @ gradients[0].numpy()), None, None, None


class Pooled(nn.Module):
    """A table, and the weighted sum of its rows over each feature's tokens."""

    order: Tensor
    starts: Tensor
    pool: Tensor
    sparse = False  # whether the table's gradient is; the optimizer decides

    def __init__(self, rows: int, size: int, owners: Any, spread: float = _INITIAL_SPREAD) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, size) * spread)
        owners = torch.as_tensor(owners, dtype=torch.int64)
        self.count = int(owners.max()) + 1
        self._one_each = torch.equal(owners, torch.arange(len(owners)))
        ordered, order = owners.sort(stable=True)
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("starts", torch.searchsorted(ordered, torch.arange(self.count)).int(), persistent=False)
        self.register_buffer("pool", functional.one_hot(owners).T.float().contiguous(), persistent=False)

    def forward(self, ids: Tensor, weights: Tensor | None = None) -> Tensor:
        """ids, weights [rows, tokens] -> [rows, F, D]. Features of one token need no weight."""
        table: Tensor = self.table
        if self.sparse and torch.is_grad_enabled():
            distinct, places = torch.unique(ids, return_inverse=True)
            table, ids = functional.embedding(distinct, table, sparse=True), places.int()
        if table.is_cpu and table.dtype == torch.float32 and not torch.compiler.is_exporting():
            end = torch.tensor([ids.numel()], dtype=torch.int32)
            firsts = torch.arange(0, ids.numel(), ids.shape[1], dtype=torch.int32)
            bounds = torch.cat([(firsts[:, None] + self.starts).flatten(), end])
            flat = torch.ones(ids.numel()) if weights is None else weights.index_select(1, self.order).flatten()
            sums: Tensor = _BagSum.apply(table, ids.index_select(1, self.order).flatten(), flat, bounds)  # type: ignore[no-untyped-call]
            return sums.view(len(ids), self.count, -1)
        rows = functional.embedding(ids, table)
        if self._one_each:
            return rows if weights is None else rows * weights[:, :, None]
        return (self.pool if weights is None else self.pool * weights[:, None, :]) @ rows


class SideFields(nn.Module):
    """The user's or the item's fields.

    With `plain_numbers`, a number is its scaled value times one vector, as in DeepFM, and has no bucket embedding.
    """

    missing_rows: Tensor

    def __init__(self, entity: Entity, bag: BagEncoder, size: int, plain_numbers: bool) -> None:
        super().__init__()
        self.entity = entity
        self.pooled = Pooled(bag.rows, size, bag.owners)
        self._plain = plain_numbers and len(bag.missing_number_rows) > 0
        missing_rows = np.full(len(bag.owners), np.iinfo(np.int32).max, np.int32)
        missing_rows[bag.bucket_tokens] = bag.missing_number_rows
        self.register_buffer("missing_rows", torch.from_numpy(missing_rows), persistent=False)

    def forward(self, x: Batch) -> Tensor:
        ids, weights = x[f"{self.entity}_ids"], x[f"{self.entity}_weights"]
        if self._plain:
            weights = weights * (ids <= self.missing_rows).to(weights.dtype)
        fields: Tensor = self.pooled(ids, weights)
        return fields


class Combines(nn.Module):
    """An embedding, starting at zero, for each frequent pair of codes. Any other pair reads a last row that stays zero.

    `slots[code % size]` holds `row - code`, so adding the code back gives the row for the pair that owns the slot, and
    something at least `size` away for any other. Of two frequent pairs that share a slot, the more frequent keeps it.
    A feature that reads a candidate's values brings whole codes, which are looked up in the same way.
    """

    slots: Tensor
    last: Tensor

    def __init__(self, encoder: Encoder, size: int) -> None:
        super().__init__()
        self.register_buffer("slots", torch.empty(0, dtype=torch.int32), persistent=False)
        self.register_buffer("last", torch.tensor(0, dtype=torch.int32), persistent=False)
        self.follow(pairs := encoder.vocabularies.pairs)
        summed, whole = encoder.crosses.combines, encoder.crosses.candidates.coded
        self._summed, self._whole = bool(summed), bool(whole)
        widths = [*(cross.tuples for cross in summed), *whole.values()]
        self.pooled = Pooled(len(pairs) + 1, size, np.repeat(np.arange(len(widths)), widths), spread=0)
        self._singles = len(list(takewhile(lambda width: width == 1, widths)))

    @staticmethod
    def slot_count(pairs: int) -> int:
        return 1 << min(max((16 * pairs).bit_length(), 16), CODE_BITS)

    def follow(self, pairs: Array) -> None:
        """Give slots to the pairs that have been appended since the last call. The table's rows are the caller's."""
        known = int(self.last)
        if len(self.slots) != (size := self.slot_count(len(pairs))):
            self.slots, known = torch.full((size,), _FREE, dtype=torch.int32), 0
        slots = self.slots.numpy()
        places, rows = np.unique(pairs[known:] % size, return_index=True)
        free = slots[places] == _FREE
        slots[places[free]] = (known + rows - pairs[known + rows])[free]
        self.last.fill_(len(pairs))

    def forward(self, x: Batch, squash: bool) -> Tensor:
        codes = x["user_codes"] + x["item_codes"] if self._summed else x["pair_codes"]
        if self._summed and self._whole:
            codes = torch.cat([codes, x["pair_codes"]], dim=1)
        owner = self.slots.gather(0, (codes % len(self.slots)).flatten()).view(-1, codes.shape[1])
        rows = torch.minimum((owner + codes).abs(), self.last)
        fields: Tensor = self.pooled(rows, (rows != self.last).float() if self.training else None)
        if squash and self._singles < self.pooled.count:
            return torch.cat([fields[:, : self._singles], linear_log(fields[:, self._singles :])], dim=1)
        return fields


class CrossFields(nn.Module):
    """The fields of the pair stage: combines and a candidate's categories, then matches, then the dense features."""

    mask: Tensor

    def __init__(self, encoder: Encoder, size: int, squash: bool) -> None:
        super().__init__()
        crosses = encoder.crosses
        self.combines = Combines(encoder, size) if crosses.combines or crosses.candidates.coded else None
        self._matches = [(cross.widths["user"], cross.widths["item"]) for cross in crosses.matches]
        self._counted, self._size, self._squash = bool(crosses.dense), size, squash
        widths = [MATCH_WIDTH] * len(crosses.matches) + list(crosses.dense.values())
        # Each value times a vector of its own, summed per feature, as one product with a block-diagonal matrix.
        standardised = *encoder.vectors.similarities, *encoder.timed["pair"], *crosses.candidates.numbers
        timed = sum(crosses.dense[name] for name in standardised)
        spreads = torch.tensor([_INITIAL_SPREAD] * (sum(widths) - timed) + [_TIMED_SPREAD] * timed)[:, None]
        self.vectors = nn.Parameter(torch.randn(sum(widths), size) * spreads) if widths else None
        blocks = np.repeat(np.eye(len(widths), dtype=np.float32), widths, axis=0)
        self.register_buffer("mask", torch.from_numpy(blocks)[:, :, None], persistent=False)

    def _values(self, x: Batch, dtype: torch.dtype) -> Tensor:
        values, user_start, item_start = [], 0, 0
        for user_width, item_width in self._matches:
            user = x["user_keys"][:, user_start : user_start + user_width]
            item = x["item_keys"][:, item_start : item_start + item_width]
            overlap = (item[:, :, None] == user[:, None, :]).flatten(1).to(dtype).sum(dim=1, keepdim=True)
            asked = (user >= 0).to(dtype).sum(dim=1, keepdim=True).clamp(min=1)
            values += [overlap.clamp(max=1), (overlap + 1).log(), overlap / asked]
            user_start, item_start = user_start + user_width, item_start + item_width
        return torch.cat([*values, x["pair_values"]] if self._counted else values, dim=1)

    def forward(self, x: Batch) -> Tensor | None:
        parts = [] if self.combines is None else [self.combines(x, self._squash)]
        if self.vectors is not None:
            matrix = (self.mask * self.vectors[:, None, :]).flatten(1)
            parts.append(torch.unflatten(self._values(x, self.vectors.dtype) @ matrix, 1, (-1, self._size)))
        return torch.cat(parts, dim=1) if len(parts) > 1 else next(iter(parts), None)


class Fields(nn.Module):
    """All three groups. With `squash`, a pooled cross, and a side that pools a list, pass through `linear_log`."""

    def __init__(self, encoder: Encoder, size: int, *, squash: bool = False, plain_numbers: bool = False) -> None:
        super().__init__()
        self.users = SideFields("user", encoder.bags["user"], size, plain_numbers)
        self.items = SideFields("item", encoder.bags["item"], size, plain_numbers)
        self.crosses = CrossFields(encoder, size, squash)
        self._squash = {entity: squash and bag.has_lists for entity, bag in encoder.bags.items()}
        self.counts = [self.users.pooled.count, self.items.pooled.count, len(encoder.crosses.names)]
        # Per field: its feature. A side with no feature has one constant field, whose name is None.
        sides: list[Sequence[str | None]] = [bag.names or [None] for bag in encoder.bags.values()]
        self.names = [*chain(*sides), *encoder.crosses.names]
        self.sizes = [count * size for count in self.counts]

    def user(self, x: Batch) -> Tensor:
        fields: Tensor = self.users(x)
        return linear_log(fields) if self._squash["user"] else fields

    def item(self, x: Batch) -> Tensor:
        fields: Tensor = self.items(x)
        return linear_log(fields) if self._squash["item"] else fields

    def cross(self, x: Batch) -> Tensor | None:
        fields: Tensor | None = self.crosses(x)
        return fields

    def flat(self, x: Batch) -> Tensor:
        """Every field of training rows, in the order of `names`."""
        return torch.cat([part for part in (self.user(x), self.item(x), self.cross(x)) if part is not None], dim=1)
