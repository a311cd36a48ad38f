"""What a user would run instead: a library's GEMM that yields C, then the epilogue under `torch.compile`."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.formats import FORMATS, unswizzle
from cudnn_srelu.measure.inputs import Inputs, Outputs
from cudnn_srelu.measure.machine import local_device
from cudnn_srelu.measure.timing import cold_copies
from cudnn_srelu.measure.workload import Workload

Gemm = Callable[[], torch.Tensor]

_HUMMING_SCHEMES = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "mxfp8": {"quant_method": "modelopt", "quant_algo": "mxfp8"},
    "mxfp4": {"quant_method": "mxfp4"},
}
_HUMMING_TILE = 128


class Skipped(Exception):
    """A peer does not apply here. The message says why."""


def peers_of(workload: Workload) -> dict[str, Callable[[Inputs], list[Gemm]]]:
    """For each peer, what makes its GEMM on each copy of the weights. The first is also timed with no epilogue."""
    if workload.grouping != "dense":
        return {"grouped_mm": _grouped_mm}
    if workload.format == "fp8":
        return {"scaled_mm": _scaled_mm}
    return {"cublas": _cublas, "humming": _humming}


def with_epilogue(gemms: list[Gemm], inputs: Inputs) -> list[Callable[[], Outputs]]:
    prob = inputs.valid_rows(inputs.prob)[:, None].contiguous()
    epilogue = _compiled_epilogue() if prob.is_cuda else _epilogue

    def call(gemm: Gemm) -> Outputs:
        c = gemm()
        return Outputs(epilogue(c, prob)[None], c[None])

    return [functools.partial(call, gemm) for gemm in gemms]


def compile_epilogue(rows: int, columns: int) -> None:
    if (device := local_device()).type == "cuda":
        c = torch.zeros((rows, columns), dtype=torch.bfloat16, device=device)
        _compiled_epilogue()(c, torch.ones((rows, 1), device=device))


def _epilogue(c: torch.Tensor, prob: torch.Tensor) -> torch.Tensor:
    return (prob * c.float().relu().square()).to(c.dtype)


@functools.cache
def _compiled_epilogue() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    # Each shape compiles anew, and past the limit torch would quietly run the slow eager version.
    compat.allow_recompilations(1 << 16)
    return torch.compile(_epilogue, dynamic=False, fullgraph=True)


def _bf16_a(inputs: Inputs) -> torch.Tensor:
    """The valid rows, with alpha folded in."""
    batches = [inputs.a.values(batch, torch.bfloat16) for batch in range(inputs.workload.row_batches)]
    return inputs.alpha * inputs.valid_rows(torch.stack(batches))


def _bf16_copies_of_b(inputs: Inputs) -> list[torch.Tensor]:
    b = torch.stack([inputs.b.values(batch, torch.bfloat16) for batch in range(inputs.workload.l)])
    return inputs.copies_of(b, b.nbytes)


def _cublas(inputs: Inputs) -> list[Gemm]:
    a, batches = _bf16_a(inputs), inputs.workload.l

    def gemm(b: torch.Tensor) -> torch.Tensor:
        return torch.mm(a, b[0].T) if batches == 1 else torch.bmm(a.unflatten(0, (batches, -1)), b.mT).flatten(0, 1)

    return [functools.partial(gemm, b) for b in _bf16_copies_of_b(inputs)]


def _grouped_mm(inputs: Inputs) -> list[Gemm]:
    if inputs.workload.k % 8 or inputs.workload.n % 8:
        raise Skipped("torch's grouped_mm needs N and K to be multiples of 8")
    if inputs.workload.format == "fp8":
        raise Skipped("bf16 cannot hold FP8 values times fp32 scales")
    a = _bf16_a(inputs)
    ends = torch.tensor(list(itertools.accumulate(inputs.counts)), dtype=torch.int32, device=a.device)
    return [functools.partial(compat.grouped_mm, a, b.mT, offs=ends) for b in _bf16_copies_of_b(inputs)]


def _scaled_mm(inputs: Inputs) -> list[Gemm]:
    workload, a, b = inputs.workload, inputs.a, inputs.b
    if workload.k % 16 or workload.n % 16 or workload.l > 1:
        raise Skipped("torch's scaled_mm needs one batch, and N and K to be multiples of 16")
    if a.stored.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        raise Skipped("this GPU has no FP8 tensor cores")
    assert a.scale is not None and b.scale is not None
    a_scale = inputs.alpha * (a.scale.view(-1, 1) if workload.per_channel else a.scale)
    return [
        functools.partial(compat.scaled_mm, a.stored[0], each.stored[0].T, a_scale, b.scale, out_dtype=torch.bfloat16)
        for each in inputs.copies_of(b, b.nbytes)
    ]


def _humming(inputs: Inputs) -> list[Gemm]:
    workload = inputs.workload
    if importlib.util.find_spec("humming") is None:
        raise Skipped("it is not installed; `pip install humming-kernels` adds it")
    if inputs.device.type != "cuda":
        raise Skipped("it needs a GPU")
    if workload.format not in _HUMMING_SCHEMES or workload.k % FORMATS[workload.format].block or workload.l > 1:
        raise Skipped(f"it takes one batch of whole {', '.join(_HUMMING_SCHEMES)} blocks")
    from humming.tune import get_heuristics_config

    layers = [_humming_layer(inputs) for _ in range(cold_copies(inputs.b.nbytes, inputs.device))]
    # The kernel that it would choose itself. Left alone, it compiles those for every other M too.
    by_rows = get_heuristics_config(layers[0].humming_config)
    tuning = next(config for above, up_to, config in by_rows if above < workload.m <= up_to)
    a = _bf16_a(inputs)
    return [functools.partial(layer, a, tuning_config=tuning) for layer in layers]


def _humming_layer(inputs: Inputs) -> Any:
    from humming.layer import HummingLayer

    workload, b = inputs.workload, inputs.b.stored
    layer = HummingLayer(
        shape_n=workload.n,
        shape_k=workload.k,
        weight_config=dict(_HUMMING_SCHEMES[workload.format]),
        pad_n_to_multiple=_HUMMING_TILE,
        pad_k_to_multiple=_HUMMING_TILE,
        torch_dtype=torch.bfloat16,
    ).to(inputs.device)
    scales = unswizzle(b.scales, workload.n, workload.k // FORMATS[workload.format].block)
    # Loading converts values, so each tensor must already have its parameter's dtype.
    layer.load_from_tensors(
        {
            "weight": b.data.view(torch.uint8)[..., 0].view(layer.weight.dtype),
            "weight_scale": scales.view(torch.uint8)[0].contiguous().view(layer.weight_scale.dtype),
            "weight_scale_2": b.global_scale.reshape(1),
        }
    )
    layer.transform()
    return layer
