"""The launches of `kernels/gradients.py`."""

import triton
from triton.language import constexpr

from cudnn_srelu.formats import ceil_div
from cudnn_srelu.jit.compiler import Launch, Pointer, hinted
from cudnn_srelu.jit.launcher import KernelPlan
from cudnn_srelu.kernels import gradients as kernels
from cudnn_srelu.kernels.memory import VectorRef
from cudnn_srelu.kernels.schedule import TABLE_PROGRAMS, Tiling, list_row_tiles
from cudnn_srelu.lowering.arguments import is_in_words, matrix_argument, pointee, scales_argument
from cudnn_srelu.lowering.launches import Workspace, job, run_together
from cudnn_srelu.lowering.routing import named_matrix
from cudnn_srelu.problem import Device, Matrix, Scales
from cudnn_srelu.problem.auxiliary import GroupedDgrad, GroupedWgrad, SreluSlope
from cudnn_srelu.problem.counts import count_over

# Of `input_gradient_gemm`: tile_m, tile_n, tile_k, warps and stages. Two blocks fit an SM, so one decodes while the
# other multiplies.
TACTIC = (128, 128, 64, 4, 3)


def slope_plan(task: SreluSlope, device: Device) -> KernelPlan:
    pointers = (Pointer(name, pointee(task.element)) for name in ("gradient", "activated"))
    programs = count_over(task.row_counts) * ceil_div(task.n, int(kernels.SPAN))
    launch = run_together([job(kernels.multiply_by_slope, programs, *pointers, hinted(task.n))])
    return KernelPlan([launch], 0, device, task.row_counts)


def dgrad_plan(task: GroupedDgrad, device: Device) -> KernelPlan:
    groups, m, n, k, workspace = task.l, count_over(task.row_counts), task.n, task.k, Workspace()
    dy, format, alignment = task.dy, task.format, task.alignment
    tile_m, tile_n, tile_k, warps, stages = TACTIC
    row_tiles = ceil_div(m, tile_m) + (groups - 1)
    table, ends = (
        workspace.reserve((row_tiles + 1) * 16, "i32"),
        VectorRef(Pointer("ends", "i32", 4), None, constexpr(1)),
    )
    bins = constexpr(max(triton.next_power_of_2(groups), 128))
    listing = job(list_row_tiles, int(TABLE_PROGRAMS), ends, m, groups, table, tile_m, True, bins)

    layout = Matrix.compact(format.element, k, n)
    scales = scales_argument(Pointer("sfb", "u8", alignment), Scales.swizzled(format, k, n), groups, is_output=True)
    in_words = alignment >= 4 and is_in_words(layout, n, groups)
    arguments = (
        named_matrix("dy", dy),
        matrix_argument(Pointer("b", "u8", alignment), layout, groups, scales, in_words),
        VectorRef(Pointer("b_scale", "fp32", 4), None, constexpr(int(task.global_scales > 1))),
        named_matrix("dx", Matrix.compact(dy.element, 1, n)),
        Tiling(m, hinted(n, up_to=32), groups, table, True, constexpr(tile_m), constexpr(tile_n)),
        hinted(k),
        constexpr(tile_k),
    )
    options = {"num_warps": warps, "num_stages": stages}
    gemm = Launch(kernels.input_gradient_gemm, row_tiles * ceil_div(n, tile_n), arguments, options)
    return KernelPlan([run_together([listing]), gemm], workspace.size, device, task.row_counts)


def wgrad_plan(task: GroupedWgrad, device: Device) -> KernelPlan:
    groups, n, k, tile, step = task.l, task.n, task.k, 128, 32
    dw = matrix_argument(Pointer("dw", pointee(task.element)), Matrix.compact(task.element, n, k), groups)
    operands = named_matrix("dy", task.dy), named_matrix("x", task.x), Pointer("ends", "i32", 4), dw
    arguments = *operands, hinted(n), hinted(k), constexpr(tile), constexpr(step)
    blocks = groups * ceil_div(n, tile) * ceil_div(k, tile)
    launch = Launch(kernels.weight_gradient_gemm, blocks, arguments, {"num_warps": 8})
    return KernelPlan([launch], 0, device, task.row_counts)
