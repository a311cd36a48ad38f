"""The way of every call: find or make its plan, allocate, launch.

The warm path is a few microseconds of Python, so it is written flat.
"""

import functools
from collections.abc import Hashable
from math import gcd
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch import ahead
from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.dispatch.observers import dry_calls, records, zeroed
from cudnn_srelu.dispatch.prepared import Prepared, Validated, given_layouts, plan, validate, with_rows
from cudnn_srelu.dispatch.spellings import FREED_BELOW
from cudnn_srelu.dispatch.streams import current_handle, switched_to
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.planning import settings
from cudnn_srelu.problem.counts import row_range

CACHE_SIZE = 4096
_VARIANTS = 16

_address_of = torch.Tensor.data_ptr


@functools.lru_cache(maxsize=CACHE_SIZE)
def _variants(*key: Hashable) -> list[Prepared]:
    """The prepared calls that agree in all that is quick to hash. Their matchers tell them apart."""
    return []


rows_key = functools.lru_cache(maxsize=1 << 15)(lambda m: row_range(m).stop)


def run(call: Call) -> dict[str, Any]:
    """Launch one call. Returns its tensors by role, those that it allocated included."""
    entry, given, outputs, options, scalars, stream = call
    if (collected := dry_calls.get()) is not None:
        return _run_dry(call, collected)
    tensors = {role: tensor for role, tensor in given.items() if tensor is not None}
    present = tuple(tensors.values())
    try:
        addresses = [*map(_address_of, present)]
        misaligned = gcd(16, *addresses) < 16 and tuple(each % 16 for each in addresses)
        shape = tensors["a"].shape
        m = shape[0]
        weights = tensors["b" if "b" in tensors else "b_ptrs"]
        key = entry, options, settings(), misaligned, weights.shape, *tensors, *outputs, *outputs.values()
        variants = _variants(key, rows_key(m))
    except (TypeError, LookupError, RuntimeError):
        validate(call, given_layouts(call))  # names the argument at fault
        raise

    for prepared in variants:
        if prepared.matches(*present):
            for role, axis, step in prepared.row_axes:
                if tensors[role].shape[axis] != -(-m // step):
                    break
            else:
                break
    else:
        prepared = _find_or_plan(call, present, key, shape)
        m = m if len(prepared.row_counts) > 1 else prepared.row_counts[0]
    _, _, _, lay_out, check_overlap, torch_device, index, planned, pick = prepared

    if min(addresses) < FREED_BELOW:
        names = entry.names(options)
        for role, tensor in tensors.items():
            check_memory(names[role], tensor)
    if check_overlap is not None:
        check_overlap(addresses)
    handle = current_handle(index, torch_device, stream)
    if handle is None:
        with switched_to(torch_device, stream):
            return run(call._replace(stream=None))
    allocate, scalars = compat.allocator(torch_device, index), {"m": m, **scalars}
    made = []
    for role, size, strides in lay_out(m):
        tensors[role] = output = allocate(size, strides, outputs[role])  # type: ignore[arg-type]
        made.append(_address_of(output))
    if pick is None or records:
        planned.launch(tensors, scalars, allocate, handle)
        return tensors
    kernels: Any = planned.selection.plan
    if workspace_size := kernels.workspace_size:
        workspace = allocate((workspace_size,), (1,), torch.uint8)
    kernels.launch_at(pick([*addresses, *made, workspace_size and _address_of(workspace)]), scalars, handle)
    return tensors


def _find_or_plan(call: Call, present: tuple[torch.Tensor, ...], key: Hashable, shape: torch.Size) -> Prepared:
    for prepared in _variants(key, shape):
        if prepared.matches(*present):
            return prepared
    kernels, validated = ahead.kernels_built(), validate(call, given_layouts(call))
    prepared = plan(call, validated)
    is_shared = prepared.row_counts == row_range(shape[0])
    _keep(prepared, _variants(key, rows_key(shape[0]) if is_shared else shape))
    if ahead.kernels_built() > kernels and is_shared:
        tallest = with_rows(validated, ahead.MOST_ROWS).values()
        family = key, *((each.shape, each.used_strides, each.dtype, each.device) for each in tallest)
        ahead.plan_other_counts(family, shape[0], functools.partial(_prepare_ahead, call, validated, key))
    return prepared


def _prepare_ahead(call: Call, like: Validated, key: Hashable, m: int) -> Any:
    validated = validate(call, with_rows(like, m))
    if validated.check_overlap or validated.problem.row_counts != row_range(m) or not ahead.is_quick(*validated[:2]):
        return None
    prepared = plan(call, validated)
    if prepared.row_counts != row_range(m) or prepared.pick is None:
        return None
    _keep(prepared, _variants(key, rows_key(m)))
    return prepared.planned.selection.plan


def _keep(prepared: Prepared, variants: list[Prepared]) -> None:
    variants[:] = [prepared, *variants[: _VARIANTS - 1]]


def _run_dry(call: Call, collected: list[Any]) -> dict[str, Any]:
    validated = validate(call, given_layouts(call))
    collected.append((validated.problem, validated.device))
    allocate = compat.allocator(validated.given["a"].device, None)
    zeros = {role: zeroed(allocate(each.shape, each.strides, each.dtype)) for role, each in validated.outputs.items()}
    return {**call.tensors, **zeros}
