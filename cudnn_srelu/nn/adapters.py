"""Living with peft, which wraps a layer in an adapter that keeps it as `base_layer`. peft is never imported."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cudnn_srelu.formats import FLOATS
from cudnn_srelu.nn.projection import Projection

PROJECTIONS = ("up_proj", "down_proj")


def is_adapter(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and not module._modules.keys().isdisjoint(
        ("base_layer", "modules_to_save")
    )


def base_of(layer: Any) -> Any:
    while "base_layer" in layer._modules:
        layer = layer.base_layer
    return layer


def merge_unpacked(mlp: Any, adapter: Any, *args: Any, **kwargs: Any) -> None:
    """An adapter's `merge`. Quantizing the sum would round most of the update away, so the MLP is unpacked first."""
    for name in PROJECTIONS:
        owner = mlp
        while "base_layer" in getattr(owner, name)._modules:
            owner, name = getattr(owner, name), "base_layer"
        if isinstance(layer := getattr(owner, name), Projection):
            warnings.warn("merging an adapter leaves its MLP unquantized; convert packs it again", stacklevel=2)
            setattr(owner, name, _unpacked(layer))
    type(adapter).merge(adapter, *args, **kwargs)


def _unpacked(layer: Projection) -> torch.nn.Linear:
    dtype = next((each.dtype for each in layer.parameters() if each.dtype in FLOATS), torch.bfloat16)
    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    is_trained = layer.master is not None and layer.master.requires_grad
    plain.weight, plain.bias = torch.nn.Parameter(layer.dequantize(dtype), is_trained), layer.bias  # type: ignore[assignment]
    return plain.train(layer.training)


@contextmanager
def lora_set_aside(model: torch.nn.Module) -> Iterator[set[str]]:
    """Takes plain LoRA off the layers whose names it yields, and then puts it on whatever has those names."""
    adapters: dict[str, Any] = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if name and _is_plain_lora(each)
    }
    for name, adapter in adapters.items():
        model.set_submodule(name, adapter.base_layer)
    try:
        yield set(adapters)
    finally:
        for name, adapter in adapters.items():
            if (layer := model.get_submodule(name)) is not adapter:  # a shared parent has it back already
                adapter.base_layer = layer
                model.set_submodule(name, adapter)


def _is_plain_lora(module: Any) -> bool:
    """Whether it only adds to its layer's output. DoRA, for one, also reads the weight."""
    kind = type(module)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not (module.merged or getattr(module, "lora_variant", None) or is_adapter(module.base_layer))
