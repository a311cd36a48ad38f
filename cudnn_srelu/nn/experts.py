"""Squared-ReLU experts under top-k routing."""

import warnings
from typing import Any

import torch

from cudnn_srelu.nn.adapters import is_adapter
from cudnn_srelu.nn.checks import check_floats, check_shape
from cudnn_srelu.nn.feed_forward import FeedForward, random_layer
from cudnn_srelu.nn.projection import Weight


class SquaredReluExperts(FeedForward):
    """The weighted sum of each token's chosen MLPs, on the grouped kernels.

    The constructor draws random weights; `from_weights` and `from_checkpoint` take existing ones. The arguments mean
    what they do for `SquaredReluMLP`.
    """

    _weight_axes = ("experts", "intermediate_size", "hidden_size")

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        format: str = "nvfp4",
        bias: bool = False,
        quantize_activations: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        allow_fp8: bool = False,
        master_weights: bool = False,
    ) -> None:
        up, up_bias = random_layer((num_experts, intermediate_size, hidden_size), bias, device, dtype)
        down, down_bias = random_layer((num_experts, hidden_size, intermediate_size), bias, device, dtype)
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
        allow_fp8: bool = False,
        master_weights: bool = False,
    ) -> "SquaredReluExperts":
        """As `SquaredReluMLP.from_weights`, with a leading axis of experts on every tensor."""
        return cls._assemble(up, down, up_bias, down_bias, format, quantize_activations, master_weights, allow_fp8)

    @property
    def num_experts(self) -> int:
        return self.projections[0].shape[0]

    def __setattr__(self, name: str, value: Any) -> None:
        # peft picks layers by name, and the dense MLPs' names are ours too. It passes over unconverted experts.
        if name in self.projection_names and is_adapter(value):
            warnings.warn("SquaredReluExperts takes no adapters; the other targets get theirs", stacklevel=2)
        else:
            super().__setattr__(name, value)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """`hidden_states` is `(..., hidden_size)` and the others are `(..., top_k)`.

        An index outside `[0, num_experts)` adds nothing: expert parallelism marks another rank's experts that way.
        """
        if (y := self._repeat(hidden_states, top_k_index, top_k_weights)) is not None:
            return y
        rows, dtype = self._rows(hidden_states)
        _check_routing(hidden_states, top_k_index, top_k_weights)
        ids, weights = top_k_index, top_k_weights
        if ids.ndim != 2:
            ids, weights = ids.reshape(-1, ids.shape[-1]), weights.reshape(-1, ids.shape[-1])
        y = self._infer({"x": rows, "ids": ids, "weights": weights}, dtype, rows is hidden_states)
        if y is None:
            y = self._run(rows, weights, ids, dtype)
        return y if hidden_states.ndim == 2 else y.view_as(hidden_states)


def _check_routing(x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> None:
    if not isinstance(index, torch.Tensor):
        raise ValueError(f"top_k_index is a {type(index).__name__}; it must be a torch tensor")
    if index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"top_k_index is {index.dtype}; it must be int32 or int64")
    shape, device = tuple(index.shape), x.device  # slicing a torch.Size is slow
    if not shape or shape[:-1] != tuple(x.shape)[:-1] or shape[-1] == 0:
        raise ValueError(f"top_k_index has shape {shape}; it must be {tuple(x.shape[:-1])} + (top_k,)")
    check_floats("top_k_weights", weights)
    check_shape("top_k_weights", weights, shape)
    if index.device != device or weights.device != device:
        raise ValueError(f"the routing is on {index.device} and {weights.device}; it must be on {x.device}")
