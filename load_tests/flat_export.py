"""The reference model's weights as the peers serve them: one fp32 graph that computes every layer per candidate."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from reference import VARIANTS, network
from torch import Tensor, nn
from torch.nn import functional
from workload import CROSSES, NUMBERS, Workload, pairs_of, values_of

from coldrank.features.crosses import ENTITIES
from coldrank.features.values import Columns, to_keys
from coldrank_export.graphs import OPSET
from coldrank_export.staged import to_torch


class Flat(nn.Module):
    """The user is looked up once, then repeated for every candidate. Numbers are a side's last features."""

    def __init__(self, model: Any, table: Tensor, slopes: dict[str, Tensor]) -> None:
        super().__init__()
        self.table, self.slopes = nn.Parameter(table), nn.ParameterDict(slopes)
        self.weight, self.bias = nn.Parameter(torch.cat(list(model.first.weights), dim=1)), model.first.bias
        self.rest, self.user_factor, self.item_factor = model.rest, model.user_factor, model.item_factor

    def _side(self, entity: str, ids: Tensor, ranks: Tensor) -> Tensor:
        count = ranks.shape[1]
        numbers = functional.embedding(ids[:, -count:], self.table) + ranks[:, :, None] * self.slopes[entity]
        return torch.cat([functional.embedding(ids[:, :-count], self.table), numbers], dim=1).flatten(1)

    def forward(
        self, user_ids: Tensor, user_ranks: Tensor, item_ids: Tensor, item_ranks: Tensor, cross_ids: Tensor
    ) -> Tensor:
        user, item = self._side("user", user_ids, user_ranks), self._side("item", item_ids, item_ranks)
        crosses = functional.embedding(cross_ids, self.table).flatten(1)
        fields = torch.cat([user.expand(item.shape[0], -1), item, crosses], dim=1)
        logits = self.rest(functional.linear(fields, self.weight, self.bias))
        return torch.sigmoid(logits + self.item_factor(item) @ self.user_factor(user).T).flatten()


def _flatten(model: Any, workload: Workload) -> tuple[Flat, dict[str, Any]]:
    """Copy out the embedding of every value and of every pair of values, and note where each feature's block starts."""
    encoder = workload.snapshot.encoder
    blocks: list[Tensor] = []
    layout: dict[str, Any] = {"user": {}, "item": {}, "crosses": []}
    slopes: dict[str, list[Tensor]] = {"user": [], "item": []}

    def encoded(columns: Columns) -> dict[str, Tensor]:
        count = len(next(iter(columns.values())))
        return to_torch(encoder.encode(encoder.blank(count) | columns, count))

    def placed(block: Tensor) -> dict[str, int]:
        blocks.append(block)
        return {"offset": sum(map(len, blocks[:-1]))}

    for entity, population in zip(ENTITIES, (workload.users, workload.items), strict=True):
        bag, table = encoder.bags[entity], getattr(model.fields, f"{entity}s").pooled.table
        for position, name in enumerate(bag.names):
            if name in NUMBERS[entity]:
                known: dict[str, Any] = {"edges": encoder.statistics.edges[name]}
                column = np.array(known["edges"])
            else:
                known = {"values": population.ids.tolist() if name == f"{entity}_id" else values_of(name)}
                column = to_keys(known["values"])
            ids = encoded({name: column[:, None]})[f"{entity}_ids"][:, bag.owners == position]
            layout[entity][name] = known | placed(table[ids[:, 0]])
            slopes[entity] += [table[row] for row in ids[0, 1:]]  # a number's second token is weighted by its rank
    for position, (user, item) in enumerate(CROSSES):
        block = model.fields.cross(encoded(pairs_of(user, item)))[:, position]
        layout["crosses"].append({"user": user, "item": item} | placed(block))
    return Flat(model, torch.cat(blocks), {entity: torch.stack(each) for entity, each in slopes.items()}), layout


@torch.no_grad()
def write_flat(folder: Path) -> None:
    """`layout.json` comes last, so that it marks a finished folder."""
    flat, layout = _flatten(*network(VARIANTS["cold"]))
    inputs = {}
    for entity, rows in (("user", 1), ("item", 7)):
        inputs[f"{entity}_ids"] = torch.zeros(rows, len(layout[entity]), dtype=torch.int32)
        inputs[f"{entity}_ranks"] = torch.zeros(rows, len(NUMBERS[entity]))
    inputs["cross_ids"] = torch.zeros(7, len(CROSSES), dtype=torch.int32)
    candidates = torch.export.Dim("candidates")
    folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            flat.eval(),
            tuple(inputs.values()),
            folder / "flat.onnx",
            input_names=list(inputs),
            dynamic_shapes=[None if name.startswith("user") else {0: candidates} for name in inputs],
            opset_version=OPSET,
            external_data=False,
            verbose=False,
        )
    (folder / "layout.json").write_text(json.dumps(layout))
