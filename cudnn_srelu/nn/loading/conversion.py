"""Swapping a model's squared-ReLU MLPs and experts for ours."""

import copy
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from cudnn_srelu.errors import refuse
from cudnn_srelu.formats import block_format
from cudnn_srelu.nn.checks import naming
from cudnn_srelu.nn.experts import SquaredReluExperts
from cudnn_srelu.nn.feed_forward import FeedForward
from cudnn_srelu.nn.loading.checkpoint import Checkpoint
from cudnn_srelu.nn.mlp import SquaredReluMLP

_PROBE_SIZE = 16


@dataclass(frozen=True)
class Report:
    """Module names: in `swapped` with what each became, and in `skipped` with the reason."""

    swapped: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{len(self.swapped)} swapped, {len(self.skipped)} skipped"]
        lines += [f"  swapped {name}: {result}" for name, result in self.swapped.items()]
        lines += [f"  skipped {name or 'the model'}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


class _Source(NamedTuple):
    kind: type[FeedForward]
    up: torch.Tensor
    down: torch.Tensor
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


class _Skip(Exception):
    """Why a module stays as it is."""


def convert(
    model: torch.nn.Module,
    format: str = "nvfp4",
    *,
    quantize_activations: bool = False,
    master_weights: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    keep: Callable[[str], bool] | None = None,
    allow_fp8: bool = False,
) -> Report:
    """Swap each squared-ReLU MLP or set of experts in `model`, in place. If anything fails, nothing is swapped.

    Args:
        format: what ordinary weights are quantized to. Weights that torchao has quantized keep their format.
        quantize_activations, master_weights, allow_fp8: as for `SquaredReluMLP`.
        checkpoint: take the weights from this ModelOpt or compressed-tensors checkpoint, and not from the model.
        keep: given a module's name, whether to leave it as it is.
    """
    block_format(format)
    if not isinstance(model, torch.nn.Module):
        refuse("model", f"a {type(model).__name__}", "a torch.nn.Module")
    if keep is not None and not callable(keep):
        refuse("keep", f"a {type(keep).__name__}", "a function of a module's name")
    if checkpoint is not None and master_weights:
        raise ValueError("checkpoint and master_weights were both given; a checkpoint has only packed weights")
    stored = None if checkpoint is None else Checkpoint(checkpoint)

    def replace(name: str, module: torch.nn.Module) -> FeedForward:
        if keep is not None and keep(name):
            raise _Skip("keep asked for it")
        source = _recognize(module)
        if not name:
            raise _Skip("only a submodule can be swapped in place; use from_weights")
        if stored is not None:
            return _load(stored, stored.find(name), source, quantize_activations)
        if source.up.is_meta:
            raise _Skip("its weights are on the meta device")
        return source.kind._assemble(*source[1:], format, quantize_activations, master_weights)

    report = Report({}, {})
    replacements: dict[torch.nn.Module, FeedForward] = {}
    for name, module in model.named_modules():
        if _is_candidate(module):
            try:
                with naming(name):
                    replacements[module] = replace(name, module).train(module.training)
            except _Skip as reason:
                report.skipped[name] = str(reason)

    for name, module in list(model.named_modules(remove_duplicate=False)):
        if (replacement := replacements.get(module)) is not None:
            replacement.allow_fp8 = allow_fp8
            model.set_submodule(name, replacement)
            formats = dict.fromkeys((replacement.up_proj.format, replacement.down_proj.format))
            report.swapped[name] = f"{type(replacement).__name__} in {' and '.join(formats)}"
    return report


def _load(checkpoint: Checkpoint, prefix: str, source: _Source, quantize_activations: bool) -> FeedForward:
    if not checkpoint.is_quantized(prefix):
        raise _Skip("the checkpoint does not quantize it")
    device = torch.device("cpu") if source.up.is_meta else source.up.device
    module = source.kind._read(checkpoint, prefix, quantize_activations, device)
    if module.up_proj.shape != source.up.shape:
        raise ValueError(f"{prefix} has shape {module.up_proj.shape}; the model's has {tuple(source.up.shape)}")
    for layer, bias in ((module.up_proj, source.up_bias), (module.down_proj, source.down_bias)):
        if bias is not None and layer.bias is None:
            raise ValueError(f"a bias of {prefix} is missing from the checkpoint")
    return module


def _linears(module: torch.nn.Module) -> list[Any]:
    return [child for child in module.children() if isinstance(child, torch.nn.Linear)]


def _is_candidate(module: torch.nn.Module) -> bool:
    """Whether a user would expect a word about it."""
    return type(module).__name__.endswith(("MLP", "Experts")) or (
        len(_linears(module)) == 2 and len(list(module.parameters())) <= 4
    )


def _recognize(module: Any) -> _Source:
    if isinstance(module, FeedForward):
        raise _Skip("it is already converted")
    if any(each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in module.modules()):
        raise _Skip("it has hooks, which a swap would drop")
    if type(module).__name__ == "NemotronHExperts":
        x = torch.linspace(-1000, 1000, _PROBE_SIZE, device="cpu") ** 3 * 1e-6
        if not torch.allclose(module.act_fn(x), x.relu().square()):
            raise _Skip("its activation is not squared ReLU")
        return _Source(SquaredReluExperts, module.up_proj, module.down_proj)

    layers = _linears(module)
    if len(layers) != 2:
        raise _Skip(f"it has {len(layers)} linear layers, not 2")
    own = {id(tensor) for layer in layers for tensor in (layer.weight, layer.bias) if tensor is not None}
    if {id(tensor) for tensor in (*module.parameters(), *module.buffers())} != own:
        raise _Skip("it has other parameters than two weights and their biases")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise _Skip("it takes more than one argument")
    up, down = _probe(module)
    if up.weight.shape != down.weight.shape[::-1]:
        raise _Skip("its output is not as wide as its input")
    return _Source(SquaredReluMLP, up.weight, down.weight, up.bias, down.bias)


@torch.no_grad()
def _probe(module: torch.nn.Module) -> tuple[Any, Any]:
    """The up and down layers, if a copy with small random weights computes our function. Class names prove nothing."""
    generator = torch.Generator().manual_seed(0)

    def draw(axes: int) -> torch.Tensor:
        return torch.randn((_PROBE_SIZE,) * axes, generator=generator, dtype=torch.float64, device="cpu")

    small = {id(each): torch.nn.Parameter(draw(each.ndim)) for each in module.parameters()}
    # Rows of every magnitude show a clamp, and training mode shows dropout.
    x = draw(2) * torch.logspace(-2, 3, _PROBE_SIZE, device="cpu")[:, None]
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            y = copy.deepcopy(module, dict(small)).train()(x.clone()[None])
    except Exception as error:
        raise _Skip(f"it could not be tried on small weights: {error}") from error

    def apply(layer: Any, x: torch.Tensor) -> torch.Tensor:
        return linear(x, small[id(layer.weight)], small.get(id(layer.bias)))

    first, second = _linears(module)
    for up, down in ((first, second), (second, first)):
        expected = apply(down, apply(up, x).relu().square())[None]
        if isinstance(y, torch.Tensor) and y.shape == expected.shape and torch.allclose(y.double(), expected, 1e-3):
            return up, down
    raise _Skip("it does not compute down(relu(up(x))²)")
