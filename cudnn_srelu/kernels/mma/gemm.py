"""The tile kernel. Its four warps hold a tile as a Hopper warpgroup does, so it can end as that does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue, prefetch_column_factors
from cudnn_srelu.kernels.gemm.finish import as_pieces, finish_in_registers, finish_in_shared_memory, load_tile_factors
from cudnn_srelu.kernels.gemm.parts import close_counter, open_counter, reduce_parts
from cudnn_srelu.kernels.gemm.stream_k import (
    SplitTile,
    StreamK,
    assign_one_tile,
    assign_work,
    segment_of,
    split_tile_of,
)
from cudnn_srelu.kernels.mma.main_loop import fill_ring, missing_gain, multiply
from cudnn_srelu.kernels.mma.ring import Operands, find_sources, make_ring, own_rows
from cudnn_srelu.kernels.schedule import Tiling, count_tiles, locate
from cudnn_srelu.kernels.tiles import given, let_next_kernel_start, split_columns, wait_for_previous_kernel


@gluon.jit
def _as_slabs(acc: gl.tuple) -> gl.tuple:
    """Cuts the strips into slabs of 64 weight rows, and lists them slab by slab."""
    strips, slabs = [split_columns(gl.permute(gl.reshape(each, each.shape[1:]), (1, 0)), 64) for each in acc], ()
    for slab in gl.static_range(len(strips[0])):
        slabs += [gl.permute(strip[slab], (1, 0)) for strip in strips]
    return slabs


@gluon.jit
def mma_gemm(
    operands: Operands,
    tiling: Tiling,
    stream_k: StreamK,
    out: Epilogue,
    PIECE: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
    LOOP: gl.constexpr,
) -> None:
    GAIN: gl.constexpr = missing_gain(LOOP)
    if given(tiling.table):
        wait_for_previous_kernel()
    row_tiles, column_tiles = count_tiles(tiling)
    tiles = row_tiles * column_tiles
    work = assign_work(tiles, stream_k) if given(stream_k.parts) else assign_one_tile(tiles)
    for segment in range(work.segments):
        index, first, last = segment_of(work, stream_k, segment)
        tile = own_rows(locate(tiling, index, row_tiles, column_tiles), LOOP)
        ring = make_ring(operands, LOOP)  # The epilogue takes its memory over.
        sources = find_sources(ring, operands, tile, tile, LOOP)
        wait_for_previous_kernel()  # Until here, a dense GEMM has touched no memory.
        let_next_kernel_start()
        fill_ring(ring, operands, sources, first, last, LOOP)
        factors = load_tile_factors(out, tile, LOOP.tokens, IN_REGISTERS)
        columns = gl.arange(0, LOOP.rows, gl.BlockedLayout([1], [32], [LOOP.warps], [0]))
        prefetch_column_factors(out, tile.batch, tile.first_column + columns)
        complete = last - first == stream_k.chunks
        if given(stream_k.parts):
            split_tile = SplitTile(*split_tile_of(work, stream_k, index))
            if not complete:
                open_counter(stream_k.arrivals + split_tile.name)
        acc = _as_slabs(multiply(ring, operands, sources, first, last, LOOP))

        if given(stream_k.parts):
            if not complete:
                left, acc = reduce_parts(acc, stream_k, split_tile, LOOP.rows * LOOP.tokens)
                complete = left != 0
                if complete:
                    close_counter(stream_k.arrivals + split_tile.name)
        if complete:
            if IN_REGISTERS:
                finish_in_registers(as_pieces(acc, PIECE), factors, out, tile, tile.first_column, GAIN, LOOP.rows // 64)
            else:
                finish_in_shared_memory(acc, factors, out, tile, tile.first_column, GAIN, LOOP.tokens, PIECE)
