"""The ring of shared-memory stages, and the warps that fill it through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cudnn_srelu.kernels.hopper.board import Board, has_segment, make_barriers, place_in, take_segment
from cudnn_srelu.kernels.hopper.compat import sync_warpgroup, tma_load
from cudnn_srelu.kernels.schedule import Tile, Tiling
from cudnn_srelu.kernels.tiles import given, wait_for_previous_kernel

PRODUCERS = gl.constexpr(2)
REHEARSALS = gl.constexpr(2)


class Tokens(NamedTuple):
    descriptors: gl.tuple  # one for each strip, tallest first: a box's height must be a power of two
    batch_rows: gl.tensor  # a descriptor's rows run through all batches
    terms: gl.constexpr  # matrices to be added, side by side
    strips: gl.constexpr


class WeightScales(NamedTuple):
    descriptor: gl.tensor  # a row is an atom: for each of a panel's 128 rows, a word of four scales
    batch_atoms: gl.tensor
    panel_atoms: gl.tensor
    element: gl.constexpr
    chunk_blocks: gl.constexpr
    blocks: gl.tensor | None  # along K, if the last chunk runs past them
    largest: gl.tensor | None = None  # int32 (batches, panels, 128): each row's largest E8M0 code, for rounding
    finds_largest: gl.constexpr = False  # instead, the main loop keeps the largest that it has met so far


class Weights(NamedTuple):
    descriptor: gl.tensor  # int32 words to be decoded, or FP8; a box is a slab
    batch_rows: gl.tensor
    element: gl.constexpr
    slabs: gl.constexpr  # in a tile
    scales: WeightScales | None
    spans: gl.constexpr  # in a chunk; each thread of a quad takes a consecutive quarter of each


class Pace(NamedTuple):
    """In chunks. Memory serves requests in order, so a deep queue would delay every load that someone waits for."""

    rehearsals: gl.tensor  # copied once in vain while the previous kernel runs; at most `REHEARSALS`
    in_flight: gl.tensor  # requested and not yet arrived; at most the stages


class Ring(NamedTuple):
    tokens: gl.tuple  # the buffers of each strip
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor | tuple[()]
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor
    rehearsed: gl.shared_memory_descriptor


@gluon.constexpr_function
def panels(slabs: int) -> int:
    """Scales come in panels of two slabs."""
    return (slabs + 1) // 2


@gluon.jit
def _make_buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, SHAPE[0], SHAPE[1]], descriptor.layout)


@gluon.jit
def make_ring(tokens: Tokens, weights: Weights, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Ring:
    strips = ()
    for strip in gl.static_range(tokens.strips):
        strips += (_make_buffers(tokens.descriptors[strip], STAGES * tokens.terms),)
    return Ring(
        strips,
        _make_buffers(weights.descriptor, STAGES * weights.slabs),
        _make_buffers(weights.scales.descriptor, STAGES * panels(weights.slabs)) if given(weights.scales) else (),
        make_barriers(STAGES, PRODUCERS),
        make_barriers(STAGES, CONSUMERS),
        make_barriers(REHEARSALS, PRODUCERS),
    )


@gluon.jit
def wait_filled(ring: Ring, position: gl.tensor, really: gl.tensor = True) -> gl.tensor:
    """The stage of the `position`th chunk that this block loads, once it has arrived."""
    stage, lap = place_in(ring.filled, position)
    mbarrier.wait(ring.filled.index(stage), lap, pred=really)
    return stage


@gluon.jit
def release(ring: Ring, position: gl.tensor) -> None:
    sync_warpgroup()  # one thread arrives for all
    mbarrier.arrive(ring.drained.index(place_in(ring.filled, position)[0]))


@gluon.jit
def is_short(ring: Ring, tile: Tile) -> gl.tensor:
    """Whether a group's rows end within this tile's first strip. The others are then neither copied nor multiplied."""
    return tile.row_end - tile.first_row <= ring.tokens[0].shape[1]


@gluon.jit
def _copy_strips(
    tokens: Tokens,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
    STRIPS: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    CHUNK: gl.constexpr = tokens.descriptors[0].block_shape[1]
    mbarrier.expect(filled, tokens.terms * ROWS * CHUNK * tokens.descriptors[0].dtype.primitive_bitwidth // 8)
    row = tile.row_batch * tokens.batch_rows + tile.first_row
    for strip in gl.static_range(STRIPS):
        for term in gl.static_range(tokens.terms):
            target = ring.tokens[strip].index(stage * tokens.terms + term)
            tma_load(tokens.descriptors[strip], [row, (term * chunks + chunk) * CHUNK], filled, target)
        row += tokens.descriptors[strip].block_shape[0]


@gluon.jit
def copy_tokens(
    tokens: Tokens,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tiling: Tiling,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
) -> None:
    if tokens.strips > 1 and given(tiling.table) and is_short(ring, tile):
        _copy_strips(tokens, ring, stage, filled, tile, chunk, chunks, 1, ring.tokens[0].shape[1])
    else:
        _copy_strips(tokens, ring, stage, filled, tile, chunk, chunks, tokens.strips, tiling.tile_m)


@gluon.jit
def copy_weights(
    weights: Weights,
    ring: Ring,
    stage: gl.tensor,
    filled: gl.shared_memory_descriptor,
    tiling: Tiling,
    tile: Tile,
    chunk: gl.tensor,
    chunks: gl.tensor,
) -> None:
    """A slab past N repeats the last one, since TMA is slow to fill in rows that are out of bounds."""
    descriptor = weights.descriptor
    PANELS: gl.constexpr = panels(weights.slabs) if given(weights.scales) else 0
    SCALE_BYTES: gl.constexpr = weights.scales.descriptor.block_type.nbytes if given(weights.scales) else 0
    mbarrier.expect(filled, weights.slabs * descriptor.block_type.nbytes + PANELS * SCALE_BYTES)
    last_slab = (tiling.n - 1) & -64
    for slab in gl.static_range(weights.slabs):
        row = tile.batch * weights.batch_rows + gl.minimum(tile.first_column + 64 * slab, last_slab)
        target = ring.weights.index(stage * weights.slabs + slab)
        tma_load(descriptor, [row, chunk * descriptor.block_shape[1]], filled, target)
    for panel in gl.static_range(PANELS):
        atom = tile.batch * weights.scales.batch_atoms + (chunk * weights.scales.chunk_blocks >> 2)
        atom += (gl.minimum(tile.first_column + 128 * panel, last_slab) >> 7) * weights.scales.panel_atoms
        tma_load(weights.scales.descriptor, [atom, 0], filled, ring.scales.index(stage * PANELS + panel))


@gluon.jit
def produce(
    copy: gl.constexpr,
    operand: gl.tuple,
    ring: Ring,
    board: Board,
    tiling: Tiling,
    chunks: gl.tensor,
    pace: Pace,
    SETTLED: gl.constexpr,
) -> None:
    """One warp for each operand.

    What a rehearsal copies may be stale and is never used, but the real copy then finds it in L2. An operand that is
    `SETTLED` needs none: it fills the whole ring while the previous kernel ends.
    """
    segment, position, rehearsals = 0, 0, pace.rehearsals
    paced_from = ring.filled.shape[0] if SETTLED else pace.in_flight
    while has_segment(board, segment):
        tile, first, last, _ = take_segment(board, tiling, segment)
        rehearsals = gl.minimum(rehearsals, last - first)
        for ahead in range(rehearsals):
            copy(operand, ring, ahead, ring.rehearsed.index(ahead), tiling, tile, first + ahead, chunks)
        if not SETTLED:
            wait_for_previous_kernel()
        for chunk in range(first, last):
            stage, lap = place_in(ring.filled, position)
            mbarrier.wait(ring.rehearsed.index(position % REHEARSALS), 0, pred=position < rehearsals)
            mbarrier.wait(ring.drained.index(stage), lap ^ 1)
            wait_filled(ring, position - pace.in_flight, position >= paced_from)
            copy(operand, ring, stage, ring.filled.index(stage), tiling, tile, chunk, chunks)
            position += 1
        segment, rehearsals = segment + 1, 0
