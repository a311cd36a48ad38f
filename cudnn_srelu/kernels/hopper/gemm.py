"""The persistent kernel: two producer warps, and consumer warpgroups that multiply and finish tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import finish_piece, load_row_factors, record_amax
from cudnn_srelu.kernels.hopper.compat import reinterpret
from cudnn_srelu.kernels.hopper.multiply import (
    NVFP4_GAIN,
    accumulator_layout,
    multiply_decoded,
    multiply_fp8,
    multiply_plain,
)
from cudnn_srelu.kernels.hopper.pipeline import copy_tokens, copy_weights, make_ring, produce, wait_filled
from cudnn_srelu.kernels.hopper.unfold import load_strays, unfold
from cudnn_srelu.kernels.hopper.work import combine_parts, my_work, segment_of
from cudnn_srelu.kernels.memory import element_pointers
from cudnn_srelu.kernels.schedule import locate
from cudnn_srelu.kernels.tiles import given, let_next_kernel_start, split_columns, wait_for_previous_kernel


class Team(NamedTuple):
    """The consumer warpgroups share each tile's slabs."""

    trace: gl.tensor
    rehearsals: gl.tensor
    in_flight: gl.tensor
    piece: gl.constexpr
    loop: gl.constexpr
    step: gl.constexpr
    fence: gl.constexpr
    pending: gl.constexpr
    consumers: gl.constexpr
    stages: gl.constexpr
    consumer_registers: gl.constexpr
    producer_registers: gl.constexpr


@gluon.constexpr_function
def _staging_layout(tokens: int) -> gl.SharedLinearLayout:
    """Row-major, swizzled so that neither wgmma's layout nor eight outputs a thread meets a bank conflict."""
    columns = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 16], [0, 32 + 4]]
    return gl.SharedLinearLayout(
        columns + [[1, 0], [2, 8], [4, 16], [8, 0], [16, 0], [32, 0]][: tokens.bit_length() - 1]
    )


@gluon.jit
def _finish(slabs, alpha, prob, out, tile, first_column, PIECE: gl.constexpr):
    """Transposes through shared memory, `PIECE` tokens by one slab at a time."""
    # Eight consecutive outputs for each thread.
    if out.d.column_major:
        LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [2, 16], [1, 4], [0, 1])
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    ACROSS: gl.constexpr = slabs[0].shape[1] // PIECE
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    factors = gl.allocate_shared_memory(gl.float32, [2, ACROSS * PIECE], PLAIN)
    factors.index(0).store(alpha)
    factors.index(1).store(prob)
    by_piece = reinterpret(factors, gl.float32, [2 * ACROSS, PIECE], PLAIN)
    staging = gl.allocate_shared_memory(gl.float32, [PIECE, 64], _staging_layout(PIECE))
    pieces = ()
    for slab in gl.static_range(len(slabs)):
        pieces += split_columns(slabs[slab], PIECE)
    peaks = gl.zeros((PIECE,), gl.float32, BY_ROW)
    for piece in range(len(pieces)):
        row, column = tile.first_row + piece % ACROSS * PIECE, first_column + piece // ACROSS * 64
        for each in gl.static_range(len(pieces)):
            if piece == each:
                staging.store(gl.permute(pieces[each], (1, 0)))
        product = staging.load(LAYOUT)
        alphas, probs = (
            by_piece.index(piece % ACROSS).load(BY_ROW),
            by_piece.index(ACROSS + piece % ACROSS).load(BY_ROW),
        )
        peaks = gl.maximum(finish_piece(product, alphas, probs, out, tile, row, column), peaks)
    record_amax(out, tile, peaks)


@gluon.jit
def _prefetch_gradient(out, tile, rows, first_column, COLUMNS: gl.constexpr):
    """Into L2, so that no piece of the epilogue waits for memory. A slab's part of a 16-bit row is one line."""
    for column in gl.static_range(0, COLUMNS, 64):
        row, start = gl.minimum(rows, tile.row_end - 1), gl.minimum(first_column + column, out.n - 1)
        pointers = element_pointers(out.grad, tile.row_batch, row, start)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def mark(team, GROUP: gl.constexpr, slot):
    if given(team.trace):
        t = gl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], gl.int64, False, 1)
        gl.store(team.trace + (gl.program_id(0) * 2 + GROUP) * 32 + slot, t, slot < 32)


@gluon.jit
def _consume(tokens, weights, folding, ring, tiling, split, out, team, GROUP: gl.constexpr):
    ROWS: gl.constexpr = tiling.tile_n // team.consumers
    BITS: gl.constexpr = tokens.descriptor.dtype.primitive_bitwidth
    GAIN: gl.constexpr = NVFP4_GAIN if weights.scale_element == "e4m3" else 1.0
    mark(team, GROUP, 0)
    work = my_work(tiling, split)
    position = 0
    for segment in range(work.segments):
        index, first, last = segment_of(work, split, segment)
        tile = locate(tiling, index, work.row_tiles, work.column_tiles)
        first_column = tile.first_column + GROUP * ROWS
        wait_for_previous_kernel()
        rows = tile.first_row + gl.arange(0, tiling.tile_m, gl.BlockedLayout([1], [32], [4], [0]))
        alpha, prob = load_row_factors(out, tile, rows)
        if given(out.grad):
            _prefetch_gradient(out, tile, rows, first_column, ROWS)
        if given(team.trace):
            if segment == 0:
                mark(team, GROUP, 1)
                wait_filled(ring, position)
                mark(team, GROUP, 2)
        slabs = ()
        for _ in gl.static_range(ROWS // 64):
            slabs += (
                gl.zeros((64, tiling.tile_m), gl.float32, accumulator_layout(tiling.tile_m, BITS, team.loop == 2)),
            )
        if given(folding):
            strays = load_strays(folding, tiling, tile, first_column, first, last, split.chunks)
        if BITS == 8:
            slabs = multiply_fp8(slabs, ring, position, first, last, GROUP * ROWS)
        elif team.loop > 0:
            slabs = multiply_plain(
                slabs, tokens, weights, ring, position, first, last, first_column % 128 != 0, team, GROUP * ROWS
            )
        else:
            slabs = multiply_decoded(
                slabs, tokens, weights, ring, position, first, last, first_column % 128 != 0, team, GROUP * ROWS
            )
        position += last - first
        mark(team, GROUP, 3 + 3 * segment)
        if given(folding):
            slabs = unfold(slabs, strays, folding, tiling, tile, first_column)

        complete = last - first == split.chunks
        if given(split.parts):
            if not complete:
                complete, slabs = combine_parts(slabs, work, split, index, GROUP, team.consumers)
        mark(team, GROUP, 4 + 3 * segment)
        if complete:
            _finish(slabs, alpha * GAIN, prob, out, tile, first_column, team.piece)
        mark(team, GROUP, 5 + 3 * segment)


@gluon.jit
def hopper_gemm(tokens, weights, folding, tiling, split, out, team):
    let_next_kernel_start()
    ring = make_ring(tokens, weights, team.stages, team.consumers)
    if team.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 0)),
                (produce, (gl.constexpr(copy_weights), weights, ring, tiling, split, team.rehearsals, team.in_flight)),
                (produce, (gl.constexpr(copy_tokens), tokens, ring, tiling, split, team.rehearsals, team.in_flight)),
            ],
            [1, 1],
            [team.producer_registers, team.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 0)),
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 1)),
                (produce, (gl.constexpr(copy_weights), weights, ring, tiling, split, team.rehearsals, team.in_flight)),
                (produce, (gl.constexpr(copy_tokens), tokens, ring, tiling, split, team.rehearsals, team.in_flight)),
            ],
            [4, 1, 1],
            [team.consumer_registers, team.producer_registers, team.producer_registers],
        )
