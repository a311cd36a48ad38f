"""The quantizer through which transformers loads, saves and dequantizes our models. Importing this registers it."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from cudnn_srelu.checkpoints import modelopt
from cudnn_srelu.checkpoints.declaration import OWN_METHOD
from cudnn_srelu.checkpoints.dequantizing import dequantize
from cudnn_srelu.checkpoints.folders import METADATA
from cudnn_srelu.checkpoints.json_files import CONFIG, Json, check_counts
from cudnn_srelu.checkpoints.loading import Loading, Request
from cudnn_srelu.checkpoints.saving import packed_modules


class PackedConfig(QuantizationConfigMixin):
    """Holds a config's `quantization_config` as it was stored, and the arguments of our `from_pretrained`."""

    declared: Json | None = None

    def __init__(self, declared: Json | None = None, request: Request | None = None) -> None:
        self.quant_method: Any = OWN_METHOD
        self.declared, self.request = declared, request

    @classmethod
    def from_dict(cls, config_dict: Json, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        return (cls(config_dict), kwargs) if return_unused_kwargs else cls(config_dict)

    def to_dict(self) -> Json:
        return copy.deepcopy(self.declared) or {"quant_method": OWN_METHOD}

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes this for a dict when it is given the config of a loaded model."""
        return self.to_dict().get(key, default)


class PackedQuantizer(HfQuantizer):
    is_trainable = is_qat_trainable = is_compileable = True  # type: ignore[assignment]

    _loading: Any = None  # while transformers loads the model
    state: dict[str, torch.Tensor] | None = None  # what it is to save

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        # The tensors that are left to transformers are ordinary ones, which it should cast as usual.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls this first, and again once it has made a map for "auto"."""
        if self._loading is None:
            config = self.quantization_config
            self._loading = Loading(config.declared or {}, config.request or Request())
            config.request = None  # The model keeps this object, and must stay picklable.
        self._loading.check_placement(device_map)

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before the files are found."""
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("tensor parallelism was asked for, but it cannot be combined with packed layers")
        if ".safetensors" not in str(getattr(config, "transformers_weights", None)):
            vars(config).pop("transformers_weights", None)  # It is the sentence that stops a loader without us.
        check_counts(config.to_dict(), Path(config.name_or_path) / CONFIG)
        return config

    update_tp_plan = update_attn_implementation  # its name in transformers 5.17

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not kwargs["checkpoint_files"]:
            raise ValueError("packed layers are read from safetensors files, and the checkpoint names none")
        with torch.device("cpu"):  # transformers has made "meta" the default.
            self._loading.open(model, [Path(each) for each in kwargs["checkpoint_files"]])

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        with torch.device("cpu"):
            return weight_conversions if self._loading is None else self._loading.reserve(weight_conversions)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading, self._loading = self._loading, None
        with torch.device("cpu"):
            loading.fill()
        if not packed_modules(model):
            self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self.state, dict(METADATA)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """By default each layer gets the dtype that the model has now, which its config may not know."""
        dequantize(model, dtype)
        self.remove_quantization_config(model)
        return model


for method in (OWN_METHOD, *modelopt.METHODS):
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:  # What transformers can load itself stays its own.
        register_quantization_config(method)(PackedConfig)
        register_quantizer(method)(PackedQuantizer)
