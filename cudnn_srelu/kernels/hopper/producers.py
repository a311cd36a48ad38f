"""The warps that fill the ring through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cudnn_srelu.kernels.gemm.compat import address_of_largest, tma_load
from cudnn_srelu.kernels.gemm.stream_k import StreamK
from cudnn_srelu.kernels.hopper import pairs
from cudnn_srelu.kernels.hopper.pipeline import (
    PREFETCHES,
    Ring,
    TokenTiles,
    WeightTiles,
    is_short,
    pair_barriers,
    panels,
    slab_in,
    wait_filled,
)
from cudnn_srelu.kernels.hopper.tile_queue import TileQueue, has_segment, place_in, take_segment
from cudnn_srelu.kernels.hopper.wgmma import STEP_BYTES
from cudnn_srelu.kernels.schedule import Tile, Tiling
from cudnn_srelu.kernels.tiles import given, wait_for_previous_kernel


class Pace(NamedTuple):
    """Limits the producers, in chunks. Memory serves requests in order, so a deep queue would delay urgent loads."""

    prefetches: gl.tensor  # of weights, copied once in vain while the previous kernel runs; at most `PREFETCHES`
    in_flight: gl.tensor  # requested and not yet arrived; at most the stages


@gluon.jit
def _copy_boxes(
    tokens: TokenTiles,
    descriptor: gl.tensor,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
    ROWS: gl.constexpr,
) -> None:
    BYTES: gl.constexpr = tokens.steps * tokens.terms * ROWS * STEP_BYTES
    stage, lap = place_in(ring.filled, position)
    row = tile.row_batch * tokens.batch_rows + tile.first_row
    if tokens.paired:
        barriers, half = pair_barriers(ring, tokens) + 8 * stage, gl.program_id(0) % pairs.PAIR * (ROWS // pairs.PAIR)
        pairs.expect(barriers + pairs.LANDED, BYTES)
        pairs.meet(barriers + pairs.VACANT, lap)
    else:
        mbarrier.expect(ring.filled.index(stage), BYTES)
    for step in gl.static_range(tokens.steps):
        for term in gl.static_range(tokens.terms):
            column = ((term * chunks + chunk) * tokens.steps + step) * descriptor.block_shape[1]
            box = (stage * tokens.steps + step) * tokens.terms + term
            if tokens.paired:
                target = address_of_largest(ring.tokens) + (box * ROWS + half) * STEP_BYTES
                pairs.multicast(target, barriers + pairs.LANDED, row + half, column)
            else:
                target = ring.tokens.index(box * (tokens.height // ring.tokens.shape[1]))
                tma_load(descriptor, [row, column], ring.filled.index(stage), target)


@gluon.jit
def _copy_tokens(
    tokens: TokenTiles, ring: Ring, position: gl.tensor, tile: Tile, chunk: gl.tensor, chunks: gl.tensor
) -> None:
    if given(tokens.short) and is_short(tokens, tile):
        _copy_boxes(tokens, tokens.short, ring, position, tile, chunk, chunks, tokens.short_height)
    else:
        _copy_boxes(tokens, tokens.descriptor, ring, position, tile, chunk, chunks, tokens.height)


@gluon.jit
def _copy_weights(
    weights: WeightTiles,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tiling: Tiling,
    tile: Tile,
    chunk: gl.tensor,
) -> None:
    """Loads a chunk of weights. A slab past N repeats the last, since TMA is slow to fill in rows out of bounds."""
    descriptor = weights.descriptor
    PANELS: gl.constexpr = panels(weights.slabs) if given(weights.scales) else 0
    SCALE_BYTES: gl.constexpr = weights.scales.descriptor.block_type.nbytes if given(weights.scales) else 0
    mbarrier.expect(filled, weights.slabs * descriptor.block_type.nbytes + PANELS * SCALE_BYTES)
    last_slab = (tiling.n - 1) & -64
    for slab in gl.static_range(weights.slabs):
        row = tile.batch * weights.batch_rows + gl.minimum(tile.first_column + 64 * slab, last_slab)
        tma_load(descriptor, [row, chunk * descriptor.block_shape[1]], filled, slab_in(ring, weights, stage, slab))
    for panel in gl.static_range(PANELS):
        atom = tile.batch * weights.scales.batch_atoms + (chunk * weights.scales.chunk_blocks >> 2)
        atom += (gl.minimum(tile.first_column + 128 * panel, last_slab) >> 7) * weights.scales.panel_atoms
        tma_load(weights.scales.descriptor, [atom, 0], filled, ring.scales.index(stage * PANELS + panel))


@gluon.jit
def _await_vacancy(ring: Ring, position: gl.tensor, pace: Pace, paced_from: gl.tensor) -> None:
    stage, lap = place_in(ring.filled, position)
    mbarrier.wait(ring.drained.index(stage), lap ^ 1)
    wait_filled(ring, position - pace.in_flight, position >= paced_from)


@gluon.jit
def produce_weights(
    weights: WeightTiles, ring: Ring, queue: TileQueue, tiling: Tiling, stream_k: StreamK, pace: Pace
) -> None:
    """Runs the warp that loads the weights of each of the block's segments into the ring.

    What a prefetch copies may be stale and is never used, but the real copy then finds it in L2. Prefetches land in the
    last stages, so that they hold up nothing if the previous kernel has already ended. A layer's second GEMM needs
    none: its weights fill the whole ring while the first one ends.
    """
    STAGES: gl.constexpr = ring.filled.shape[0]
    pairs.join_pair(stream_k)
    segment, position, prefetches = 0, 0, 0
    while has_segment(queue, segment):
        tile, first, last, _ = take_segment(queue, tiling, segment)
        if segment == 0:
            prefetches = gl.minimum(pace.prefetches, last - first)
            for ahead in range(prefetches):
                landed = ring.prefetched.index(ahead)
                _copy_weights(weights, ring, STAGES - 1 - ahead, landed, tiling, tile, first + ahead)
        if not tiling.follows:
            wait_for_previous_kernel()
        for chunk in range(first, last):
            stage = place_in(ring.filled, position)[0]
            ahead = STAGES - 1 - stage
            is_taken = (position == stage) & (ahead < prefetches)
            mbarrier.wait(ring.prefetched.index(ahead % PREFETCHES), 0, pred=is_taken)
            _await_vacancy(ring, position, pace, STAGES if tiling.follows else pace.in_flight)
            _copy_weights(weights, ring, stage, ring.filled.index(stage), tiling, tile, chunk)
            position += 1
        segment += 1
    for ahead in range(prefetches):  # A short share never reaches their stages, and no copy may outlive its block.
        mbarrier.wait(ring.prefetched.index(ahead), 0)


@gluon.jit
def produce_tokens(
    tokens: TokenTiles, ring: Ring, queue: TileQueue, tiling: Tiling, stream_k: StreamK, pace: Pace
) -> None:
    """Runs the warp that loads the tokens. It prefetches none: the previous kernel leaves them in L2."""
    pairs.join_pair(stream_k)
    if tokens.paired:
        pairs.await_pair()
    segment, position = 0, 0
    while has_segment(queue, segment):
        tile, first, last, _ = take_segment(queue, tiling, segment)
        wait_for_previous_kernel()
        for chunk in range(first, last):
            _await_vacancy(ring, position, pace, pace.in_flight)
            _copy_tokens(tokens, ring, position, tile, chunk, stream_k.chunks)
            position += 1
        segment += 1


@gluon.jit
def relay_tokens(tokens: TokenTiles, ring: Ring, queue: TileQueue, tiling: Tiling, stream_k: StreamK) -> None:
    """Runs the warp that tells the ring when a pair's tokens have landed. It outlasts both blocks' copies."""
    pairs.join_pair(stream_k)
    pairs.await_pair()
    barriers, segment, position = pair_barriers(ring, tokens), 0, 0
    while has_segment(queue, segment):
        _, first, last, _ = take_segment(queue, tiling, segment)
        for _chunk in range(first, last):
            stage, lap = place_in(ring.filled, position)
            pairs.wait(barriers + 8 * stage + pairs.LANDED, lap)
            mbarrier.arrive(ring.filled.index(stage))
            position += 1
        segment += 1
    pairs.meet(barriers + pairs.ENDED, 0)
