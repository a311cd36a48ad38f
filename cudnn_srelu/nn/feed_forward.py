"""What the dense MLP and the experts share: two projections, and the ways to get them."""

import os
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import torch

from cudnn_srelu.nn.checks import check_floats, naming
from cudnn_srelu.nn.loading.checkpoint import Checkpoint
from cudnn_srelu.nn.projection import Projection, State, Weight
from cudnn_srelu.nn.weights import Weights

Module = TypeVar("Module", bound="FeedForward")


class FeedForward(torch.nn.Module):
    _weight_axes: ClassVar[tuple[str, ...]]  # of the up projection

    def __init__(
        self,
        up: Weight | Weights,
        down: Weight | Weights,
        up_bias: torch.Tensor | None,
        down_bias: torch.Tensor | None,
        format: str,
        quantize_activations: bool,
        master_weights: bool = False,
    ) -> None:
        super().__init__()
        with naming("the up projection"):
            self.up_proj = Projection(up, up_bias, format, master_weights)
        with naming("the down projection"):
            self.down_proj = Projection(down, down_bias, format, master_weights)
        self.quantize_activations = quantize_activations

        shape = self.up_proj.shape
        if len(shape) != len(self._weight_axes):
            raise ValueError(f"the up projection has shape {shape}; it must be ({', '.join(self._weight_axes)})")
        self.intermediate_size, self.hidden_size = shape[-2:]
        needed = (*shape[:-2], self.hidden_size, self.intermediate_size)
        if (self.down_proj.shape, self.down_proj.device) != (needed, self.up_proj.device):
            raise ValueError(
                f"the down projection is {self.down_proj.shape} on {self.down_proj.device}; "
                f"to match the up projection it must be {needed} on {self.up_proj.device}"
            )

    @classmethod
    def _assemble(cls: type[Module], *arguments: Any) -> Module:
        """Takes this class's own arguments, where a subclass's constructor would draw random weights."""
        module = cls.__new__(cls)
        FeedForward.__init__(module, *arguments)
        return module

    @classmethod
    def from_checkpoint(
        cls: type[Module],
        path: str | os.PathLike[str],
        prefix: str,
        *,
        quantize_activations: bool = False,
        device: torch.device | str = "cpu",
    ) -> Module:
        """Load a module's weights, without requantizing, from ModelOpt or compressed-tensors safetensors.

        Args:
            path: a safetensors file, an index of shards, or the folder that holds either.
            prefix: the module's name in the checkpoint, such as `"backbone.layers.1.mixer"`.
        """
        return cls._read(Checkpoint(path), prefix, quantize_activations, torch.device(device))

    @classmethod
    def _read(
        cls: type[Module], checkpoint: Checkpoint, prefix: str, quantize_activations: bool, device: torch.device
    ) -> Module:
        read = checkpoint.read_experts if "experts" in cls._weight_axes else checkpoint.read_mlp
        up, down = read(prefix, device)
        return cls._assemble(up, down, up.bias, down.bias, up.matrix.format, quantize_activations)

    def _rows(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        """`x` as 16-bit `(M, hidden_size)`, and the dtype of the result."""
        check_floats("x", x)
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {tuple(x.shape)}; its last axis must be {self.hidden_size}")
        if self.up_proj.device.type == "meta":
            raise ValueError("the weights are on the meta device; load some with load_state_dict(..., assign=True)")
        if x.device != self.up_proj.device:
            raise ValueError(f"x is on {x.device}; it must be on {self.up_proj.device}, with the weights")
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        return x.reshape(-1, self.hidden_size).to(torch.bfloat16 if dtype == torch.float32 else dtype), dtype

    def extra_repr(self) -> str:
        return f"quantize_activations={self.quantize_activations}"

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Both are checked before either is written.
        self.up_proj.check_state(state_dict, f"{prefix}up_proj.")
        self.down_proj.check_state(state_dict, f"{prefix}down_proj.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def random_layer(
    shape: tuple[int, ...], bias: bool, device: torch.device | str | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A weight and a bias, drawn as `torch.nn.Linear` draws them."""
    if not all(isinstance(size, Integral) and size >= 1 for size in shape):
        raise ValueError(f"the sizes are {shape}; each must be a whole number, at least 1")

    def draw(size: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(size, device=device, dtype=dtype).uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5)

    return draw(shape), draw(shape[:-1]) if bias else None
