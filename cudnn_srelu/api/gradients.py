"""Steps of the modules' backward pass, on tensors that the modules have checked.

Groups are runs of rows, given by their int32 `ends`. On a GPU that runs our kernels, no step reads the device or adds
with atomics. torch's own grouped matmul does the former on most GPUs, and would need all experts dequantized first.
"""

import itertools
import math
from collections.abc import Iterator

import torch

from cudnn_srelu.api.quantize import empty_parts, quantize
from cudnn_srelu.api.routing import launch
from cudnn_srelu.dispatch.layer_validation import token_matrix
from cudnn_srelu.formats import ELEMENTS, BlockScaledTensor, block_format
from cudnn_srelu.problem import describe_device
from cudnn_srelu.problem.counts import row_range


def multiply_by_slope(gradient: torch.Tensor, activated: torch.Tensor) -> torch.Tensor:
    """Turns the gradient of `activated = relu(x)²` into that of `x`, in place. Both are contiguous matrices."""
    device, (m, n) = describe_device(gradient.device), gradient.shape
    if device.arch < 80 or not m:
        return gradient.mul_(2 * activated.float().sqrt())
    from cudnn_srelu.lowering.gradients import slope_plan

    if activated.data_ptr() % 16:  # a hook on saved tensors may have moved it
        activated = activated.clone()
    with torch.cuda.device(gradient.device):
        plan = slope_plan(row_range(m), n, ELEMENTS[gradient.dtype], device)
        launch(plan, {"gradient": gradient, "activated": activated}, m)
    return gradient


def transposed_mxfp8(values: torch.Tensor) -> BlockScaledTensor:
    """`quantize(values.T, "mxfp8")` for a 16-bit matrix, by a kernel that is made for reading columns."""
    device, format = describe_device(values.device), block_format("mxfp8")
    if device.arch < 80 or not values.numel():
        return quantize(values.T, format.name)
    from cudnn_srelu.lowering.gradients import quantize_columns_plan

    data, scales, global_scale = empty_parts(values.T[None], format.name, None)
    with torch.cuda.device(values.device):
        plan = quantize_columns_plan(*values.shape, token_matrix(values), format, device)
        launch(plan, {"values": values, "data": data, "scales": scales}, len(values))
    parts = data.view(format.element.dtype), scales.view(format.scale.dtype), global_scale.fill_(1)
    return BlockScaledTensor(*parts, format.name)


def grouped_input_gradient(dy: torch.Tensor, weights: BlockScaledTensor, ends: torch.Tensor) -> torch.Tensor:
    """`dy @ weights[group]`, for weights laid out as `quantize` lays them out. Rows of no group are not written."""
    device, dx = describe_device(dy.device), dy.new_empty((len(dy), weights.shape[2]))
    if not len(dy):
        return dx
    if device.arch < 80:
        for rows, values in zip(_groups(ends), weights.dequantize(), strict=True):
            dx[rows] = dy[rows].float() @ values
        return dx
    from cudnn_srelu.lowering.gradients import input_gradient_plan

    stored = {"data": weights.data, "scales": weights.scales, "global_scale": weights.global_scale}
    alignment = math.gcd(weights.data.data_ptr(), weights.scales.data_ptr(), 16)
    described = tuple(weights.shape), block_format(weights.format), alignment, weights.global_scale.numel()
    with torch.cuda.device(dy.device):
        plan = input_gradient_plan(row_range(len(dy)), token_matrix(dy), *described, device)
        launch(plan, {"dy": dy, "ends": ends, "dx": dx, **stored}, len(dy))
    return dx


def grouped_weight_gradient(dy: torch.Tensor, x: torch.Tensor, ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`dy.T @ x` over each group's rows: zero for an empty group. Rows of no group are not read."""
    device, dw = describe_device(dy.device), dy.new_empty((len(ends), dy.shape[1], x.shape[1]), dtype=dtype)
    if not len(dy):
        return dw.zero_()
    if device.arch < 80:
        for group, rows in enumerate(_groups(ends)):
            dw[group] = dy[rows].float().T @ x[rows].float()
        return dw
    from cudnn_srelu.lowering.gradients import weight_gradient_plan

    with torch.cuda.device(dy.device):
        plan = weight_gradient_plan(token_matrix(dy), token_matrix(x), tuple(dw.shape), ELEMENTS[dtype], device)
        launch(plan, {"dy": dy, "x": x, "ends": ends, "dw": dw}, len(dy))
    return dw


def _groups(ends: torch.Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
