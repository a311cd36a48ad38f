"""torchao's `NVFP4Tensor` and `MXTensor`, read by their attributes so that torchao stays optional."""

import math
from typing import Any

import torch

from cudnn_srelu.formats import FORMATS, BlockFormat, BlockScaledTensor, ceil_div, round_up, unswizzle
from cudnn_srelu.formats.scale_layout import TO_SIX_AXES, stored_shape
from cudnn_srelu.layer.weights import Weights
from cudnn_srelu.nn.checks import check_block_scales, check_global_scale


def is_torchao(tensor: object) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def from_torchao(tensor: Any) -> Weights:
    format, kind = _format(tensor), type(tensor).__name__
    if tensor.qdata.stride(-1) != 1:
        raise ValueError(f"the {kind} is transposed; its blocks must run along the last axis")
    scales = _row_major_scales(tensor, format)
    check_block_scales(scales, f"the {kind}")

    found = {name: getattr(tensor, name, None) for name in ("per_tensor_scale", "act_per_tensor_scale")}
    for name, scale in found.items():
        if scale is not None:
            check_global_scale(scale, f"the {kind}'s {name}")
    global_scale, input_scale = found.values()
    if global_scale is None:
        global_scale = torch.ones((), device=scales.device)
    batch = tensor.shape[:-2]
    global_scale = global_scale.float().flatten().expand(math.prod(batch)).reshape(batch).contiguous()
    matrix = BlockScaledTensor.from_row_major(tensor.qdata, scales, global_scale, format.name)
    if input_scale is not None:
        input_scale = input_scale.float().reshape(batch if input_scale.numel() > 1 else ())
    return Weights(matrix, input_scale=input_scale)


def _format(tensor: Any) -> BlockFormat:
    kind = type(tensor).__name__
    if kind not in ("NVFP4Tensor", "MXTensor"):
        raise ValueError(f"the weight is torchao's {kind}; only its NVFP4Tensor and MXTensor can be read")
    stored = (getattr(tensor, "elem_dtype", torch.float4_e2m1fn_x2), tensor.scale.dtype, tensor.block_size)
    for format in FORMATS.values():
        if (format.element.dtype, format.scale.dtype, format.block) == stored:
            return format
    raise ValueError(f"the {kind} holds {stored[0]} in blocks of {stored[2]}, an unknown scheme")


def _row_major_scales(tensor: Any, format: BlockFormat) -> torch.Tensor:
    # torchao swizzles a stack of experts as one tall matrix.
    rows, blocks = math.prod(tensor.shape[:-1]), ceil_div(tensor.shape[-1], format.block)
    scales = tensor.scale
    needed = round_up(rows, 128) * round_up(blocks, 4) if tensor.is_swizzled_scales else rows * blocks
    if scales.numel() != needed:
        raise ValueError(f"the {type(tensor).__name__}'s scale has {scales.numel()} values; its shape needs {needed}")
    if tensor.is_swizzled_scales:
        atoms = scales.reshape(stored_shape(rows, blocks, 1))
        scales = unswizzle(atoms.permute(TO_SIX_AXES), rows, blocks)
    return scales.view(torch.uint8).reshape(*tensor.shape[:-1], blocks).view(format.scale.dtype)
