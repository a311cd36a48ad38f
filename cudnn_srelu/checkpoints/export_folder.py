"""Writing a folder in ModelOpt's layout, with no more than one shard in memory."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from cudnn_srelu.checkpoints.declaration import SIDECAR
from cudnn_srelu.checkpoints.export_layout import declarations, layer_tensors
from cudnn_srelu.nn.weights import Weights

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

    def finish(self, config: dict[str, Any]) -> None:
        self._write_shard()
        in_config, sidecar = declarations(self._algorithms, self._excluded)
        self._write_json(SIDECAR, sidecar)
        self._write_json("config.json", config | {"quantization_config": in_config})
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            shutil.copymode(self._folder / SIDECAR, self._shard(index))  # safetensors lets only the owner read it
            self._shard(index).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            listing = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            self._write_json("model.safetensors.index.json", listing)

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
        file = self._shard(len(self._written))
        try:
            save_file(self._pending, file, metadata={"format": "pt"})
        except SafetensorError as error:
            if (code := re.search(r"os error (\d+)", str(error))) is None:
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(file)) from error
        self._written.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
