"""The forward and backward passes of an up projection, squared ReLU and a down projection, as plain functions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cudnn_srelu.api import gemm_dsrelu, gemm_srelu
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.api.routing import Routed, combine, route
from cudnn_srelu.formats import E4M3, BlockScaledTensor, block_format
from cudnn_srelu.nn.weights import Weights, from_storage, to_storage, values_of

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
) -> tuple[Operand, Operand, torch.Tensor]:
    """The first operands of the two GEMMs, and the result, for 16-bit `(M, K)` rows."""
    offsets, row_weights = (None, None) if routes is None else (routes.ends, routes.row_weights)
    a = _operand(x, up, quantize_activations, routes)
    up_alpha, down_alpha = (expert_alpha(each, quantize_activations) for each in (up, down))
    hidden: Operand
    if quantize_activations and down.pre_quant_scale is None and not _needs_peak(down):
        inverse = _inverse_input_scales(down, routes)
        hidden = gemm_srelu(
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
        hidden = _operand(plain, down, quantize_activations, routes)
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
    return a, hidden, y


def project_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: Weights,
    down: Weights,
    quantize_activations: bool,
    out_dtype: torch.dtype,
    allow_fp8: bool,
) -> torch.Tensor:
    """The routing weights apply after the down projection: calibrated input scales and the bias expect that."""
    experts = up.matrix.shape[0]
    routed = route(x, ids, weights, experts)
    by_row = project(routed.gathered, up, down, quantize_activations, out_dtype, allow_fp8, routes=routed)[2]
    return combine(by_row, ids, routed.slot_rows, experts)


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
    return scales.reciprocal()[routes.row_experts.clamp(0, len(scales) - 1)]


def _operand(x: torch.Tensor, weights: Weights, quantized: bool, routes: Routed | None) -> Operand:
    if (factors := weights.pre_quant_scale) is not None:
        if routes is not None:
            factors = factors[routes.row_experts.clamp(0, len(factors) - 1)]
        x = (x * factors).to(x.dtype)
    if quantized and (inverse := _inverse_input_scales(weights, routes)) is not None:
        return quantize(x * inverse[:, None], weights.matrix.format, global_scale=1.0)
    return quantize(x, weights.matrix.format, global_scale=weights.input_scale) if quantized else x


class Dense(NamedTuple):
    """Everything about a call of the dense MLP that takes no gradient itself."""

    up: Weights
    down: Weights
    quantize_activations: bool
    out_dtype: torch.dtype
    allow_fp8: bool
    shard: Shard | None

    def run(self, x: torch.Tensor, prob: torch.Tensor | None) -> tuple[Operand, Operand, torch.Tensor]:
        down = self.down
        if self.shard is not None and self.shard.rank > 0:
            down = Weights(down.matrix, None, down.input_scale, down.pre_quant_scale)  # the sum takes one bias
        a, hidden, y = project(x, self.up, down, self.quantize_activations, self.out_dtype, self.allow_fp8, prob)
        return a, hidden, summed(y, self.shard)


class DenseFunction(torch.autograd.Function):
    """The exact gradient of `Dense.run`, with the derivative of every quantization taken as 1."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Dense,
        x: torch.Tensor,
        prob: torch.Tensor | None,
        up_master: torch.Tensor | None,
        up_bias: torch.Tensor | None,
        down_master: torch.Tensor | None,
        down_bias: torch.Tensor | None,
    ) -> torch.Tensor:
        a, hidden, y = call.run(x, prob)
        # Only the down projection's master weight needs the wide activations; the rest recomputes them.
        operands = (a, None if down_master is None else hidden, call.up.matrix, call.down.matrix)
        ctx.formats = [each.format if isinstance(each, BlockScaledTensor) else None for each in operands]
        ctx.dtype, ctx.allow_fp8, ctx.shard = x.dtype, call.allow_fp8, call.shard
        parts = [
            part
            for each in operands
            for part in (to_storage(each) if isinstance(each, BlockScaledTensor) else (each, None, None))
        ]
        ctx.save_for_backward(*parts, prob, up_bias, call.up.pre_quant_scale, call.down.pre_quant_scale)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *parts, prob, up_bias, up_factors, down_factors = ctx.saved_tensors
        a, hidden, up, down = (
            parts[3 * i] if format is None else from_storage(parts[3 * i], parts[3 * i + 1], parts[3 * i + 2], format)
            for i, format in enumerate(ctx.formats)
        )
        _, for_x, for_prob, for_up, for_up_bias, for_down, for_down_bias = ctx.needs_input_grad
        dtype = ctx.dtype

        with torch.autocast(dy.device.type, enabled=False):
            d_down_bias = dy.sum(0, dtype=torch.float32) if for_down_bias else None
            dy = dy.to(dtype)
            d_down = dy.T @ values_of(hidden, dtype) if for_down else None
            d_hidden = _scaled(dy @ values_of(down, dtype), down_factors)
            d_linear, d_prob = gemm_dsrelu(
                a, up, d_hidden, prob=prob, bias=up_bias, out_dtype=dtype, allow_fp8=ctx.allow_fp8
            )
            return (
                None,
                summed(_scaled(d_linear @ values_of(up, dtype), up_factors), ctx.shard) if for_x else None,
                summed(d_prob, ctx.shard) if for_prob else None,
                d_linear.T @ values_of(a, dtype) if for_up else None,
                d_linear.sum(0, dtype=torch.float32) if for_up_bias else None,
                d_down,
                d_down_bias,
            )


def _scaled(gradient: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    return gradient if factors is None else (gradient * factors).to(gradient.dtype)


def summed(partial: torch.Tensor, shard: Shard | None) -> torch.Tensor:
    if shard is not None:
        dist.all_reduce(partial, group=shard.group)
    return partial
