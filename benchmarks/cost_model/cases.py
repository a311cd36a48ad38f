"""The calls to fit the cost model on, and those that are held out to check it."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cudnn_srelu.measure.bench import layer_inputs
from cudnn_srelu.measure.bench.layer_shapes import MODELS, LayerShape
from cudnn_srelu.measure.inputs import Inputs, problem_of
from cudnn_srelu.measure.timing import cold_copies
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.nn import BlockScaledLinear, SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.problem import Problem
from cudnn_srelu.problem.counts import row_range

Calls = list[Callable[[], Any]]  # one for each copy of the weights, or for each routing

_ROUTINGS = 8


@dataclass(frozen=True)
class LayerCase:
    """An MLP or experts on bf16 tokens, or with `linear` the up projection alone."""

    shape: LayerShape
    format: str
    tokens: int
    allow_fp8: bool
    linear: bool = False

    def __str__(self) -> str:
        shape = str(self.shape).replace("MLP", "linear") if self.linear else self.shape
        return f"{self.format} {shape}, {self.tokens} tokens" + ", allow_fp8" * self.allow_fp8

    def problems(self) -> list[Problem]:
        """Returns each GEMM as the engine sees it."""
        shape, rows = self.shape, row_range(self.tokens)[-1] * self.shape.top_k
        up = Workload(self.format, rows, shape.intermediate, shape.hidden, a_dtype="bf16", allow_fp8=self.allow_fp8)
        if shape.experts:
            up = replace(up, l=shape.experts, grouping="contiguous")
        down = replace(up, n=up.k, k=up.n, activation="none")
        if self.linear:
            return [_problem(replace(up, activation="none"))]
        return [_problem(up), replace(_problem(down), chained=True)]

    def calls(self, device: torch.device) -> list[Calls]:
        """Returns the calls to time. Experts have two lists: with uniform routing, and with skewed."""
        modules = _modules(self.shape, self.format, self.linear, device)
        for module in modules:
            module.allow_fp8 = self.allow_fp8
        x = layer_inputs.gaussian((self.tokens, self.shape.hidden), device, seed=2)
        if not self.shape.experts:
            return [[functools.partial(module, x) for module in modules]]
        count = _ROUTINGS if self.tokens < 64 else 2  # many tokens meet more weights than L2 holds, and vary less
        routings = (layer_inputs.routings(self.shape, self.tokens, skewed, count, device) for skewed in (False, True))
        return [[functools.partial(modules[0], x, *routing) for routing in each] for each in routings]

    def call_for_compiling(self, device: torch.device) -> Callable[[], Any]:
        """Returns a call on weights that are never written, so that a worker quantizes and copies none."""
        shape, options = self.shape, {"format": self.format, "allow_fp8": self.allow_fp8}
        if self.linear:
            module = BlockScaledLinear(shape.hidden, shape.intermediate, False, "meta", **options).to_empty(
                device=device
            )
        else:
            module = layer_inputs.blank_module(shape, device, **options)
        (routing,) = layer_inputs.routings(shape, self.tokens, False, 1, device)
        return functools.partial(module, layer_inputs.gaussian((self.tokens, shape.hidden), device, seed=2), *routing)


@dataclass(frozen=True)
class GemmCase:
    """One GEMM, for the methods and epilogues that no layer with 16-bit activations reaches."""

    workload: Workload

    def __str__(self) -> str:
        return str(self.workload)

    def problems(self) -> list[Problem]:
        return [problem_of(self.workload).at_most_rows()]

    def calls(self, device: torch.device) -> list[Calls]:
        inputs = Inputs(self.workload, device)

        def product(call: Callable[[], Any]) -> torch.Tensor:
            outputs = call()
            c = outputs.d if self.workload.backward else outputs.c
            return c[:, :1] if self.workload.grouping == "masked" else c  # later rows may be left unwritten

        return [[functools.partial(product, inputs.call(b)) for b in inputs.copies_of(inputs.b, inputs.b.nbytes)]]

    def call_for_compiling(self, device: torch.device) -> Callable[[], Any]:
        inputs = Inputs(self.workload, device)
        return inputs.call(inputs.b)


Case = LayerCase | GemmCase


def _problem(workload: Workload) -> Problem:
    """Returns the workload's GEMM as a layer has it, with no C."""
    return replace(problem_of(workload), c=None).at_most_rows()


@functools.cache
def _modules(shape: LayerShape, format: str, linear: bool, device: torch.device) -> list[Any]:
    """Returns copies of one module, enough that no call finds its weights in L2."""
    up, down = layer_inputs.packed_weights(shape, format, device)
    if shape.experts:
        return [SquaredReluExperts.from_weights(up, down)]
    module = BlockScaledLinear.from_weights(up) if linear else SquaredReluMLP.from_weights(up, down)
    return [copy.deepcopy(module) for _ in range(cold_copies(sum(each.nbytes for each in module.buffers()), device))]


def _layers(
    shape: LayerShape, nvfp4: Sequence[int], mx: Sequence[int] = (), linear: bool = False
) -> Iterator[LayerCase]:
    """Yields the layer at those token counts, with and without `allow_fp8`."""
    for format, counts in (("nvfp4", nvfp4), ("mxfp4", mx), ("mxfp8", mx)):
        for allow_fp8, tokens in itertools.product((False, True), counts):
            yield LayerCase(shape, format, tokens, allow_fp8, linear)


def _gemms(formats: Sequence[str], shapes: Sequence[tuple[int, ...]], **variant: Any) -> Iterator[GemmCase]:
    return (GemmCase(Workload(format, *shape, **variant)) for format in formats for shape in shapes)


_FORMATS = ("nvfp4", "mxfp4", "mxfp8")
_CUBE, _WIDE, _DEEP = (4096, 4096, 4096), (256, 21504, 4096), (512, 4096, 7168)
_AROUND_STEPS = (33, 65, 80, 112, 160, 193, 224, 320, 384, 385, 448, 513, 640)  # where a token adds a tile of rows

FITTED: list[Case] = [
    *_layers(
        MODELS["nemotron_h_8b"],
        (1, 16, 32, 48, 64, 96, 128, 129, 192, 256, 257, 300, 321, 400, 512, 700, 1024, 1500, 2048, 4096, 8192),
        (1, 16, 64, 128, 300, 512, 1024, 4096),
    ),
    *(LayerCase(MODELS["nemotron_h_8b"], "nvfp4", tokens, False) for tokens in _AROUND_STEPS),
    *_layers(MODELS["nemotron_3_nano"], (1, 2, 8, 24, 64, 200, 512, 1024, 2048, 4096), (1, 8, 64, 512, 4096)),
    *_layers(MODELS["nemotron_3_super"], (1, 8, 64, 256, 512, 1500, 4096), (1, 64, 512, 4096)),
    *_layers(LayerShape(2048, 5120, 64, 22), (1, 16, 300)),
    *_layers(MODELS["afm"], (1, 24, 100, 200, 700, 3000), (100, 3000)),
    *_layers(MODELS["nemotron_3_nano_shared"], (1, 16, 64, 128, 300, 700, 3000), (1, 700)),
    *_layers(MODELS["nanochat"], (4, 40, 160, 512, 2048)),
    *_layers(LayerShape(2688, 10304), (1, 16, 64, 128, 512, 4096), (1, 512), linear=True),
    *_layers(LayerShape(4096, 2688), (1, 16, 64, 128, 300, 1024, 4096), (16, 4096), linear=True),
    *_layers(LayerShape(4096, 21504), (1, 32, 256, 2048), linear=True),
    *_layers(LayerShape(2688, 256), (1, 64, 512, 4096), linear=True),
    *_gemms(_FORMATS, [(16, 21504, 4096), _WIDE, _DEEP, _CUBE]),
    *_gemms(["nvfp4"], [(1, 21504, 4096), (300, 1856, 2688), (300, 232, 2688), (8192, 8192, 8192)]),
    *_gemms(["mxfp4"], [(128, 21504, 4096), (1024, 21504, 4096), (2048, 2048, 2048)]),
    *_gemms(_FORMATS, [_CUBE, (4096, 7168, 2048)], allow_fp8=True),
    *_gemms(["fp8"], [(16, 21504, 4096), (64, 4096, 4096), _WIDE, _DEEP, _CUBE]),
    *_gemms(["nvfp4"], [_WIDE, _CUBE], backward=True),
    *_gemms(["mxfp8"], [_WIDE, _CUBE], d_dtype="mxfp8"),
    *_gemms(["nvfp4"], [(16, 21504, 4096), _WIDE, _CUBE], a_dtype="fp16"),
    *_gemms(["nvfp4"], [(256, 1856, 2688, 128)], grouping="masked", expected_m=24, routing="random"),
    *_gemms(["nvfp4"], [(24576, 1856, 2688, 128)], grouping="contiguous", routing="skewed", a_dtype="bf16"),
]

# No weight of these has the shape of one above.
HELD_OUT: list[Case] = [
    *_layers(MODELS["nemotron_nano_v2"], (1, 16, 64, 128, 256, 600, 4096)),
    *_layers(MODELS["nemotron_3_super_shared"], (1, 32, 100, 384, 1024, 4096), (8, 128, 2048)),
    *_layers(MODELS["jais_2"], (8, 80, 500, 2048)),
    *_layers(LayerShape(768, 4096, 512, 10), (1, 16, 128, 1024, 4096), (16, 1024)),
    *_layers(LayerShape(4096, 2048, 32, 4), (1, 8, 64, 512, 2048)),
    *_layers(LayerShape(4096, 6144), (1, 48, 200, 1024, 4096), (48, 1024), linear=True),
    *_layers(LayerShape(8192, 1024), (8, 128, 2048), linear=True),
    *_gemms(["nvfp4", "mxfp4", "fp8"], [(32, 14336, 5120), (384, 14336, 5120), (3072, 5120, 3072)]),
]
