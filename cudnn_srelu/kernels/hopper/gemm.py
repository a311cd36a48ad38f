"""The persistent kernel: two producer warps, and consumer warpgroups that multiply and finish tiles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue, load_row_factors
from cudnn_srelu.kernels.hopper.finish import finish, prefetch_gradient
from cudnn_srelu.kernels.hopper.fragments import NVFP4_GAIN
from cudnn_srelu.kernels.hopper.multiply import (
    accumulator_layout,
    multiply_decoded,
    multiply_decoded_ahead,
    multiply_fp8,
)
from cudnn_srelu.kernels.hopper.pipeline import (
    Pace,
    Ring,
    Tokens,
    Weights,
    copy_tokens,
    copy_weights,
    make_ring,
    produce,
)
from cudnn_srelu.kernels.hopper.unfold import Folding, load_strays, unfold
from cudnn_srelu.kernels.hopper.work import Split, combine_parts, my_work, segment_of
from cudnn_srelu.kernels.schedule import Tiling, locate
from cudnn_srelu.kernels.tiles import given, let_next_kernel_start, wait_for_previous_kernel


class Team(NamedTuple):
    """The consumers share a tile's tokens and divide its weights. Only the ring keeps them in step."""

    consumers: gl.constexpr
    stages: gl.constexpr
    piece: gl.constexpr
    consumer_registers: gl.constexpr
    producer_registers: gl.constexpr


@gluon.jit
def _consume(
    tokens: Tokens,
    weights: Weights,
    folding: Folding,
    ring: Ring,
    tiling: Tiling,
    split: Split,
    out: Epilogue,
    team: Team,
    GROUP: gl.constexpr,
) -> None:
    TOKENS: gl.constexpr = tiling.tile_m
    ROWS: gl.constexpr = tiling.tile_n // team.consumers
    ROW: gl.constexpr = GROUP * ROWS
    BITS: gl.constexpr = tokens.descriptor.dtype.primitive_bitwidth
    GAIN: gl.constexpr = NVFP4_GAIN if weights.scale_element == "e4m3" else 1.0
    work = my_work(tiling, split)
    position = 0
    for segment in range(work.segments):
        index, first, last = segment_of(work, split, segment)
        tile = locate(tiling, index, work.row_tiles, work.column_tiles)
        first_column = tile.first_column + ROW
        upper_half = first_column % 128 != 0

        # Whatever the epilogue reads is requested now: after the main loop, nothing would hide the wait.
        wait_for_previous_kernel()
        rows = tile.first_row + gl.arange(0, TOKENS, gl.BlockedLayout([1], [32], [4], [0]))
        alpha, prob = load_row_factors(out, tile, rows)
        if given(out.grad):
            prefetch_gradient(out, tile, rows, first_column, ROWS)
        if given(folding):
            strays = load_strays(folding, tiling, tile, first_column, first, last, split.chunks)

        slabs = ()
        for _ in gl.static_range(ROWS // 64):
            slabs += (gl.zeros((64, TOKENS), gl.float32, accumulator_layout(TOKENS, BITS)),)
        if BITS == 8:
            slabs = multiply_fp8(slabs, ring, position, first, last, ROW)
        elif TOKENS * ROWS < 128 * 128 or weights.element != "e2m1":
            slabs = multiply_decoded(slabs, tokens, weights, ring, position, first, last, upper_half, ROW)
        else:
            slabs = multiply_decoded_ahead(slabs, tokens, weights, ring, position, first, last, upper_half, ROW)
        position += last - first
        if given(folding):
            slabs = unfold(slabs, strays, folding, tiling, tile, first_column)

        complete = last - first == split.chunks
        if given(split.parts):
            if not complete:
                complete, slabs = combine_parts(slabs, work, split, index, GROUP, team.consumers)
        if complete:
            finish(slabs, alpha * GAIN, prob, out, tile, first_column, team.piece)


@gluon.jit
def hopper_gemm(
    tokens: Tokens,
    weights: Weights,
    folding: Folding,
    tiling: Tiling,
    split: Split,
    out: Epilogue,
    team: Team,
    pace: Pace,
) -> None:
    let_next_kernel_start()
    ring = make_ring(tokens, weights, team.stages, team.consumers)
    if team.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 0)),
                (produce, (gl.constexpr(copy_weights), weights, ring, tiling, split, pace)),
                (produce, (gl.constexpr(copy_tokens), tokens, ring, tiling, split, pace)),
            ],
            [1, 1],
            [team.producer_registers, team.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 0)),
                (_consume, (tokens, weights, folding, ring, tiling, split, out, team, 1)),
                (produce, (gl.constexpr(copy_weights), weights, ring, tiling, split, pace)),
                (produce, (gl.constexpr(copy_tokens), tokens, ring, tiling, split, pace)),
            ],
            [4, 1, 1],
            [team.consumer_registers, team.producer_registers, team.producer_registers],
        )
