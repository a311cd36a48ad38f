"""Our side of transformers' loading. Importing this module imports transformers, and registers the quantizer.

Before transformers loads anything, each module that will be packed gives way to a placeholder of its packed size.
transformers plans the devices and loads the ordinary tensors. Then the packed modules are read, one at a time.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cudnn_srelu.checkpoints.checkpoint import CACHE_SCALES, Checkpoint
from cudnn_srelu.checkpoints.conversion import Keep, build, survey, swap
from cudnn_srelu.checkpoints.declaration import OWN_METHOD, Declaration
from cudnn_srelu.checkpoints.names import Names
from cudnn_srelu.checkpoints.origins import ExportedWeights, Recipe, UnquantizedWeights
from cudnn_srelu.checkpoints.saved_weights import SavedWeights, undeclared_config
from cudnn_srelu.checkpoints.saving import SavedConfig, make_saveable
from cudnn_srelu.checkpoints.tensor_files import TensorFiles, ancestors, is_within, listed
from cudnn_srelu.nn.checks import check_shape


@dataclass(frozen=True)
class Request:
    """What `from_pretrained` was given, and what it found in the config."""

    source: str
    declaration: Declaration
    saved: SavedConfig | None
    format: str | None
    scales: str
    linears: bool
    keep: Keep
    switches: dict[str, Any]  # attributes of the modules
    key_mapping: dict[str, str] | None

    def check_format(self, is_quantized: bool | None) -> None:
        if is_quantized and self.format is not None:
            raise ValueError(f"format was given, but {self.source} is quantized already, and keeps its own formats")
        if is_quantized is False and self.format is None:
            raise ValueError(f"{self.source} has no quantized layer; give a format, such as 'nvfp4', to quantize it")


@register_quantization_config(OWN_METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, request: Request | None = None, **saved: Any) -> None:
        self.quant_method: Any = OWN_METHOD
        self.request = request

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": OWN_METHOD}


class _Placeholder(torch.nn.Module):
    """transformers counts its buffer, and allocates it on the right device, but expects no tensor for it."""

    reserved: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("reserved", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        self.weight, self.bias = torch.empty(0, device="meta"), None  # some models initialize their children's


@register_quantizer(OWN_METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True  # type: ignore[assignment]

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        # The tensors that are left to transformers are ordinary ones, which it should cast as usual.
        super().__init__(quantization_config, pre_quantized=False)
        if quantization_config.request is None:
            raise ValueError("this model has packed layers; load it with cudnn_srelu.nn.from_pretrained")
        self._loading: Any = _Loading(quantization_config.request)
        quantization_config.request = None  # the model keeps this object, and must stay small and picklable

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """Called with the user's map, and again once transformers has made one for "auto"."""
        self._loading.device_map = device_map if isinstance(device_map, dict) else {}
        self._loading.check_placement()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):  # transformers has made "meta" the default
            self._loading.reserve(model, [Path(each) for each in kwargs["checkpoint_files"]])

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading, self._loading = self._loading, None
        with torch.device("cpu"):
            loading.fill(model)


class _Loading:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.device_map: dict[str, Any] = {}
        self.matches: dict[str, Any] = {}

    def reserve(self, model: Any, paths: list[Path]) -> None:
        request = self.request
        checkpoint = Checkpoint(TensorFiles.of(paths), request.declaration)
        names, quantized = Names(model, checkpoint.files, request.key_mapping), checkpoint.quantized_layers()
        request.check_format(is_quantized=bool(quantized))
        self.origin: Any
        if request.format is not None:
            self.origin = UnquantizedWeights(
                model, checkpoint, names, Recipe(request.format, request.scales, **request.switches)
            )
        elif (saved := request.saved or undeclared_config(checkpoint.files)) is not None:
            self.origin = SavedWeights(checkpoint, names, saved, request.switches)
        else:
            self.origin = ExportedWeights(checkpoint, names, Recipe(**request.switches))
        self.matches, skipped = survey(model, self.origin, request.keep, request.linears or request.format is None)
        prefixes = {self.origin.prefix(name) for name in self.matches}
        _account_for(model, names, sorted(each for each in quantized if not is_within(each, prefixes)), skipped)
        if not self.matches:
            hint = "" if request.linears else "; linears=True quantizes its linear layers"
            raise ValueError(f"{request.source} has no squared-ReLU MLP to quantize{hint}")
        self.check_placement()

        swap(model, {name: _Placeholder(self.origin.packed_bytes(name, each)) for name, each in self.matches.items()})
        _untie(model, self.matches)
        self.shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        ours = "|".join(re.escape(names.renamed[prefix]) for prefix in sorted(prefixes))
        expected = {rf"^(?:{ours})\.", rf"\.(?:{'|'.join(CACHE_SCALES)})$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *expected}
        if cache_scales := [name for name in checkpoint.files.files if name.rpartition(".")[2] in CACHE_SCALES]:
            warnings.warn(f"the KV cache stays in the model's dtype, so {listed(cache_scales)} go unused", stacklevel=1)

    def check_placement(self) -> None:
        """accelerate offloads parameters, and packed weights are buffers."""
        places = {name: str(place) for name, place in self.device_map.items()}
        offloaded = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name in self.matches:
            place = next((places[each] for each in (*ancestors(name), "") if each in places), None)
            if place in offloaded:
                raise ValueError(f"device_map offloads {name} to {place!r}; a packed layer must stay where it runs")

    def fill(self, model: Any) -> None:
        # With a quantizer at work, transformers 5.17 takes a tensor of any shape.
        for name, tensor in model.state_dict().items():
            check_shape(name, tensor, self.shapes.get(name, tensor.shape), ", by the model's config")
        modules = {}
        for name, match in self.matches.items():
            placeholder = model.get_submodule(name)
            device = placeholder.reserved.device
            del placeholder.reserved  # the module takes its memory
            modules[name] = build(self.origin, name, match, device).to(match.parts[0].weight.dtype)
            if (hook := getattr(placeholder, "_hf_hook", None)) is not None:
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(modules[name], hook)  # it brings the input from another device
        swap(model, modules)
        if self.request.saved is not None:
            self.request.saved.restore_buffers(model)
        make_saveable(model)


def _account_for(model: Any, names: Names, layers: list[str], skipped: dict[str, str]) -> None:
    """Quantized layers that no packed module takes: an error if the model would use them, and otherwise a warning."""
    for layer in layers:
        name = next(filter(None, map(names.module, ancestors(layer))), "")
        module = model.get_submodule(name)
        if name == names.module(layer) or next(module.parameters(recurse=False), None) is not None:
            reason = skipped.get(name, f"a {type(module).__name__} has no packed counterpart")
            raise ValueError(f"the checkpoint quantizes {layer}, but {name} cannot be packed: {reason}")
    if layers:
        warnings.warn(f"{type(model).__name__} has no module for {listed(layers)}, which are left out", stacklevel=1)


def _untie(model: Any, packed: dict[str, Any]) -> None:
    """A packed head has weights of its own, whatever the config says."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if is_within(target, packed) or is_within(source, packed):
            del model.all_tied_weights_keys[target]
            model.config.tie_word_embeddings = False
