"""The dense squared-ReLU MLP."""

from typing import Any

import torch
import torch.distributed as dist

from cudnn_srelu.formats import FORMATS, ceil_div
from cudnn_srelu.nn.adapters import base_of, is_adapter
from cudnn_srelu.nn.checks import check_floats
from cudnn_srelu.nn.feed_forward import FeedForward, random_layer
from cudnn_srelu.nn.passes import Shard
from cudnn_srelu.nn.projection import Projection, Weight

# Whole blocks of every format, and for FP4 whole 16-byte rows, which the fast loads need.
_SHARD_UNIT = max(format.block for format in FORMATS.values())

_SWITCHES = ("quantize_activations", "allow_fp8")  # which a projection needs when an adapter calls it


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
        if prob is None and (y := self._repeat(x)) is not None:
            return y
        if not self._is_fused():
            up, down = self.projections
            hidden = _through(up, x).relu().square()
            if prob is not None:
                hidden = (hidden * _by_row(prob, x).view(*x.shape[:-1], 1)).to(hidden.dtype)
            return _through(down, hidden)
        rows, dtype = self._rows(x, not torch.compiler.is_compiling())
        if prob is None:
            y = self._infer({"x": rows}, dtype, rows is x)
        else:
            prob = _by_row(prob, x)
            y = self._infer({"x": rows, "prob": prob}, dtype)
        if y is None:
            y = self._run(rows.flatten(0, -2), prob, None, dtype)
        return y if y.ndim == x.ndim else y.view_as(x)

    def _is_fused(self) -> bool:
        """Not with an adapter, which adds to a projection's output, nor once one has been merged."""
        up, down = self.projections
        return isinstance(up, Projection) and isinstance(down, Projection)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.projection_names and is_adapter(value) and self._shard is not None:
            raise ValueError("the MLP is sharded, and an adapter on it would not be; leave it out of the targets")
        super().__setattr__(name, value)
        if name in self.projection_names or name in _SWITCHES:
            for layer in map(base_of, self.children()):
                vars(layer).update({switch: getattr(self, switch, False) for switch in _SWITCHES})

    def shard(self, group: dist.ProcessGroup | None = None) -> "SquaredReluMLP":
        """Keep only this rank's part of the intermediate axis, in place. Every rank must start from the same weights.

        From then on every rank of `group` calls the module with the same input, and gets the whole result.
        """
        if self._shard is not None:
            raise ValueError(f"the module is already sharded: it is part {self.projections[0].part}")
        if not self._is_fused():
            raise ValueError("the MLP has an adapter, or a merged one; merge it and convert the model before sharding")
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
        up, down = self.projections
        self._set_projections(up.cut(own, whole, part), down.cut(whole, own, part))
        self.intermediate_size, self._shard = self.projections[0].shape[0], Shard(group, rank)
        return self


def _through(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Merged weights may have another dtype than the input, since packed ones take any."""
    base = base_of(layer)
    return layer(x.to(base.weight.dtype)).to(x.dtype) if type(base) is torch.nn.Linear else layer(x)


def _by_row(prob: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    check_floats("prob", prob)
    if prob.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
        raise ValueError(f"prob has shape {tuple(prob.shape)}; it must be {tuple(x.shape[:-1])}, as x's rows")
    return prob.reshape(-1)
