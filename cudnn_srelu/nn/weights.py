"""The packed weights of one projection, as a value: how they are made, stacked and cut."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.formats import E4M3, BlockScaledTensor, block_format, ceil_div
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.scale_layout import TO_SIX_AXES, TO_STORED
from cudnn_srelu.formats.tensor import check_parts, row_major_scales, six_axis_scales

_E8M0_ONE = 127


class Weights(NamedTuple):
    """`y = (x * pre_quant_scale) @ matrix.T + bias`. For experts, each has a leading axis."""

    matrix: BlockScaledTensor
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None  # the calibrated global scale of NVFP4 inputs; experts may share one
    pre_quant_scale: torch.Tensor | None = None  # AWQ's factor for each input channel
    master_scale: torch.Tensor | None = None  # the global scale that `quantize_master` was given


def quantize_weight(weight: torch.Tensor, format: str, scales: str = "ceil") -> BlockScaledTensor:
    """Experts are quantized one at a time: each gets its own global scale, and temporaries stay small."""
    if weight.is_meta:
        blocks, (*rows, k) = block_format(format), weight.shape
        if k % blocks.element.packing:
            raise ValueError(f"the weight has K = {k}; {blocks.name} packs two values in a byte, so K must be even")
        data, block_scales = (
            weight.new_empty((*rows, ceil_div(k, size)), dtype=torch.uint8)
            for size in (blocks.element.packing, blocks.block)
        )
        return BlockScaledTensor.from_row_major(
            data, block_scales, weight.new_empty(rows[:-1], dtype=torch.float32), format
        )
    check_memory("the weight", weight)
    if weight.ndim == 3:
        return stack((Weights(quantize_weight(each, format, scales)) for each in weight), len(weight)).matrix
    matrix = quantize(weight, format, scales=scales)
    if not all(extreme.isfinite() for extreme in weight.aminmax()):  # which, unlike a mask, takes no memory
        raise ValueError("the weight holds NaN or infinity")
    return matrix


def quantize_master(weight: torch.Tensor, format: str, global_scale: torch.Tensor | None = None) -> BlockScaledTensor:
    """What `quantize_weight` gives, with all experts at once and with no look at the values from the host.

    Under a checkpoint's `global_scale`, a weight that was dequantized from that checkpoint gets its values back.
    """
    blocks = block_format(format)
    if global_scale is not None and blocks.scale == E4M3:
        return quantize(weight, format, global_scale=global_scale, scales="best")
    if global_scale is not None:
        divisors = global_scale.reshape(*weight.shape[:-2], -1, 1)
        codes = (weight.detach().float() / divisors).clamp(-E4M3.largest, E4M3.largest).to(E4M3.dtype)
        return plain_fp8(codes, global_scale)
    if weight.ndim == 2 or blocks.scale != E4M3:
        return quantize(weight, format)
    # In float64, since torch on a GPU and its compiler divide by multiplying, which fp32 would show.
    peaks = torch.linalg.vector_norm(weight.detach(), math.inf, (1, 2)).double()
    scales = (peaks / (blocks.element.largest * blocks.scale.largest)).clamp(min=torch.finfo(torch.float32).tiny)
    return quantize(weight, format, global_scale=torch.where(peaks > 0, scales, 1.0).float())


def plain_fp8(codes: torch.Tensor, scale: torch.Tensor) -> BlockScaledTensor:
    """Returns E4M3 `codes` under a scale for each matrix or row, exactly, as MXFP8 whose block scales are all 1."""
    blocks = ceil_div(codes.shape[-1], block_format("mxfp8").block)
    ones = codes.new_full((*codes.shape[:-1], blocks), _E8M0_ONE, dtype=torch.uint8)
    return replace(BlockScaledTensor.from_row_major(codes, ones, None, "mxfp8"), global_scale=scale)


def is_plain_fp8(matrix: BlockScaledTensor) -> bool:
    """Whether `plain_fp8` made it."""
    return matrix.format == "mxfp8" and bool((row_major_scales(matrix).view(torch.uint8) == _E8M0_ONE).all())


def stack(experts: Iterable[Weights], count: int) -> Weights:
    """Gather `count` like projections into one, holding no more than one of them beside the result."""
    stacked: list[torch.Tensor | None] = []
    for index, expert in enumerate(experts):
        matrix = expert.matrix
        # Atoms of scales in their order in memory, so that a batch axis in front gives the usual layout.
        parts = (matrix.data[..., 0].view(torch.uint8), atoms(matrix)[0], matrix.global_scale, *expert[1:4])
        if index == 0:
            stacked = [None if part is None else part.new_empty((count, *part.shape)) for part in parts]
        for whole, part in zip(stacked, parts, strict=True):
            if whole is not None and part is not None:
                whole[index] = part
    data, scales, global_scale, bias, input_scale, pre_quant_scale = stacked
    assert data is not None and scales is not None and global_scale is not None
    if matrix.is_scaled_by_row:
        global_scale = global_scale.flatten(1)
    return Weights(from_storage(data, scales, global_scale, matrix.format, True), bias, input_scale, pre_quant_scale)


def atoms(matrix: BlockScaledTensor) -> torch.Tensor:
    """Its scales as `(L, rows / 128, blocks / 4, 32, 4, 4)` bytes, their usual order in memory."""
    return six_axis_scales(matrix).view(torch.uint8).permute(TO_STORED)


def to_storage(matrix: BlockScaledTensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Data and scales as contiguous bytes, which every serializer and copy takes, and the global scale."""
    check_parts(matrix)
    data = matrix.data.view(torch.uint8).permute(2, 0, 1)
    return data.contiguous(), atoms(matrix).contiguous(), matrix.global_scale


def from_storage(
    data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor, format: str, batched: bool = False
) -> BlockScaledTensor:
    blocks = block_format(format)
    data, scales = data.permute(1, 2, 0), scales.permute(TO_SIX_AXES)
    return BlockScaledTensor(
        data.view(blocks.element.dtype), scales.view(blocks.scale.dtype), global_scale, format, batched
    )


def cut(matrix: BlockScaledTensor, rows: slice, columns: slice) -> BlockScaledTensor:
    """A copy of part of a `(rows, K)` matrix, with the same values. `columns` must start on a block."""
    check_parts(matrix)
    blocks, k = block_format(matrix.format), matrix.shape[-1]
    start, stop, _ = columns.indices(k)
    packing, block = blocks.element.packing, blocks.block
    data = matrix.data.view(torch.uint8)[rows, start // packing : stop // packing, 0]
    scales = row_major_scales(matrix)[0, rows, start // block : ceil_div(stop, block)]
    global_scale = matrix.global_scale[:, rows] if matrix.is_scaled_by_row else matrix.global_scale
    part = BlockScaledTensor.from_row_major(data.clone(), scales, None, matrix.format)
    return replace(part, global_scale=global_scale.clone())


def values_of(operand: torch.Tensor | BlockScaledTensor, dtype: torch.dtype) -> torch.Tensor:
    return operand.dequantize(dtype) if isinstance(operand, BlockScaledTensor) else operand
