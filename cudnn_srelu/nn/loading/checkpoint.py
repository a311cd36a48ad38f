"""ModelOpt's and compressed-tensors' checkpoints, read without requantizing.

A layer's scheme is told from its own tensors, since one checkpoint can mix several.
"""

import os
from collections.abc import Iterator
from typing import Any

import torch

from cudnn_srelu.formats import FLOATS, block_format, ceil_div
from cudnn_srelu.nn.checks import check_block_scales, check_global_scale, check_shape
from cudnn_srelu.nn.loading.tensor_files import TensorFiles, read_json
from cudnn_srelu.nn.weights import Weights, from_row_major, stack

# The up and down projections, as models name them.
LAYER_NAMES = (("up_proj", "down_proj"), ("fc1", "fc2"), ("dense_h_to_4h", "dense_4h_to_h"), ("c_fc", "c_proj"))

_WRITERS = ("modelopt", "compressed-tensors")

# By the dtypes of the weight and of its scale. "fp8" has one scale for the whole tensor.
_SCHEMES = {
    (torch.uint8, torch.float8_e4m3fn): "nvfp4",
    (torch.uint8, torch.uint8): "mxfp4",
    (torch.float8_e4m3fn, torch.uint8): "mxfp8",
    **{(torch.float8_e4m3fn, dtype): "fp8" for dtype in FLOATS},
}

_USUALLY_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)

# The names of the data, the weight's global scale and the input's. compressed-tensors stores the scales' reciprocals.
_PLAIN_NAMES = ("weight", "weight_scale_2", "input_scale")
_PACKED_NAMES = ("weight_packed", "weight_global_scale", "input_global_scale")

_E8M0_ONE = 127


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._files = TensorFiles(path)
        self._children: dict[str, set[str]] = {}
        for name in self._files.files:
            while name:
                name, _, child = name.rpartition(".")
                self._children.setdefault(name, set()).add(child)

        config = self._files.path.with_name("config.json")
        declared = read_json(config).get("quantization_config") if config.is_file() else None
        self._declared: dict[str, Any] = declared if isinstance(declared, dict) else {}
        method = self._declared.get("quant_method")
        if method is not None and not str(method).startswith(_WRITERS):
            raise ValueError(f"{config} has quant_method {method!r}, an unknown scheme; it must be one of {_WRITERS}")

    def find(self, name: str) -> str:
        """The prefix of a model's module. Its root may differ: transformers loads `backbone.*` as `model.*`."""
        if name in self._children:
            return name
        roots = ("", *self._children.get("", ()))
        found = {_join(root, rest) for root in roots for rest in (name, name.partition(".")[2]) if rest}
        found &= self._children.keys()
        return found.pop() if len(found) == 1 else name

    def is_quantized(self, prefix: str) -> bool:
        """False if all that `prefix` holds is ordinary weights and biases, as in a layer that a recipe left out."""
        self._check_present(prefix)
        names = [name for name in self._files.files if name.startswith(f"{prefix}.")]
        if any(name.rpartition(".")[2] not in ("weight", "bias", *LAYER_NAMES[0]) for name in names):
            return True
        return any(self._files.read(name).dtype not in FLOATS for name in names)

    def read_mlp(self, prefix: str, device: torch.device) -> tuple[Weights, Weights]:
        up_name, down_name = self._layers(prefix)
        up = self._read_layer(up_name, device)
        return up, self._read_layer(down_name, device, up.matrix.shape[::-1])

    def read_experts(self, prefix: str, device: torch.device) -> tuple[Weights, Weights]:
        self._check_present(prefix)
        children = self._children[prefix]
        if other := sorted(child for child in children if not child.isdecimal()):
            raise ValueError(
                f"{_join(prefix, other[0])} is not an expert; experts must be named {_join(prefix, '0')} on"
            )
        count = max(map(int, children)) + 1
        up_names, down_names = zip(*(self._layers(_join(prefix, str(each))) for each in range(count)), strict=True)
        up = stack(self._read_alike(up_names, device), count)
        return up, stack(self._read_alike(down_names, device, up.matrix.shape[:0:-1]), count)

    def _check_present(self, prefix: str) -> None:
        if prefix not in self._children:
            mlps = (name for name, children in self._children.items() if any(up in children for up, _ in LAYER_NAMES))
            example = min(mlps, default=None)
            hint = "" if example is None else f", whose first MLP is {example!r}"
            raise ValueError(f"{prefix!r} is missing from {self._files.path}{hint}")

    def _layers(self, prefix: str) -> tuple[str, str]:
        self._check_present(prefix)
        children = self._children[prefix]
        up, down = next((names for names in LAYER_NAMES if children & set(names)), LAYER_NAMES[0])
        if other := sorted(children - {up, down}):
            raise ValueError(f"{_join(prefix, other[0])} has no place in a squared-ReLU MLP, which has {up} and {down}")
        return _join(prefix, up), _join(prefix, down)

    def _read_alike(
        self, layers: tuple[str, ...], device: torch.device, shape: tuple[int, ...] | None = None
    ) -> Iterator[Weights]:
        format = None
        for layer in layers:
            if odd := sorted(self._children.get(layer, set()) ^ self._children.get(layers[0], set())):
                lacking = layers[0] if odd[0] in self._children.get(layer, ()) else layer
                raise ValueError(f"{lacking}.{odd[0]} is missing from {self._files.path}; other experts have one")
            weights = self._read_layer(layer, device, shape)
            if format not in (None, weights.matrix.format):
                raise ValueError(f"{layer} is {weights.matrix.format}; it must be {format}, as {layers[0]} is")
            format, shape = weights.matrix.format, weights.matrix.shape
            yield weights

    def _read_layer(self, layer: str, device: torch.device, shape: tuple[int, ...] | None = None) -> Weights:
        present = self._children.get(layer, set())
        if "_extra_state" in present:
            raise ValueError(f"{layer} is the saved state of a converted module; load_state_dict takes that")
        inverted = not present.isdisjoint(_PACKED_NAMES)
        data_name, global_name, input_name = _PACKED_NAMES if inverted else _PLAIN_NAMES

        def read(name: str) -> torch.Tensor:
            tensor = self._files.read(f"{layer}.{name}")
            return tensor.view(torch.uint8) if tensor.dtype in _USUALLY_BYTES else tensor

        def read_scalar(name: str) -> torch.Tensor:
            value = read(name)
            if value.numel() != 1:
                raise ValueError(f"{layer}.{name} has shape {tuple(value.shape)}; it must hold one value")
            value = value.to(device, torch.float32, copy=True).reshape(())
            check_global_scale(value, f"{layer}.{name}")
            return value.reciprocal() if inverted else value

        def read_vector(name: str, length: int) -> torch.Tensor | None:
            if name not in present:
                return None
            values = read(name)
            check_shape(f"{layer}.{name}", values, (length,))
            if values.dtype not in FLOATS or not values.isfinite().all():
                raise ValueError(f"{layer}.{name} is {values.dtype}; it must hold finite 16- or 32-bit floats")
            return values.to(device, copy=True)

        data = read(data_name)
        if data.dtype in FLOATS and "weight_scale" not in present:
            raise ValueError(f"{layer}.{data_name} is {data.dtype}, not quantized; from_weights takes such weights")
        scales = read("weight_scale")
        scheme = _SCHEMES.get((data.dtype, scales.dtype))
        if scheme is None or (scheme == "fp8" and scales.numel() != 1):
            found = f"{data_name} is {data.dtype} and weight_scale is {scales.dtype} {tuple(scales.shape)}"
            raise self._unknown_scheme(layer, found)
        known = {data_name, "weight_scale", input_name, "bias", "pre_quant_scale"}
        if other := sorted(present - known - ({global_name} if scheme == "nvfp4" else set())):
            raise self._unknown_scheme(layer, f"it has {other[0]}")

        format = block_format("mxfp8" if scheme == "fp8" else scheme)
        if data.ndim != 2 or not data.numel():
            raise ValueError(f"{layer}.{data_name} has shape {tuple(data.shape)}; it must be a matrix")
        n, k = shape or (data.shape[0], data.shape[1] * format.element.packing)
        check_shape(f"{layer}.{data_name}", data, (n, ceil_div(k, format.element.packing)))
        if scheme == "fp8":
            # Exactly the same values: MXFP8 whose every block scale is 1, under a global scale.
            global_scale = read_scalar("weight_scale")
            scales = torch.full((n, ceil_div(k, format.block)), _E8M0_ONE, dtype=torch.uint8)
        else:
            global_scale = read_scalar(global_name) if scheme == "nvfp4" else torch.ones((), device=device)
            origin = f", for {scheme} with {data_name} of shape {tuple(data.shape)}"
            check_shape(f"{layer}.weight_scale", scales, (n, ceil_div(k, format.block)), origin)
            check_block_scales(scales, f"{layer}.weight_scale")

        factors = read_vector("pre_quant_scale", k)
        return Weights(
            from_row_major(data.to(device, copy=True), scales.to(device), global_scale, format.name),
            read_vector("bias", n),
            read_scalar(input_name) if scheme == "nvfp4" and input_name in present else None,
            None if factors is None else factors.float(),
        )

    def _unknown_scheme(self, layer: str, found: str) -> ValueError:
        name = self._declared.get("quant_algo") or self._declared.get("format")
        return ValueError(
            f"{layer} has an unknown scheme{f' ({name} in config.json)' if name else ''}: {found}; "
            "it must be NVFP4, MXFP4, MXFP8 or per-tensor FP8"
        )


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
