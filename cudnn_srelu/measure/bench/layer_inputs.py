"""A layer's weights, tokens and routings, and what it must make of them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.api.quantize import quantize
from cudnn_srelu.formats import E2M1, FORMATS, BlockScaledTensor
from cudnn_srelu.formats.scale_layout import TO_SIX_AXES, TO_STORED
from cudnn_srelu.measure.bench.layer_shapes import LayerShape
from cudnn_srelu.measure.bench.peers import compiled
from cudnn_srelu.measure.bench.row import Skipped
from cudnn_srelu.measure.rounding import rounded_rows, rounded_weights
from cudnn_srelu.nn import BlockScaledLinear, SquaredReluExperts, SquaredReluMLP

Routing = tuple[torch.Tensor, ...]  # ids and weights, both (tokens, top_k); nothing for a dense MLP
Rounds = tuple[bool, ...]  # whether each projection rounds its operands to FP8

_ELEMENTS_AT_ONCE = 1 << 27  # that are dequantized, which bounds the temporaries


def gaussian(shape: tuple[int, ...], device: torch.device, seed: int, deviation: float = 1.0) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, deviation, generator=generator)


def spread(count: int, length: int, device: torch.device) -> torch.Tensor:
    """Returns at most `count` indices, spread evenly from the first to the last."""
    return torch.linspace(0, length - 1, min(count, length), dtype=torch.float64, device=device).round().long()


def gaussian_weights(layer: LayerShape, device: torch.device) -> Iterator[tuple[torch.Tensor, float]]:
    """Yields the up and then the down weights, each with its deviation: a power of two near K^-1/2."""
    for seed, shape in enumerate(layer.weight_shapes):
        deviation = 2.0 ** -(shape[-1].bit_length() // 2)
        yield gaussian(shape, device, seed, deviation), deviation


def packed_weights(layer: LayerShape, format: str, device: torch.device) -> list[BlockScaledTensor]:
    """Quantizes the weights. Their global scales are powers of two, so that bf16 holds every weight exactly."""
    return [
        quantize(values, format, global_scale=deviation / 256 if format == "nvfp4" else None)
        for values, deviation in gaussian_weights(layer, device)
    ]


def blank_weights(layer: LayerShape, device: torch.device) -> list[torch.Tensor]:
    """Returns unwritten bf16 weights, for compiling.

    Up and down share their memory, since many processes share the GPU's.
    """
    memory = torch.empty(layer.weight_shapes[0], dtype=torch.bfloat16, device=device)
    return [memory.view(shape).detach() for shape in layer.weight_shapes]


def blank_module(layer: LayerShape, device: torch.device, **options: Any) -> torch.nn.Module:
    """Returns a module for compiling. Its weights are never written, so nothing is quantized."""
    sizes = layer.hidden, layer.intermediate
    if layer.linear:
        return BlockScaledLinear(*sizes, bias=False, device="meta", **options).to_empty(device=device)
    if layer.experts:
        return SquaredReluExperts(layer.experts, *sizes, device="meta", **options).to_empty(device=device)
    return SquaredReluMLP(*sizes, device="meta", **options).to_empty(device=device)


def quantized_tolerance(format: str) -> float:
    """Returns the share of a row's norm that quantized activations may cost. It finds only gross faults."""
    return 0.4 if FORMATS[format].element == E2M1 else 0.15


def in_bf16(matrix: BlockScaledTensor) -> torch.Tensor:
    if not matrix.batched:
        return matrix.dequantize(torch.bfloat16)
    values = torch.empty(matrix.shape, dtype=torch.bfloat16, device=matrix.device)
    step = max(_ELEMENTS_AT_ONCE // values[0].numel(), 1)
    for experts in (slice(first, first + step) for first in range(0, len(values), step)):
        values[experts] = _some_experts(matrix, experts).dequantize(torch.bfloat16)
    return values


def _some_experts(matrix: BlockScaledTensor, experts: slice | torch.Tensor) -> BlockScaledTensor:
    data = matrix.data.view(torch.uint8).permute(2, 0, 1)[experts].permute(1, 2, 0)
    scales = matrix.scales.view(torch.uint8).permute(TO_STORED)[experts].permute(TO_SIX_AXES)
    return replace(matrix, data=data.view(matrix.data.dtype), scales=scales.view(matrix.scales.dtype))


def routings(layer: LayerShape, tokens: int, skewed: bool, count: int, device: torch.device) -> list[Routing]:
    """Draws `count` routings. Skewed routing follows Zipf's law. No token chooses an expert twice."""
    if not layer.experts:
        return [()]
    generator = torch.Generator(device).manual_seed(0)
    ranks = torch.randperm(layer.experts, generator=generator, device=device) + 1.0
    chances = ranks.reciprocal() if skewed else torch.ones_like(ranks)
    ids = chances.expand(count * tokens, -1).multinomial(layer.top_k, generator=generator).int()
    weights = torch.randn(ids.shape, generator=generator, device=device).softmax(dim=1)
    return [(each.clone(), its.clone()) for each, its in zip(ids.split(tokens), weights.split(tokens), strict=True)]


def expected_output(
    matrices: list[BlockScaledTensor], rounds: Rounds, x: torch.Tensor, *routing: torch.Tensor
) -> torch.Tensor:
    """Computes the layer for a few tokens in float64, but for the hidden values, which all contenders keep in bf16."""

    def project(values: torch.Tensor, matrix: BlockScaledTensor, rounded: bool) -> torch.Tensor:
        values, weights = (rounded_rows(values), rounded_weights(matrix)) if rounded else (values, matrix.dequantize())
        return values.double() @ weights.double().mT

    def mlp(rows: torch.Tensor, up: BlockScaledTensor, down: BlockScaledTensor) -> torch.Tensor:
        return project(project(rows, up, rounds[0]).relu().square().bfloat16(), down, rounds[1])

    if len(matrices) == 1:
        return project(x, matrices[0], rounds[0])
    if not routing:
        return mlp(x, *matrices)
    return torch.stack(
        [
            weights.double() @ mlp(token[None], *(_some_experts(each, ids.long()) for each in matrices))[:, 0]
            for token, ids, weights in zip(x, *routing, strict=True)
        ]
    )


def bf16_layer(layer: LayerShape, device: torch.device) -> Callable[..., torch.Tensor]:
    """Returns the layer as a function of its weights, x and the routing.

    On a GPU it is compiled, for each token count anew.
    """
    if layer.experts and (layer.hidden % 8 or layer.intermediate % 8):
        raise Skipped("torch's grouped_mm needs N and K to be multiples of 8")
    function: Any = _bf16_experts if layer.experts else _plain_linear if layer.linear else plain_mlp
    return compiled(function) if device.type == "cuda" else function


def _plain_linear(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


def plain_mlp(up: torch.Tensor, down: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (x @ up.T).relu().square() @ down.T


def _bf16_experts(
    up: torch.Tensor, down: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    choices = ids.flatten()
    order = choices.argsort()
    counts = choices.new_zeros(len(up)).scatter_add(0, choices.long(), torch.ones_like(choices))
    ends = counts.cumsum(0, dtype=torch.int32)
    hidden = compat.grouped_mm(x[order // ids.shape[1]], up.mT, offs=ends).relu().square()
    outputs = compat.grouped_mm(hidden, down.mT, offs=ends)
    places = torch.zeros_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return (outputs[places.view(ids.shape)] * weights[..., None]).sum(dim=1).to(x.dtype)
