"""The launches that quantize a matrix on a GPU."""

import functools

from triton.language import constexpr

from cudnn_srelu.formats import E4M3, BlockFormat, ceil_div, round_up
from cudnn_srelu.jit.compiler import Pointer, hinted
from cudnn_srelu.jit.launcher import WORKSPACE, KernelPlan
from cudnn_srelu.kernels import quantize as kernels
from cudnn_srelu.kernels.jobs import Extent
from cudnn_srelu.kernels.memory import Vector
from cudnn_srelu.lowering.arguments import matrix_argument, pointee, scales_argument
from cudnn_srelu.lowering.launches import job, run_together
from cudnn_srelu.problem import Device, Matrix, Scales


@functools.lru_cache(maxsize=1024)
def quantize_plan(
    shape: tuple[int, int, int], layout: Matrix, format: BlockFormat, given_scales: int, device: Device
) -> KernelPlan:
    """`shape` is `(L, rows, K)`, not empty. The caller gives 0, 1 or L global scales.

    The plan reads the tensors "values" and "given_scale", and writes "data", "scales" and "global_scale".
    """
    batches, rows, k = shape
    source = matrix_argument(Pointer("values", pointee(layout.element), layout.alignment), layout, batches)
    scales = scales_argument(Pointer("scales", "u8"), Scales.swizzled(format, rows, k), batches)
    target = matrix_argument(Pointer("data", "u8"), Matrix.compact(format.element, rows, k), batches, scales)
    extent, padded = Extent(rows, hinted(k), None), (round_up(rows, 128), round_up(k, 4 * format.block))

    def tiles(rows: int, columns: int) -> int:
        return batches * ceil_div(rows, int(kernels.ROWS)) * ceil_div(columns, int(kernels.WIDTH))

    launches, given, peaks, peak_count = [], None, None, 0
    scale_stride = constexpr(int(given_scales > 1))
    if given_scales:
        given = Vector(Pointer("given_scale", "fp32", 4), None, scale_stride)
    elif format.scale == E4M3:
        peaks, peak_count = Pointer(WORKSPACE, "fp32"), min(tiles(rows, k), int(kernels.PEAKS))
        launches.append(run_together([job(kernels.find_peaks, peak_count, source, extent, tiles(rows, k), peaks)], 8))
    written = Vector(Pointer("global_scale", "fp32", 4), None, scale_stride)
    arguments = source, extent, target, Extent(padded[0], hinted(padded[1]), None), given, peaks, peak_count, written
    launches.append(run_together([job(kernels.quantize, tiles(*padded), *arguments)], 8))
    return KernelPlan(launches, 4 * peak_count, device)
