"""From a transformers model with packed layers to a folder in ModelOpt's layout."""

import copy
import os
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.checkpoints.export_folder import FolderWriter
from cudnn_srelu.checkpoints.export_layout import algorithm_of, fused_with
from cudnn_srelu.checkpoints.names import transformers_models
from cudnn_srelu.checkpoints.recognition import Skip, recognize
from cudnn_srelu.checkpoints.tensor_files import join, listed, read_json
from cudnn_srelu.dispatch.arguments import check_tensor
from cudnn_srelu.errors import refuse
from cudnn_srelu.files import replacing_model, user_path
from cudnn_srelu.nn.checks import check_shape, naming
from cudnn_srelu.nn.feed_forward import FeedForward
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.projection import Projection

Tensors = dict[str, torch.Tensor]


class _Packed(NamedTuple):
    layers: list[str]  # on disk: one name, or one for each expert
    projection: Projection
    quantize_activations: bool


def export(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model with packed layers as ModelOpt would, for vLLM, TensorRT-LLM or `from_pretrained`.

    A model that is already in `folder` is replaced, once all of the new one is written. Other files there stay.
    """
    source: Any = getattr(model, "_orig_mod", model)  # within `torch.compile`'s wrapper
    if not (isinstance(model, torch.nn.Module) and "" in transformers_models(source)):
        refuse("model", f"a {type(source).__name__}", "a model of transformers, with any adapter merged")
    config = copy.deepcopy(source.config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    original = without_weights(type(source), config)
    packed, plain = _contents(source, original)
    if not packed:
        raise ValueError("the model has no packed layer; convert it first")
    tied = {
        name for name, to in original.all_tied_weights_keys.items() if name in plain and plain[name] is plain.get(to)
    }
    if original.all_tied_weights_keys and not tied:
        config.tie_word_embeddings = False
    config.architectures, config.dtype = [type(source).__name__], source.dtype

    with replacing_model(user_path(folder)) as draft, torch.no_grad():
        writer = FolderWriter(draft)
        for name in _on_disk(original, {name: plain[name] for name in tied}):
            writer.exclude(name)
        for name, tensor in _on_disk(original, {name: plain[name] for name in plain if name not in tied}).items():
            writer.add_plain(name, tensor)
        _write_packed(writer, packed)
        config.save_pretrained(draft)
        if original.can_generate():
            source.generation_config.save_pretrained(draft)
        writer.finish(read_json(draft / "config.json"))


def without_weights(build: Any, config: Any) -> Any:
    """The model as transformers builds it, on the meta device."""
    with torch.device("meta"):
        return build(copy.deepcopy(config))


def _on_disk(original: Any, tensors: Tensors) -> Tensors:
    """As the model's first release stores them, which is what servers read: roots renamed, and experts one by one."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(original, tensors)


def _contents(model: torch.nn.Module, original: Any) -> tuple[list[_Packed], Tensors]:
    """The packed projections and the other tensors. Between them they are all of `original`, and all of `model`."""
    plain, expected = dict(model.state_dict(keep_vars=True)), original.state_dict()
    for name, tensor in plain.items():
        check_tensor(name, tensor)
        if ".lora_" in name:
            raise ValueError(f"{name} belongs to an adapter; merge that first, or save it on its own")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, as after offloading; it must be on a GPU or the CPU")
    packed = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FeedForward | BlockScaledLinear):
            for own, weight in _projections(name, module, original).items():
                projection: Any = model.get_submodule(own)
                with naming(own):
                    layers = _layers(original, weight, expected.pop(weight), projection)
                packed.append(_Packed(layers, projection, module.quantize_activations))
                if projection.bias is not None:
                    expected.pop(f"{weight.removesuffix('.weight')}.bias", None)
                for key in projection.state_dict(prefix=f"{own}."):
                    del plain[key]
    if extra := sorted(plain.keys() - expected.keys()):
        raise ValueError(f"{listed(extra)} cannot be exported: a {type(original).__name__} has no such tensor")
    if lacking := sorted(expected.keys() - plain.keys()):
        raise ValueError(f"the model lacks {listed(lacking)}, which its config calls for")
    for name, tensor in plain.items():
        check_shape(name, tensor, tuple(expected[name].shape), ", by the model's config")
    return packed, plain


def _projections(name: str, module: torch.nn.Module, original: Any) -> dict[str, str]:
    """The name of each of a packed module's projections, and that of the weight which it stands for."""
    try:
        parts = recognize(original.get_submodule(name), needs_weights=True).parts
    except (Skip, AttributeError) as reason:
        raise ValueError(f"{name} has no counterpart in a {type(original).__name__}: {reason}") from reason
    own = ("",) if isinstance(module, BlockScaledLinear) else module.projection_names
    return {
        join(name, each): join(join(name, part.name), "weight" if len(part.shape) == 2 else "")
        for each, part in zip(own, parts, strict=True)
    }


def _layers(original: Any, name: str, weight: torch.Tensor, projection: Projection) -> list[str]:
    if projection.shape != weight.shape:
        raise ValueError(
            f"it is part {projection.part} with shape {projection.shape}; it must be {tuple(weight.shape)}"
        )
    stored = _on_disk(original, {name: weight})
    if any(each.shape != weight.shape[-2:] for each in stored.values()):
        raise ValueError("transformers rearranges its weight as it saves, which cannot be done to packed data")
    return [each.removesuffix(".weight") for each in stored]


def _write_packed(writer: FolderWriter, packed: list[_Packed]) -> None:
    groups: dict[str, list[_Packed]] = defaultdict(list)
    for each in packed:
        groups[fused_with(each.layers[0])].append(each)
    requantized, uncalibrated = [], []
    for group in groups.values():
        members = [each.projection.weights() for each in group]
        scales = [each.matrix.global_scale.cpu() for each in members if each.matrix.format == "nvfp4"]
        shared = float(max(scales)) if len(scales) > 1 else None
        for (layers, _, quantize_activations), weights in zip(group, members, strict=True):
            matrix = weights.matrix
            if shared is not None and matrix.format == "nvfp4" and matrix.global_scale != shared:
                matrix = quantize(matrix.dequantize(), "nvfp4", global_scale=shared, scales="best")
                requantized += layers
            with naming(layers[0]):
                algorithm = algorithm_of(weights, quantize_activations)
            uncalibrated += layers if algorithm == "FP8" else []
            writer.add_quantized(layers, weights._replace(matrix=matrix), algorithm)
    if requantized:
        warnings.warn(
            f"{listed(requantized)} were quantized again, under the global scale of the layers that servers fuse them "
            "with. That adds a little error, which `cudnn-srelu quantize` avoids",
            stacklevel=3,
        )
    if uncalibrated:
        warnings.warn(
            f"{listed(uncalibrated)} are in per-tensor FP8, whose input_scale the model does not keep. They were given "
            "1, so a server that quantizes their inputs clips those at 448",
            stacklevel=3,
        )
