"""From a folder or a hub id to a transformers model with packed layers."""

import copy
import os
from pathlib import Path
from typing import Any

from cudnn_srelu.api.quantize import SCALE_RULES
from cudnn_srelu.checkpoints.conversion import Keep, check_keep
from cudnn_srelu.checkpoints.declaration import SIDECAR, Declaration
from cudnn_srelu.checkpoints.saving import DETOUR, SavedConfig
from cudnn_srelu.checkpoints.tensor_files import listed
from cudnn_srelu.errors import check_choice
from cudnn_srelu.formats import block_format

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CODE_ARGUMENTS = ("trust_remote_code", "code_revision")
_NOT_TAKEN = ("quantization_config", "gguf_file", "state_dict", "distributed_config", "tp_plan", "tp_size")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    format: str | None = None,
    linears: bool = False,
    keep: Keep = None,
    scales: str = "ceil",
    quantize_activations: bool | None = None,
    allow_fp8: bool | None = None,
    **kwargs: Any,
) -> Any:
    """A causal language model of transformers, with every layer that its checkpoint quantizes kept packed.

    Args:
        name_or_path: a folder or a hub id, written by ModelOpt, compressed-tensors or our `save_pretrained`.
        format: for an unquantized checkpoint, what to quantize it to while it loads.
        linears, keep, scales: with `format`, which layers to quantize and how, as for `convert`.
        quantize_activations, allow_fp8: as for `SquaredReluMLP`. By default off, or as `save_pretrained` found them.
        kwargs: those of `AutoModelForCausalLM.from_pretrained`, such as `device_map`, `dtype` and `revision`.
    """
    import transformers

    from cudnn_srelu.checkpoints.quantizer import PackedConfig, Request

    check_keep(keep)
    if format is not None:
        block_format(format)
        check_choice("scales", scales, SCALE_RULES)
    elif linears or keep is not None or scales != "ceil":
        raise ValueError("linears, keep and scales need format; a quantized checkpoint is loaded as it is")
    for name in _NOT_TAKEN:
        if kwargs.pop(name, None) is not None:
            raise ValueError(f"{name} was given, but it cannot be combined with packed layers")
    source = os.path.expanduser(name_or_path)
    hub = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs}
    # The config would take these for its own attributes.
    passed = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype", *_CODE_ARGUMENTS) if name in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)

    config = copy.deepcopy(kwargs.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):
        code = {name: passed[name] for name in _CODE_ARGUMENTS if name in passed}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or source, return_unused_kwargs=True, **hub, **code, **kwargs
        )
    declared = _take_quantization_config(config)
    sidecar = transformers.utils.cached_file(source, SIDECAR, _raise_exceptions_for_missing_entries=False, **hub)
    declaration = Declaration(declared, None if sidecar is None else Path(sidecar))
    declaration.check_every_layer()

    switches = {"quantize_activations": quantize_activations, "allow_fp8": allow_fp8}
    switches = {name: value for name, value in switches.items() if value is not None}
    saved = SavedConfig.read(declared)
    request = Request(source, declaration, saved, format, scales, linears, keep, switches, kwargs.get("key_mapping"))
    request.check_format(is_quantized=None if declaration.is_empty else True)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        config=config,
        quantization_config=PackedConfig(request),
        output_loading_info=True,
        **hub,
        **passed,
        **kwargs,
    )
    if unloaded := sorted({*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])}):
        raise ValueError(f"{source} has no tensor of the right shape for {listed(unloaded)}, which would stay random")
    return (model, info) if wants_info else model


def _take_quantization_config(config: Any) -> Any:
    """Removes it, or transformers would choose the quantizer that it names."""
    if getattr(config, "transformers_weights", None) == DETOUR:
        del config.transformers_weights
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    declared = found[0] or found[1]
    return declared.to_dict() if hasattr(declared, "to_dict") else declared
