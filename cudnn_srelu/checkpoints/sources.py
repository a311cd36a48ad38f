"""Where a packed module's weights come from: the model, an exporter's checkpoint, or an unquantized one."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cudnn_srelu.checkpoints.checkpoint import Checkpoint
from cudnn_srelu.checkpoints.json_files import CONFIG
from cudnn_srelu.checkpoints.names import Names, transformers_models
from cudnn_srelu.checkpoints.recognition import Match, Part, Skip, linears_of
from cudnn_srelu.checkpoints.tensor_files import TensorFiles, join
from cudnn_srelu.dispatch.arguments import check_floats, check_shape
from cudnn_srelu.formats import FLOATS, BlockScaledTensor
from cudnn_srelu.layer.weights import Weights
from cudnn_srelu.nn.checks import naming
from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.mlp import SquaredReluMLP
from cudnn_srelu.nn.projection import Projection
from cudnn_srelu.nn.torchao_tensors import is_torchao
from cudnn_srelu.nn.weights import quantize_weight, stack


class Unfused(Skip):
    """An MLP that stays, while each of its layers is taken on its own."""


@dataclass(frozen=True)
class Recipe:
    format: str = "nvfp4"
    scales: str = "best"
    quantize_activations: bool = False
    master_weights: bool = False
    allow_fp8: bool = False

    def quantize(self, weight: torch.Tensor) -> Weights:
        return Weights(quantize_weight(weight, self.format, self.scales))

    def assemble(self, match: Match, weights: list[Any], biases: list[torch.Tensor | None]) -> torch.nn.Module:
        """Returns our module for `match`. Master weights that arrive packed are dequantized."""
        is_packed = any(isinstance(each, Weights | BlockScaledTensor) or is_torchao(each) for each in weights)
        master = self.master_weights and not is_packed
        if match.kind is BlockScaledLinear:
            module = match.kind.from_weights(*weights, *biases, format=self.format, master_weights=master)
        else:
            names = tuple(part.name for part in match.parts)
            module = match.kind._assemble(*weights, *biases, self.format, False, master, False, names)
        module.quantize_activations, module.allow_fp8 = self.quantize_activations, self.allow_fp8
        layers = (each for each in module.modules() if isinstance(each, Projection))
        for layer, part in zip(layers, match.parts, strict=True):
            if part.weight.dtype in FLOATS:
                layer.weight_dtype = part.weight.dtype
            if self.master_weights:
                layer.make_master()
        return module


class StoredMatrix(NamedTuple):
    """An ordinary weight in a checkpoint."""

    layer: str  # its name once it is quantized
    key: str  # of the tensor that holds it
    shape: tuple[int, ...]  # of that tensor
    expert: int | None = None  # if that tensor is a stack

    def read(self, files: TensorFiles) -> torch.Tensor:
        tensor = files.read(self.key)
        check_floats(self.key, tensor)
        check_shape(self.key, tensor, tuple(self.shape), f", by {files.folder / CONFIG}")
        return tensor if self.expert is None else tensor[self.expert]


class ModelWeights:
    """Quantizes the weights that the model holds."""

    needs_weights = True

    def __init__(self, model: torch.nn.Module, recipe: Recipe) -> None:
        self.recipe = recipe
        self._uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
        heads = (each.get_output_embeddings() for each in transformers_models(model).values())
        # A classifier is no output embedding, but lies beside the base model as that does.
        outer = (each for each in transformers_models(model).values() if each.base_model is not each)
        beside = (layer for each in outer for layer in linears_of(each).values())
        self._heads = {id(each) for head in (*heads, *beside) if head is not None for each in head.parameters()}

    def accept(self, name: str, match: Match) -> None:
        """Raises `Skip` unless it has weights for that module."""
        if match.parts[0].weight.is_meta:
            raise Skip("its weights are on the meta device")
        self._check_suitable(match)

    def _check_suitable(self, match: Match) -> None:
        if match.kind is BlockScaledLinear:
            if id(match.parts[0].weight) in self._heads:
                raise Skip("it is the output head, whose error reaches the logits undamped")
            if self._uses[id(match.parts[0].weight)] > 1:
                raise Skip("its weight is tied to another module's")

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        weights: list[Any] = []
        for part, side in zip(match.parts, ("up", "down"), strict=False):
            is_packed_now = _is_ordinary(part.weight) and not self.recipe.master_weights
            with naming(f"the {side} projection") if part.name else contextlib.nullcontext():
                weights.append(self.recipe.quantize(part.weight.detach()) if is_packed_now else part.weight)
        return self.recipe.assemble(match, weights, [part.bias for part in match.parts])


class StoredWeights:
    needs_weights = False

    def __init__(self, checkpoint: Checkpoint, names: Names, recipe: Recipe) -> None:
        self.checkpoint, self.files, self.names, self.recipe = checkpoint, checkpoint.files, names, recipe

    def prefixes(self, name: str, match: Match) -> tuple[str, ...]:
        """Returns the stored name of a linear layer or of a set of experts, or those of an MLP's two layers."""
        prefix = self.names.stored(name)
        if match.kind is SquaredReluMLP:
            up, down = (self.names.stored(join(name, part.name)) for part in match.parts)
            if prefix is None and up and down:  # Some releases are renamed layer by layer.
                return up, down
            leaves = [(up.rpartition(".")[2], down.rpartition(".")[2])] if up and down else []
            return self.checkpoint.layers(prefix or name, [*leaves, (match.parts[0].name, match.parts[1].name)])
        self.checkpoint.check_present(prefix or name)
        return (prefix or name,)

    def can_read(self, name: str, match: Match) -> bool:
        """Whether `build` takes the weights from the files. If not, transformers must load them first."""
        return True

    def packed_bytes(self, name: str, match: Match) -> int:
        return sum(self.files.peek(each).nbytes for each in self._tensors_of(name, match))

    def _tensors_of(self, name: str, match: Match) -> list[str]:
        return [each for prefix in self.prefixes(name, match) for each in self.files.under(prefix)]


class ExportedWeights(StoredWeights):
    """Takes what ModelOpt or compressed-tensors has quantized, as it is."""

    def accept(self, name: str, match: Match) -> None:
        if match.kind is BlockScaledLinear and self.names.stored(name) is None:
            raise Skip("the checkpoint does not have it")  # as with a tied head
        prefixes = self.prefixes(name, match)
        plain = [each for each in prefixes if each in self.files.children and not self.checkpoint.is_quantized(each)]
        if len(plain) == len(prefixes):
            raise Skip("the checkpoint does not quantize it")
        if plain:
            raise Unfused(f"the checkpoint does not quantize its {plain[0].rpartition('.')[2]}")
        for prefix in filter(self.names.is_rearranged, prefixes):
            raise ValueError(f"transformers rearranges {prefix}.weight as it loads, which packed data cannot be")

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        prefixes, calibrated = self.prefixes(name, match), self.recipe.quantize_activations
        if match.kind is SquaredReluExperts:
            found = self.checkpoint.read_experts(prefixes[0], device, calibrated)
        else:
            found = self.checkpoint.read_layers(prefixes, device, calibrated)
        for weights, part, prefix in zip(found, match.parts, itertools.cycle(prefixes), strict=False):
            if weights.matrix.shape != part.shape:
                raise ValueError(f"{prefix} has shape {tuple(weights.matrix.shape)}; the model's has {part.shape}")
            if part.bias is not None and weights.bias is None:
                raise ValueError(f"a bias of {prefix} is missing from the checkpoint")
        return self.recipe.assemble(match, list(found), [each.bias for each in found])


class UnquantizedWeights(StoredWeights, ModelWeights):
    """Quantizes a checkpoint's ordinary weights, one matrix at a time."""

    def __init__(self, model: torch.nn.Module, checkpoint: Checkpoint, names: Names, recipe: Recipe) -> None:
        StoredWeights.__init__(self, checkpoint, names, recipe)
        ModelWeights.__init__(self, model, recipe)

    def accept(self, name: str, match: Match) -> None:
        self._check_suitable(match)

    def can_read(self, name: str, match: Match) -> bool:
        if self.recipe.master_weights or match.kind is SquaredReluExperts:
            return not self.recipe.master_weights
        layers = [self.names.stored(join(name, part.name)) for part in match.parts]
        return all(
            each and f"{each}.weight" in self.files.files and not self.names.is_rearranged(each) for each in layers
        )

    def packed_bytes(self, name: str, match: Match) -> int:
        matrices = (quantize_weight(part.weight, self.recipe.format) for part in match.parts)
        return sum(each.data.nbytes + each.scales.nbytes for each in matrices)

    def matrices(self, name: str, match: Match) -> list[list[StoredMatrix]]:
        """Returns where each projection's weight lies, or where each of its experts' does."""
        prefixes = self.prefixes(name, match)
        if match.kind is not SquaredReluExperts:
            return [
                [StoredMatrix(each, f"{each}.weight", p.shape)] for each, p in zip(prefixes, match.parts, strict=True)
            ]

        def of_expert(part: Part, expert: int) -> StoredMatrix:
            layer, stacked = f"{prefixes[0]}.{expert}.{part.name}", join(prefixes[0], part.name)
            if stacked in self.files.files:  # as the model holds them
                return StoredMatrix(layer, stacked, part.shape, expert)
            return StoredMatrix(layer, f"{layer}.weight", part.shape[1:])

        return [[of_expert(part, each) for each in range(part.shape[0])] for part in match.parts]

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        unread = set(self._tensors_of(name, match))

        def quantized(matrix: StoredMatrix, part: Part) -> Weights:
            unread.discard(matrix.key)
            weight = matrix.read(self.files).to(device, part.weight.dtype)
            with naming(matrix.key):
                return self.recipe.quantize(weight)

        found, biases = [], []
        for part, matrices in zip(match.parts, self.matrices(name, match), strict=True):
            each = (quantized(matrix, part) for matrix in matrices)
            found.append(stack(each, len(matrices)) if match.kind is SquaredReluExperts else next(each))
            bias = None
            if part.bias is not None:
                unread.discard(key := f"{matrices[0].layer}.bias")
                bias = StoredMatrix(key, key, part.bias.shape).read(self.files).to(device, part.bias.dtype, copy=True)
            biases.append(bias)
        if unread:
            raise ValueError(f"{min(unread)} has no place in the model")
        return self.recipe.assemble(match, found, biases)


def _is_ordinary(weight: torch.Tensor) -> bool:
    """The modules take torchao's tensors as they are, and refuse any other kind by name."""
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype in FLOATS and weight.numel() > 0


def held_input_scales(source: StoredWeights, matches: dict[str, Match], modules: dict[str, Any]) -> set[str]:
    """Returns the stored prefixes whose input scales the modules keep."""
    held = set()
    for name, match in matches.items():
        prefixes = source.prefixes(name, match)
        keeps = [each.input_scale is not None for each in modules[name].modules() if isinstance(each, Projection)]
        held |= set(itertools.compress(prefixes, keeps if len(keeps) == len(prefixes) else [all(keeps)]))
    return held
