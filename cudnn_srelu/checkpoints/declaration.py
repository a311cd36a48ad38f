"""What a checkpoint's config says of its quantization.

A layer's scheme is told from its tensors. The config is read for what they cannot show: arithmetic that is not ours.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cudnn_srelu.checkpoints.tensor_files import read_json

SIDECAR = "hf_quant_config.json"  # some ModelOpt folders declare their scheme only here
OWN_METHOD = "cudnn_srelu_packed"  # what `save_pretrained` writes

_WRITERS = ("modelopt", "compressed-tensors")
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "MXFP4", "W4A16_MXFP4", "MXFP8", "FP8")
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")


class Declaration:
    def __init__(self, in_config: object, sidecar: Path | None) -> None:
        """Refuses what rules out every layer. `in_config` is config.json's `quantization_config`."""
        self._parts = {"config.json": _mapping(in_config)}
        if sidecar is not None:
            content = read_json(sidecar)
            self._parts[SIDECAR] = _mapping(content.get("quantization", content))
        self._foreign_layers: dict[str, str] = {}
        for file, part in self._parts.items():
            method = part.get("quant_method")
            if method not in (None, OWN_METHOD) and not str(method).startswith(_WRITERS):
                raise ValueError(f"{file} has quant_method {method!r}, an unknown scheme; it must be one of {_WRITERS}")
            if part.get("quant_algo") != "MIXED_PRECISION" and (refusal := _foreign_algorithm(part, file)):
                raise ValueError(f"the checkpoint {refusal}")
            for layer, scheme in _mapping(part.get("quantized_layers")).items():
                if refusal := _foreign_algorithm(_mapping(scheme), file):
                    self._foreign_layers[_without_root(layer)] = f"{layer} {refusal}"
            for name, transform in _groups(_mapping(part.get("transform_config"))):
                for use in transform.get("apply") or ():
                    if (location := _mapping(use).get("location")) not in _FOLDED_INTO_WEIGHTS:
                        raise ValueError(
                            f"{file} has the online {transform.get('type')} transform {name!r} at {location!r} in its "
                            "transform_config; only transforms that are folded into the weights can be computed"
                        )

    @property
    def is_empty(self) -> bool:
        return not any(self._parts.values())

    @property
    def summary(self) -> str:
        """For the message about a layer that cannot be read."""
        names = ((part.get("quant_algo") or part.get("format"), file) for file, part in self._parts.items())
        return next((f" ({name} in {file})" for name, file in names if name), "")

    def check_layer(self, layer: str) -> None:
        """A recipe may name the layer itself, or the experts that it is one of."""
        name = _without_root(layer)
        while name and self._foreign_layers:
            if name in self._foreign_layers:
                raise ValueError(self._foreign_layers[name])
            name = name.rpartition(".")[0]

    def check_every_layer(self) -> None:
        for refusal in self._foreign_layers.values():
            raise ValueError(refusal)
        for file, part in self._parts.items():
            if part.get("quant_algo") is not None:
                continue  # ModelOpt's groups only restate its algorithms
            for name, group in _groups(part):
                if reason := _foreign_group(group):
                    raise ValueError(f"{file} has an unknown scheme in {name!r}, for {group.get('targets')}: {reason}")


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _groups(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, _mapping(group)) for name, group in _mapping(config.get("config_groups")).items())


def _without_root(name: str) -> str:
    """Recipes call the root what the model does, and files what the original release did."""
    return name.removeprefix("model.").removeprefix("backbone.")


def _foreign_algorithm(scheme: dict[str, Any], file: str) -> str | None:
    algorithm = scheme.get("quant_algo")
    if algorithm is None or str(algorithm).upper() in _ALGORITHMS:
        return None
    return f"has quant_algo {algorithm!r} in {file}, an unknown scheme; it must be one of {', '.join(_ALGORITHMS)}"


def _foreign_group(group: dict[str, Any]) -> str | None:
    """Why one of compressed-tensors' schemes is not ours."""

    def number(arguments: dict[str, Any]) -> str:
        return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"

    weights, inputs = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    if group.get("output_activations"):
        return "its outputs are quantized"
    if not weights:
        return None
    if number(weights) not in ("float4", "float8") or weights.get("strategy") in ("channel", "block"):
        return f"its weights are {number(weights)}, scaled by {weights.get('strategy')}"
    if inputs and number(inputs) != number(weights):
        return f"its weights are {number(weights)} and its inputs {number(inputs)}"
    return None
