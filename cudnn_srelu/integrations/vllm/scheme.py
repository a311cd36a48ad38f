"""A checkpoint's tensors as the parameters that vLLM's loader fills, and the way from those to ours."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.logger import init_logger
from vllm.model_executor.parameter import ModelWeightParameter, PerTensorScaleParameter

from cudnn_srelu import BlockScaledTensor
from cudnn_srelu.checkpoints import compressed_tensors, modelopt

BLOCKS = {"nvfp4": 16, "mxfp4": 32}
SHARD_UNIT = 32  # of K: whole blocks of both formats, and the 16-byte rows that the fast loads need
MODULE = "cudnn_srelu"  # the attribute of vLLM's layer that holds ours

logger = init_logger("vllm.cudnn_srelu")

Loader = Callable[..., Any]


class Loaded(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor
    multipliers: torch.Tensor  # one for each part of a fused layer, or for each expert


@dataclass(frozen=True)
class Scheme:
    """A format, and its writer's names for the tensors. Only NVFP4 has the two global scales."""

    format: str
    data: str
    global_scale: str
    input_scale: str
    reciprocal: bool = False  # the stored global scale divides

    def create(
        self, layer: torch.nn.Module, stem: str, shape: tuple[int, ...], parts: tuple[int, ...], loader: Loader
    ) -> None:
        """Registers parameters, named `stem` and the writer's name, for `(..., rows, K)` weights."""
        *rows, k = shape
        # Scales start as NaN, since vLLM does not check that a quantized checkpoint had every tensor.
        if self.format == "nvfp4":
            scales = torch.full((*rows, k // BLOCKS[self.format]), math.nan, dtype=torch.float8_e4m3fn)
        else:
            scales = torch.full((*rows, k // BLOCKS[self.format]), 0xFF, dtype=torch.uint8)
        for name, tensor in ((self.data, torch.empty(*rows, k // 2, dtype=torch.uint8)), (modelopt.SCALES, scales)):
            as_bytes = _loading_bytes(loader, f"{_name_of(layer)}.{stem}{name}")
            parameter = ModelWeightParameter(data=tensor, output_dim=0, input_dim=1, weight_loader=as_bytes)
            parameter.quant_method = "group"  # tells the experts' loader how to shard it
            layer.register_parameter(stem + name, parameter)
        if self.format == "nvfp4":
            # Activations stay in 16 bits, but the loader needs a place for their scale.
            for name in (self.global_scale, self.input_scale):
                tensor = torch.full(parts, math.nan, dtype=torch.float32)
                parameter = PerTensorScaleParameter(data=tensor, weight_loader=loader)
                parameter.quant_method = "tensor"
                layer.register_parameter(stem + name, parameter)
            for name in ("weight_scale", self.global_scale):
                getattr(layer, stem + name).dummy_weight_value = 2.0**-4  # `--load-format dummy` would draw negatives

    def take(self, layer: torch.nn.Module, stem: str, parts: int) -> Loaded:
        """Removes those parameters from the layer, and checks what was loaded into them."""
        where = f"{_name_of(layer)}.{stem}"
        if hasattr(layer, MODULE):
            raise RuntimeError(f"{_name_of(layer)} is already loaded; --quantization cudnn_srelu cannot reload weights")

        def pop(name: str) -> torch.Tensor:
            tensor = getattr(layer, stem + name).data
            delattr(layer, stem + name)
            return tensor

        data, scales = pop(self.data), pop("weight_scale").view(torch.uint8)
        if scales.max() >= (0x7F if self.format == "nvfp4" else 0xFF):
            raise ValueError(f"{where}weight_scale is missing from the checkpoint, or has a NaN or negative scale")
        if self.format != "nvfp4":
            return Loaded(data, scales, data.new_ones(parts, dtype=torch.float32))
        pop(self.input_scale)
        stored = pop(self.global_scale).flatten()
        multipliers = 1 / stored if self.reciprocal else stored
        if not (multipliers.isfinite() & (multipliers > 0)).all():
            raise ValueError(f"{where}{self.global_scale} is missing from the checkpoint, or not positive and finite")
        return Loaded(data, scales, multipliers)

    def matrix(self, data: torch.Tensor, scales: torch.Tensor, multipliers: torch.Tensor) -> BlockScaledTensor:
        return BlockScaledTensor.from_row_major(data, scales, multipliers, self.format)


MODELOPT = Scheme("nvfp4", *modelopt.NAMES)
COMPRESSED_TENSORS = Scheme("nvfp4", *compressed_tensors.NAMES, reciprocal=True)


def _name_of(layer: Any) -> str:
    return getattr(layer, "layer_name", None) or getattr(layer, "prefix", "lm_head")


def _loading_bytes(loader: Loader, name: str) -> Loader:
    """vLLM would convert a tensor of another dtype by value, and these are codes."""

    @functools.wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.itemsize != 1:
            raise ValueError(f"{name} is {loaded_weight.dtype} in the checkpoint, whose config says it is quantized")
        return loader(param, loaded_weight.view(param.dtype), *args, **kwargs)

    return load
