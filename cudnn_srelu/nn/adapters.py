"""Living with peft, which wraps a layer in an adapter that keeps it as `base_layer`. peft is never imported."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cudnn_srelu.errors import either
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
    plain._is_hf_initialized = True  # type: ignore[assignment]
    keep_hooks(layer, plain)
    return plain.train(layer.training)


def keep_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives a module the hooks of the one that it replaces. accelerate's brings the input from another device."""
    vars(new).update({name: each for name, each in vars(old).items() if "ward_" in name and "_hooks" in name})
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
    if name == "model" and hasattr(type(parent), "inject_adapter") and _packed_within(child):
        parent.inject_adapter = functools.partial(_inject_if_possible, parent)  # type: ignore[assignment]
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


def _packed_within(model: torch.nn.Module) -> dict[str, Projection]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Projection)}


def _inject_if_possible(tuner: Any, model: torch.nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """A peft tuner's `inject_adapter`. It refuses what peft would drop in silence, or fail on half way."""
    config = tuner.peft_config[adapter_name]

    def targets(option: str, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in getattr(config, option, None) or ())

    start = str(getattr(config, "init_lora_weights", "")).lower()
    rewrites_weights = start.startswith(("pissa", "olora", "loftq", "corda", "lora_ga"))
    for name, layer in _packed_within(model).items():
        if len(layer.shape) == 3:
            if targets("target_parameters", name):
                raise ValueError(f"target_parameters names {name}, but packed experts take no adapter")
            holders = itertools.accumulate(name.split(".")[:-1], lambda parent, child: f"{parent}.{child}")
            if layer.master is None and any(targets("modules_to_save", each) for each in holders):
                raise ValueError(f"modules_to_save names packed experts, {name}; master_weights=True trains those")
        elif layer.master is None:
            if targets("target_parameters", f"{name}.weight"):
                raise ValueError(f"target_parameters names {name}.weight, which is packed; target_modules takes it")
            is_listed = isinstance(getattr(config, "target_modules", None), set | list)
            if rewrites_weights and (not is_listed or targets("target_modules", name)):
                raise ValueError(f"init_lora_weights={start!r} would rewrite {name}, whose weight is packed")
    if isinstance(getattr(config, "target_modules", None), set):
        config.target_modules |= _by_own_names(config.target_modules, model)
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)


def _by_own_names(targets: set[str], model: torch.nn.Module) -> set[str]:
    """Returns what the targets of an adapter from release 0.2.0 are called now. It gave every MLP the default names."""
    found = set()
    for name, module in model.named_modules():
        for old, new in zip(
            getattr(type(module), "projection_names", ()), vars(module).get("projection_names", ()), strict=False
        ):
            parts = f"{name}.{old}".split(".")
            endings = {".".join(parts[start:]) for start in range(len(parts))}
            found |= {each.removesuffix(old) + new for each in endings & targets}
    return found


def _copies_of(original: Any) -> torch.nn.Module | None:
    """The experts pass over a wrapper of one of their projections, and master weights train as they are."""
    layers = _packed_within(original).values()
    return _TrainableCopies() if any(each.master is None and len(each.shape) == 2 for each in layers) else None


torch.nn.modules.module.register_module_module_registration_hook(_on_submodule)  # type: ignore[arg-type]


def place_adapter_keys(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Refuses an adapter's tensor that `module` has no place for. peft would load the rest without it."""
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    # An ordinary name is a projection and one of its tensors, perhaps after an expert's number.
    foreign = {name for name in names if "lora_" in name or name.count(".") > 1 + name[:1].isdigit()}
    own = module.state_dict().keys() if foreign else set()
    for name in sorted(foreign - own):
        # peft puts the adapter's name into a key only if it knows the layer, and so not under release 0.2.0's names.
        layer, _, rest = name.partition(".")
        kind, dot, leaf = rest.partition(".")
        places = [
            each for each in own if re.fullmatch(rf"{re.escape(f'{layer}.{kind}')}\.[^.]+{re.escape(dot + leaf)}", each)
        ]
        if len(places) != 1 or prefix + places[0] in state:
            is_experts = base_of(module.projections[0]).weight.ndim == 3
            hint = "packed experts take none" if is_experts else f"it must name {either(module.projection_names)}"
            raise ValueError(f"{prefix}{name} belongs to an adapter that the model does not have: {hint}")
        state[prefix + places[0]] = state.pop(prefix + name)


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
