"""Where a packed module's weights come from: the model, an exporter's checkpoint, or an unquantized one."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from cudnn_srelu.checkpoints.checkpoint import Checkpoint
from cudnn_srelu.checkpoints.names import Names, transformers_models
from cudnn_srelu.checkpoints.recognition import Match, Part, Skip
from cudnn_srelu.checkpoints.tensor_files import join
from cudnn_srelu.formats import FLOATS, BlockScaledTensor
from cudnn_srelu.nn.checks import check_floats, check_shape, naming
from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.mlp import SquaredReluMLP
from cudnn_srelu.nn.projection import Projection
from cudnn_srelu.nn.torchao_tensors import is_torchao
from cudnn_srelu.nn.weights import Weights, quantize_weight, stack


class Unfused(Skip):
    """An MLP that stays, while each of its layers is taken on its own."""


@dataclass(frozen=True)
class Recipe:
    format: str = "nvfp4"
    scales: str = "ceil"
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


class ModelWeights:
    """Quantizes the weights that the model holds."""

    needs_weights = True

    def __init__(self, model: torch.nn.Module, recipe: Recipe) -> None:
        self.recipe = recipe
        self._uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
        heads = (each.get_output_embeddings() for each in transformers_models(model).values())
        self._heads = {id(each) for head in heads if head is not None for each in head.parameters()}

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
        weights: list[Any] = [part.weight for part in match.parts]
        if self.recipe.scales != "ceil":  # the modules' own rule
            weights = [each if is_torchao(each) else self.recipe.quantize(each.detach()) for each in weights]
        return self.recipe.assemble(match, weights, [part.bias for part in match.parts])


class StoredWeights:
    needs_weights = False

    def __init__(self, checkpoint: Checkpoint, names: Names, recipe: Recipe) -> None:
        self.checkpoint, self.files, self.names, self.recipe = checkpoint, checkpoint.files, names, recipe

    def prefix(self, name: str) -> str:
        prefix = self.names.stored(name) or name
        self.checkpoint.check_present(prefix)
        self.names.check_taken_as_stored(prefix)
        return prefix

    def packed_bytes(self, name: str, match: Match) -> int:
        return sum(self.files.peek(each).nbytes for each in self.files.under(self.prefix(name)))


class ExportedWeights(StoredWeights):
    """Takes what ModelOpt or compressed-tensors has quantized, as it is."""

    def accept(self, name: str, match: Match) -> None:
        if match.kind is BlockScaledLinear and self.names.stored(name) is None:
            raise Skip("the checkpoint does not have it")  # as with a tied head
        prefix = self.names.stored(name) or name
        if not self.checkpoint.is_quantized(prefix):
            raise Skip("the checkpoint does not quantize it")
        if match.kind is SquaredReluMLP:
            for layer in self.checkpoint.layers(prefix):
                if layer in self.files.children and not self.checkpoint.is_quantized(layer):
                    raise Unfused(f"the checkpoint does not quantize its {layer.rpartition('.')[2]}")

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        checkpoint, prefix = self.checkpoint, self.prefix(name)
        read = {
            BlockScaledLinear: checkpoint.read_linear,
            SquaredReluMLP: checkpoint.read_mlp,
            SquaredReluExperts: checkpoint.read_experts,
        }[match.kind]
        found = read(prefix, device, self.recipe.quantize_activations)
        for weights, part in zip(found, match.parts, strict=True):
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

    def packed_bytes(self, name: str, match: Match) -> int:
        matrices = (quantize_weight(part.weight, self.recipe.format) for part in match.parts)
        return sum(each.data.nbytes + each.scales.nbytes for each in matrices)

    def build(self, name: str, match: Match, device: torch.device) -> torch.nn.Module:
        prefix, unread = self.prefix(name), set(self.files.under(self.prefix(name)))

        def read(key: str, like: torch.Tensor, expert: int | None = None) -> torch.Tensor:
            unread.discard(key)
            tensor = self.files.read(key)
            check_floats(key, tensor)
            check_shape(key, tensor, tuple(like.shape))
            return (tensor if expert is None else tensor[expert]).to(device, like.dtype, copy=like.ndim == 1)

        def quantized(key: str, like: torch.Tensor, expert: int | None = None) -> Weights:
            weight = read(key, like, expert)
            with naming(key):
                return self.recipe.quantize(weight)

        def weights(part: Part) -> Weights:
            layer, count = join(prefix, part.name), part.shape[0]
            if match.kind is not SquaredReluExperts:
                return quantized(f"{layer}.weight", part.weight)
            if layer in unread:  # stacked, as the model holds them
                return stack((quantized(layer, part.weight, each) for each in range(count)), count)
            keys = (f"{prefix}.{each}.{part.name}.weight" for each in range(count))
            return stack((quantized(key, part.weight[0]) for key in keys), count)

        found = [weights(part) for part in match.parts]
        biases = [None if p.bias is None else read(f"{join(prefix, p.name)}.bias", p.bias) for p in match.parts]
        if unread:
            raise ValueError(f"{min(unread)} has no place in the model")
        return self.recipe.assemble(match, found, biases)
