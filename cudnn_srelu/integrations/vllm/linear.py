"""vLLM's linear layers and its `lm_head`, on `BlockScaledLinear`."""

import itertools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.utils.math_utils import round_down, round_up

from cudnn_srelu.integrations.vllm.scheme import BLOCKS, MODULE, SHARD_UNIT, Loader, Scheme
from cudnn_srelu.nn import BlockScaledLinear, warm_up


@register_weight_loader_v2_supported_method
class CudnnSreluLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if input_size % (block := BLOCKS[self.scheme.format]):
            raise ValueError(f"a quantized layer has {input_size} inputs; that must be a multiple of {block}")
        self.widths, self.dtype, self.padding = output_partition_sizes, params_dtype, (0, 0)
        k, loader = input_size_per_partition, extra_weight_attrs["weight_loader"]
        if isinstance(layer, RowParallelLinear) and k % SHARD_UNIT and k < input_size:
            # The shard starts or ends inside a block. It keeps the whole block, and zeros meet its neighbour's part.
            start, stop = layer.tp_rank * k, (layer.tp_rank + 1) * k
            kept = range(round_down(start, SHARD_UNIT), min(round_up(stop, SHARD_UNIT), input_size))
            self.padding = start - kept.start, kept.stop - stop
            k, loader = len(kept), _loading_columns(loader, kept)
        self.scheme.create(layer, "", (sum(self.widths), k), (len(self.widths),), loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        data, scales, multipliers = self.scheme.take(layer, "", len(self.widths))
        bias = _bias_added_here(layer)
        self.adds_bias = bias is not None
        # The parts of a fused layer, such as Q, K and V, may have global scales of their own. One GEMM has one.
        gemms, stop = torch.nn.ModuleList(), 0
        parts = zip(multipliers.tolist(), self.widths, strict=True)
        for multiplier, alike in itertools.groupby(parts, key=lambda part: part[0]):
            rows = slice(stop, stop + sum(width for _, width in alike))
            stop = rows.stop
            matrix = self.scheme.matrix(data[rows], scales[rows], multipliers.new_tensor(multiplier))
            gemms.append(BlockScaledLinear.from_weights(matrix, None if bias is None else bias[rows].clone()))
        layer.add_module(MODULE, gemms.requires_grad_(False))
        warm_up(gemms, max_tokens=self.max_tokens, dtype=self.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.adds_bias and bias is None:
            raise RuntimeError(f"{layer.prefix} was called without its bias, which cudnn_srelu adds in the GEMM")
        if any(self.padding):
            x = torch.nn.functional.pad(x, self.padding)
        parts = [gemm(x) for gemm in getattr(layer, MODULE)]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return y if bias is None or self.adds_bias else y + bias


def _bias_added_here(layer: Any) -> torch.Tensor | None:
    """Returns the bias that the layer will pass to `apply`. An `lm_head` leaves that to its model."""
    if not isinstance(layer, LinearBase) or layer.skip_bias_add:
        return None
    return None if isinstance(layer, RowParallelLinear) and layer.tp_rank > 0 else layer.bias


def _loading_columns(loader: Loader, columns: range) -> Loader:
    def load(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        if param.ndim < 2:
            loader(param, loaded_weight)
        else:
            stored = param.shape[1]  # bytes or blocks
            param.data.copy_(loaded_weight.narrow(1, columns.start * stored // len(columns), stored))

    return load
