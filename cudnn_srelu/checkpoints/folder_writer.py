"""Writing a folder in ModelOpt's layout, with no more than one shard in memory."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from cudnn_srelu.checkpoints.declaration import STOP
from cudnn_srelu.checkpoints.folders import METADATA
from cudnn_srelu.checkpoints.json_files import CONFIG, Json, write_json
from cudnn_srelu.checkpoints.modelopt import SIDECAR, declarations, layer_tensors
from cudnn_srelu.checkpoints.tensor_files import INDEX
from cudnn_srelu.layer.weights import Weights

SHARD_BYTES = 4 * 10**9

_EXPERTS = re.compile(r"(.*\.experts)\.")


class FolderWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.total_bytes = 0
        self._algorithms: dict[str, str] = {}
        self._excluded: set[str] = set()
        self._written: list[list[str]] = []  # each shard's names
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0

    @property
    def is_quantized(self) -> bool:
        return bool(self._algorithms)

    def add_plain(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.squeeze().ndim > 1 or (tensor.ndim > 1 and name.endswith(".weight")):
            self.exclude(name)
        self._add({name: tensor})

    def exclude(self, weight: str) -> None:
        """A server expects every layer that the config does not exclude to be quantized, and takes experts as one."""
        experts = _EXPERTS.match(weight)
        self._excluded.add(f"{experts[1]}*" if experts else weight.removesuffix(".weight"))

    def add_quantized(self, layers: list[str], weights: Weights, algorithm: str) -> None:
        """`layers` names a matrix, or each expert of a stack."""
        for layer, tensors in zip(layers, layer_tensors(weights, algorithm), strict=True):
            self._algorithms[layer] = algorithm
            self._add({f"{layer}.{name}": tensor for name, tensor in tensors.items()})

    def finish(self, config: Json, kv_cache: Json) -> None:
        self._write_shard()
        if self.is_quantized or kv_cache:
            in_config, sidecar = declarations(self._algorithms, self._excluded, kv_cache)
            write_json(self._folder / SIDECAR, sidecar)
            config = config | {"quantization_config": in_config}
        # FP4 stops a loader that knows nothing of the scales by its shape, but FP8 has the shape of the plain weight.
        if self.is_quantized and not any("FP4" in each for each in self._algorithms.values()):
            config["transformers_weights"] = STOP
        write_json(self._folder / CONFIG, config)
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            self._shard(index).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            listing = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            write_json(self._folder / INDEX, listing)

    def _add(self, tensors: dict[str, torch.Tensor]) -> None:
        """They go in one shard."""
        size = sum(each.nbytes for each in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._write_shard()
        for name, tensor in tensors.items():
            self._pending[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._pending_bytes += size
        self.total_bytes += size

    def _shard(self, index: int) -> Path:
        return self._folder / f"{index}.shard"

    def _write_shard(self) -> None:
        save_file(self._pending, self._shard(len(self._written)), metadata=METADATA)
        self._written.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0
