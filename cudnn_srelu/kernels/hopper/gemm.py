"""The persistent kernel: one warp schedules, two produce, and consumer warpgroups multiply and finish tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue, prefetch_column_factors
from cudnn_srelu.kernels.gemm.finish import as_pieces, finish_in_registers, finish_in_shared_memory, load_tile_factors
from cudnn_srelu.kernels.gemm.parts import announce, reduce_parts
from cudnn_srelu.kernels.gemm.stream_k import StreamK
from cudnn_srelu.kernels.hopper.consumers import ConsumerConfig, await_turn, pass_turn
from cudnn_srelu.kernels.hopper.fragments import load_largest_scales, missing_gain
from cudnn_srelu.kernels.hopper.main_loops import multiply_from_registers, multiply_with_promotion
from cudnn_srelu.kernels.hopper.pairs import join_pair
from cudnn_srelu.kernels.hopper.pipeline import PRODUCERS, Ring, TokenTiles, WeightTiles, make_ring
from cudnn_srelu.kernels.hopper.producers import Pace, produce_tokens, produce_weights, relay_tokens
from cudnn_srelu.kernels.hopper.tile_queue import TileQueue, has_segment, make_queue, post_segments, take_segment
from cudnn_srelu.kernels.hopper.unfold import Folding, load_outliers, unfold
from cudnn_srelu.kernels.hopper.wgmma import declare_accumulators
from cudnn_srelu.kernels.schedule import Tiling
from cudnn_srelu.kernels.tiles import given, let_next_kernel_start, wait_for_previous_kernel


@gluon.jit
def _consume(
    tokens: TokenTiles,
    weights: WeightTiles,
    folding: Folding,
    ring: Ring,
    queue: TileQueue,
    tiling: Tiling,
    stream_k: StreamK,
    out: Epilogue,
    config: ConsumerConfig,
    GROUP: gl.constexpr,
) -> None:
    SLABS: gl.constexpr = weights.slabs // config.consumers
    BITS: gl.constexpr = tokens.descriptor.dtype.primitive_bitwidth
    GAIN: gl.constexpr = missing_gain(weights.element, weights.scales.element if given(weights.scales) else None, BITS)
    join_pair(stream_k)
    segment, position = 0, 0
    if config.consumers == GROUP + 1:
        pass_turn(config, GROUP)
    while has_segment(queue, segment):
        tile, first, last, split_tile = take_segment(queue, tiling, segment)
        first_column = tile.first_column + 64 * SLABS * GROUP

        # Whatever the epilogue reads is requested now: after the main loop, nothing would hide the wait.
        wait_for_previous_kernel()
        if tiling.leads:
            let_next_kernel_start()
        is_whole = last - first == stream_k.chunks
        if given(stream_k.parts):
            if not is_whole:
                announce(stream_k, split_tile, GROUP, config.consumers)
        factors = load_tile_factors(out, tile, tiling.tile_m, config.finishes_in_registers)
        columns = gl.arange(0, 64 * SLABS, gl.BlockedLayout([1], [32], [4], [0]))
        prefetch_column_factors(out, tile.batch, first_column + columns)
        largest = load_largest_scales(weights, tiling, tile, first_column, SLABS)
        if given(folding):
            outliers = load_outliers(folding, tiling, tile, first_column, first, last, stream_k.chunks)

        if config.promotes:
            acc = multiply_with_promotion(weights, ring, position, tile, first, last, SLABS, GROUP)
        else:
            acc = multiply_from_registers(tokens, weights, largest, ring, position, tile, first, last, config, GROUP)
        position += last - first
        if given(folding):
            acc = unfold(acc, outliers, folding, tiling, tile, first_column)

        # The epilogue in registers can skip a piece, so there each piece of a split tile may end in another block.
        if config.finishes_in_registers:
            acc = as_pieces(acc, config.piece)
        LOTS: gl.constexpr = len(acc) if config.finishes_in_registers else 1
        left = -1
        if given(stream_k.parts):
            if not is_whole:
                PART: gl.constexpr = 64 * SLABS * tiling.tile_m
                GROUPS: gl.constexpr = config.consumers
                left, acc = reduce_parts(acc, stream_k, split_tile, PART, GROUP, GROUPS, LOTS, IS_ANNOUNCED=True)
        if left != 0:
            if config.finishes_in_registers:
                finish_in_registers(acc, factors, out, tile, first_column, GAIN, SLABS, left)
            else:
                finish_in_shared_memory(acc, factors, out, tile, first_column, GAIN, tiling.tile_m, config.piece)
        segment += 1
    if GROUP == 0:
        await_turn(config, GROUP)  # leaves no barrier half reached


@gl._core.builtin
def _specialize(
    config: ConsumerConfig,
    paired: gl.constexpr,
    consumer_arguments: gl.tuple,
    helpers: gl.tuple,
    _semantic=None,
    _generator=None,
) -> None:
    """Starts each warp on its role. This is Python, since a kernel cannot build a list whose length varies."""
    consumers = [(_consume, (*consumer_arguments, gl.constexpr(group))) for group in range(config.consumers)]
    roles = produce_weights, produce_tokens, post_segments, relay_tokens
    needed = [each for each in zip(roles, helpers, strict=True) if paired or each[0] is not relay_tokens]
    warps = [4] * len(consumers[1:]) + [1] * len(needed)
    registers = [config.consumer_registers] * len(consumers[1:]) + [config.producer_registers] * len(needed)
    gl.warp_specialize(consumers + needed, warps, registers, _semantic=_semantic, _generator=_generator)


@gluon.jit
def hopper_gemm(
    tokens: TokenTiles,
    weights: WeightTiles,
    folding: Folding,
    tiling: Tiling,
    stream_k: StreamK,
    out: Epilogue,
    config: ConsumerConfig,
    pace: Pace,
) -> None:
    if not tiling.leads:
        let_next_kernel_start()
    declare_accumulators()
    ring = make_ring(tokens, weights, config)
    queue = make_queue(config.lookahead, config.consumers + PRODUCERS + tokens.paired)
    _specialize(
        config,
        tokens.paired,
        (tokens, weights, folding, ring, queue, tiling, stream_k, out, config),
        (
            (weights, ring, queue, tiling, stream_k, pace),
            (tokens, ring, queue, tiling, stream_k, pace),
            (queue, tiling, stream_k),
            (tokens, ring, queue, tiling, stream_k),
        ),
    )
