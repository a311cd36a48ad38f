"""The launches that quantize a matrix on a GPU."""

import functools

from triton.language import constexpr

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import matrix_argument, pointee, scales_argument
from cudnn_srelu.engines.compiler import Pointer, hinted
from cudnn_srelu.engines.launcher import KernelPlan
from cudnn_srelu.engines.stages import job, run_together
from cudnn_srelu.formats import E4M3, BlockFormat, ceil_div, round_up
from cudnn_srelu.kernels import quantize as kernels
from cudnn_srelu.kernels.jobs import Extent
from cudnn_srelu.kernels.memory import Vector
from cudnn_srelu.problem import Matrix, Scales

# The tensors that the plan is launched with.
_VALUES, _GIVEN_SCALE, _DATA, _SCALES, _GLOBAL_SCALE, _WORKSPACE = range(6)


@functools.lru_cache(maxsize=1024)
def quantize_plan(
    shape: tuple[int, int, int], layout: Matrix, format: BlockFormat, given_scales: int, device: Device
) -> KernelPlan:
    """`shape` is `(L, rows, K)`, not empty. The caller gives 0, 1 or L global scales."""
    batches, rows, k = shape
    source = matrix_argument(Pointer(_VALUES, pointee(layout.element), layout.alignment), layout, batches)
    scales = scales_argument(Pointer(_SCALES, "u8"), Scales.swizzled(format, rows, k), batches)
    target = matrix_argument(Pointer(_DATA, "u8"), Matrix.compact(format.element, rows, k), batches, scales)
    extent, padded = Extent(rows, hinted(k), None), (round_up(rows, 128), round_up(k, 4 * format.block))

    def tiles(rows: int, columns: int) -> int:
        return batches * ceil_div(rows, int(kernels.ROWS)) * ceil_div(columns, int(kernels.WIDTH))

    calls, given, peaks, peak_count = [], None, None, 0
    scale_stride = constexpr(int(given_scales > 1))
    if given_scales:
        given = Vector(Pointer(_GIVEN_SCALE, "fp32", 4), None, scale_stride)
    elif format.scale == E4M3:
        peaks, peak_count = Pointer(_WORKSPACE, "fp32"), min(tiles(rows, k), int(kernels.PEAKS))
        calls.append(run_together([job(kernels.find_peaks, peak_count, source, extent, tiles(rows, k), peaks)], 8))
    written = Vector(Pointer(_GLOBAL_SCALE, "fp32", 4), None, scale_stride)
    arguments = source, extent, target, Extent(padded[0], hinted(padded[1]), None), given, peaks, peak_count, written
    calls.append(run_together([job(kernels.quantize, tiles(*padded), *arguments)], 8))
    return KernelPlan(calls, 4 * peak_count, device)
