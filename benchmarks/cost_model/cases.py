"""The calls to fit the cost model on, and those that are held out to check it."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch

from cudnn_srelu.dispatch.entry import Call
from cudnn_srelu.dispatch.observers import dry_run
from cudnn_srelu.measure.bench import layer_inputs
from cudnn_srelu.measure.bench.layer_shapes import MODELS, LayerShape
from cudnn_srelu.measure.inputs import Inputs, problem_of
from cudnn_srelu.measure.timing import cold_copies
from cudnn_srelu.measure.workload import Workload
from cudnn_srelu.problem import Problem, Task
from cudnn_srelu.problem.counts import row_range

Calls = list[Callable[[], Any]]  # one for each copy of the weights, or for each routing

_ROUTINGS = 8


class _Intercepted(Exception):
    """Carries a call out of the dispatcher."""


def intercepted(function: Callable[[], Any]) -> Call:
    """Returns the call that `function` hands to the dispatcher, which neither plans nor launches it."""

    def stop(call: Call) -> None:
        raise _Intercepted(call)

    try:
        with dry_run(), mock.patch("cudnn_srelu.dispatch.call.run_dry", stop):
            function()
    except _Intercepted as stopped:
        return stopped.args[0]
    raise RuntimeError(f"{function} made no call")


@dataclass(frozen=True)
class LayerCase:
    """An MLP, experts or a linear layer on bf16 tokens."""

    shape: LayerShape
    format: str
    tokens: int
    allow_fp8: bool

    def __str__(self) -> str:
        return f"{self.format} {self.shape}, {self.tokens} tokens" + ", allow_fp8" * self.allow_fp8

    def problems(self) -> list[Problem]:
        """Returns each GEMM as the cost model sees it."""
        shape, rows = self.shape, row_range(self.tokens)[-1] * self.shape.top_k
        up = Workload(self.format, rows, shape.intermediate, shape.hidden, a_dtype="bf16", allow_fp8=self.allow_fp8)
        if shape.experts:
            up = replace(up, l=shape.experts, grouping="contiguous")
        down = replace(up, n=up.k, k=up.n, activation="none")
        if shape.linear:
            return [_problem(replace(up, activation="none"))]
        return [_problem(up), replace(_problem(down), chained=True)]

    def calls(self, device: torch.device) -> list[Calls]:
        """Returns the calls to time. Experts have two lists: with uniform routing, and with skewed."""
        modules = _modules(self.shape, self.format, device)
        for module in modules:
            module.allow_fp8 = self.allow_fp8
        x = layer_inputs.gaussian((self.tokens, self.shape.hidden), device, seed=2)
        if not self.shape.experts:
            return [[functools.partial(module, x) for module in modules]]
        count = _ROUTINGS if self.tokens < 64 else 2  # many tokens meet more weights than L2 holds, and vary less
        routings = (layer_inputs.routings(self.shape, self.tokens, skewed, count, device) for skewed in (False, True))
        return [[functools.partial(modules[0], x, *routing) for routing in each] for each in routings]

    @torch.no_grad()
    def task(self) -> Task | None:
        """Returns what an engine builds a plan for. It needs no GPU, and its tensors are never written."""
        module = layer_inputs.blank_module(
            self.shape, torch.device("cpu"), format=self.format, allow_fp8=self.allow_fp8
        )
        x, choices = torch.empty(self.tokens, self.shape.hidden, dtype=torch.bfloat16), (self.tokens, self.shape.top_k)
        routing = (torch.empty(choices, dtype=torch.int32), torch.empty(choices)) if self.shape.experts else ()
        return intercepted(functools.partial(module, x, *routing)).validate().task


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
        return [[inputs.call(b) for b in inputs.copies_of(inputs.b, inputs.b.nbytes)]]

    def task(self) -> Task | None:
        return problem_of(self.workload)


Case = LayerCase | GemmCase


@functools.cache
def _problem(workload: Workload) -> Problem:
    """Returns the workload's GEMM as a layer has it, with no C."""
    return replace(problem_of(workload), c=None).at_most_rows()


@functools.cache
def _modules(shape: LayerShape, format: str, device: torch.device) -> list[Any]:
    """Returns copies of one module, enough that no call finds its weights in L2."""
    module = layer_inputs.module_of(shape, *layer_inputs.packed_weights(shape, format, device))
    if shape.experts:
        return [module]
    return [copy.deepcopy(module) for _ in range(cold_copies(sum(each.nbytes for each in module.buffers()), device))]


def _layers(shape: LayerShape, **counts: Sequence[int]) -> Iterator[LayerCase]:
    """Yields the layer at each format's token counts, with and without `allow_fp8`."""
    for format, its in counts.items():
        for allow_fp8, tokens in itertools.product((False, True), its):
            yield LayerCase(shape, format, tokens, allow_fp8)


def _in_nvfp4(shape: LayerShape, exact: Sequence[int], with_fp8: Sequence[int]) -> Iterator[LayerCase]:
    yield from (LayerCase(shape, "nvfp4", tokens, allow_fp8=False) for tokens in exact)
    yield from (LayerCase(shape, "nvfp4", tokens, allow_fp8=True) for tokens in with_fp8)


def _gemms(formats: Sequence[str], shapes: Sequence[tuple[int, ...]], **variant: Any) -> Iterator[GemmCase]:
    return (GemmCase(Workload(format, *shape, **variant)) for format in formats for shape in shapes)


_CUBE, _WIDE, _DEEP, _FLAT = (4096, 4096, 4096), (256, 21504, 4096), (512, 4096, 7168), (16, 21504, 4096)

FITTED: list[Case] = [
    *_layers(
        MODELS["nemotron_h_8b"],
        nvfp4=(1, 16, 32, 48, 64, 96, 128, 129, 192, 256, 257, 300, 384, 512, 700, 1024, 2048, 4096, 8192),
        mxfp4=(64, 300, 512, 4096),
        mxfp8=(16, 128, 1024),
    ),
    *_layers(MODELS["nemotron_3_nano"], nvfp4=(1, 8, 24, 64, 200, 512, 1024, 2048, 4096), mxfp4=(64, 512, 4096)),
    *_layers(MODELS["nemotron_3_super"], nvfp4=(1, 8, 64, 512, 1500, 4096), mxfp4=(64, 512, 4096)),
    *_layers(LayerShape(2048, 5120, 64, 22), nvfp4=(1,)),
    *_layers(MODELS["afm"], nvfp4=(1, 24, 100, 200, 700, 3000)),
    *_layers(MODELS["nemotron_3_nano_shared"], nvfp4=(16, 64, 128, 300, 700, 3000)),
    *_layers(MODELS["nanochat"], nvfp4=(32, 160, 512, 2048)),
    *_layers(LayerShape(2688, 10304, linear=True), nvfp4=(16, 512, 4096)),
    *_layers(LayerShape(4096, 2688, linear=True), nvfp4=(16, 64, 128, 1024, 4096)),
    *_layers(LayerShape(4096, 18560, linear=True), nvfp4=(48, 128, 384, 4096)),
    *_layers(LayerShape(8192, 4096, linear=True), nvfp4=(48, 128, 384, 4096)),
    *_gemms(["nvfp4", "mxfp4", "mxfp8", "fp8"], [_FLAT, _WIDE, _DEEP, _CUBE]),
    *_gemms(["nvfp4"], [(300, 1856, 2688), (8192, 8192, 8192)]),
    *_gemms(["mxfp4"], [(128, 21504, 4096), (1024, 21504, 4096), (2048, 2048, 2048)]),
    *_gemms(["nvfp4", "mxfp4", "mxfp8"], [_CUBE, (4096, 7168, 2048)], allow_fp8=True),
    *_gemms(["nvfp4"], [_WIDE, _CUBE], backward=True),
    *_gemms(["nvfp4"], [_WIDE], a_dtype="fp16"),
]

# No weight of these has the shape of one above.
HELD_OUT: list[Case] = [
    *_layers(MODELS["nemotron_nano_v2"], nvfp4=(16, 600, 4096)),
    *_layers(MODELS["nemotron_3_super_shared"], nvfp4=(32, 100, 384, 1024, 4096), mxfp4=(64, 2048), mxfp8=(128,)),
    *_layers(MODELS["jais_2"], nvfp4=(8, 64, 250, 500, 2048)),
    *_layers(LayerShape(1536, 3456, 256, 10), nvfp4=(16, 100, 600, 4096), mxfp4=(600,)),
    *_layers(LayerShape(3456, 1344, 64, 4), nvfp4=(8, 50, 400, 1000, 3000)),
    *_layers(LayerShape(4096, 6144, linear=True), nvfp4=(16, 200, 1024, 4096)),
    *_layers(LayerShape(8192, 1024, linear=True), nvfp4=(128, 2048)),
    *_gemms(["nvfp4", "mxfp4", "fp8"], [(32, 14336, 5120), (384, 14336, 5120), (3072, 5120, 3072)]),
]

# In a grid of layers and token counts, these are where tactics come close and models disagree. They are not fitted.
CONTESTED: list[Case] = [
    *_in_nvfp4(MODELS["afm"], [32, 256, 1536, 4096], [64, 1024, 1536]),
    *_in_nvfp4(MODELS["jais_2"], [24, 128, 384, 768], [24, 32, 256, 768, 1024, 1536, 4096]),
    *_in_nvfp4(MODELS["nanochat"], [24, 48, 4096], [24, 48, 96]),
    *_in_nvfp4(MODELS["nemotron_3_nano"], [32, 48, 96, 128, 192, 256, 320, 384], [48, 1536]),
    *_in_nvfp4(MODELS["nemotron_3_nano_shared"], [160, 192, 512, 1024], [160, 192, 768, 1536, 4096]),
    *_in_nvfp4(MODELS["nemotron_3_super"], [24, 32, 48, 96, 128, 192, 256, 384], [1536, 2048]),
    *_in_nvfp4(MODELS["nemotron_3_super_shared"], [64, 128, 192, 512, 1536, 2048], [64, 192]),
    *_in_nvfp4(MODELS["nemotron_nano_v2"], [24, 48, 64, 96, 128, 160, 256, 512, 768], [24, 32, 64, 1536]),
    *_in_nvfp4(LayerShape(2688, 4608, linear=True), [256, 1024], [48, 96]),
    *_in_nvfp4(LayerShape(2688, 10304, linear=True), [48, 64, 96, 128, 160, 320, 768], [1024]),
    *_in_nvfp4(LayerShape(4096, 2688, linear=True), [96, 512], [384]),
    *_in_nvfp4(LayerShape(4096, 4096, linear=True), [], [256, 384]),
    *_in_nvfp4(LayerShape(4096, 6144, linear=True), [2048], [128, 192]),
    *_in_nvfp4(LayerShape(4096, 21504, linear=True), [], [384]),
]

GROUPS = {"fitted": FITTED, "held out": HELD_OUT, "contested": CONTESTED}
