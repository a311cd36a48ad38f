"""Jobs that quantize a matrix, and one that dequantizes."""

import triton
import triton.language as tl

from cudnn_srelu.kernels.decode import decode_byte, decode_words
from cudnn_srelu.kernels.encode import quantize_blocks, store_scale_codes, store_values, with_least_error
from cudnn_srelu.kernels.jobs import Extent, corner, place
from cudnn_srelu.kernels.memory import MatrixRef, VectorRef, element_pointers, load_scale_codes, load_words, wide
from cudnn_srelu.kernels.tiles import given

ROWS = tl.constexpr(32)
WIDTH = tl.constexpr(256)
COLUMNS = tl.constexpr(256)  # for each program of `quantize_columns`: two for each thread of four warps
PEAKS = tl.constexpr(1024)  # the most programs that look for the largest magnitude
NVFP4_RANGE = tl.constexpr(6.0 * 448.0)
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _load_tile(
    source: MatrixRef, extent: Extent, batch: tl.tensor, first_row: tl.tensor, first_k: tl.tensor
) -> tl.tensor:
    rows, columns = first_row + tl.arange(0, ROWS)[:, None], first_k + tl.arange(0, WIDTH)[None, :]
    inside = (rows < extent.rows) & (columns < extent.k)
    return tl.load(element_pointers(source, batch, rows, columns), inside, other=0.0).to(tl.float32)


@triton.jit
def find_peaks(program: tl.tensor, source: MatrixRef, extent: Extent, tiles: tl.tensor, peaks: tl.tensor) -> None:
    """This job stores each program's largest finite magnitude. Going backwards leaves in L2 what is quantized first."""
    peak = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(program, tiles, PEAKS):
        batch, first_row, _, first_k = place(tiles - 1 - tile, extent, extent.k, ROWS, WIDTH)
        sizes = tl.abs(_load_tile(source, extent, batch, first_row, first_k))
        peak = tl.maximum(peak, tl.where(sizes < float("inf"), sizes, 0.0))
    tl.store(peaks + program, tl.max(peak))


@triton.jit
def quantize(
    program: tl.tensor,
    source: MatrixRef,
    extent: Extent,
    target: MatrixRef,
    padded: Extent,
    given_scale: VectorRef,
    peaks: tl.tensor,
    peak_count: tl.tensor,
    global_scale: VectorRef,
    FIRST_STEP: tl.constexpr,
    STEP_END: tl.constexpr,
) -> None:
    """Writes data, scales with zero padding, and the global scale: as given, from `peaks`, or else 1.

    The steps are those from a block's scale code to the others that are tried for less error, if any.
    """
    batch, first_row, _, first_k = place(program, padded, padded.k, ROWS, WIDTH)
    values = _load_tile(source, extent, batch, first_row, first_k)
    scale = 1.0
    if given(given_scale):
        scale = tl.load(given_scale.pointer + batch * given_scale.batch_stride)
    elif given(peaks):
        peak = tl.max(tl.load(peaks + tl.arange(0, PEAKS), tl.arange(0, PEAKS) < peak_count, other=0.0))
        scale = tl.where(peak > 0, tl.maximum(tl.div_rn(peak, NVFP4_RANGE), SMALLEST_NORMAL), 1.0)
    tl.store(global_scale.pointer + batch * global_scale.batch_stride, scale, (first_row == 0) & (first_k == 0))
    if given(given_scale) or given(peaks):
        values *= tl.div_rn(1.0, scale)
    scaled, codes = quantize_blocks(values, target.element, target.scales.element, target.scales.block)
    if FIRST_STEP < STEP_END:
        scaled, codes = with_least_error(values, codes, target.scales.element, FIRST_STEP, STEP_END)
    store_values(target, scaled, batch, first_row, extent.rows, first_k, extent.k)
    store_scale_codes(target.scales, codes, batch, first_row, padded.rows, first_k, padded.k)


@triton.jit
def quantize_columns(
    program: tl.tensor, source: MatrixRef, m: tl.tensor, n: tl.tensor, target: MatrixRef, global_scale: VectorRef
) -> None:
    """A job that quantizes the transpose of `(m, n)` values, and clears the padding of its scales.

    Read two columns at a time, a block lies within one thread, and only its codes have to be transposed.
    """
    BLOCK: tl.constexpr = target.scales.block
    padded_m, padded_n = tl.cdiv(m, 4 * BLOCK) * 4 * BLOCK, tl.cdiv(n, 128) * 128
    _, first_column, first_row = corner(program, n, padded_m, COLUMNS, BLOCK)
    rows, columns = (first_row + tl.arange(0, BLOCK))[:, None], (first_column + tl.arange(0, COLUMNS))[None, :]
    values = tl.load(element_pointers(source, 0, rows, columns), (rows < m) & (columns < n), other=0.0)
    scaled, codes = quantize_blocks(values.to(tl.float32).T, target.element, target.scales.element, BLOCK)
    store_values(target, scaled, 0, first_column, n, first_row, m)
    store_scale_codes(target.scales, codes, 0, first_column, padded_n, first_row, padded_m)
    tl.store(global_scale.pointer, 1.0, program == 0)


@triton.jit
def dequantize(
    program: tl.tensor, source: MatrixRef, extent: Extent, global_scale: VectorRef, target: MatrixRef
) -> None:
    """This job dequantizes a matrix. Block scales apply in fp32, since bf16 would round an MXFP8 value below 2^-126."""
    batch, first_row, _, first_k = place(program, extent, extent.k, ROWS, WIDTH)
    rows = first_row + tl.arange(0, ROWS)
    words = load_words(source, batch, rows, extent.rows, first_k, extent.k, WIDTH)
    scales = load_scale_codes(source.scales, batch, rows, extent.rows, first_k, extent.k, WIDTH)
    codes = decode_words(words, tl.full((ROWS, 1), 1.0, tl.float32), source.element).to(tl.float32)
    blocks = tl.reshape(codes, (ROWS, scales.shape[1], source.scales.block))
    values = tl.reshape(blocks * decode_byte(scales, source.scales.element)[:, :, None], codes.shape)
    if target.pointer.dtype.element_ty == tl.float64:
        values = values.to(tl.float64)
    values *= tl.load(global_scale.pointer + wide(batch) * global_scale.batch_stride)
    store_values(target, values, batch, first_row, extent.rows, first_k, extent.k)
