"""The ring of shared-memory stages, and the warps that fill it through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cudnn_srelu.kernels.gemm.compat import reinterpret, sync_warps, tma_load
from cudnn_srelu.kernels.hopper.consumers import ConsumerConfig
from cudnn_srelu.kernels.hopper.tile_queue import TileQueue, has_segment, make_barriers, place_in, take_segment
from cudnn_srelu.kernels.hopper.wgmma import STEP_BYTES
from cudnn_srelu.kernels.schedule import Tile, Tiling
from cudnn_srelu.kernels.tiles import given, wait_for_previous_kernel

PRODUCERS = gl.constexpr(2)
WEIGHTS, TOKENS = gl.constexpr(0), gl.constexpr(1)  # what each one loads
PREFETCHES = gl.constexpr(2)


class TokenTiles(NamedTuple):
    descriptor: gl.tensor  # a box is a step of a tile
    short: gl.tensor | None  # likewise for a short tile, if there are groups
    batch_rows: gl.tensor  # a descriptor's rows run through all batches
    terms: gl.constexpr  # matrices to be added, side by side
    steps: gl.constexpr  # in a chunk
    height: gl.constexpr  # Gluon knows a box only by a power of two that divides both of these
    short_height: gl.constexpr


class WeightScales(NamedTuple):
    descriptor: gl.tensor  # a row is an atom: for each of a panel's 128 rows, a word of four scales
    batch_atoms: gl.tensor
    panel_atoms: gl.tensor
    element: gl.constexpr
    chunk_blocks: gl.constexpr
    blocks: gl.tensor | None  # along K, if the last chunk runs past them
    largest: gl.tensor | None = None  # int32 (batches, panels, 128): each row's largest E8M0 code, for rounding
    finds_largest: gl.constexpr = False  # instead, the main loop keeps the largest that it has met so far


class WeightTiles(NamedTuple):
    descriptor: gl.tensor  # int32 words to be decoded, or FP8; a box is a slab
    batch_rows: gl.tensor
    element: gl.constexpr
    slabs: gl.constexpr  # in a tile
    scales: WeightScales | None
    spans: gl.constexpr  # in a chunk; each thread of a quad takes a consecutive quarter of each
    in_order: gl.constexpr  # a span is 8 long, as in wgmma itself, so that A need not be reordered


class Pace(NamedTuple):
    """Limits a producer, in chunks. Memory serves requests in order, so a deep queue would delay urgent loads."""

    prefetches: gl.tensor  # copied once in vain while the previous kernel runs; at most `PREFETCHES`
    in_flight: gl.tensor  # requested and not yet arrived; at most the stages


class Ring(NamedTuple):
    tokens: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor | tuple[()]
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor
    prefetched: gl.shared_memory_descriptor  # each producer has its own


@gluon.constexpr_function
def panels(slabs: int) -> int:
    """Counts the panels of scales that cover `slabs`, two slabs to a panel."""
    return (slabs + 1) // 2


@gluon.jit
def _make_buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, SHAPE[0], SHAPE[1]], descriptor.layout)


@gluon.jit
def make_ring(tokens: TokenTiles, weights: WeightTiles, config: ConsumerConfig) -> Ring:
    """Allocates the stages.

    Weights follow tokens in one allocation, which is then the largest: its address is known.
    """
    if config.promotes:
        boxes, slabs = (
            _make_buffers(tokens.descriptor, config.stages),
            _make_buffers(weights.descriptor, config.stages * weights.slabs),
        )
    else:
        SLAB_BYTES: gl.constexpr = weights.descriptor.block_type.nbytes
        TOKEN_BYTES: gl.constexpr = config.stages * tokens.steps * tokens.terms * tokens.height * STEP_BYTES
        COUNT: gl.constexpr = (TOKEN_BYTES + SLAB_BYTES - 1) // SLAB_BYTES + config.stages * weights.slabs
        slabs = _make_buffers(weights.descriptor, COUNT)
        BOX: gl.constexpr = tokens.descriptor.block_shape
        SHAPE: gl.constexpr = [COUNT * SLAB_BYTES // (BOX[0] * STEP_BYTES), BOX[0], BOX[1]]
        boxes = reinterpret(slabs, tokens.descriptor.dtype, SHAPE, tokens.descriptor.layout)
    return Ring(
        boxes,
        slabs,
        _make_buffers(weights.scales.descriptor, config.stages * panels(weights.slabs))
        if given(weights.scales)
        else (),
        make_barriers(config.stages, PRODUCERS),
        make_barriers(config.stages, config.consumers),
        make_barriers(PRODUCERS * PREFETCHES, 1),
    )


@gluon.jit
def slab_in(ring: Ring, weights: WeightTiles, stage: gl.tensor, SLAB: gl.constexpr) -> gl.shared_memory_descriptor:
    FIRST: gl.constexpr = ring.weights.shape[0] - ring.filled.shape[0] * weights.slabs
    return ring.weights.index(FIRST + stage * weights.slabs + SLAB)


@gluon.jit
def wait_filled(ring: Ring, position: gl.tensor, really: gl.tensor = True) -> gl.tensor:
    """Returns the stage of the `position`th chunk that this block loads, once it has arrived."""
    stage, lap = place_in(ring.filled, position)
    mbarrier.wait(ring.filled.index(stage), lap, pred=really)
    return stage


@gluon.jit
def release(ring: Ring, position: gl.tensor) -> None:
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(ring.drained.index(place_in(ring.filled, position)[0]))


@gluon.jit
def is_short(tokens: TokenTiles, tile: Tile) -> gl.tensor:
    """Tells whether a group's rows end so early in this tile that the rest can be left out, as in its last one."""
    return tile.row_end - tile.first_row <= tokens.short_height


@gluon.jit
def _copy_boxes(
    tokens: TokenTiles,
    descriptor: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
    ROWS: gl.constexpr,
) -> None:
    mbarrier.expect(filled, tokens.steps * tokens.terms * ROWS * STEP_BYTES)
    row = tile.row_batch * tokens.batch_rows + tile.first_row
    for step in gl.static_range(tokens.steps):
        for term in gl.static_range(tokens.terms):
            column = ((term * chunks + chunk) * tokens.steps + step) * descriptor.block_shape[1]
            box = (stage * tokens.steps + step) * tokens.terms + term
            tma_load(
                descriptor, [row, column], filled, ring.tokens.index(box * (tokens.height // ring.tokens.shape[1]))
            )


@gluon.jit
def _copy_tokens(
    tokens: TokenTiles,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tiling: Tiling,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
) -> None:
    if given(tokens.short) and is_short(tokens, tile):
        _copy_boxes(tokens, tokens.short, ring, stage, filled, tile, chunk, chunks, tokens.short_height)
    else:
        _copy_boxes(tokens, tokens.descriptor, ring, stage, filled, tile, chunk, chunks, tokens.height)


@gluon.jit
def _copy_weights(
    weights: WeightTiles,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tiling: Tiling,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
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
def produce(
    PRODUCER: gl.constexpr,
    operand: gl.tuple,
    ring: Ring,
    queue: TileQueue,
    tiling: Tiling,
    chunks: gl.tensor,
    pace: Pace,
) -> None:
    """Runs a producer warp, which loads one operand's chunks into the ring for each of the block's segments.

    What a prefetch copies may be stale and is never used, but the real copy then finds it in L2. Prefetches land in the
    last stages, so that they hold up nothing if the previous kernel has already ended. Weights that are `SETTLED`
    need none: they fill the whole ring while that kernel ends.
    """
    copy: gl.constexpr = _copy_weights if PRODUCER == WEIGHTS else _copy_tokens
    SETTLED: gl.constexpr = PRODUCER == WEIGHTS and tiling.follows
    LAST_STAGE: gl.constexpr = ring.filled.shape[0] - 1
    OWN: gl.constexpr = PRODUCER * PREFETCHES
    segment, position, prefetches = 0, 0, 0
    paced_from = ring.filled.shape[0] if SETTLED else pace.in_flight
    while has_segment(queue, segment):
        tile, first, last, _ = take_segment(queue, tiling, segment)
        if segment == 0:
            prefetches = gl.minimum(pace.prefetches, last - first)
            for ahead in range(prefetches):
                landed = ring.prefetched.index(OWN + ahead)
                copy(operand, ring, LAST_STAGE - ahead, landed, tiling, tile, first + ahead, chunks)
        if not SETTLED:
            wait_for_previous_kernel()
        for chunk in range(first, last):
            stage, lap = place_in(ring.filled, position)
            ahead = LAST_STAGE - stage
            is_taken = (position == stage) & (ahead < prefetches)
            mbarrier.wait(ring.prefetched.index(OWN + ahead % PREFETCHES), 0, pred=is_taken)
            mbarrier.wait(ring.drained.index(stage), lap ^ 1)
            wait_filled(ring, position - pace.in_flight, position >= paced_from)
            copy(operand, ring, stage, ring.filled.index(stage), tiling, tile, chunk, chunks)
            position += 1
        segment += 1
    for ahead in range(prefetches):  # A short share never reaches their stages, and no copy may outlive its block.
        mbarrier.wait(ring.prefetched.index(OWN + ahead), 0)
