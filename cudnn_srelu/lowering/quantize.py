"""The launches that quantize a matrix on a GPU, and that dequantize one."""

import functools

import torch
from triton.language import constexpr

from cudnn_srelu.formats import E4M3, ELEMENTS, FP32, BlockFormat, ceil_div, round_up
from cudnn_srelu.jit.compiler import Pointer, hinted
from cudnn_srelu.jit.launcher import WORKSPACE, KernelPlan
from cudnn_srelu.kernels import quantize as kernels
from cudnn_srelu.kernels.jobs import Extent
from cudnn_srelu.kernels.memory import VectorRef
from cudnn_srelu.lowering.arguments import is_in_words, matrix_argument, pointee, scales_argument
from cudnn_srelu.lowering.launches import job, run_together
from cudnn_srelu.problem import Device, Matrix, Scales
from cudnn_srelu.problem.counts import count_over, most


@functools.lru_cache(maxsize=1024)
def quantize_plan(
    shape: tuple[int, range, int],
    layout: Matrix,
    format: BlockFormat,
    given_scales: int,
    device: Device,
    best: bool = False,
) -> KernelPlan:
    """`shape` is `(L, rows, K)`, not empty; one batch may have a range of rows.

    The caller gives 0, 1 or L global scales. The plan reads the tensors "values" and "given_scale", and writes "data",
    "scales" and "global_scale".
    """
    batches, counts, k = shape
    rows = count_over(counts)
    source = matrix_argument(Pointer("values", pointee(layout.element), layout.alignment), layout, batches)
    scales = scales_argument(Pointer("scales", "u8"), Scales.swizzled(format, most(rows), k), batches)
    target = matrix_argument(Pointer("data", "u8"), Matrix.compact(format.element, most(rows), k), batches, scales)
    extent, padded = Extent(rows, hinted(k), None), (round_up(rows, 128), round_up(k, 4 * format.block))

    tiles = functools.partial(_tiles, batches)
    launches, given, peaks, peak_count = [], None, None, 0
    scale_stride = constexpr(int(given_scales > 1))
    if given_scales:
        given = VectorRef(Pointer("given_scale", "fp32", 4), None, scale_stride)
    elif format.scale == E4M3:
        peaks, peak_count = Pointer(WORKSPACE, "fp32"), min(most(tiles(rows, k)), int(kernels.PEAKS))
        launches.append(run_together([job(kernels.find_peaks, peak_count, source, extent, tiles(rows, k), peaks)], 8))
    written = VectorRef(Pointer("global_scale", "fp32", 4), None, scale_stride)
    arguments = source, extent, target, Extent(padded[0], hinted(padded[1]), None), given, peaks, peak_count, written
    steps = format.searched_steps if best else range(0)
    searched = constexpr(steps.start), constexpr(steps.stop)
    launches.append(run_together([job(kernels.quantize, tiles(*padded), *arguments, *searched)], 8))
    return KernelPlan(launches, 4 * peak_count, device, counts)


@functools.lru_cache(maxsize=1024)
def dequantize_plan(
    shape: tuple[int, int, int], layout: Matrix, scales: Scales, scale_stride: int, dtype: torch.dtype, device: Device
) -> KernelPlan:
    """Reads the tensors "data", "scales" and "global_scale", and writes "values": `(L, rows, K)`, not empty."""
    batches, rows, k = shape
    source_scales = scales_argument(Pointer("scales", "u8", scales.alignment), scales, batches)
    data = Pointer("data", "u8", layout.alignment)
    source = matrix_argument(data, layout, batches, source_scales, is_in_words(layout, k, batches))
    values = Pointer("values", "fp64" if dtype == torch.float64 else pointee(ELEMENTS[dtype]))
    target = matrix_argument(values, Matrix.compact(FP32, rows, k), batches)
    global_scale = VectorRef(Pointer("global_scale", "fp32", 4), None, scale_stride)
    arguments = source, Extent(rows, hinted(k, 32), None), global_scale, target
    return KernelPlan([run_together([job(kernels.dequantize, _tiles(*shape), *arguments)], 8)], 0, device)


def _tiles(batches: int, rows: int, columns: int) -> int:
    return batches * ceil_div(rows, int(kernels.ROWS)) * ceil_div(columns, int(kernels.WIDTH))
