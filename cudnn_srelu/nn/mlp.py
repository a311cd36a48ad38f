"""The dense squared-ReLU MLP."""

from typing import Any

import torch
import torch.distributed as dist

from cudnn_srelu.formats import FORMATS, ceil_div
from cudnn_srelu.nn.checks import check_floats
from cudnn_srelu.nn.feed_forward import FeedForward, random_layer
from cudnn_srelu.nn.passes import Shard
from cudnn_srelu.nn.projection import Projection, Weight

# Whole blocks of every format, and for FP4 whole 16-byte rows, which the fast loads need.
_SHARD_UNIT = max(format.block for format in FORMATS.values())


class SquaredReluMLP(FeedForward):
    """`down(prob * relu(up(x))²)` on block-scaled weights.

    The constructor draws random weights; `from_weights` and `from_checkpoint` take existing ones.

    Args:
        format: `"nvfp4"`, `"mxfp4"` or `"mxfp8"`.
        quantize_activations: quantize each GEMM's input to the weights' format, rather than keep it in 16 bits.
        master_weights: keep trainable weights in `dtype` and quantize them on every call, rather than keep them packed.
        allow_fp8: permit rounding both operands of each GEMM to FP8, where that is faster.
    """

    _weight_axes = ("intermediate_size", "hidden_size")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        format: str = "nvfp4",
        bias: bool = False,
        quantize_activations: bool = False,
        master_weights: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        allow_fp8: bool = False,
    ) -> None:
        up, up_bias = random_layer((intermediate_size, hidden_size), bias, device, dtype)
        down, down_bias = random_layer((hidden_size, intermediate_size), bias, device, dtype)
        super().__init__(up, down, up_bias, down_bias, format, quantize_activations, master_weights, allow_fp8)

    @classmethod
    def from_weights(
        cls,
        up: Weight,
        down: Weight,
        *,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        format: str = "nvfp4",
        quantize_activations: bool = False,
        master_weights: bool = False,
        allow_fp8: bool = False,
    ) -> "SquaredReluMLP":
        """From weights laid out as `torch.nn.Linear`'s: `up` is `(intermediate_size, hidden_size)`.

        An ordinary tensor is quantized to `format`. A `BlockScaledTensor`, or torchao's `NVFP4Tensor` or `MXTensor`,
        keeps its own format and values.
        """
        return cls._assemble(up, down, up_bias, down_bias, format, quantize_activations, master_weights, allow_fp8)

    def forward(self, x: torch.Tensor, prob: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is `(..., hidden_size)`, and `prob` has a value for each of its rows: `(...)` or `(..., 1)`."""
        modules: Any = self._modules
        up, down = modules["up_proj"], modules["down_proj"]
        if not (isinstance(up, Projection) and isinstance(down, Projection)):
            # An adapter adds to a projection's output, so nothing can be fused with it.
            hidden = up(x).relu().square()
            if prob is not None:
                hidden = (hidden * _by_row(prob, x).view(*x.shape[:-1], 1)).to(hidden.dtype)
            return down(hidden)
        rows, dtype = self._rows(x)
        if prob is not None:
            prob = _by_row(prob, x)
        y = None
        if self._shard is None:
            y = self._infer({"x": rows} if prob is None else {"x": rows, "prob": prob}, dtype)
        if y is None:
            y = self._run(rows, prob, None, dtype)
        return y if x.ndim == 2 else y.view(x.shape)

    def shard(self, group: dist.ProcessGroup | None = None) -> "SquaredReluMLP":
        """Keep only this rank's part of the intermediate axis, in place. Every rank must start from the same weights.

        From then on every rank of `group` calls the module with the same input, and gets the whole result.
        """
        if self._shard is not None:
            raise ValueError(f"the module is already sharded: it is part {self.up_proj.part}")
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not a member of group")
        units = ceil_div(self.intermediate_size, _SHARD_UNIT)
        if units < ranks:
            raise ValueError(
                f"intermediate_size is {self.intermediate_size}; {ranks} ranks need more than "
                f"{(ranks - 1) * _SHARD_UNIT}, as parts start on multiples of {_SHARD_UNIT}"
            )
        own = slice(units * rank // ranks * _SHARD_UNIT, units * (rank + 1) // ranks * _SHARD_UNIT)
        whole, part = slice(None), f"{rank + 1} of {ranks}"
        self.up_proj, self.down_proj = self.up_proj.cut(own, whole, part), self.down_proj.cut(whole, own, part)
        self.intermediate_size, self._shard = self.up_proj.shape[0], Shard(group, rank)
        return self


def _by_row(prob: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    check_floats("prob", prob)
    if prob.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        raise ValueError(f"prob has shape {tuple(prob.shape)}; it must be {tuple(x.shape[:-1])}, as x's rows")
    return prob.reshape(-1)
