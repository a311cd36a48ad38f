"""From a module's tensors to a Layer, if they are laid out as one plan needs them."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from cudnn_srelu.formats import ELEMENTS, FLOATS, FP32, INT32, INT64, Element, block_format, ceil_div
from cudnn_srelu.formats.scale_layout import stored_shape
from cudnn_srelu.planning.active import Settings
from cudnn_srelu.planning.selection import rules_agree
from cudnn_srelu.problem import Device, Matrix, Problem, Scales, Vector
from cudnn_srelu.problem.counts import row_range
from cudnn_srelu.problem.layer import Layer, Routes


class LayerOptions(NamedTuple):
    up_format: str
    down_format: str
    out_dtype: torch.dtype
    allow_fp8: bool


def describe_layer(
    tensors: dict[str, torch.Tensor], tokens: int, options: LayerOptions, device: Device, in_force: Settings
) -> Layer | None:
    """For so many tokens, laid out as those in `tensors` are."""
    x, counts = tensors["x"].flatten(0, -2), row_range(tokens)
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
    return Layer(*layer.gemms(tokens), range(tokens, tokens + 1), layer.x, routes)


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
