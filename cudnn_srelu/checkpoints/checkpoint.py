"""ModelOpt's and compressed-tensors' checkpoints, read without requantizing.

A layer's scheme is told from its own tensors, since one checkpoint can mix several.
"""

import os
from collections.abc import Iterator, Sequence

import torch

from cudnn_srelu.checkpoints import compressed_tensors, modelopt
from cudnn_srelu.checkpoints.declaration import Declaration, declared_in
from cudnn_srelu.checkpoints.json_files import CONFIG, read_config
from cudnn_srelu.checkpoints.modelopt import CACHE_SCALES, PRE_QUANT_SCALE, SCALES
from cudnn_srelu.checkpoints.tensor_files import TensorFiles, join
from cudnn_srelu.dispatch.arguments import check_shape
from cudnn_srelu.formats import FLOATS, BlockScaledTensor, block_format, ceil_div
from cudnn_srelu.layer.weights import Weights, plain_fp8
from cudnn_srelu.nn.checks import check_block_scales, check_global_scale
from cudnn_srelu.nn.weights import stack

# The up and down projections, as models name them.
LAYER_NAMES = (("up_proj", "down_proj"), ("fc1", "fc2"), ("dense_h_to_4h", "dense_4h_to_h"), ("c_fc", "c_proj"))

# By the dtypes of the weight and of its scale. "fp8" has one scale for the whole tensor, or one for each row.
_SCHEMES = {
    (torch.uint8, torch.float8_e4m3fn): "nvfp4",
    (torch.uint8, torch.uint8): "mxfp4",
    (torch.float8_e4m3fn, torch.uint8): "mxfp8",
    **{(torch.float8_e4m3fn, dtype): "fp8" for dtype in FLOATS},
}

_USUALLY_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)

_INPUT_NAMES = {modelopt.INPUT_SCALE, compressed_tensors.INPUT_SCALE}


class Checkpoint:
    """Each `read_` method gives a module's projections. `calibrated` says whether its input scales will be used."""

    def __init__(self, files: TensorFiles, declaration: Declaration, expert_count: int | None = None) -> None:
        self.files, self._children = files, files.children
        self.declaration, self._expert_count = declaration, expert_count

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        files = TensorFiles.at(path)
        config = read_config(files.folder / CONFIG) if (files.folder / CONFIG).is_file() else {}
        declaration = Declaration(declared_in(config), files.folder / modelopt.SIDECAR)
        return cls(files, declaration, config.get("n_routed_experts"))

    def is_quantized(self, prefix: str) -> bool:
        """False if all that `prefix` holds is ordinary weights and biases, as in a layer that a recipe left out."""
        self.check_present(prefix)
        names = list(self.files.under(prefix))
        ordinary = ("weight", "bias", modelopt.INPUT_SCALE, *LAYER_NAMES[0], *CACHE_SCALES)
        if any(name.rpartition(".")[2] not in ordinary for name in names):
            return True
        return any(self.files.peek(name).dtype not in FLOATS for name in names)

    def quantized_layers(self, prefix: str = "") -> set[str]:
        """Those within `prefix` that hold a sign of any scheme, ours or not."""

        def is_sign(name: str) -> bool:
            if name.endswith((SCALES, compressed_tensors.DATA, "qweight", PRE_QUANT_SCALE)):
                return True
            dtype = self.files.peek(name).dtype
            return dtype.itemsize == 1 and dtype != torch.bool

        return {name.rpartition(".")[0] for name in self.files.under(prefix) if is_sign(name)}

    def read_mlp(self, prefix: str, device: torch.device, calibrated: bool) -> tuple[Weights, ...]:
        return self.read_layers(self.layers(prefix), device, calibrated)

    def read_layers(self, layers: Sequence[str], device: torch.device, calibrated: bool) -> tuple[Weights, ...]:
        """Reads a linear layer, or an MLP's up and down projections."""
        up = self._read_one(layers[0], device, calibrated)
        return up, *(self._read_one(each, device, calibrated, up.matrix.shape[::-1]) for each in layers[1:])

    def read_experts(self, prefix: str, device: torch.device, calibrated: bool) -> tuple[Weights, ...]:
        names = [self.layers(join(prefix, str(each))) for each in range(self._count_experts(prefix))]
        up_names, down_names = zip(*names, strict=True)
        up = stack(self._read_alike(up_names, device), len(names))
        down = stack(self._read_alike(down_names, device, up.matrix.shape[:0:-1]), len(names))
        return tuple(
            weights._replace(input_scale=self._input_scales(layers, weights, calibrated))
            for weights, layers in ((up, up_names), (down, down_names))
        )

    def _count_experts(self, prefix: str) -> int:
        self.check_present(prefix)
        children = self._children[prefix]
        if other := sorted(child for child in children if not child.isdecimal()):
            raise ValueError(f"{join(prefix, other[0])} is not an expert; experts must be named {join(prefix, '0')} on")
        count, files = max(map(int, children)) + 1, self.files
        if isinstance(self._expert_count, int) and count < self._expert_count:
            raise ValueError(
                f"config.json has {self._expert_count} experts, but {join(prefix, str(count))} and those after it "
                f"are missing from {files.path}{files.absence}"
            )
        if self._expert_count is None and files.absent:
            raise ValueError(f"{prefix} may have more than {count} experts: {files.absent[0]} is missing")
        return count

    def check_present(self, prefix: str) -> None:
        if prefix not in self._children:
            mlps = (name for name, children in self._children.items() if any(up in children for up, _ in LAYER_NAMES))
            example = min(mlps, default=None)
            hint = "" if example is None else f", whose first MLP is {example!r}"
            raise ValueError(f"{prefix!r} is missing from {self.files.path}{hint}{self.files.absence}")

    def layers(self, prefix: str, own_names: Sequence[tuple[str, str]] = ()) -> tuple[str, str]:
        self.check_present(prefix)
        children = self._children[prefix]
        up, down = next((names for names in (*own_names, *LAYER_NAMES) if children & set(names)), LAYER_NAMES[0])
        if other := sorted(children - {up, down}):
            raise ValueError(f"{join(prefix, other[0])} has no place in a squared-ReLU MLP, which has {up} and {down}")
        return join(prefix, up), join(prefix, down)

    def _read_alike(
        self, layers: tuple[str, ...], device: torch.device, shape: tuple[int, ...] | None = None
    ) -> Iterator[Weights]:
        scheme = None
        for layer in layers:
            self._check_quantized(layer)
            if odd := sorted((self._children.get(layer, set()) ^ self._children.get(layers[0], set())) - _INPUT_NAMES):
                lacking = layers[0] if odd[0] in self._children.get(layer, ()) else layer
                raise ValueError(f"{lacking}.{odd[0]} is missing from {self.files.path}; other experts have one")
            weights = self.read_layer(layer, device, shape)
            found = weights.matrix.format + " with a scale for each row" * weights.matrix.is_scaled_by_row
            if scheme not in (None, found):
                raise ValueError(f"{layer} is {found}; it must be {scheme}, as {layers[0]} is")
            scheme, shape = found, weights.matrix.shape
            yield weights

    def _read_one(
        self, layer: str, device: torch.device, calibrated: bool, shape: tuple[int, ...] | None = None
    ) -> Weights:
        self._check_quantized(layer)
        weights = self.read_layer(layer, device, shape)
        scales = self._input_scales((layer,), weights, calibrated)
        return weights._replace(input_scale=None if scales is None else scales.reshape(()))

    def _check_quantized(self, layer: str) -> None:
        present = self._children.get(layer, set())
        if "_extra_state" in present or f"{layer}.weight._extra_state" in self.files.files:
            raise ValueError(
                f"{layer} is the saved state of a converted module; from_pretrained or load_state_dict takes that"
            )
        self.declaration.check_layer(layer)
        is_unscaled = "weight" in present and SCALES not in present
        if is_unscaled and (dtype := self.files.peek(f"{layer}.weight").dtype) in FLOATS:
            raise ValueError(f"{layer}.weight is {dtype}, not quantized; from_weights takes such weights")

    def _names(self, layer: str) -> tuple[str, str, str]:
        """Returns the names of the layer's data, of its global scale and of its input's."""
        is_modelopts = self._children.get(layer, set()).isdisjoint(compressed_tensors.NAMES)
        return modelopt.NAMES if is_modelopts else compressed_tensors.NAMES

    def _read_scalar(self, name: str) -> torch.Tensor:
        value = self.files.read(name)
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}; it must hold one value")
        value = value.to(torch.float32, copy=True).reshape(())
        check_global_scale(value, name)
        return value.reciprocal() if name.endswith(compressed_tensors.NAMES) else value

    def _input_scales(self, layers: tuple[str, ...], weights: Weights, calibrated: bool) -> torch.Tensor | None:
        """One for each layer, or None. Calibration gives no usable scale to an expert that it never reached."""
        names = [f"{layer}.{self._names(layer)[2]}" for layer in layers]
        if weights.matrix.format != "nvfp4" or not any(name in self.files.files for name in names):
            return None
        try:
            return torch.stack([self._read_scalar(name) for name in names]).to(weights.matrix.device)
        except ValueError as error:
            if calibrated:
                raise ValueError(f"{error}. It is not needed without quantize_activations") from error
            return None

    def stored_input_scale(self, layer: str) -> torch.Tensor | None:
        """Returns a layer's input scale as a multiplier, usable or not."""
        if (name := f"{layer}.{self._names(layer)[2]}") not in self.files.files:
            return None
        scale = self.files.read(name).float().reshape(())
        return scale.reciprocal() if name.endswith(compressed_tensors.NAMES) else scale

    def read_layer(self, layer: str, device: torch.device, shape: tuple[int, ...] | None = None) -> Weights:
        """Reads all of a layer but its input scale."""
        present = self._children.get(layer, set())
        data_name, global_name, input_name = self._names(layer)

        def read(name: str) -> torch.Tensor:
            tensor = self.files.read(f"{layer}.{name}")
            return tensor.view(torch.uint8) if tensor.dtype in _USUALLY_BYTES else tensor

        def read_vector(name: str, length: int) -> torch.Tensor | None:
            if name not in present:
                return None
            values = read(name)
            check_shape(f"{layer}.{name}", values, (length,))
            if values.dtype not in FLOATS or not values.isfinite().all():
                raise ValueError(f"{layer}.{name} is {values.dtype}; it must hold finite 16- or 32-bit floats")
            return values.to(device, copy=True)

        data = read(data_name)
        scales = read(SCALES)
        scheme = _SCHEMES.get((data.dtype, scales.dtype))
        if scheme is None or (scheme == "fp8" and scales.numel() != 1 and scales.squeeze(-1).shape != data.shape[:1]):
            found = f"{data_name} is {data.dtype} and weight_scale is {scales.dtype} {tuple(scales.shape)}"
            raise self._unknown_scheme(layer, found)
        known = {data_name, SCALES, input_name, "bias", PRE_QUANT_SCALE, *CACHE_SCALES}
        if other := sorted(present - known - ({global_name} if scheme == "nvfp4" else set())):
            raise self._unknown_scheme(layer, f"it has {other[0]}")

        format = block_format("mxfp8" if scheme == "fp8" else scheme)
        if data.ndim != 2 or not data.numel():
            raise ValueError(f"{layer}.{data_name} has shape {tuple(data.shape)}; it must be a matrix")
        n, k = shape or (data.shape[0], data.shape[1] * format.element.packing)
        check_shape(f"{layer}.{data_name}", data, (n, ceil_div(k, format.element.packing)))
        data, scales_name = data.to(device, copy=True), f"{layer}.{SCALES}"
        if scheme != "fp8":
            global_scale = self._read_scalar(f"{layer}.{global_name}") if scheme == "nvfp4" else torch.ones(())
            origin = f", for {scheme} with {data_name} of shape {tuple(data.shape)}"
            check_shape(scales_name, scales, (n, ceil_div(k, format.block)), origin)
            check_block_scales(scales, scales_name)
            matrix = BlockScaledTensor.from_row_major(data, scales.to(device), global_scale.to(device), format.name)
        elif scales.numel() == 1:
            matrix = plain_fp8(data, self._read_scalar(scales_name).to(device))
        else:
            by_row = scales.to(device, torch.float32, copy=True).reshape(1, n)
            data.view(torch.uint8)[by_row[0] == 0] = 0  # A row of zeros may have the scale 0.
            check_global_scale(by_row.masked_fill_(by_row == 0, torch.finfo(torch.float32).tiny), scales_name)
            matrix = plain_fp8(data, by_row)
        factors = read_vector(PRE_QUANT_SCALE, k)
        return Weights(matrix, read_vector("bias", n), pre_quant_scale=None if factors is None else factors.float())

    def _unknown_scheme(self, layer: str, found: str) -> ValueError:
        return ValueError(
            f"{layer} has an unknown scheme{self.declaration.summary}: {found}; "
            "it must be NVFP4, MXFP4, MXFP8, or FP8 with a scale for the tensor or for each row"
        )
