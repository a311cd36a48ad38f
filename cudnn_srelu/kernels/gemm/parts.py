"""Adds up the parts of a tile that stream-K has split. The order is fixed, so the bits never vary.

One SM would be slow to read every part, so the tile may be dealt out in *lots*, each with a block as its *finisher*.
A block stores its part of the other blocks' lots, and then adds their parts to its own lots, which stay in registers.

A finisher waits only if every block of the tile has announced itself, and so is running. Otherwise it stores its lots
too, and leaves them to whichever block stores last.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.gemm.compat import sync_warps
from cudnn_srelu.kernels.gemm.stream_k import SplitTile, StreamK, own_block
from cudnn_srelu.kernels.tiles import indices

# A counter's first field counts the blocks that have announced themselves. Each later one is a lot's, and counts the
# blocks that have stored it.
_COUNT_BITS = gl.constexpr(5)
_COUNT = gl.constexpr(31)
# Above the fields of a single lot, 54 bits that mark a counter as open. They read as NaN in every float format.
_OPEN = gl.constexpr(0x7FFD_FFF6_7FFB_FC00)


@gluon.jit
def open_counter(counter: gl.tensor) -> None:
    """Makes a counter of whatever the workspace holds, unless another block has. That saves a launch to clear it.

    Every block opens it before it counts, and the last one closes it. So between launches no memory has the mark, but
    by a chance of 2⁻⁵⁴ in random bits.
    """
    found = gl.load(counter, volatile=True)
    is_open = found >> 2 * _COUNT_BITS == _OPEN >> 2 * _COUNT_BITS
    gl.atomic_cas(counter, gl.where(is_open, 0, found), gl.to_tensor(_OPEN), sem="relaxed")


@gluon.jit
def close_counter(counter: gl.tensor) -> None:
    gl.store(counter, 0)


@gluon.jit
def announce(stream_k: StreamK, split_tile: SplitTile, GROUP: gl.constexpr, GROUPS: gl.constexpr) -> None:
    """Says that this warpgroup has begun its part. Nothing can now keep it from handing that in."""
    gl.atomic_add(stream_k.arrivals + split_tile.name * GROUPS + GROUP, 1, sem="relaxed")


@gluon.jit
def _places(acc: gl.tuple, start: gl.tensor) -> gl.tuple:
    """Returns where each of a warpgroup's accumulators lies in its part."""
    places = ()
    for each in gl.static_range(len(acc)):
        rows, tokens = indices(acc[each], 0)[:, None], indices(acc[each], 1)[None, :]
        places += (start + (tokens // 8 * 512 + rows * 8 + tokens % 8),)
        start += acc[each].numel
    return places


@gluon.jit
def _hand_in(
    acc: gl.tuple, places: gl.tuple, lots: gl.tensor, counter: gl.tensor, ANNOUNCES: gl.constexpr, LOTS: gl.constexpr
) -> gl.tensor:
    """Stores and counts the lots whose bits are set. Returns the counter as it was before."""
    for each in gl.static_range(len(acc)):
        if LOTS == 1 or lots >> each & 1:
            gl.store(places[each], acc[each], cache_modifier=".cg")
    step = gl.to_tensor(int(ANNOUNCES)).to(gl.int64)
    for lot in gl.static_range(LOTS):
        step += (lots >> lot & 1).to(gl.int64) << _COUNT_BITS * (lot + 1)
    sync_warps()
    return gl.atomic_add(counter, step, sem="acq_rel")


@gluon.jit
def _stored_by_all(counts: gl.tensor, others: gl.tensor, LOTS: gl.constexpr) -> gl.tensor:
    """Returns a bit for each lot, which is set if all the other blocks have stored it."""
    lots = 0
    for lot in gl.static_range(LOTS):
        lots |= ((counts >> _COUNT_BITS * (lot + 1)).to(gl.int32) & _COUNT == others).to(gl.int32) << lot
    return lots


@gluon.jit
def _add_up(
    acc: gl.tuple,
    places: gl.tuple,
    split_tile: SplitTile,
    block: gl.tensor,
    finisher: gl.tensor,
    STRIDE: gl.constexpr,
    IN_FLIGHT: gl.constexpr,
) -> gl.tuple:
    """Adds the parts in a circle, downwards from the finisher's.

    The first two can swap, so either may stay in its registers.
    """
    parts = split_tile.last_block - split_tile.first_block + 1
    keeps_own = (block == finisher) | (block == finisher - 1)
    acc = [gl.where(keeps_own, own, 0.0) for own in acc]
    for first in range(keeps_own.to(gl.int32), parts, IN_FLIGHT):
        totals = ()
        for each in gl.static_range(len(acc)):
            total = acc[each]
            for ahead in gl.static_range(IN_FLIGHT):
                owner = finisher - first - ahead
                owner += gl.where(owner < split_tile.first_block, parts, 0)
                if ahead == 0:
                    owner += (keeps_own & (owner == block)).to(gl.int32)
                    total += gl.load(places[each] + owner * STRIDE, cache_modifier=".cg")
                else:
                    part = places[each] + owner * STRIDE
                    total += gl.load(part, first + ahead < parts, other=0.0, cache_modifier=".cg")
            totals += (total,)
        acc = totals
    return acc


@gluon.jit
def reduce_parts(
    acc: gl.tuple,
    stream_k: StreamK,
    split_tile: SplitTile,
    PART: gl.constexpr,
    GROUP: gl.constexpr = 0,
    GROUPS: gl.constexpr = 1,
    LOTS: gl.constexpr = 1,
    IS_ANNOUNCED: gl.constexpr = False,
) -> gl.tuple:
    """Hands in this warpgroup's `PART` values of a tile, as one lot or as a lot for each accumulator.

    Returns a bit for each lot that is left for this block to finish, and the accumulators, with those lots' totals.

    A block that has not called `announce` does so here. That suits blocks which share an SM, and so end far apart: the
    last two both offer to finish the tile, and the later one does.
    """
    gl.static_assert(_COUNT_BITS * (1 + LOTS) < 64)
    EVERY: gl.constexpr = (1 << LOTS) - 1
    STRIDE: gl.constexpr = stream_k.cluster * GROUPS * PART
    block, last_block = own_block(stream_k), split_tile.last_block
    others, name = last_block - split_tile.first_block, split_tile.name * GROUPS + GROUP
    places, counter = _places(acc, stream_k.parts + name * PART), stream_k.arrivals + name
    own_places = [each + block * STRIDE for each in places]
    finishers, kept = (), 0
    for lot in gl.static_range(LOTS):
        finishers += (last_block - (lot * GROUPS + GROUP) * split_tile.finishers // (LOTS * GROUPS),)
        kept |= (block == finishers[lot]).to(gl.int32) << lot
    if not IS_ANNOUNCED:
        kept |= ((block == last_block - 1) & (split_tile.finishers > 1)).to(gl.int32)

    if kept == EVERY:
        counts = gl.atomic_add(counter, int(not IS_ANNOUNCED), sem="acquire")
    else:
        counts = _hand_in(acc, own_places, EVERY ^ kept, counter, not IS_ANNOUNCED, LOTS)
    left = _stored_by_all(counts, others, LOTS) & ~kept
    if kept != 0:
        if counts.to(gl.int32) & _COUNT == others + int(IS_ANNOUNCED):
            while _stored_by_all(counts, others, LOTS) & kept != kept:
                counts = gl.atomic_add(counter, 0, sem="acquire")
            left |= kept
        else:
            left |= _stored_by_all(_hand_in(acc, own_places, kept, counter, False, LOTS), others, LOTS) & kept

    if LOTS == 1 or split_tile.finishers == 1:
        if left != 0:
            IN_FLIGHT: gl.constexpr = 4 if PART <= 64 * 32 else 2 if PART <= 64 * 64 else 1
            acc = _add_up(acc, places, split_tile, block, finishers[0], STRIDE, IN_FLIGHT)
    else:
        totals = ()
        for lot in gl.static_range(LOTS):
            total = acc[lot]
            if left >> lot & 1:
                total = _add_up((total,), (places[lot],), split_tile, block, finishers[lot], STRIDE, 3)[0]
            totals += (total,)
        acc = totals
    return left, acc
