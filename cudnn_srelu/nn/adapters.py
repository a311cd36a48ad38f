"""Living with peft, which wraps a layer in an adapter that keeps it as `base_layer`. peft is never imported."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from cudnn_srelu.nn.projection import Projection


def is_adapter(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and not module._modules.keys().isdisjoint(
        ("base_layer", "modules_to_save")
    )


def base_of(layer: Any) -> Any:
    while "base_layer" in layer._modules:
        layer = layer.base_layer
    return layer


def merge_unpacked(owner: torch.nn.Module, adapter: Any, *args: Any, **kwargs: Any) -> None:
    """An adapter's `merge`. Quantizing the sum would round most of the update away, so `owner` is unpacked first."""
    if any(isinstance(each, Projection) for each in owner.modules()):
        warnings.warn(
            f"merging an adapter leaves its {'layer' if owner is adapter else 'MLP'} unquantized. Save or export it "
            "that way: quantizing it again would round most of a small update away",
            stacklevel=2,
        )
        unpack_within(owner)
    type(adapter).merge(adapter, *args, **kwargs)


def unpack_within(owner: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replaces each packed matrix within `owner` by an ordinary `nn.Linear`."""
    for name, layer in list(owner.named_modules()):
        if name and isinstance(layer, Projection) and not name.endswith("original_module"):
            owner.set_submodule(name, unpacked(layer, dtype))


def unpacked(layer: Projection, dtype: torch.dtype | None = None) -> torch.nn.Linear:
    """Returns an `nn.Linear` with the values that `layer` multiplies by, and with its bias and its hooks."""
    plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    is_trained = layer.master is not None and layer.master.requires_grad
    plain.weight, plain.bias = torch.nn.Parameter(layer.dequantize(dtype), is_trained), layer.bias  # type: ignore[assignment]
    vars(plain).update({name: each for name, each in vars(layer).items() if "_hooks" in name}, _is_hf_initialized=True)
    keep_device_hook(layer, plain)
    return plain.train(layer.training)


def keep_device_hook(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Under a `device_map`, accelerate's hook brings a module's input from another device."""
    if (hook := vars(old).get("_hf_hook")) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)


class _TrainableCopies(torch.nn.ModuleDict):
    """Where peft keeps its copies of one of the `modules_to_save`. A packed copy would have nothing to train."""

    def __setitem__(self, key: str, module: torch.nn.Module) -> None:
        super().__setitem__(key, module)
        unpack_within(self)


def _on_submodule(parent: torch.nn.Module, name: str, child: Any) -> torch.nn.Module | None:
    """torch calls this whenever any module gets a child. It is how a packed layer learns that peft has wrapped it."""
    if child is None:
        return None
    if name == "modules_to_save" and "original_module" in parent._modules:
        return _copies_of(parent._modules["original_module"])
    if name == "base_layer" and isinstance(child, Projection) and len(child.shape) == 3:
        # The experts pass over their adapters, but DoRA and its like would first read a stack as one matrix.
        return torch.nn.Linear(child.in_features, child.out_features, False, child.device, child.weight.dtype)
    if "base_layer" in child._modules and isinstance(base_of(child), Projection) and hasattr(type(child), "merge"):
        # An MLP is unpacked whole, which leaves it with the state of the model's own.
        owner = parent if name in getattr(parent, "projection_names", ()) else child
        child.merge = functools.partial(merge_unpacked, owner, child)
    return None


def _copies_of(original: Any) -> torch.nn.Module | None:
    packed = [each for each in original.modules() if isinstance(each, Projection) and each.master is None]
    stacks = [each for each in packed if len(each.shape) == 3]
    if not packed or stacks == [original]:  # The experts pass over a wrapper of one of their projections.
        return None
    if stacks:
        raise ValueError("modules_to_save names packed experts; master_weights=True is the way to train those")
    return _TrainableCopies()


torch.nn.modules.module.register_module_module_registration_hook(_on_submodule)


def check_adapter_keys(module: Any, state: Mapping[str, Any], prefix: str) -> None:
    """Refuses an adapter's tensor that `module` has no place for. peft would load the rest without it."""
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    # An ordinary name is a projection and one of its tensors, perhaps after an expert's number.
    foreign = {name for name in names if "lora_" in name or name.count(".") > 1 + name[:1].isdigit()}
    if foreign and (strays := foreign - module.state_dict().keys()):
        up, down = module.projection_names
        is_experts = len(base_of(module.projections[0]).weight.shape) == 3
        hint = "packed experts take none" if is_experts else f"its target_modules and its keys must name {up} or {down}"
        raise ValueError(f"{prefix}{min(strays)} belongs to an adapter that the model does not have: {hint}")


@contextmanager
def lora_set_aside(model: torch.nn.Module) -> Iterator[None]:
    """Takes plain LoRA off the model's layers, and afterwards puts it on whatever has their names."""
    adapters: dict[str, Any] = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if name and _is_plain_lora(each)
    }
    for name, adapter in adapters.items():
        model.set_submodule(name, adapter.base_layer)
    try:
        yield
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
