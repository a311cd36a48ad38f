"""What this machine can do at best, measured, and the least time that leaves for a call."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from cudnn_srelu import compat
from cudnn_srelu.formats import E4M3, BlockScaledTensor
from cudnn_srelu.measure.inputs import Inputs, Outputs
from cudnn_srelu.measure.timing import Recording, time_in_turn


@dataclass(frozen=True)
class Limits:
    copy_tb_per_s: float  # bytes read plus bytes written
    bf16_tflops: float
    fp8_tflops: float | None

    def share(self, microseconds: float, traffic: int, flops: int = 0, fp8: bool = False) -> dict[str, Any]:
        """Says which limit is nearer, and how much of it a call reaches."""
        rate, name = (self.fp8_tflops, "fp8") if fp8 and self.fp8_tflops else (self.bf16_tflops, "bf16")
        copying = traffic / self.copy_tb_per_s / 1e6
        least, bound = max((copying, "copy"), (flops / rate / 1e6, f"{name} matmul"))
        shares = {"share": least / microseconds, "copy_share": copying / microseconds}
        return {"bound": bound, **shares, "bytes": traffic, "flops": flops}

    def share_of_gemm(self, microseconds: float, inputs: Inputs, outputs: Outputs, rounded: bool) -> dict[str, Any]:
        """Does `share` for a GEMM, counting each operand and output once, and neither idle experts nor masked rows."""
        workload, rows = inputs.workload, sum(inputs.counts)
        by_row = [*(outputs.c, inputs.grad), *_parts(outputs.d), *_parts(inputs.a.stored)]
        row_bytes = (
            sum(part.nbytes for part in by_row if part is not None) * rows // (workload.row_batches * workload.m)
        )
        weight_bytes = inputs.b.nbytes * sum(map(bool, inputs.counts)) // workload.l
        fits_fp8 = rounded or (workload.format in ("mxfp4", "fp8") and not workload.a_dtype)
        return self.share(microseconds, row_bytes + weight_bytes, 2 * rows * workload.n * workload.k, fits_fp8)


def _parts(values: torch.Tensor | BlockScaledTensor) -> tuple[torch.Tensor, ...]:
    return (values.data, values.scales) if isinstance(values, BlockScaledTensor) else (values,)


def measure_limits(device: torch.device, seconds: float) -> Limits:
    on_gpu = device.type == "cuda"
    size = 4096 if on_gpu else 128
    source = torch.randint(256, (32 * size * size,), dtype=torch.uint8, device=device)
    # Few distinct values, like quantized data: clocks follow the data.
    a, b = (2 * torch.randn((2, 2 * size, size), device=device)).round().bfloat16()
    calls = {
        # A kernel: in a CUDA graph, `copy_` becomes a memcpy node, which is slower than the memory.
        "copy": functools.partial(torch.neg, source.view(torch.int32), out=torch.empty_like(source).view(torch.int32)),
        "bf16": functools.partial(torch.mm, a, b.T),
    }
    if on_gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        one = torch.ones((), device=device)
        a, b = a.to(E4M3.dtype), b.to(E4M3.dtype)
        calls["fp8"] = functools.partial(compat.scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    times = time_in_turn({name: Recording([call], device) for name, call in calls.items()}, seconds)
    mflop = 8 * size**3 / 1e6
    fp8 = mflop / times["fp8"] if "fp8" in times else None
    return Limits(2 * source.nbytes / 1e6 / times["copy"], mflop / times["bf16"], fp8)
