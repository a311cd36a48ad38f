"""The modules that were packed when `save_pretrained` wrote them."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu.checkpoints.checkpoint import Checkpoint
from cudnn_srelu.checkpoints.names import Names
from cudnn_srelu.checkpoints.origins import Recipe, StoredWeights
from cudnn_srelu.checkpoints.recognition import Match, Skip
from cudnn_srelu.checkpoints.saving import SavedConfig
from cudnn_srelu.checkpoints.tensor_files import TensorFiles
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.projection import State, read_header
from cudnn_srelu.nn.weights import quantize_weight

# Release 0.1 left saving to transformers, which declared nothing and split the experts' tensors along their first axis.
_FIRST_HEADER = re.compile(r"(.*?)\.(0\.up_proj\.weight|up_proj)\._extra_state")
_SLICE = re.compile(r"(\d+)\.(\w+)\.weight\.(\w+)")


def undeclared_config(files: TensorFiles) -> SavedConfig | None:
    modules: dict[str, Any] = {found[1]: {} for name in files.files if (found := _FIRST_HEADER.fullmatch(name))}
    return SavedConfig(modules, {}) if modules else None


class SavedWeights(StoredWeights):
    def __init__(self, checkpoint: Checkpoint, names: Names, saved: SavedConfig, switches: dict[str, Any]) -> None:
        super().__init__(checkpoint, names, Recipe())
        self._recipes = {prefix: Recipe(**each | switches) for prefix, each in saved.modules.items()}

    def accept(self, name: str, match: Match) -> None:
        if self.names.stored(name) not in self._recipes:
            raise Skip("it was not packed")

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        prefix = self.prefix(name)
        state, recipe = self._read_state(prefix, device), self._recipes[prefix]
        weights, biases = [], []
        layers = ("",) if match.kind is BlockScaledLinear else ("up_proj.", "down_proj.")
        if f"{match.parts[0].name}._extra_state" in state:
            layers = tuple(f"{part.name}." for part in match.parts)
        for layer, part in zip(layers, match.parts, strict=True):
            if (header := state.get(f"{layer}_extra_state")) is None:
                raise ValueError(f"{prefix}.{layer}_extra_state is missing from {self.files.path}")
            format = read_header(header, f"{prefix}.{layer}_extra_state").get("format", "")
            recipe = replace(recipe, format=format, master_weights=f"{layer}weight" in state)
            weights.append(part.weight if recipe.master_weights else quantize_weight(part.weight, format))
            # A checkpoint may have brought a bias that the model's own module lacks.
            biases.append(state[f"{layer}bias"].to("meta") if f"{layer}bias" in state else part.bias)
        module = recipe.assemble(match, weights, biases)
        missing, unexpected = module.load_state_dict(state, strict=False, assign=True)
        if missing:
            raise ValueError(f"{prefix}.{missing[0]} is missing from {self.files.path}")
        if unexpected:
            raise ValueError(f"{prefix}.{unexpected[0]} has no place in the model")
        return module

    def _read_state(self, prefix: str, device: torch.device) -> State:
        state, slices = {}, defaultdict[str, dict[int, torch.Tensor]](dict)
        for name in self.files.under(prefix):
            key, tensor = name.removeprefix(f"{prefix}."), self.files.read(name)
            if found := _SLICE.fullmatch(key):
                slices[f"{found[2]}.{found[3]}"][int(found[1])] = tensor
            else:
                state[key] = tensor.to(device, copy=True)
        return state | {key: torch.stack([by[i] for i in sorted(by)]).to(device) for key, by in slices.items()}
