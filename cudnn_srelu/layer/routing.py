"""Top-k routing as two steps of their own, for experts whose GEMMs run one by one and for their backward pass.

A slot is one choice of one token. Neither step reads the device or adds with atomics.
"""

from typing import NamedTuple

import torch

from cudnn_srelu.dispatch.auxiliary_entry import AuxiliaryEntry, Described
from cudnn_srelu.dispatch.entry import compact
from cudnn_srelu.dispatch.geometry import Layouts
from cudnn_srelu.formats import ELEMENTS
from cudnn_srelu.problem.auxiliary import Combine, Route
from cudnn_srelu.problem.counts import row_range
from cudnn_srelu.problem.layer import Routes


class Routed(NamedTuple):
    """The slots as rows, in a stable order by expert. Those that name no expert come last, and hold zeros."""

    gathered: torch.Tensor  # (slots, hidden)
    ends: torch.Tensor  # int32: each expert's end row
    row_experts: torch.Tensor  # int32; the number of experts for a row that has none
    row_weights: torch.Tensor  # fp32
    slot_rows: torch.Tensor  # int32 (tokens, top_k): each slot's row

    def for_each_row(self, values: torch.Tensor) -> torch.Tensor:
        """Picks from values that have a leading axis of experts. A row that has no expert takes the last one's."""
        return values[self.row_experts.clamp(0, len(values) - 1)]


def route(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Routed:
    """Sorts 16-bit `(tokens, hidden)` rows by their `(tokens, top_k)` ids and weights."""
    return Routed(**_ROUTE({"x": x, "ids": ids, "weights": weights}, experts))


def combine(by_row: torch.Tensor, ids: torch.Tensor, routed: Routed) -> torch.Tensor:
    """Adds up each token's contiguous rows in fp32. Rows that have no expert are not read."""
    tensors = {"by_row": by_row.view(*ids.shape, by_row.shape[1]), "ids": ids, "slot_rows": routed.slot_rows}
    return _COMBINE(tensors, len(routed.ends))["y"]


def _describe_route(given: Layouts, experts: int) -> Described:
    x, ids = given["x"], given["ids"]
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    routes = Routes(experts, top_k, ids.as_rows(), given["weights"].as_rows())
    return Route(row_range(tokens), hidden, experts, x.as_rows(), routes), lambda m: {
        "gathered": compact((m * top_k, hidden), x.dtype),
        "ends": compact((experts,), torch.int32),
        "row_experts": compact((m * top_k,), torch.int32),
        "row_weights": compact((m * top_k,), torch.float32),
        "slot_rows": compact((m, top_k), torch.int32),
    }


def _describe_combine(given: Layouts, experts: int) -> Described:
    (tokens, top_k, n), dtype = given["by_row"].shape, given["by_row"].dtype
    task = Combine(row_range(tokens), n, experts, ELEMENTS[dtype], Routes(experts, top_k, given["ids"].as_rows()))
    return task, lambda m: {"y": compact((m, n), dtype)}


_ROUTE = AuxiliaryEntry(_describe_route, by_row=("x", "ids", "weights"))
_COMBINE = AuxiliaryEntry(_describe_combine, by_row=("by_row", "ids", "slot_rows"))
