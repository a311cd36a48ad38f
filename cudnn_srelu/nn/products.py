"""The GEMMs of a backward pass that contract along the weights' rows or along tokens, in three ways."""

from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu.api import gemm_srelu
from cudnn_srelu.api.gradients import grouped_input_gradient, grouped_weight_gradient, transposed_mxfp8
from cudnn_srelu.formats import BlockScaledTensor
from cudnn_srelu.planning import settings
from cudnn_srelu.problem import describe_device

# Requantizing takes time in proportion to a GEMM's three matrices, and FP8 saves it in proportion to its volume.
_LEAST_VOLUME_FOR_EACH_ELEMENT = 1400


class Products:
    """In 16 bits, on cuBLAS."""

    def input_gradient(self, dy: torch.Tensor, weights: BlockScaledTensor) -> torch.Tensor:
        return dy @ weights.dequantize(dy.dtype)

    def along_tokens(self, values: torch.Tensor) -> Any:
        """An operand of `weight_gradient`. It is a step of its own, so that the values can be freed before the GEMM."""
        return values

    def weight_gradient(self, dy: Any, x: Any, dtype: torch.dtype) -> torch.Tensor:
        return dy.T @ x

    def bias_gradient(self, dy: torch.Tensor) -> torch.Tensor:
        return dy.sum(0, dtype=torch.float32)


class RoundedProducts(Products):
    """On the FP8 tensor cores, with MXFP8 blocks along the axis that each product contracts."""

    def input_gradient(self, dy: torch.Tensor, weights: BlockScaledTensor) -> torch.Tensor:
        return gemm_srelu(dy, transposed_mxfp8(weights.dequantize(dy.dtype)), activation=None, allow_fp8=True)

    def along_tokens(self, values: torch.Tensor) -> Any:
        return transposed_mxfp8(values)

    def weight_gradient(self, dy: Any, x: Any, dtype: torch.dtype) -> torch.Tensor:
        return gemm_srelu(dy, x, activation=None, out_dtype=dtype, allow_fp8=True)


class GroupedProducts(Products):
    """In 16 bits, for each expert's rows."""

    def __init__(self, ends: torch.Tensor) -> None:
        self._ends = ends

    def input_gradient(self, dy: torch.Tensor, weights: BlockScaledTensor) -> torch.Tensor:
        if weights.is_scaled_by_row:  # The kernel takes one scale for each expert, so dy takes the rest.
            rows = torch.arange(len(dy), device=dy.device)
            experts, peaks = torch.bucketize(rows, self._ends[:-1], right=True), weights.global_scale.amax(1)
            dy = (dy * (weights.global_scale / peaks[:, None])[experts]).to(dy.dtype)
            weights = replace(weights, global_scale=peaks)
        return grouped_input_gradient(dy, weights, self._ends)

    def weight_gradient(self, dy: Any, x: Any, dtype: torch.dtype) -> torch.Tensor:
        return grouped_weight_gradient(dy, x, self._ends, dtype)

    def bias_gradient(self, dy: torch.Tensor) -> torch.Tensor:
        return self.weight_gradient(dy, dy.new_ones((len(dy), 1)), torch.float32)[..., 0]


def dense_products(x: torch.Tensor, intermediate_size: int, allow_fp8: bool) -> Products:
    """The faster way for an MLP with this input, of those that are allowed."""
    config, (m, k) = settings().config, x.shape
    is_allowed = (allow_fp8 or config.allow_fp8) and not config.exact
    is_faster = _fp8_is_faster(m, k, intermediate_size, describe_device(x.device).arch)
    return RoundedProducts() if is_allowed and is_faster else Products()


def _fp8_is_faster(m: int, k: int, n: int, arch: int) -> bool:
    return arch == 90 and m * n * k > _LEAST_VOLUME_FOR_EACH_ELEMENT * (m * n + m * k + n * k)
