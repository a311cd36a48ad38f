"""The persistent kernel: one warp schedules, two produce, and consumer warpgroups multiply and finish tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue
from cudnn_srelu.kernels.hopper.board import Board, has_segment, make_board, post_segments, take_segment
from cudnn_srelu.kernels.hopper.finish import finish_in_registers, finish_through_staging, load_tile_factors
from cudnn_srelu.kernels.hopper.fragments import load_largest_scales, missing_gain
from cudnn_srelu.kernels.hopper.multiply import multiply_from_registers, multiply_with_promotion
from cudnn_srelu.kernels.hopper.pipeline import (
    PRODUCERS,
    Pace,
    Ring,
    Tokens,
    Weights,
    copy_tokens,
    copy_weights,
    make_ring,
    produce,
)
from cudnn_srelu.kernels.hopper.team import Team, await_turn, pass_turn
from cudnn_srelu.kernels.hopper.unfold import Folding, load_strays, unfold
from cudnn_srelu.kernels.hopper.wgmma import declare_sums
from cudnn_srelu.kernels.hopper.work import Split, combine_parts
from cudnn_srelu.kernels.schedule import Tiling
from cudnn_srelu.kernels.tiles import given, let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _consume(
    tokens: Tokens,
    weights: Weights,
    folding: Folding,
    ring: Ring,
    board: Board,
    tiling: Tiling,
    split: Split,
    out: Epilogue,
    team: Team,
    GROUP: gl.constexpr,
) -> None:
    SLABS: gl.constexpr = weights.slabs // team.consumers
    BITS: gl.constexpr = tokens.descriptor.dtype.primitive_bitwidth
    GAIN: gl.constexpr = missing_gain(weights.element, weights.scales.element if given(weights.scales) else None, BITS)
    segment, position = 0, 0
    if team.consumers == GROUP + 1:
        pass_turn(team, GROUP)
    while has_segment(board, segment):
        tile, first, last, cut = take_segment(board, tiling, segment)
        first_column = tile.first_column + 64 * SLABS * GROUP

        # Whatever the epilogue reads is requested now: after the main loop, nothing would hide the wait.
        wait_for_previous_kernel()
        if tiling.leads:
            let_next_kernel_start()
        factors = load_tile_factors(out, tile, tiling.tile_m, team.finishes_in_registers)
        largest = load_largest_scales(weights, tiling, tile, first_column, SLABS)
        if given(folding):
            strays = load_strays(folding, tiling, tile, first_column, first, last, split.chunks)

        if team.promotes:
            sums = multiply_with_promotion(weights, ring, position, tile, first, last, SLABS, GROUP)
        else:
            sums = multiply_from_registers(tokens, weights, largest, ring, position, tile, first, last, team, GROUP)
        position += last - first
        if given(folding):
            sums = unfold(sums, strays, folding, tiling, tile, first_column)

        complete = last - first == split.chunks
        if given(split.parts):
            if not complete:
                complete, sums = combine_parts(sums, split, cut, 64 * SLABS * tiling.tile_m, GROUP, team.consumers)
        if complete:
            if team.finishes_in_registers:
                finish_in_registers(sums, factors, out, tile, first_column, GAIN, SLABS, team.piece)
            else:
                finish_through_staging(sums, factors, out, tile, first_column, GAIN, tiling.tile_m, team.piece)
        segment += 1
    if GROUP == 0:
        await_turn(team, GROUP)  # leaves no barrier half reached


@gl._core.builtin
def _specialize(team: Team, consumer_arguments: gl.tuple, helpers: gl.tuple, _semantic=None, _generator=None) -> None:
    """In Python, since a kernel cannot build a list of partitions whose length varies."""
    consumers = [(_consume, (*consumer_arguments, gl.constexpr(group))) for group in range(team.consumers)]
    warps = [4] * len(consumers[1:]) + [1] * len(helpers)
    registers = [team.consumer_registers] * len(consumers[1:]) + [team.producer_registers] * len(helpers)
    partitions = consumers + list(zip((produce, produce, post_segments), helpers, strict=True))
    gl.warp_specialize(partitions, warps, registers, _semantic=_semantic, _generator=_generator)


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
    if not tiling.leads:
        let_next_kernel_start()
    declare_sums()
    ring = make_ring(tokens, weights, team)
    board = make_board(team.lookahead, team.consumers + PRODUCERS)
    _specialize(
        team,
        (tokens, weights, folding, ring, board, tiling, split, out, team),
        (
            (gl.constexpr(copy_weights), weights, ring, board, tiling, split.chunks, pace, tiling.follows),
            (gl.constexpr(copy_tokens), tokens, ring, board, tiling, split.chunks, pace, gl.constexpr(False)),
            (board, tiling, split),
        ),
    )
