"""Telling which of a model's modules compute what one of ours does."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.linear import BlockScaledLinear
from cudnn_srelu.nn.mlp import SquaredReluMLP
from cudnn_srelu.nn.projection import Projection

_PROBE_SIZE = 16


class Skip(Exception):
    """Why a module stays as it is."""


class Part(NamedTuple):
    """One projection of a module."""

    name: str  # within the module; empty if it is the module
    shape: tuple[int, ...]
    weight: torch.Tensor  # or whatever another library has packed it into
    bias: torch.Tensor | None


class Match(NamedTuple):
    kind: Any  # our class
    parts: tuple[Part, ...]  # the up projection first

    def in_module(self, module: Any) -> "Match":
        """Returns the match with the weights that `module` has now."""
        if self.kind is SquaredReluExperts:
            return self._replace(parts=tuple(part._replace(weight=getattr(module, part.name)) for part in self.parts))
        return self._replace(parts=tuple(_part(part.name, module.get_submodule(part.name)) for part in self.parts))


def is_candidate(module: torch.nn.Module) -> bool:
    """Whether a user would expect a word about it as an MLP or a set of experts."""
    if type(module).__name__.endswith(("MLP", "Experts")):
        return True
    layers = linears_of(module).values()
    return len(layers) == 2 and (len(list(module.parameters())) <= 4 or all(map(_is_compressed, layers)))


def recognize(module: Any, needs_weights: bool) -> Match:
    """Without `needs_weights`, a layer that compressed-tensors has packed counts as the plain layer that it was."""
    if any(isinstance(each, Projection) for each in module.modules()):
        raise Skip("it is already converted")
    compressed = [each for each in module.modules() if _is_compressed(each)]
    if compressed and needs_weights:
        raise Skip("compressed-tensors has quantized it; give its folder as checkpoint")
    for each in module.modules():
        if each._forward_hooks or each._forward_pre_hooks or ("forward" in vars(each) and each not in compressed):
            raise Skip("it has hooks, which a swap would drop")

    if isinstance(module, torch.nn.Linear):
        if type(module) is not torch.nn.Linear and not compressed:
            raise Skip(f"it is a {type(module).__name__}, which may compute something else than nn.Linear")
        return Match(BlockScaledLinear, (_part("", module),))
    if type(module).__name__ == "NemotronHExperts":
        x = torch.linspace(-1000, 1000, _PROBE_SIZE, device="cpu") ** 3 * 1e-6
        if not torch.allclose(module.act_fn(x), x.relu().square()):
            raise Skip("its activation is not squared ReLU")
        stacks = {"up_proj": module.up_proj, "down_proj": module.down_proj}
        return Match(SquaredReluExperts, tuple(Part(name, tuple(w.shape), w, None) for name, w in stacks.items()))

    layers = linears_of(module)
    if type(module) is SquaredReluMLP:  # which merging an adapter has unpacked
        if module.tanh_clamp_scale is not None:
            raise Skip("its activation is clamped")
        return Match(SquaredReluMLP, tuple(_part(name, layers[name]) for name in module.projection_names))
    if type(module).__name__.endswith("Experts") and not layers:
        raise Skip("they are not transformers' squared-ReLU experts")
    if len(layers) != 2:
        raise Skip(f"it has {len(layers)} linear layers, not 2")
    own = {id(each) for layer in layers.values() for each in _weights_and_bias(layer)}
    if {id(tensor) for tensor in (*module.parameters(), *module.buffers())} != own:
        raise Skip("it has other parameters than two weights and their biases")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise Skip("it takes more than one argument")
    up, down = (_part(name, layers[name]) for name in _probe(module))
    if up.shape != down.shape[::-1]:
        raise Skip("its output is not as wide as its input")
    return Match(SquaredReluMLP, (up, down))


def linears_of(module: torch.nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if isinstance(child, torch.nn.Linear)}


def _is_compressed(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) and getattr(module, "quantization_scheme", None) is not None


def _weights_and_bias(layer: Any) -> list[torch.Tensor]:
    if _is_compressed(layer):
        return [*layer.parameters(), *layer.buffers()]
    return [each for each in (layer.weight, layer.bias) if each is not None]


def _part(name: str, layer: Any) -> Part:
    if _is_compressed(layer):
        stand_in = layer.weight_scale.new_empty(0, dtype=torch.bfloat16)
        return Part(name, (layer.out_features, layer.in_features), stand_in, layer.bias)
    return Part(name, tuple(layer.weight.shape), layer.weight, layer.bias)


@torch.no_grad()
def _probe(module: torch.nn.Module) -> tuple[str, str]:
    """The up and down layers, if a copy with small random weights computes our function. Class names prove nothing."""
    generator = torch.Generator().manual_seed(0)

    def draw(axes: int) -> torch.nn.Parameter:
        size = (_PROBE_SIZE,) * axes
        return torch.nn.Parameter(torch.randn(size, generator=generator, dtype=torch.float64, device="cpu"))

    small: dict[int, Any] = {}  # what the copy has in place of each object
    if (config := getattr(module, "config", None)) is not None:
        small[id(config)] = config  # It may list every layer of the model, so copying it for each would be quadratic.
    operands = {}
    for name, layer in linears_of(module).items():
        if _is_compressed(layer):
            plain = small[id(layer)] = torch.nn.Linear(1, 1, device="meta")
            plain.weight, plain.bias = operands[name] = draw(2), draw(1)
        else:
            small |= {id(each): draw(each.ndim) for each in layer.parameters() if id(each) not in small}
            operands[name] = small[id(layer.weight)], small.get(id(layer.bias))  # type: ignore[assignment]
    # Rows of every magnitude show a clamp, and training mode shows dropout.
    x = draw(2) * torch.logspace(-2, 3, _PROBE_SIZE, device="cpu")[:, None]
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            y = copy.deepcopy(module, small).train()(x.clone()[None])
    except Exception as error:
        raise Skip(f"it could not be tried on small weights: {error}") from error

    first, second = operands
    for up, down in ((first, second), (second, first)):
        expected = linear(linear(x, *operands[up]).relu().square(), *operands[down])[None]
        if isinstance(y, torch.Tensor) and y.shape == expected.shape and torch.allclose(y.double(), expected, 1e-3):
            return up, down
    raise Skip("it does not compute down(relu(up(x))²)")
