"""`model.dequantize()`: from packed modules back to the model's own."""

from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu.checkpoints.conversion import swap
from cudnn_srelu.checkpoints.names import transformers_models
from cudnn_srelu.checkpoints.recognition import recognize
from cudnn_srelu.checkpoints.release import ATTRIBUTE, release_of
from cudnn_srelu.checkpoints.saving import check_fits_its_config
from cudnn_srelu.nn.adapters import keep_hooks, unpack_within
from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.feed_forward import FeedForward
from cudnn_srelu.nn.projection import Projection


def dequantize(model: Any, dtype: torch.dtype | None = None) -> None:
    """Makes every layer an ordinary one with the values that it multiplied by. Adapters stay where they are."""
    check_fits_its_config(model)
    with torch.device("meta"):
        original = type(model)(model.config)
    fused = {name: each for name, each in model.named_modules() if isinstance(each, FeedForward)}
    for name, module in fused.items():
        if ".original_module" in name or ".modules_to_save." in name:
            raise ValueError(f"{name} belongs to an adapter; call merge_and_unload first")
        if isinstance(module, SquaredReluExperts) and any(each.bias is not None for each in module.projections):
            raise ValueError(f"{name} has biases, for which a {type(model).__name__} has no place")
    layers = {name: [part.name for part in recognize(original.get_submodule(name), True).parts] for name in fused}

    # A model that is being trained whole stays so, and one that peft has frozen stays frozen.
    is_trained = all(each.requires_grad for each in model.parameters() if each.is_floating_point())
    for name, module in fused.items():
        own = original.get_submodule(name)
        for part, layer in zip(layers[name], module.projections, strict=True):
            setattr(own, part, _stack(layer, dtype) if isinstance(module, SquaredReluExperts) else layer)
        keep_hooks(module, own)
    swap(model, {name: original.get_submodule(name) for name in fused})
    fused.clear()
    unpack_within(model, dtype)
    if is_trained:
        model.requires_grad_()
    for each in transformers_models(model).values():
        vars(each).pop("hqq_quantized", None)
    setattr(model, ATTRIBUTE, replace(release_of(model), scales={}, kv_cache={}))


def _stack(layer: Projection, dtype: torch.dtype | None) -> torch.nn.Parameter:
    return torch.nn.Parameter(layer.dequantize(dtype), layer.master is not None and layer.master.requires_grad)
