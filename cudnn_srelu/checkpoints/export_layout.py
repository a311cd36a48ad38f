"""ModelOpt's layout: the tensors of one quantized layer, and the two configs that declare a model's."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any

import torch

from cudnn_srelu.errors import either
from cudnn_srelu.formats import E4M3, block_format
from cudnn_srelu.formats.tensor import row_major_scales
from cudnn_srelu.nn.weights import Weights

EXPORTED_FORMATS = ("nvfp4", "mxfp4", "mxfp8")

# Servers multiply by such siblings in one GEMM. They must be quantized alike, and vLLM applies the largest of their
# global scales to them all.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
_E8M0_ONE = 127


def _numbers(bits: int, block: int | None = None, dynamic: bool = False) -> dict[str, Any]:
    numbers: dict[str, Any] = {"dynamic": dynamic, "num_bits": bits, "type": "float"}
    if block is not None:
        numbers["group_size"] = block
    return numbers | {"strategy": "group"} if block == 32 else numbers


# Each `quant_algo`, as config.json restates it in the terms of compressed-tensors.
_SCHEMES = {
    "NVFP4": {"input_activations": _numbers(4, 16), "weights": _numbers(4, 16)},
    "NVFP4_AWQ": {"input_activations": _numbers(4, 16), "weights": _numbers(4, 16)},
    "W4A16_NVFP4": {"weights": _numbers(4, 16)},
    "MXFP4": {"input_activations": _numbers(4, 32, dynamic=True), "weights": _numbers(4, 32)},
    "W4A16_MXFP4": {"weights": _numbers(4, 32)},
    "MXFP8": {"input_activations": _numbers(8, 32, dynamic=True), "weights": _numbers(8, 32)},
    "FP8": {"input_activations": _numbers(8), "weights": _numbers(8)},
}


def fused_with(layer: str) -> str:
    """One name for all the layers that a server fuses with this one."""
    parent, dot, leaf = layer.rpartition(".")
    return parent + dot + next((siblings[0] for siblings in _FUSED if leaf in siblings), leaf)


def algorithm_of(weights: Weights, quantize_activations: bool = False) -> str:
    """The `quant_algo` of a matrix or a stack of experts. Refuses what the layout has no place for."""
    matrix, format = weights.matrix, block_format(weights.matrix.format)
    if format.name not in EXPORTED_FORMATS:
        raise ValueError(f"it is in {format.name}; ModelOpt's layout holds {either(EXPORTED_FORMATS)}")
    if format.name == "nvfp4":
        # A server cannot find the global scale of NVFP4 inputs for itself.
        algorithm = "W4A16_NVFP4" if weights.input_scale is None else "NVFP4"
    elif (matrix.global_scale == 1).all():
        algorithm = "W4A16_MXFP4" if format.name == "mxfp4" and not quantize_activations else format.name.upper()
    elif format.element == E4M3 and (row_major_scales(matrix).view(torch.uint8) == _E8M0_ONE).all():
        algorithm = "FP8"  # which is how we hold it
    else:
        raise ValueError(f"it has a global scale; ModelOpt's layout has none for {format.name}")
    if algorithm != "FP8" and matrix.shape[-1] % format.block:
        raise ValueError(f"it has K = {matrix.shape[-1]}; servers need a multiple of {format.block} for {format.name}")
    if weights.pre_quant_scale is None:
        return algorithm
    if format.name != "nvfp4":
        raise ValueError(f"it has a pre_quant_scale; ModelOpt's layout has none for {format.name}")
    return "NVFP4_AWQ"


def layer_tensors(weights: Weights, algorithm: str) -> list[dict[str, torch.Tensor]]:
    """By the last part of their names: for a matrix, or for each expert of a stack."""
    matrix, format = weights.matrix, block_format(weights.matrix.format)
    data, scales = matrix.data.view(torch.uint8).permute(2, 0, 1), row_major_scales(matrix).view(torch.uint8)
    count, global_scale, input_scale = len(data), matrix.global_scale.flatten(), weights.input_scale
    stacks = {"weight": data.view(E4M3.dtype) if format.element == E4M3 else data, "weight_scale": scales}
    if algorithm == "FP8":
        # Servers need one, and the modules, which keep 16-bit or MXFP8 inputs there, hold none.
        stacks["weight_scale"], input_scale = global_scale.expand(count), global_scale.new_ones(())
    elif format.scale == E4M3:
        stacks |= {"weight_scale": scales.view(E4M3.dtype), "weight_scale_2": global_scale.expand(count)}
    if input_scale is not None:
        stacks["input_scale"] = input_scale.expand(count)
    for name, vector in (("bias", weights.bias), ("pre_quant_scale", weights.pre_quant_scale)):
        if vector is not None:
            stacks[name] = vector.reshape(count, -1)
    return [{name: stack[index] for name, stack in stacks.items()} for index in range(count)]


def declarations(algorithms: dict[str, str], excluded: Iterable[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json's `quantization_config`, and hf_quant_config.json, from each quantized layer's algorithm."""
    if "NVFP4_AWQ" in algorithms.values():  # which folds most of its factors into the layer before
        algorithms = {name: "NVFP4_AWQ" if each == "NVFP4" else each for name, each in algorithms.items()}
    layers = {name: _recipe(each) for name, each in algorithms.items()}
    targets = {each: [name for name in algorithms if algorithms[name] == each] for each in set(algorithms.values())}
    if len(targets) == 1:
        recipe, targets = next(iter(layers.values())), {each: ["Linear"] for each in targets}
    else:
        recipe = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    groups = [_SCHEMES[each] | {"targets": sorted(names)} for each, names in sorted(targets.items())]
    origin = {"producer": {"name": "cudnn-srelu", "version": _version()}, "quant_method": "modelopt"}
    names = sorted(excluded)
    in_config = {"config_groups": {f"group_{index}": each for index, each in enumerate(groups)}, "ignore": names}
    in_config |= {key: recipe[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in recipe}
    return in_config | origin, origin | {
        "quantization": recipe | {"kv_cache_quant_algo": None, "exclude_modules": names}
    }


def _recipe(algorithm: str) -> dict[str, Any]:
    recipe: dict[str, Any] = {"quant_algo": algorithm}
    if block := _SCHEMES[algorithm]["weights"].get("group_size"):
        recipe["group_size"] = block
    return recipe | {"has_zero_point": False, "pre_quant_scale": True} if algorithm == "NVFP4_AWQ" else recipe


def _version() -> str:
    try:
        return metadata.version("cudnn-srelu")
    except metadata.PackageNotFoundError:  # run from its source
        return "unknown"
