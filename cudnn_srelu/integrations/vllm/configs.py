"""Which layers are ours. Each config is vLLM's own for that kind of folder, which keeps every other layer."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cudnn_srelu.integrations.vllm.experts import CudnnSreluExpertsMethod, why_not_served
from cudnn_srelu.integrations.vllm.linear import CudnnSreluLinearMethod
from cudnn_srelu.integrations.vllm.scheme import BLOCKS, COMPRESSED_TENSORS, MODELOPT, Scheme, logger

_MXFP4_ALGORITHMS = ("MXFP4", "W4A16_MXFP4")  # ModelOpt's, which vLLM does not know
_MODELOPT_MXFP4 = replace(MODELOPT, format="mxfp4")


def config_for(declared: dict[str, Any]) -> Any:
    """Makes a config from config.json's `quantization_config`, or from hf_quant_config.json."""
    writer = declared.get("quant_method", "")
    algorithm = str(declared.get("quantization", declared).get("quant_algo", "")).upper()
    if writer == "compressed-tensors":
        config = CompressedTensors.from_config(declared)
        if any(_format_of(group) for group in config.target_scheme_map.values()):
            return config
        algorithm = declared.get("format", "")
    elif writer.startswith("modelopt"):
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            return ModelOptNvfp4.from_config(declared)
        if algorithm == "MIXED_PRECISION":
            return ModelOptMixed.from_config(declared)
        if algorithm in _MXFP4_ALGORITHMS:
            return ModelOptMxfp4.from_config(declared | {"quant_algo": "NVFP4", "group_size": BLOCKS["mxfp4"]})
    raise ValueError(
        "--quantization cudnn_srelu serves NVFP4 and MXFP4 from ModelOpt or compressed-tensors, and this model is "
        f"{f'{writer} {algorithm}'.strip()}; start vLLM without the flag"
    )


class _Serving:
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        multiplies = isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts)
        if multiplies and (scheme := self.scheme_of(layer, prefix)):
            if not isinstance(layer, RoutedExperts):
                return CudnnSreluLinearMethod(scheme)
            if not (reason := why_not_served(layer)):
                return CudnnSreluExpertsMethod(scheme, layer.moe_config)
            if scheme == _MODELOPT_MXFP4:
                raise ValueError(f"vLLM cannot run ModelOpt's MXFP4, and cudnn_srelu cannot run {prefix}: {reason}")
            logger.warning_once("cudnn_srelu leaves the experts to vLLM's own method, because %s.", reason)
        return self.vllms_method(layer, prefix)

    def scheme_of(self, layer: torch.nn.Module, prefix: str) -> Scheme | None:
        """Returns the layer's scheme, or None unless its weights are in one of our formats."""
        raise NotImplementedError

    def vllms_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]


class _ModelOpt(_Serving):
    scheme = MODELOPT  # of the layers that vLLM takes for NVFP4

    def scheme_of(self, layer: torch.nn.Module, prefix: str) -> Scheme | None:
        # vLLM reads the exclusions and each layer's algorithm. It must not look for a kernel: it may have none.
        with skip_checkpoint_backend_selection():
            method = self.vllms_method(layer, prefix)
        if isinstance(method, modelopt.ModelOptNvFp4FusedMoE):
            block = method.quant_config.group_size
        elif isinstance(method, modelopt.ModelOptLinearMethod) and method.spec.weight == kNvfp4Static:
            block = method.ctx.group_size
        else:
            return None
        return self.scheme if block == BLOCKS[self.scheme.format] else None


class ModelOptNvfp4(_ModelOpt, modelopt.ModelOptNvFp4Config):
    pass


class ModelOptMxfp4(_ModelOpt, modelopt.ModelOptNvFp4Config):
    """vLLM reads this config as NVFP4's, whose exclusions are written in the same way."""

    scheme = _MODELOPT_MXFP4


class ModelOptMixed(_ModelOpt, modelopt.ModelOptMixedPrecisionConfig):
    def scheme_of(self, layer: torch.nn.Module, prefix: str) -> Scheme | None:
        if not self.is_layer_excluded(prefix) and self._resolve_quant_algo(prefix) in _MXFP4_ALGORITHMS:
            return _MODELOPT_MXFP4
        return super().scheme_of(layer, prefix)


class CompressedTensors(_Serving, CompressedTensorsConfig):
    def scheme_of(self, layer: torch.nn.Module, prefix: str) -> Scheme | None:
        if self.transform_config:  # rotations around a layer, which vLLM's method applies
            logger.warning_once("cudnn_srelu leaves every layer to vLLM's own method, because of transform_config.")
            return None
        names = [prefix]
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            names = [f"{prefix}.0.{name}" for name in (layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name)]
        format, *others = {_format_of(self.get_scheme_dict(layer, name)) for name in names}
        return replace(COMPRESSED_TENSORS, format=format) if format and not others else None


def _format_of(group: dict[str, Any] | None) -> str | None:
    weights = group and group.get("weights")
    if not weights or (weights.type, weights.num_bits, weights.symmetric) != ("float", 4, True):
        return None
    formats = {("tensor_group", BLOCKS["nvfp4"]): "nvfp4", ("group", BLOCKS["mxfp4"]): "mxfp4"}
    return formats.get((weights.strategy, weights.group_size))
