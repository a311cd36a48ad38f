"""The way of a whole layer's call: one lookup, one workspace, one plan.

Validating a call is left to the modules, and so is running GEMM by GEMM whatever has no such plan.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cudnn_srelu import compat
from cudnn_srelu.dispatch import observers
from cudnn_srelu.dispatch.call import CACHE_SIZE, rows_key
from cudnn_srelu.dispatch.prepared import Pick, address_picker
from cudnn_srelu.dispatch.spellings import FREED_BELOW, check_memory, check_tensor
from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import ELEMENTS, FLOATS, FP32, INT32, INT64, Element, block_format, ceil_div
from cudnn_srelu.formats.scale_layout import stored_shape
from cudnn_srelu.planning import Selection, settings
from cudnn_srelu.planning.active import Settings
from cudnn_srelu.planning.layers import select_layer
from cudnn_srelu.planning.selection import rules_agree
from cudnn_srelu.problem import Device, Matrix, Problem, Scales, Vector, describe_device
from cudnn_srelu.problem.counts import row_range
from cudnn_srelu.problem.layer import Layer, Routes

_VARIANTS = 16
_address_of = torch.Tensor.data_ptr


class LayerOptions(NamedTuple):
    up_format: str
    down_format: str
    out_dtype: torch.dtype
    allow_fp8: bool


class _Prepared(NamedTuple):
    matches: Callable[..., bool]
    layer: Layer | None  # None if the tensors are not laid out as a module stores them
    device: Device
    torch_device: torch.device
    selections: tuple[Selection, Selection] | None
    pick: Pick | None  # from the call's addresses, y's and the workspace's
    by_token: tuple[str, ...]  # the tensors beside x whose first axis counts the tokens


@functools.lru_cache(maxsize=CACHE_SIZE)
def _variants(*key: Hashable) -> list[_Prepared]:
    return []


def run_layer(tensors: dict[str, torch.Tensor], options: LayerOptions, is_valid: bool = True) -> torch.Tensor | None:
    """The outputs, in the shape of "x", or None. "x" is `(tokens, hidden)`, or contiguous with two axes of tokens.

    `tensors` has "x", then "prob" or "ids" and "weights" if any, and for "up" and "down" the packed bytes "up.b" and
    "up.sfb", "up.b_scale" and perhaps "up.bias". Unless the call `is_valid`, it runs only if one just like it was.
    """
    if (collected := observers.dry_calls.get()) is not None:
        return _run_dry(tensors, options, collected) if is_valid else None
    present = tuple(tensors.values())
    try:
        addresses, shape = [*map(_address_of, present)], tuple(present[0].shape)
    except RuntimeError:
        return None  # a tensor with no memory of its own, which the first GEMM will name
    if len(shape) == 2:
        tokens, strides = shape[0], (shape[1], 1)
    elif len(shape) == 3 and present[0].is_contiguous():
        tokens, strides = shape[0] * shape[1], (shape[1] * shape[2], shape[2], 1)  # type: ignore[assignment]
    else:
        return None
    misaligned = math.gcd(16, *addresses) < 16 and tuple(each % 16 for each in addresses)
    in_force = settings()
    key = options, in_force, misaligned, tensors["up.b"].shape, *tensors
    for prepared in _variants(key, rows_key(tokens)):
        if prepared.matches(*present):
            break
    else:
        if not is_valid:
            return None
        prepared = _find_or_plan(tensors, options, in_force, key)
    _, layer, device, torch_device, selections, pick, by_token = prepared
    if selections is None or pick is None:
        return None

    for name in by_token:
        if tensors[name].shape[0] != tokens:
            if not is_valid:
                return None
            refuse(name, f"of shape {tuple(tensors[name].shape)}", f"of {tokens} rows, as x is")
    if min(addresses) < FREED_BELOW:
        for name, tensor in tensors.items():
            check_memory(name, tensor)
    index = device.index
    if index is not None and compat.current_device() != index:
        with torch.cuda.device(index):
            return run_layer(tensors, options)
    plan: Any = selections[0].plan
    allocate = compat.allocator(torch_device, index)
    y = allocate(shape, strides, options.out_dtype)
    workspace = allocate((plan.workspace_size,), (1,), torch.uint8)
    addresses += _address_of(y), _address_of(workspace)
    plan.launch_at(pick(addresses), {"m": tokens, "alpha": 1.0}, 0 if index is None else compat.current_stream(index))
    if observers.records:
        assert layer is not None
        for problem, selection in zip(_gemms(layer, tokens), selections, strict=True):
            observers.report(observers.Launched(problem, device, selection))
    return y


def _gemms(layer: Layer, tokens: int) -> list[Problem]:
    rows = tokens * (layer.routes.top_k if layer.routes else 1)
    return [replace(problem, m=rows) for problem in (layer.up, layer.down)]


def _run_dry(tensors: dict[str, torch.Tensor], options: LayerOptions, collected: list[Any]) -> torch.Tensor | None:
    x, device = tensors["x"], describe_device(tensors["x"].device)
    layer = _describe(tensors, options, device, settings())
    if layer is None or not device.is_gpu:
        return None
    collected += [(problem, device) for problem in _gemms(layer, x.shape[:-1].numel())]
    return x.new_zeros(x.shape, dtype=options.out_dtype)


def _find_or_plan(tensors: dict[str, torch.Tensor], options: LayerOptions, in_force: Settings, key: Any) -> _Prepared:
    x, present = tensors["x"], tuple(tensors.values())
    for prepared in _variants(key, x.shape):
        if prepared.matches(*present):
            return prepared
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    device = describe_device(x.device)
    layer, selections = _describe(tensors, options, device, in_force), None
    if layer is not None and device.is_gpu:
        with torch.cuda.device(device.index):
            selections = select_layer(layer, device, in_force)
    shapes = [each.shape if "." in name else (None, *each.shape[1:]) for name, each in tensors.items()]
    strides: list[compat.Pattern] = [each.stride() for each in present]
    if x.ndim == 3:
        shapes[0], strides[0] = (None, None, x.shape[2]), (None, None, None)
    matcher, tokens = compat.layout_matcher(present, shapes, strides), x.shape[:-1].numel()
    pick = address_picker(selections[0].plan, [*tensors, "y"]) if selections else None
    by_token = tuple(name for name in ("prob", "ids", "weights") if name in tensors)
    prepared = _Prepared(matcher, layer, device, x.device, selections, pick, by_token)
    is_shared = layer is None or layer.token_counts == row_range(tokens)
    variants = _variants(key, rows_key(tokens) if is_shared else x.shape)
    variants[:] = [prepared, *variants[: _VARIANTS - 1]]
    return prepared


def _describe(
    tensors: dict[str, torch.Tensor], options: LayerOptions, device: Device, in_force: Settings
) -> Layer | None:
    x = tensors["x"].flatten(0, -2)
    tokens, counts = len(x), row_range(len(x))
    if not tokens or any(each.device != x.device for each in tensors.values()):
        return None
    routes = None
    if "ids" in tensors:
        ids, weights = tensors["ids"], tensors["weights"]
        routes = Routes(len(tensors["up.b"]), ids.shape[1], token_matrix(ids), token_matrix(weights))
    top_k, hidden, intermediate = routes.top_k if routes else 1, x.shape[1], tensors["up.b"].shape[1]
    up = _projection("up", tensors, options.up_format, counts[-1] * top_k, intermediate, hidden, routes)
    down = _projection("down", tensors, options.down_format, counts[-1] * top_k, hidden, intermediate, routes)
    if up is None or down is None:
        return None
    prob = tensors.get("prob")
    up = replace(
        up,
        a=up.a if routes else token_matrix(x),
        prob=None if prob is None else Vector(ELEMENTS[prob.dtype], prob.stride(0)),
        allow_fp8=options.allow_fp8,
    )
    down = replace(
        down,
        d=_by_row(ELEMENTS[options.out_dtype], down.n),
        prob=Vector(FP32, 1) if routes else None,
        activation="none",
        allow_fp8=options.allow_fp8,
        chained=True,
    )
    layer = Layer(up, down, counts, token_matrix(x), routes)
    if rules_agree(replace(up, m=counts[0] * top_k), up, device, in_force):
        return layer
    return Layer(*_gemms(layer, tokens), range(tokens, tokens + 1), layer.x, routes)  # type: ignore[call-arg,arg-type]


def _projection(
    name: str, tensors: dict[str, torch.Tensor], format_name: str, m: int, n: int, k: int, routes: Routes | None
) -> Problem | None:
    """With a compact A and D of the input's dtype. None unless its tensors are as a module stores them."""
    format, l = block_format(format_name), routes.experts if routes else 1
    data, scales, global_scale = (tensors[f"{name}.{role}"] for role in ("b", "sfb", "b_scale"))
    bias = tensors.get(f"{name}.bias")
    found = [(each.shape, each.dtype) for each in (data, scales, global_scale.reshape(-1))]
    stored = [
        ((l, n, k // format.element.packing), torch.uint8),
        (stored_shape(n, ceil_div(k, format.block), l), torch.uint8),
        ((l,), torch.float32),
    ]
    if found != stored or not all(each.is_contiguous() for each in (data, scales, global_scale)):
        return None
    if bias is not None and not (bias.is_contiguous() and bias.numel() == l * n and bias.dtype in FLOATS):
        return None
    element = ELEMENTS[tensors["x"].dtype]
    return Problem(
        m,
        n,
        k,
        l,
        a=_by_row(element, k),
        b=replace(Matrix.compact(format.element, n, k), alignment=_alignment(data)),
        d=_by_row(element, n),
        sfb=replace(Scales.swizzled(format, n, k), alignment=_alignment(scales)),
        b_scale=Vector(FP32, 0, 1),
        bias=None if bias is None else Vector(ELEMENTS[bias.dtype], 1, n),
        group_rows=Vector(INT32, 0, 1) if routes else None,
        grouping="contiguous" if routes else "dense",
    )


def _by_row(element: Element, columns: int) -> Matrix:
    """Compact. It has one batch, and a stride for that would belong to one count."""
    return Matrix(element, (columns, 1, 0))


def token_matrix(tensor: torch.Tensor) -> Matrix:
    """Of `(tokens, columns)` values or expert ids."""
    element = INT64 if tensor.dtype == torch.int64 else ELEMENTS[tensor.dtype]
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    # The stride of an axis of size 1 is arbitrary, and must not ask for another plan.
    strides = row_stride if rows > 1 else columns, column_stride if columns > 1 else 1, 0
    return Matrix(element, strides, alignment=_alignment(tensor))


def _alignment(tensor: torch.Tensor) -> int:
    return math.gcd(tensor.data_ptr(), 16)
