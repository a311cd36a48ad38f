"""The forward pass of an up projection, squared ReLU and a down projection, as plain functions."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from cudnn_srelu.api import gemm_srelu
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.api.routing import Routed, combine, route
from cudnn_srelu.formats import E4M3, BlockScaledTensor, block_format
from cudnn_srelu.nn.weights import Weights

Operand = torch.Tensor | BlockScaledTensor


@dataclass(frozen=True)
class Shard:
    """A module's place in a tensor-parallel group."""

    group: dist.ProcessGroup | None
    rank: int

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shard":
        return self  # a process group cannot be copied


def project(
    x: torch.Tensor,
    up: Weights,
    down: Weights,
    quantize_activations: bool,
    out_dtype: torch.dtype,
    allow_fp8: bool,
    prob: torch.Tensor | None = None,
    routes: Routed | None = None,
) -> tuple[Operand, torch.Tensor]:
    """What the up GEMM wrote, and the result, for 16-bit `(M, K)` rows."""
    offsets, row_weights = (None, None) if routes is None else (routes.ends, routes.row_weights)
    a = operand_of(x, up, quantize_activations, routes)
    up_alpha, down_alpha = (expert_alpha(each, quantize_activations) for each in (up, down))
    written: Operand
    if quantize_activations and down.pre_quant_scale is None and not _needs_peak(down):
        inverse = _inverse_input_scales(down, routes)
        written = hidden = gemm_srelu(
            a,
            up.matrix,
            prob=prob if inverse is None else inverse,
            alpha=up_alpha,
            bias=up.bias,
            offsets=offsets,
            allow_fp8=allow_fp8,
            out_format=down.matrix.format,
            out_global_scale=down.input_scale if inverse is None else 1.0,
        )
    else:
        plain = gemm_srelu(
            a,
            up.matrix,
            prob=prob,
            alpha=up_alpha,
            bias=up.bias,
            offsets=offsets,
            allow_fp8=allow_fp8,
            out_dtype=x.dtype,
        )
        if routes is not None and quantize_activations and _needs_peak(down):
            # Rows with no expert are never written, and what they hold must not set the scale of the rest.
            plain.masked_fill_((routes.row_experts >= len(routes.ends))[:, None], 0)
        written, hidden = plain, operand_of(plain, down, quantize_activations, routes)
    y = gemm_srelu(
        hidden,
        down.matrix,
        prob=row_weights,
        alpha=down_alpha,
        bias=down.bias,
        activation=None,
        offsets=offsets,
        allow_fp8=allow_fp8,
        out_dtype=out_dtype,
    )
    return written, y


def project_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: Weights,
    down: Weights,
    quantize_activations: bool,
    out_dtype: torch.dtype,
    allow_fp8: bool,
) -> tuple[Operand, torch.Tensor]:
    """The routing weights apply after the down projection: calibrated input scales and the bias expect that."""
    experts = up.matrix.shape[0]
    routed = route(x, ids, weights, experts)
    written, by_row = project(routed.gathered, up, down, quantize_activations, out_dtype, allow_fp8, routes=routed)
    return written, combine(by_row, ids, routed.slot_rows, experts)


def _needs_peak(weights: Weights) -> bool:
    """Whether an input's global scale must come from its largest value, which no epilogue knows in time."""
    return block_format(weights.matrix.format).scale == E4M3 and weights.input_scale is None


def expert_alpha(weights: Weights, quantized: bool) -> torch.Tensor | float:
    """An operand has one global scale. So rows are divided by their expert's input scale, and alpha gives it back."""
    scales = weights.input_scale
    return scales if quantized and scales is not None and scales.ndim else 1.0


def _inverse_input_scales(weights: Weights, routes: Routed | None) -> torch.Tensor | None:
    """For each row, if each expert has an input scale of its own."""
    scales = weights.input_scale
    if routes is None or scales is None or not scales.ndim:
        return None
    return for_each_row(scales.reciprocal(), routes)


def for_each_row(values: torch.Tensor, routes: Routed | None) -> torch.Tensor:
    """With routes, `values` has a leading axis of experts. A row that has no expert takes the last one's."""
    return values if routes is None else values[routes.row_experts.clamp(0, len(values) - 1)]


def operand_of(x: torch.Tensor, weights: Weights, quantized: bool, routes: Routed | None) -> Operand:
    if (factors := weights.pre_quant_scale) is not None:
        x = (x * for_each_row(factors, routes)).to(x.dtype)
    if quantized and (inverse := _inverse_input_scales(weights, routes)) is not None:
        return quantize(x * inverse[:, None], weights.matrix.format, global_scale=1.0)
    return quantize(x, weights.matrix.format, global_scale=weights.input_scale) if quantized else x
