"""From ordinary tensors to block-scaled operands, and back."""

import math
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.errors import check_choice
from cudnn_srelu.formats import (
    E4M3,
    ELEMENTS,
    BlockFormat,
    BlockScaledTensor,
    Element,
    block_format,
    ceil_div,
    empty_scales,
    swizzle,
)
from cudnn_srelu.formats.blocks import slabs
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.tensor import DEQUANTIZE, dequantize_in_torch, empty_values, global_scale_of, scale_strides
from cudnn_srelu.problem import Device, Matrix, Scales, describe_device
from cudnn_srelu.problem.counts import row_range

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

SCALE_RULES = ("ceil", "best")


def quantize(
    x: torch.Tensor, format: str, *, global_scale: torch.Tensor | float | None = None, scales: str = "ceil"
) -> BlockScaledTensor:
    """Quantize `(rows, K)` or `(L, rows, K)` along K to `"nvfp4"`, `"mxfp4"` or `"mxfp8"`.

    `global_scale` is NVFP4's multiplier: a number, or an fp32 tensor with one value or one for each batch. By
    default it maps the largest finite magnitude of `x` to the top of the format's range.

    `scales="ceil"` gives each block the smallest scale that clips nothing. `"best"` searches for the scale with the
    least squared error, which takes longer and suits weights.
    """
    blocks = block_format(format)
    check_choice("scales", scales, SCALE_RULES)
    _check_values(x, blocks)
    scale = None if global_scale is None else _checked_global_scale(global_scale, x, blocks)
    if not torch.compiler.is_compiling():
        check_memory("x", x)
        if scale is not None:
            check_memory("global_scale", scale)
    values = x.detach().resolve_neg()
    batched = values if x.ndim == 3 else values[None]
    run = _quantize_op if torch.compiler.is_compiling() else _quantize
    data, codes, scale = run(batched, blocks.name, scale, scales == "best")
    return BlockScaledTensor(
        data.view(blocks.element.dtype), codes.view(blocks.scale.dtype), scale, blocks.name, x.ndim == 3
    )


def _check_values(x: torch.Tensor, format: BlockFormat) -> None:
    if not isinstance(x, torch.Tensor):
        raise ValueError(f"x is a {type(x).__name__}; it must be a torch tensor")
    if x.layout != torch.strided:
        raise ValueError(f"x is {x.layout}; it must be dense")
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (rows, K) or (L, rows, K)")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        raise ValueError(f"x is {x.dtype}; it must be bfloat16, float16, float32 or float64")
    if x.shape[-1] % format.element.packing:
        raise ValueError(f"x has K = {x.shape[-1]}; {format.name} packs two values in a byte, so K must be even")


def _checked_global_scale(scale: torch.Tensor | float, x: torch.Tensor, format: BlockFormat) -> torch.Tensor:
    if format.scale != E4M3:
        raise ValueError(f"global_scale was given, but {format.name} has none; only nvfp4 takes one")
    if not isinstance(scale, torch.Tensor):
        return global_scale_of(scale, x.device)
    batch = x.shape[0] if x.ndim == 3 else 1
    if scale.dtype != torch.float32 or scale.device != x.device or scale.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"global_scale is {scale.dtype} {tuple(scale.shape)} on {scale.device}; "
            f"it must be float32, () or ({batch},), on {x.device}"
        )
    return scale.detach().contiguous()


def empty_parts(x: torch.Tensor, name: str, global_scale: torch.Tensor | None, best: bool = False) -> Parts:
    """Bytes, since torch's compiler knows neither FP4 nor E8M0 well."""
    format = block_format(name)
    batch, rows, k = x.shape
    data = x.new_empty((batch, rows, k // format.element.packing), dtype=torch.uint8).permute(1, 2, 0)
    scales = empty_scales(rows, ceil_div(k, format.block), batch, torch.uint8, x.device)
    return data, scales, x.new_empty(() if global_scale is None else global_scale.shape, dtype=torch.float32)


def _quantize(x: torch.Tensor, name: str, global_scale: torch.Tensor | None, best: bool) -> Parts:
    parts, format, device = empty_parts(x, name, global_scale), block_format(name), describe_device(x.device)
    if device.arch >= 80 and x.numel():
        with torch.cuda.device(x.device):
            _quantize_on_gpu(x.float() if x.dtype == torch.float64 else x, format, global_scale, best, parts, device)
    else:
        _quantize_in_torch(x, format, global_scale, best, parts)
    return parts


def _quantize_on_gpu(
    x: torch.Tensor, format: BlockFormat, global_scale: torch.Tensor | None, best: bool, parts: Parts, device: Device
) -> None:
    from cudnn_srelu.lowering.quantize import quantize_plan

    (batch, rows, k), layout = x.shape, _layout(x.permute(1, 2, 0), ELEMENTS[x.dtype])
    scale_count = 0 if global_scale is None else global_scale.numel()
    counts = row_range(rows) if batch == 1 else range(rows, rows + 1)
    plan = quantize_plan((batch, counts, k), layout, format, scale_count, device, best)
    workspace = x.new_empty(plan.workspace_size, dtype=torch.uint8) if plan.workspace_size else None
    tensors: Any = {
        "values": x,
        "given_scale": global_scale,
        "data": parts[0],
        "scales": parts[1],
        "global_scale": parts[2],
    }
    plan.launch(tensors, {"m": rows}, workspace, compat.current_stream(x.get_device()))


def _layout(matrix: torch.Tensor, element: Element) -> Matrix:
    """Of a `(rows, columns, L)` tensor."""
    row_stride, column_stride, batch_stride = matrix.stride()
    batch_stride *= matrix.shape[2] > 1  # that of a single batch would tie a plan to one row count
    return Matrix(element, (row_stride, column_stride, batch_stride), alignment=math.gcd(matrix.data_ptr(), 16))


def _quantize_in_torch(
    x: torch.Tensor, format: BlockFormat, global_scale: torch.Tensor | None, best: bool, parts: Parts
) -> None:
    """A slab at a time, so that it needs little memory beside the result."""
    if global_scale is None:
        global_scale = x.new_ones((), dtype=torch.float32)
        if format.scale == E4M3 and x.numel():
            peak = torch.stack([x[slab].float().abs().nan_to_num_(0.0, 0.0).amax() for slab in slabs(*x.shape)]).amax()
            scaled = (peak / (format.element.largest * format.scale.largest)).clamp(min=torch.finfo(peak.dtype).tiny)
            global_scale = torch.where(peak > 0, scaled, 1.0)
    inverses = global_scale.reciprocal().reshape(-1, 1, 1).expand(len(x), 1, 1)
    data = parts[0].permute(2, 0, 1)
    scales = data.new_empty((*x.shape[:2], ceil_div(x.shape[2], format.block)))
    for slab in slabs(*x.shape):
        encoded = format.encode(x[slab].float() * inverses[slab[0]], best)
        data[slab], scales[slab] = (each.view(torch.uint8) for each in encoded)
    parts[1].copy_(swizzle(scales))
    parts[2].copy_(global_scale)


_quantize_op = torch.library.custom_op("cudnn_srelu::quantize", _quantize, mutates_args=())
_quantize_op.register_fake(empty_parts)


def dequantize_on_gpu(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, name: str, dtype: torch.dtype
) -> torch.Tensor:
    """`BlockScaledTensor.dequantize` of CUDA tensors."""
    format, device = block_format(name), describe_device(data.device)
    if device.arch < 80 or not data.numel():
        return dequantize_in_torch(data, scales, global_scale, name, dtype)
    from cudnn_srelu.lowering.quantize import dequantize_plan

    values = empty_values(data, scales, global_scale, name, dtype)
    strides = scale_strides(BlockScaledTensor(data, scales, global_scale, name, True))
    layouts = _layout(data, format.element), Scales(format.scale, format.block, strides, alignment=1)
    factors = global_scale.reshape(-1)
    with torch.cuda.device(data.device):
        plan = dequantize_plan(values.shape, *layouts, factors.stride(0) if len(factors) > 1 else 0, dtype, device)
        tensors = {"data": data, "scales": scales, "global_scale": factors, "values": values}
        plan.launch(tensors, {}, None, compat.current_stream(data.get_device()))
    return values


torch.library.impl(DEQUANTIZE, "cuda", dequantize_on_gpu)
