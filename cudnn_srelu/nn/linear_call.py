"""One projection on its own, with its gradients. Quantization has the derivative 1."""

from typing import Any, NamedTuple

import torch

from cudnn_srelu.api import gemm_srelu
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.formats import BlockScaledTensor
from cudnn_srelu.nn.weights import from_storage, to_storage, values_of


class LinearCall(NamedTuple):
    """Everything about a call that takes no gradient itself."""

    matrix: BlockScaledTensor
    input_scale: torch.Tensor | None
    quantize_activations: bool
    out_dtype: torch.dtype
    allow_fp8: bool

    def run(self, rows: torch.Tensor, master: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (rows, master, bias)):
            return _WithGradient.apply(self, master is not None and master.requires_grad, rows, master, bias)
        return self.forward(rows, bias)[1]

    def forward(self, rows: torch.Tensor, bias: torch.Tensor | None) -> tuple[Any, torch.Tensor]:
        """The GEMM's first operand, and its result."""
        a = quantize(rows, self.matrix.format, global_scale=self.input_scale) if self.quantize_activations else rows
        y = gemm_srelu(a, self.matrix, bias=bias, activation=None, out_dtype=self.out_dtype, allow_fp8=self.allow_fp8)
        return a, y


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: LinearCall,
        trains_master: bool,
        rows: torch.Tensor,
        master: torch.Tensor | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        a, y = call.forward(rows, bias)
        ctx.save_for_backward(*to_storage(call.matrix), values_of(a, rows.dtype) if trains_master else None)
        ctx.format, ctx.dtype = call.matrix.format, rows.dtype
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, _, for_rows, for_master, for_bias = ctx.needs_input_grad
        data, scales, global_scale, rows = ctx.saved_tensors
        matrix, narrow = from_storage(data, scales, global_scale, ctx.format), dy.to(ctx.dtype)
        with torch.autocast(dy.device.type, enabled=False):
            d_rows = narrow @ matrix.dequantize(ctx.dtype) if for_rows else None
            d_master = narrow.T @ rows if for_master else None
        return None, None, d_rows, d_master, dy.sum(0, dtype=torch.float32) if for_bias else None
