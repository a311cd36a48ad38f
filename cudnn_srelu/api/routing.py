"""Top-k routing as two steps of their own, for expert layers whose GEMMs run one by one.

A slot is one choice of one token. Neither step reads the device or adds with atomics.
"""

from typing import Any, NamedTuple

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch.layer_validation import token_matrix
from cudnn_srelu.dispatch.spellings import check_tensor
from cudnn_srelu.problem import describe_device
from cudnn_srelu.problem.counts import row_range
from cudnn_srelu.problem.layer import Routes


class Routed(NamedTuple):
    """The slots as rows, in a stable order by expert. Those that name no expert come last, and hold zeros."""

    gathered: torch.Tensor  # (slots, hidden)
    ends: torch.Tensor  # int32: each expert's end row
    row_experts: torch.Tensor  # int32; the number of experts for a row that has none
    row_weights: torch.Tensor  # fp32
    slot_rows: torch.Tensor  # int32: each slot's row


def route(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Routed:
    """`x` is 16-bit `(tokens, hidden)`; `ids` and `weights` are `(tokens, top_k)`. It has no gradient."""
    run = _route_op if torch.compiler.is_compiling() else _route
    return Routed(*run(x.detach(), ids, weights.detach(), experts))


def combine(by_row: torch.Tensor, ids: torch.Tensor, slot_rows: torch.Tensor, experts: int) -> torch.Tensor:
    """Each token's rows, added in fp32. Rows that have no expert are not read. It has no gradient."""
    run = _combine_op if torch.compiler.is_compiling() else _combine
    return run(by_row.detach(), ids, slot_rows, experts)


def _empty_routed(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> list[torch.Tensor]:
    slots = ids.numel()
    vectors = (experts, torch.int32), (slots, torch.int32), (slots, torch.float32), (slots, torch.int32)
    return [x.new_empty((slots, x.shape[1])), *(x.new_empty(size, dtype=dtype) for size, dtype in vectors)]


def _route(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> list[torch.Tensor]:
    given = {"x": x, "ids": ids, "weights": weights}
    for name, tensor in given.items():
        check_tensor(name, tensor)
    device = describe_device(x.device)
    if device.arch < 80 or not len(x):
        return _route_in_torch(x, ids, weights, experts)
    from cudnn_srelu.lowering.routing import route_plan

    routes = Routes(experts, ids.shape[1], token_matrix(ids), token_matrix(weights))
    routed = _empty_routed(x, ids, weights, experts)
    with torch.cuda.device(x.device):
        plan = route_plan(routes, row_range(len(x)), token_matrix(x), x.shape[1], device)
        launch(plan, given | dict(zip(Routed._fields, routed, strict=True)), len(x))
    return routed


def _route_in_torch(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int) -> list[torch.Tensor]:
    row_experts, slots = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().int().sort(stable=True)
    every_expert = torch.arange(experts, dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(row_experts, every_expert, right=True, out_int32=True)
    gathered = x.index_select(0, slots // ids.shape[1]).masked_fill_((row_experts == experts)[:, None], 0)
    return [gathered, ends, row_experts, weights.flatten().float()[slots], slots.argsort().int()]


def _empty_combined(by_row: torch.Tensor, ids: torch.Tensor, slot_rows: torch.Tensor, experts: int) -> torch.Tensor:
    return by_row.new_empty((ids.shape[0], by_row.shape[1]))


def _combine(by_row: torch.Tensor, ids: torch.Tensor, slot_rows: torch.Tensor, experts: int) -> torch.Tensor:
    device, n = describe_device(by_row.device), by_row.shape[1]
    if device.arch < 80 or not len(ids):
        by_slot = by_row.index_select(0, slot_rows).view(*ids.shape, n)
        return by_slot.masked_fill_(((ids < 0) | (ids >= experts))[..., None], 0).sum(1, dtype=by_row.dtype)
    from cudnn_srelu.lowering.routing import combine_plan

    routes, y = Routes(experts, ids.shape[1], token_matrix(ids)), _empty_combined(by_row, ids, slot_rows, experts)
    with torch.cuda.device(by_row.device):
        plan = combine_plan(routes, row_range(len(ids)), token_matrix(by_row), n, device)
        launch(plan, {"ids": ids, "slot_rows": slot_rows, "by_row": by_row, "y": y}, len(ids))
    return y


def launch(plan: Any, tensors: dict[str, torch.Tensor], m: int) -> None:
    """A `KernelPlan` for `m` rows, with a workspace of its own, on the current stream."""
    like = next(iter(tensors.values()))
    workspace = like.new_empty(plan.workspace_size, dtype=torch.uint8) if plan.workspace_size else None
    plan.launch(tensors, {"m": m}, workspace, compat.current_stream(like.get_device()))


_route_op = torch.library.custom_op("cudnn_srelu::route", _route, mutates_args=())
_route_op.register_fake(_empty_routed)
_combine_op = torch.library.custom_op("cudnn_srelu::combine", _combine, mutates_args=())
_combine_op.register_fake(_empty_combined)
