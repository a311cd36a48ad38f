"""Making a module's packed weights: quantizing, stacking and cutting them."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.formats import BlockScaledTensor, block_format, ceil_div
from cudnn_srelu.formats.memory import check_memory
from cudnn_srelu.formats.tensor import check_parts, row_major_scales
from cudnn_srelu.layer.weights import Weights, atoms, from_storage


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


def stack(experts: Iterable[Weights], count: int) -> Weights:
    """Gathers `count` like projections into one, holding no more than one of them beside the result."""
    stacked: list[torch.Tensor | None] = []
    for index, expert in enumerate(experts):
        matrix = expert.matrix
        # Atoms of scales in their order in memory, so that a batch axis in front gives the usual layout.
        parts = (matrix.data[..., 0].view(torch.uint8), atoms(matrix)[0], matrix.global_scale, *expert[1:])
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


def cut(matrix: BlockScaledTensor, rows: slice, columns: slice) -> BlockScaledTensor:
    """Returns a copy of part of a `(rows, K)` matrix, with the same values. `columns` must start on a block."""
    check_parts(matrix)
    blocks, k = block_format(matrix.format), matrix.shape[-1]
    start, stop, _ = columns.indices(k)
    packing, block = blocks.element.packing, blocks.block
    data = matrix.data.view(torch.uint8)[rows, start // packing : stop // packing, 0]
    scales = row_major_scales(matrix)[0, rows, start // block : ceil_div(stop, block)]
    global_scale = matrix.global_scale[:, rows] if matrix.is_scaled_by_row else matrix.global_scale
    part = BlockScaledTensor.from_row_major(data.clone(), scales, None, matrix.format)
    return replace(part, global_scale=global_scale.clone())
