"""What the dense MLP and the experts share: two projections, and the ways to get them."""

import os
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import torch

from cudnn_srelu.dispatch.layer_validation import LayerOptions
from cudnn_srelu.dispatch.repeat import Repeat
from cudnn_srelu.nn.adapters import check_adapter_keys
from cudnn_srelu.nn.checks import as_rows, naming
from cudnn_srelu.nn.inference import infer
from cudnn_srelu.nn.passes import Shard
from cudnn_srelu.nn.projection import Projection, State, Weight, check_packable
from cudnn_srelu.nn.training import Call
from cudnn_srelu.nn.weights import Weights

Module = TypeVar("Module", bound="FeedForward")
Tensors = tuple[torch.Tensor, ...]

DEFAULT_NAMES = ("up_proj", "down_proj")

_PACKED_NAMES = tuple(f"{name}.{role}" for name in ("up", "down") for role in ("b", "sfb", "b_scale"))
_MEMORY = ("_last_call", "_last_shape")


class FeedForward(torch.nn.Module):
    _weight_axes: ClassVar[tuple[str, ...]]  # of the up projection
    projection_names = DEFAULT_NAMES  # A converted module has the model's own, so that an adapter's keys fit.
    allow_fp8 = False  # also for a module that was pickled without it
    _shard: Shard | None = None
    _last_call: tuple[Any, Repeat] | None = None  # with the modes that it was made in

    def __init__(
        self,
        up: Weight | Weights,
        down: Weight | Weights,
        up_bias: torch.Tensor | None,
        down_bias: torch.Tensor | None,
        format: str,
        quantize_activations: bool,
        master_weights: bool = False,
        allow_fp8: bool = False,
        projection_names: tuple[str, str] = DEFAULT_NAMES,
    ) -> None:
        super().__init__()
        with naming("the up projection"):
            up_proj = Projection(up, up_bias, format, master_weights)
        with naming("the down projection"):
            down_proj = Projection(down, down_bias, format, master_weights)
        self.projection_names = projection_names
        self._set_projections(up_proj, down_proj)
        self.quantize_activations = quantize_activations
        self.allow_fp8 = allow_fp8

        shape = up_proj.shape
        if len(shape) != len(self._weight_axes):
            raise ValueError(f"the up projection has shape {shape}; it must be ({', '.join(self._weight_axes)})")
        self.intermediate_size, self.hidden_size = shape[-2:]
        needed = (*shape[:-2], self.hidden_size, self.intermediate_size)
        if (down_proj.shape, down_proj.device) != (needed, up_proj.device):
            raise ValueError(
                f"the down projection is {down_proj.shape} on {down_proj.device}; "
                f"to match the up projection it must be {needed} on {up_proj.device}"
            )

    @property
    def projections(self) -> tuple[Any, Any]:
        """The up and the down projection, or whatever has taken their places, such as an adapter."""
        up, down = self.projection_names
        return self._modules[up], self._modules[down]

    def _set_projections(self, *layers: torch.nn.Module) -> None:
        for name, layer in zip(self.projection_names, layers, strict=True):
            setattr(self, name, layer)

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
        allow_fp8: bool = False,
    ) -> Module:
        """Load a module's weights, without requantizing, from ModelOpt or compressed-tensors safetensors.

        Args:
            path: a safetensors file, an index of shards, or the folder that holds either.
            prefix: the module's name in the checkpoint, such as `"backbone.layers.1.mixer"`.
        """
        from cudnn_srelu.checkpoints.checkpoint import Checkpoint  # That package builds on this one.

        checkpoint = Checkpoint.at(path)
        read = checkpoint.read_experts if "experts" in cls._weight_axes else checkpoint.read_mlp
        up, down = read(prefix, torch.device(device), quantize_activations)
        return cls._assemble(up, down, up.bias, down.bias, up.matrix.format, quantize_activations, False, allow_fp8)

    def _rows(self, x: torch.Tensor, keeps_batches: bool = False) -> tuple[torch.Tensor, torch.dtype]:
        return as_rows(x, self.hidden_size, self.projections[0].device, keeps_batches)

    def _repeat(self, *inputs: Any) -> torch.Tensor | None:
        """`_infer` before any check, which takes the host longer: inputs just like earlier ones would pass them all."""
        if torch.compiler.is_compiling() or (last := self._last_call) is None:
            return None
        packed, biases, modes = self._stored()
        return last[1](inputs + biases, packed) if last[0] == modes else None

    def _infer(
        self, inputs: dict[str, torch.Tensor], dtype: torch.dtype, as_given: bool = False
    ) -> torch.Tensor | None:
        """The layer as one plan. None if it has more to do than two GEMMs, or a gradient to give.

        If the inputs are `as_given` to `_repeat`, that may take the next call.
        """
        packed, biases, modes = self._stored()
        if modes is None:
            return None
        up_format, down_format, bias_names, *_ = modes
        tensors = {**inputs, **dict(zip(bias_names + _PACKED_NAMES, biases + packed, strict=True))}
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values()):
            return None
        options = LayerOptions(up_format, down_format, dtype, self.allow_fp8)
        if torch.compiler.is_compiling() or not as_given:
            return infer(tensors, options)
        state, shape = vars(self), inputs["x"].shape
        if state.get("_last_shape") != shape:  # only one that comes twice in a row is likely to come again
            state.update(_last_shape=shape, _last_call=None)
            return infer(tensors, options)
        return infer(tensors, options, lambda repeat: state.update(_last_call=(modes, repeat)))

    def _stored(self) -> tuple[Tensors, Tensors, Any]:
        """The packed tensors, the biases, and all else that tells calls apart, which is None unless one plan will do.

        The host's time matters here, so this calls nothing, and goes round `torch.nn.Module.__getattr__`.
        """
        up, down = self.projections
        if self.quantize_activations or self._shard or type(up) is not Projection or type(down) is not Projection:
            return (), (), None
        u, d = up._buffers, down._buffers
        biases: Any = ()
        bias_names: Any = ()
        for name, buffers, parameters in ("up.bias", u, up._parameters), ("down.bias", d, down._parameters):
            if buffers["data"] is None or buffers["pre_quant_scale"] is not None or "bias" not in parameters:
                return (), (), None  # pruning and FSDP make the bias a plain attribute
            if buffers["global_scale"].ndim == 2:
                return (), (), None
            if parameters["bias"] is not None:
                biases, bias_names = (*biases, parameters["bias"]), (*bias_names, name)
        packed: Any = u["data"], u["scales"], u["global_scale"], d["data"], d["scales"], d["global_scale"]
        return packed, biases, (up.format, down.format, bias_names, up.shape, self.allow_fp8, torch.is_grad_enabled())

    def __getstate__(self) -> dict[str, Any]:
        """Plans belong to their process."""
        return {name: value for name, value in super().__getstate__().items() if name not in _MEMORY}

    def _run(
        self, rows: torch.Tensor, gate: torch.Tensor | None, ids: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """Every call that `_infer` leaves."""
        up, down = self.projections
        call = Call(up.weights(), down.weights(), ids, self.quantize_activations, dtype, self.allow_fp8, self._shard)
        return call.run(rows, gate, (up.master, down.master))

    def pack(self: Module) -> Module:
        """Replace master weights by their packed form, in place: the same results, for inference."""
        layers = [each for each in self.modules() if isinstance(each, Projection)]
        for each in layers:
            check_packable(each)
        for each in layers:
            each.pack()
        return self

    def extra_repr(self) -> str:
        return f"quantize_activations={self.quantize_activations}, allow_fp8={self.allow_fp8}"

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any, **kwargs: Any) -> None:
        if set(self.projection_names).isdisjoint(DEFAULT_NAMES):
            # Up to release 0.2.0, a converted module's state had the default names. torch lets this edit the dict.
            for old, new in zip(DEFAULT_NAMES, self.projection_names, strict=True):
                for key in [key for key in state_dict if key.startswith(f"{prefix}{old}.")]:
                    state_dict[prefix + new + key.removeprefix(prefix + old)] = state_dict.pop(key)
        check_adapter_keys(self, state_dict, prefix)
        # Both are checked before either is written.
        for name in self.projection_names:
            for inner, layer in getattr(self, name).named_modules(prefix=prefix + name):  # an adapter may hold it
                if isinstance(layer, Projection):
                    layer.check_state(state_dict, f"{inner}.")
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
