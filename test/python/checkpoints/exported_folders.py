"""Reading a folder in ModelOpt's layout, with none of the package's code."""

import json

import oracle
import torch
from safetensors.torch import load_file


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def layout_of(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors_in(folder).items()}


def declarations_in(folder):
    config, sidecar = (json.loads((folder / name).read_text()) for name in ("config.json", "hf_quant_config.json"))
    return config["quantization_config"], sidecar["quantization"]


def weights_in(folder):
    """Each quantized layer's weight, in float64."""
    tensors, weights = tensors_in(folder), {}
    for layer in (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")):
        codes, scales = oracle.read(tensors[f"{layer}.weight"][..., None])[0], tensors[f"{layer}.weight_scale"]
        scales = 2.0 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
        if scales.ndim:
            scales = scales.reshape(len(codes), -1)
            scales = scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)
        weights[layer] = codes * scales * tensors.get(f"{layer}.weight_scale_2", torch.ones(())).double()
    return weights


def snapshot(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}
