"""The ring of shared-memory stages, which the producers fill and the consumers drain."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cudnn_srelu.kernels.gemm.compat import address_of_largest, reinterpret, sync_warps
from cudnn_srelu.kernels.hopper import pairs
from cudnn_srelu.kernels.hopper.consumers import ConsumerConfig
from cudnn_srelu.kernels.hopper.tile_queue import make_barriers, place_in
from cudnn_srelu.kernels.hopper.wgmma import STEP_BYTES
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import given

PRODUCERS = gl.constexpr(2)
PREFETCHES = gl.constexpr(2)


class TokenTiles(NamedTuple):
    descriptor: gl.tensor  # a box is a step of a tile, or in a pair of blocks, half of one
    short: gl.tensor | None  # likewise for a short tile, if there are groups
    batch_rows: gl.tensor  # a descriptor's rows run through all batches
    terms: gl.constexpr  # matrices to be added, side by side
    steps: gl.constexpr  # in a chunk
    height: gl.constexpr  # Gluon knows a box only by a power of two that divides both of these
    short_height: gl.constexpr
    paired: gl.constexpr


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


class Ring(NamedTuple):
    tokens: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor | tuple[()]
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor
    prefetched: gl.shared_memory_descriptor


@gluon.constexpr_function
def panels(slabs: int) -> int:
    """Counts the panels of scales that cover `slabs`, two slabs to a panel."""
    return (slabs + 1) // 2


@gluon.jit
def _make_buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, SHAPE[0], SHAPE[1]], descriptor.layout)


@gluon.jit
def pair_barriers(ring: Ring, tokens: TokenTiles) -> gl.tensor:
    STEPS: gl.constexpr = ring.filled.shape[0] * tokens.steps * tokens.terms
    return address_of_largest(ring.weights) + STEPS * tokens.height * STEP_BYTES


@gluon.jit
def make_ring(tokens: TokenTiles, weights: WeightTiles, config: ConsumerConfig) -> Ring:
    """Allocates the stages.

    Tokens, a pair's barriers and weights lie in one allocation, which is then the largest: its address is known.
    """
    if config.promotes:
        boxes, slabs = (
            _make_buffers(tokens.descriptor, config.stages),
            _make_buffers(weights.descriptor, config.stages * weights.slabs),
        )
    else:
        SLAB_BYTES: gl.constexpr = weights.descriptor.block_type.nbytes
        TOKEN_BYTES: gl.constexpr = config.stages * tokens.steps * tokens.terms * tokens.height * STEP_BYTES
        BEFORE: gl.constexpr = TOKEN_BYTES + tokens.paired * pairs.BARRIER_BYTES
        COUNT: gl.constexpr = (BEFORE + SLAB_BYTES - 1) // SLAB_BYTES + config.stages * weights.slabs
        slabs = _make_buffers(weights.descriptor, COUNT)
        BOX: gl.constexpr = tokens.descriptor.block_shape
        SHAPE: gl.constexpr = [COUNT * SLAB_BYTES // (BOX[0] * STEP_BYTES), BOX[0], BOX[1]]
        boxes = reinterpret(slabs, tokens.descriptor.dtype, SHAPE, tokens.descriptor.layout)
    ring = Ring(
        boxes,
        slabs,
        _make_buffers(weights.scales.descriptor, config.stages * panels(weights.slabs))
        if given(weights.scales)
        else (),
        make_barriers(config.stages, PRODUCERS),
        make_barriers(config.stages, config.consumers),
        make_barriers(PREFETCHES, 1),
    )
    if tokens.paired:
        pairs.make_pair_barriers(pair_barriers(ring, tokens))
    return ring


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
