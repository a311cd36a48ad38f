"""From ordinary tensors to block-scaled operands, and back."""

from dataclasses import replace

import torch

from cudnn_srelu.dispatch.auxiliary_entry import AuxiliaryEntry, Described
from cudnn_srelu.dispatch.entry import Outputs, Shape, compact
from cudnn_srelu.dispatch.geometry import Layouts
from cudnn_srelu.errors import check_choice
from cudnn_srelu.formats import (
    E4M3,
    BlockFormat,
    BlockScaledTensor,
    block_format,
    ceil_div,
    swizzled_shape,
    swizzled_strides,
)
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.scale_layout import SixAxes
from cudnn_srelu.formats.tensor import DEQUANTIZE, global_scale_of, scale_strides
from cudnn_srelu.problem import Matrix, Scales
from cudnn_srelu.problem.auxiliary import Dequantize, Quantize
from cudnn_srelu.problem.counts import row_range

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

SCALE_RULES = ("ceil", "best")


def quantize(
    x: torch.Tensor, format: str, *, global_scale: torch.Tensor | float | None = None, scales: str = "ceil"
) -> BlockScaledTensor:
    """Quantizes `(rows, K)` or `(L, rows, K)` along K to `"nvfp4"`, `"mxfp4"` or `"mxfp8"`.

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
    run = _quantize_op if torch.compiler.is_compiling() else _quantize
    data, codes, scale = run(x.detach().resolve_neg(), blocks.name, scale, scales == "best")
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


def _parts(shape: Shape, format: BlockFormat, scale_shape: Shape) -> Outputs:
    """Lays out the result for values of this shape. It is in bytes, since torch's compiler knows no FP4 or E8M0."""
    batches, rows, k = shape if len(shape) == 3 else (1, *shape)
    width, blocks = k // format.element.packing, ceil_div(k, format.block)
    return {
        "data": ((rows, width, batches), (width, 1, rows * width), torch.uint8),
        "scales": (swizzled_shape(rows, blocks, batches), swizzled_strides(rows, blocks), torch.uint8),
        "global_scale": compact(scale_shape, torch.float32),
    }


def empty_parts(x: torch.Tensor, name: str, global_scale: torch.Tensor | None, best: bool = False) -> Parts:
    parts = _parts(x.shape, block_format(name), () if global_scale is None else global_scale.shape)
    data, scales, scale = (x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in parts.values())
    return data, scales, scale


def _quantize(x: torch.Tensor, name: str, global_scale: torch.Tensor | None, best: bool) -> Parts:
    if x.ndim == 3 and len(x) == 1:
        x = x[0]  # Only a matrix shares its plan with other row counts.
    values = x.float() if x.dtype == torch.float64 else x
    data, scales, scale = _QUANTIZE({"values": values, "given_scale": global_scale}, name, best).values()
    return data, scales, scale


def _describe_quantize(given: Layouts, name: str, best: bool) -> Described:
    values, format = given["values"], block_format(name)
    *batches, rows, k = values.shape
    layout = values._replace(shape=(rows, k), strides=values.strides[-2:]).as_rows()
    if batches:
        layout = replace(layout, strides=(*layout.strides[:2], values.strides[0]))
    counts = range(rows, rows + 1) if batches or layout.strides[0] == 1 else row_range(rows)
    scale_shape = given["given_scale"].shape if "given_scale" in given else ()
    given_scales = "given_scale" in given and max(scale_shape, default=1)
    task = Quantize(counts, k, batches[0] if batches else 1, layout, format, int(given_scales), best)
    return task, lambda m: _parts((*batches, m, k), format, scale_shape)


def dequantize_on_gpu(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, name: str, dtype: torch.dtype
) -> torch.Tensor:
    """Does the work of `BlockScaledTensor.dequantize` for CUDA tensors."""
    strides = scale_strides(BlockScaledTensor(data, scales, global_scale, name, True))
    tensors = {"data": data, "scales": scales, "global_scale": global_scale.reshape(-1)}
    return _DEQUANTIZE(tensors, name, strides, dtype)["values"]


def _describe_dequantize(given: Layouts, name: str, strides: SixAxes, dtype: torch.dtype) -> Described:
    format, data, (scale_stride,) = block_format(name), given["data"], given["global_scale"].used_strides
    (rows, width, batches), (row_stride, column_stride, batch_stride) = data.shape, data.strides
    k, scales = width * format.element.packing, Scales(format.scale, format.block, strides, alignment=1)
    layout = Matrix(format.element, (row_stride, column_stride, batch_stride), alignment=data.alignment)
    task = Dequantize(range(rows, rows + 1), k, batches, format, layout, scales, scale_stride or 0, dtype)
    return task, lambda m: {"values": compact((batches, m, k), dtype)}


_QUANTIZE = AuxiliaryEntry(_describe_quantize, by_row=("values",))
_DEQUANTIZE = AuxiliaryEntry(_describe_dequantize)
_quantize_op = torch.library.custom_op("cudnn_srelu::quantize", _quantize, mutates_args=())
_quantize_op.register_fake(empty_parts)
torch.library.impl(DEQUANTIZE, "cuda", dequantize_on_gpu)
