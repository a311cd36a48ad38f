"""The launches of `kernels/gradients.py`."""

import functools

import triton
from triton.language import constexpr

from cudnn_srelu.formats import BlockFormat, Element, ceil_div, round_up
from cudnn_srelu.jit.compiler import Launch, Pointer, hinted
from cudnn_srelu.jit.launcher import KernelPlan
from cudnn_srelu.kernels import gradients as kernels
from cudnn_srelu.kernels.memory import VectorRef
from cudnn_srelu.kernels.schedule import TABLE_PROGRAMS, Tiling, list_row_tiles
from cudnn_srelu.lowering.arguments import is_in_words, matrix_argument, pointee, scales_argument
from cudnn_srelu.lowering.launches import Workspace, job, run_together
from cudnn_srelu.lowering.routing import named_matrix
from cudnn_srelu.problem import Device, Matrix, Scales
from cudnn_srelu.problem.counts import count_over

# Of `input_gradient_gemm`: tile_m, tile_n, tile_k, warps and stages. Two blocks fit an SM, so one decodes while the
# other multiplies.
TACTIC = (128, 128, 64, 4, 3)


@functools.lru_cache(maxsize=1024)
def slope_plan(row_counts: range, n: int, element: Element, device: Device) -> KernelPlan:
    """On the tensors "gradient" and "activated", which are compact and aligned."""
    pointers = (Pointer(name, pointee(element)) for name in ("gradient", "activated"))
    programs = count_over(row_counts) * ceil_div(n, int(kernels.SPAN))
    launch = run_together([job(kernels.multiply_by_slope, programs, *pointers, hinted(n))])
    return KernelPlan([launch], 0, device, row_counts)


@functools.lru_cache(maxsize=1024)
def quantize_columns_plan(m: int, n: int, values: Matrix, format: BlockFormat, device: Device) -> KernelPlan:
    """Reads `(m, n)` "values", and writes the "data" and "scales" of their transpose."""
    scales = scales_argument(Pointer("scales", "u8"), Scales.swizzled(format, n, m), 1, is_output=True)
    target = matrix_argument(Pointer("data", "u8"), Matrix.compact(format.element, n, m), 1, scales)
    programs = ceil_div(n, int(kernels.COLUMNS)) * round_up(ceil_div(m, format.block), 4)
    arguments = named_matrix("values", values), hinted(m), hinted(n, up_to=2), target
    return KernelPlan([run_together([job(kernels.quantize_columns, programs, *arguments)])], 0, device)


@functools.lru_cache(maxsize=1024)
def input_gradient_plan(
    row_counts: range,
    dy: Matrix,
    shape: tuple[int, int, int],
    format: BlockFormat,
    alignment: int,
    scale_count: int,
    device: Device,
) -> KernelPlan:
    """Reads "dy", "ends" and the weights' "data", "scales" and "global_scale", and writes a compact "dx".

    The weights have this `(groups, rows, columns)` shape, are stored as a module stores them, and have 1 or `groups`
    global scales. `alignment` is that of their data and their scales.
    """
    (groups, k, n), m, workspace = shape, count_over(row_counts), Workspace()
    tile_m, tile_n, tile_k, warps, stages = TACTIC
    row_tiles = ceil_div(m, tile_m) + (groups - 1)
    table, ends = (
        workspace.reserve((row_tiles + 1) * 16, "i32"),
        VectorRef(Pointer("ends", "i32", 4), None, constexpr(1)),
    )
    bins = constexpr(max(triton.next_power_of_2(groups), 128))
    listing = job(list_row_tiles, int(TABLE_PROGRAMS), ends, m, groups, table, tile_m, True, bins)

    layout = Matrix.compact(format.element, k, n)
    scales = scales_argument(Pointer("scales", "u8", alignment), Scales.swizzled(format, k, n), groups, is_output=True)
    in_words = alignment >= 4 and is_in_words(layout, n, groups)
    arguments = (
        named_matrix("dy", dy),
        matrix_argument(Pointer("data", "u8", alignment), layout, groups, scales, in_words),
        VectorRef(Pointer("global_scale", "fp32", 4), None, constexpr(int(scale_count > 1))),
        named_matrix("dx", Matrix.compact(dy.element, 1, n)),
        Tiling(m, hinted(n, up_to=32), groups, table, True, constexpr(tile_m), constexpr(tile_n)),
        hinted(k),
        constexpr(tile_k),
    )
    options = {"num_warps": warps, "num_stages": stages}
    gemm = Launch(kernels.input_gradient_gemm, row_tiles * ceil_div(n, tile_n), arguments, options)
    return KernelPlan([run_together([listing]), gemm], workspace.size, device, row_counts)


@functools.lru_cache(maxsize=1024)
def weight_gradient_plan(
    dy: Matrix, x: Matrix, shape: tuple[int, int, int], element: Element, device: Device
) -> KernelPlan:
    """Reads "dy", "x" and "ends", for any number of rows, and writes a compact "dw" of this shape."""
    (groups, n, k), tile, step = shape, 128, 32
    dw = matrix_argument(Pointer("dw", pointee(element)), Matrix.compact(element, n, k), groups)
    operands = named_matrix("dy", dy), named_matrix("x", x), Pointer("ends", "i32", 4), dw
    arguments = *operands, hinted(n), hinted(k), constexpr(tile), constexpr(step)
    blocks = groups * ceil_div(n, tile) * ceil_div(k, tile)
    return KernelPlan([Launch(kernels.weight_gradient_gemm, blocks, arguments, {"num_warps": 8})], 0, device)
