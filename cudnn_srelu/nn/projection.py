"""The module that keeps one projection's weights, and its versioned state."""

import json
from collections.abc import Callable
from typing import Any

import torch

from cudnn_srelu.formats import FLOATS, BlockScaledTensor, block_format
from cudnn_srelu.nn.checks import as_rows, check_floats, check_shape
from cudnn_srelu.nn.linear_call import LinearCall
from cudnn_srelu.nn.torchao_tensors import from_torchao, is_torchao
from cudnn_srelu.nn.weights import Weights, cut, from_storage, quantize_master, quantize_weight, to_storage

# 2 has an input scale for each expert. A state that has no such thing is written as 1, which every release reads.
STATE_VERSIONS = (1, 2)

_PACKED = ("data", "scales", "global_scale")
_CALIBRATION = ("input_scale", "pre_quant_scale")

Weight = torch.Tensor | BlockScaledTensor
State = dict[str, torch.Tensor]


class Projection(torch.nn.Linear):
    """Holds either packed buffers, or a master `weight` that is quantized on every use.

    An MLP fuses its two, and calls one only through an adapter: it is an `nn.Linear` so that peft will take it.
    """

    quantize_activations = allow_fp8 = False  # for `forward`

    weight: torch.nn.Parameter | None  # type: ignore[assignment]
    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor
    input_scale: torch.Tensor | None
    pre_quant_scale: torch.Tensor | None

    def __init__(self, weight: Weight | Weights, bias: torch.Tensor | None, format: str, master: bool = False) -> None:
        torch.nn.Module.__init__(self)  # nn.Linear's constructor would draw a weight
        self.part = "1 of 1"
        self.register_parameter("weight", None)
        for name in _PACKED + _CALIBRATION:
            self.register_buffer(name, None)

        source = from_torchao(weight) if is_torchao(weight) else weight
        if isinstance(source, BlockScaledTensor):
            source = Weights(source)
        if isinstance(source, Weights):
            if master:
                raise ValueError("the weight is already quantized; master weights need an ordinary tensor")
            self._store(source)
        else:
            _check_ordinary(source)
            self.format, self.shape = block_format(format).name, tuple(source.shape)
            if master:
                quantize_weight(source.to("meta"), format)  # refuses now what the first call would
                self.weight = _as_parameter(source)
            else:
                self._store(Weights(quantize_weight(source.detach(), format)))

        if bias is not None:
            check_floats("the bias", bias)
            if bias.shape != self.shape[:-1] or bias.device != self.device:
                raise ValueError(
                    f"the bias is {tuple(bias.shape)} on {bias.device}; it must be {self.shape[:-1]} on {self.device}"
                )
        self.register_parameter("bias", None if bias is None else _as_parameter(bias))

    def _store(self, weights: Weights) -> None:
        self.format, self.shape = weights.matrix.format, tuple(weights.matrix.shape)
        self.data, self.scales, global_scale = to_storage(weights.matrix)
        # One for each expert, so that the state's shapes do not depend on where the weights came from.
        self.global_scale = global_scale.flatten().expand(len(self.data)).reshape(self.shape[:-2]).clone()
        self.input_scale, self.pre_quant_scale = weights.input_scale, weights.pre_quant_scale

    @property
    def master(self) -> torch.nn.Parameter | None:
        return self._parameters["weight"]

    @property
    def device(self) -> torch.device:
        stored: Any = self._buffers["data"]
        if stored is None:
            stored = self.master
        return stored.device

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return self.shape[-1]

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.shape[-2]

    @property
    def qweight(self) -> torch.Tensor:
        """Where peft looks for the device of a layer that has no `weight`."""
        if self.weight is not None:
            raise AttributeError("qweight")
        return self.data

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # The host's time matters here, so this goes round `torch.nn.Module.__getattr__`.
        master, bias = self._parameters["weight"], self._parameters["bias"]
        rows, dtype = as_rows(input, self.shape[-1], self.device)
        if (factors := self._buffers["pre_quant_scale"]) is not None:
            rows = (rows * factors).to(rows.dtype)
        call = LinearCall(
            self._operand(), self._buffers["input_scale"], self.quantize_activations, dtype, self.allow_fp8
        )
        y = call.run(rows, master, bias)
        return y if input.ndim == 2 else y.view(*input.shape[:-1], self.shape[-2])

    def _operand(self) -> BlockScaledTensor:
        return self.weights().matrix

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight of an `nn.Linear` that computes the same from 16-bit activations."""
        matrix, _, _, factors = self.weights()
        values = matrix.dequantize(dtype if factors is None else torch.float32)
        return (values if factors is None else (values * factors).to(dtype)).contiguous()

    def weights(self) -> Weights:
        if self.master is None:
            matrix = from_storage(self.data, self.scales, self.global_scale, self.format, len(self.shape) == 3)
        else:
            matrix = quantize_master(self.master, self.format)
        return Weights(matrix, self.bias, self.input_scale, self.pre_quant_scale)

    def pack(self) -> None:
        """Replace a master weight by its packed form."""
        if self.master is not None:
            self._store(self.weights())
            self.weight = None

    def cut(self, rows: slice, columns: slice, part: str) -> "Projection":
        """A copy of some output rows and input columns, whose state is labelled as that `part`."""
        bias = None if self.bias is None else _copy_of(self.bias, rows)
        if self.master is not None:
            piece = Projection(_copy_of(self.master, rows, columns), bias, self.format, master=True)
        else:
            piece = Projection(cut(self.weights().matrix, rows, columns), bias, self.format)
        piece.part = part
        piece.input_scale = None if self.input_scale is None else self.input_scale.clone()
        piece.pre_quant_scale = None if self.pre_quant_scale is None else self.pre_quant_scale[columns].clone()
        return piece

    def extra_repr(self) -> str:
        return f"{self.shape}, format={self.format}, bias={self.bias is not None}, master={self.master is not None}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Projection":
        """Buffers follow the module to another device but never to another dtype: fp16 would flush a global scale."""
        buffers = [id(buffer) for buffer in self.buffers()]

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype != tensor.dtype and id(tensor) in buffers else result

        return super()._apply(keeping_dtype, recurse)

    def _header(self) -> dict[str, Any]:
        return {"format": self.format, "shape": list(self.shape), "part": self.part}

    def get_extra_state(self) -> torch.Tensor:
        """JSON as a tensor of bytes, since safetensors stores nothing else."""
        version = 2 if self.input_scale is not None and self.input_scale.ndim else 1
        header = {"version": version, **self._header()}
        return torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Nothing to set: `check_state` has found it equal to this module's."""

    def _calibration_shapes(self, state: State, prefix: str) -> dict[str, tuple[int, ...]]:
        experts, input_scale = self.shape[:-2], state.get(f"{prefix}input_scale")
        is_shared = input_scale is not None and not input_scale.ndim
        return {"input_scale": () if is_shared else experts, "pre_quant_scale": (*experts, self.shape[-1])}

    def check_state(self, state: State, prefix: str) -> None:
        """Refuse a state that `load_state_dict` would copy in part, or that this module would misread."""
        packed = [name for name in _PACKED if prefix + name in state]
        if (header := state.get(f"{prefix}_extra_state")) is not None:
            saved = read_header(header, f"{prefix}_extra_state")
            if (version := saved.get("version")) not in STATE_VERSIONS:
                raise ValueError(
                    f"{prefix[:-1]} was saved with version {version}; this release reads up to {STATE_VERSIONS[-1]}"
                )
            for key, needed in self._header().items():
                if saved.get(key) != needed:
                    raise ValueError(f"{prefix[:-1]} was saved with {key} {saved.get(key)}; this module has {needed}")
            if self.master is None and f"{prefix}weight" in state:
                raise ValueError(f"{prefix[:-1]} was saved with master weights; load it with master_weights=True")
        elif packed:
            raise ValueError(f"{prefix}_extra_state is missing; it says how to read {prefix}{packed[0]}")
        if packed and self.master is not None:
            raise ValueError(f"{prefix[:-1]} was saved packed; load it with master_weights=False")
        for name in _PACKED if packed else ():
            if name not in packed:
                raise ValueError(f"{prefix}{name} is missing; it belongs with {prefix}{packed[0]}")
            if (dtype := state[prefix + name].dtype) != getattr(self, name).dtype:
                raise ValueError(f"{prefix}{name} is {dtype}; it must stay {getattr(self, name).dtype}")
        shapes = {name: tuple(each.shape) for name, each in (*self.named_parameters(), *self.named_buffers())}
        for name, shape in (shapes | self._calibration_shapes(state, prefix)).items():
            if prefix + name in state:
                check_shape(prefix + name, state[prefix + name], shape)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.master is not None and f"{prefix}weight" in state_dict:
            # An ordinary weight, such as the unconverted model's, needs no header.
            state_dict = {f"{prefix}_extra_state": self.get_extra_state(), **state_dict}
        elif self.master is None and f"{prefix}data" in state_dict:
            # Only calibrated checkpoints have these, and a freshly built module cannot know.
            for name, shape in self._calibration_shapes(state_dict, prefix).items():
                if prefix + name not in state_dict:
                    setattr(self, name, None)
                elif getattr(self, name) is None or getattr(self, name).shape != shape:
                    setattr(self, name, self.global_scale.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def read_header(stored: torch.Tensor, name: str) -> dict[str, Any]:
    try:
        # ASCII survives a cast of the whole state to any float type.
        return dict(json.loads(bytes(map(int, stored.tolist()))).items())
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"{name} is damaged; it must hold the bytes of a JSON object") from error


def _check_ordinary(weight: object) -> None:
    if type(weight) not in (torch.Tensor, torch.nn.Parameter):
        raise ValueError(
            f"the weight is a {type(weight).__name__}; it must be a tensor, a BlockScaledTensor, "
            "or torchao's NVFP4Tensor or MXTensor"
        )
    assert isinstance(weight, torch.Tensor)
    if weight.dtype not in FLOATS or weight.ndim < 2 or not weight.numel():
        raise ValueError(
            f"the weight is {weight.dtype} {tuple(weight.shape)}; it must be a bfloat16, float16 or float32 matrix"
        )


def _as_parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    """A parameter is shared, so that ties and optimizers that already hold it keep working."""
    return tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor.detach())


def _copy_of(parameter: torch.Tensor, *index: slice) -> torch.nn.Parameter:
    return torch.nn.Parameter(parameter.detach()[index].clone(), parameter.requires_grad)
