"""The way of a whole layer's call: one lookup, one workspace, one plan.

Validating a call is left to the modules, and so is running GEMM by GEMM whatever has no such plan.
"""

import functools
from collections.abc import Callable, Hashable
from math import gcd
from typing import Any, NamedTuple

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch import ahead
from cudnn_srelu.dispatch.call import CACHE_SIZE, rows_key
from cudnn_srelu.dispatch.layer_validation import LayerOptions, describe_layer
from cudnn_srelu.dispatch.observers import Launched, dry_calls, records, report
from cudnn_srelu.dispatch.prepared import Pick, address_picker
from cudnn_srelu.dispatch.repeat import Repeat, repeater
from cudnn_srelu.dispatch.spellings import FREED_BELOW, check_memory, check_tensor
from cudnn_srelu.errors import refuse
from cudnn_srelu.planning import Selection, settings
from cudnn_srelu.planning.layers import select_layer
from cudnn_srelu.problem import Device, describe_device
from cudnn_srelu.problem.counts import row_range
from cudnn_srelu.problem.layer import Layer

_VARIANTS = 16
_BY_TOKEN = ("prob", "ids", "weights")  # the tensors beside x whose first axis counts the tokens
_address_of = torch.Tensor.data_ptr


class Ready(NamedTuple):
    """Runs the calls whose tensors it matches."""

    matches: Callable[..., bool]
    device_index: int | None
    torch_device: torch.device
    plan: Any  # None if the GEMMs must run one by one
    pick: Pick  # from the call's addresses, y's and the workspace's
    report: Callable[[int], None]  # the launches for so many tokens, to whoever is recording


@functools.lru_cache(maxsize=CACHE_SIZE)
def _variants(*key: Hashable) -> list[Ready]:
    return []


def run_layer(
    tensors: dict[str, torch.Tensor], options: LayerOptions, remember: Callable[[Repeat], None] | None = None
) -> torch.Tensor | None:
    """The outputs, in the shape of "x", or None. "x" is `(tokens, hidden)`, or contiguous with two axes of tokens.

    `tensors` has "x", then "prob" or "ids" and "weights" if any, and for "up" and "down" the packed bytes "up.b" and
    "up.sfb", "up.b_scale" and perhaps "up.bias". `remember` is given a quicker way to make this call again.
    """
    present = tuple(tensors.values())
    tokens = present[0].shape[:-1].numel()
    if (collected := dry_calls.get()) is not None:
        return _run_dry(tensors, tokens, options, collected)
    try:
        addresses = [*map(_address_of, present)]
    except RuntimeError:
        return None  # a tensor with no memory of its own, which the first GEMM will name
    misaligned = gcd(16, *addresses) < 16 and tuple(each % 16 for each in addresses)
    key = options, settings(), misaligned, tensors["up.b"].shape, *tensors
    for ready in _variants(key, rows_key(tokens)):
        if ready.matches(*present):
            break
    else:
        ready = _find_or_plan(tensors, tokens, key)
    if ready.plan is None:
        return None

    for name in _BY_TOKEN:
        if name in tensors and tensors[name].shape[0] != tokens:
            refuse(name, f"of shape {tuple(tensors[name].shape)}", f"of {tokens} rows, as x is")
    if min(addresses) < FREED_BELOW:
        for name, tensor in tensors.items():
            check_memory(name, tensor)
    _, index, torch_device, plan, pick, report_launches = ready
    if index is not None and compat.current_device() != index:
        with torch.cuda.device(index):
            return run_layer(tensors, options)
    allocate, shape = compat.allocator(torch_device, index), tuple(present[0].shape)
    y = allocate(shape, (shape[1], 1) if len(shape) == 2 else (shape[1] * shape[2], shape[2], 1), options.out_dtype)
    workspace = allocate((plan.workspace_size,), (1,), torch.uint8)
    addresses += _address_of(y), _address_of(workspace)
    plan.launch_at(pick(addresses), {"m": tokens, "alpha": 1.0}, 0 if index is None else compat.current_stream(index))
    if records:
        report_launches(tokens)
    if remember is not None and not misaligned and not compat.is_autocasting():
        remember(repeater(tensors, y, plan, index, report_launches))
    return y


def _run_dry(
    tensors: dict[str, torch.Tensor], tokens: int, options: LayerOptions, collected: list[Any]
) -> torch.Tensor | None:
    x, device = tensors["x"], describe_device(tensors["x"].device)
    layer = describe_layer(tensors, tokens, options, device, settings())
    if layer is None or not device.is_gpu:
        return None
    collected += [(problem, device) for problem in layer.gemms(tokens)]
    return x.new_zeros(x.shape, dtype=options.out_dtype)


def _find_or_plan(tensors: dict[str, torch.Tensor], tokens: int, key: Any) -> Ready:
    (options, in_force, *_), x, present = key, tensors["x"], tuple(tensors.values())
    for ready in _variants(key, x.shape):
        if ready.matches(*present):
            return ready
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    device, matches, names = describe_device(x.device), _matcher(tensors), [*tensors, "y"]

    def describe(count: int) -> Layer | None:
        return describe_layer(tensors, count, options, device, in_force)

    def prepare(layer: Layer | None, count: int) -> Ready:
        selections: Any = None
        if layer is not None and device.is_gpu:
            with torch.cuda.device(device.index):
                selections = select_layer(layer, device, in_force)
        plan = selections and selections[0].plan
        is_shared = layer is None or layer.token_counts == row_range(count)
        pick: Any = address_picker(plan, names)
        report_launches = functools.partial(_report, layer, device, selections)
        ready = Ready(matches, device.index, x.device, plan, pick, report_launches)
        variants = _variants(key, rows_key(count) if is_shared else x.shape)
        variants[:] = [ready, *variants[: _VARIANTS - 1]]
        return ready

    def prepare_ahead(count: int) -> Any:
        layer = describe(count)
        is_shared = layer is not None and layer.token_counts == row_range(count)
        if layer and is_shared and all(ahead.is_quick(each, device) for each in (layer.up, layer.down)):
            return prepare(layer, count).plan
        return None

    kernels = ahead.kernels_built()
    ready = prepare(describe(tokens), tokens)
    # A single row's stride is in the matcher, but not in the layer.
    is_typical = tokens > 1 or all(each.stride(0) == each.shape[1] for each in present if each.ndim == 2)
    if ahead.kernels_built() > kernels and is_typical:
        ahead.plan_other_counts((key, x.ndim, describe(ahead.MOST_ROWS)), tokens, prepare_ahead)
    return ready


def _matcher(tensors: dict[str, torch.Tensor]) -> Callable[..., bool]:
    """For any number of tokens."""
    shapes = [each.shape if "." in name else (None, *each.shape[1:]) for name, each in tensors.items()]
    strides: list[compat.Pattern] = [each.stride() for each in tensors.values()]
    if tensors["x"].ndim == 3:
        shapes[0], strides[0] = (None, None, tensors["x"].shape[2]), (None, None, None)
    return compat.layout_matcher(list(tensors.values()), shapes, strides)


def _report(layer: Any, device: Device, selections: tuple[Selection, Selection], tokens: int) -> None:
    for problem, selection in zip(layer.gemms(tokens), selections, strict=True):
        report(Launched(problem, device, selection))
