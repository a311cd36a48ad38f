"""One warp works out a block's segments, and posts them in shared memory for all the others.

That takes hundreds of instructions and, for groups, two trips to L2. So it is done once, and ahead of time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from cudnn_srelu.kernels.gemm.compat import sync_warps
from cudnn_srelu.kernels.gemm.stream_k import SplitTile, StreamK, assign_work, in_cluster, segment_of, split_tile_of
from cudnn_srelu.kernels.hopper.pairs import join_pair
from cudnn_srelu.kernels.schedule import Tile, Tiling, ceil_div, claim_tile, count_tiles, locate
from cudnn_srelu.kernels.tiles import given, wait_for_previous_kernel

_FIELDS = gl.constexpr(10)


class TileQueue(NamedTuple):
    fields: gl.shared_memory_descriptor  # of each slot in turn. The first is `last`, and zero once the work is done
    posted: gl.shared_memory_descriptor
    taken: gl.shared_memory_descriptor


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def place_in(barriers: gl.shared_memory_descriptor, position: gl.tensor) -> gl.tuple:
    """Returns a position's index in a ring of barriers, and the parity of the lap around it."""
    COUNT: gl.constexpr = barriers.shape[0]
    unsigned = position.to(gl.uint32)
    return (unsigned % COUNT).to(gl.int32), (unsigned // COUNT & 1).to(gl.int32)


@gluon.jit
def make_queue(SLOTS: gl.constexpr, READERS: gl.constexpr) -> TileQueue:
    fields = gl.allocate_shared_memory(gl.int32, [SLOTS * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return TileQueue(fields, make_barriers(SLOTS, 1), make_barriers(SLOTS, READERS))


@gluon.jit
def _await_room(queue: TileQueue, number: gl.tensor) -> gl.tensor:
    slot, lap = place_in(queue.taken, number)
    mbarrier.wait(queue.taken.index(slot), lap ^ 1)
    return slot


@gluon.jit
def _post(queue: TileQueue, slot: gl.tensor, fields: gl.tuple) -> None:
    for field in gl.static_range(len(fields)):
        value = gl.full((1,), fields[field], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        queue.fields.index(slot * _FIELDS + field).store(value)
    mbarrier.arrive(queue.posted.index(slot))


@gluon.jit
def _describe(tiling: Tiling, stream_k: StreamK, tile: Tile, first: gl.tensor, last: gl.tensor) -> gl.tuple:
    """Returns a segment's fields. Corners count tiles where they can, since vectorized stores must see multiples."""
    first_row = tile.first_row if given(tiling.table) else tile.first_row // tiling.tile_m
    return last, first, tile.batch, first_row, tile.row_end, in_cluster(stream_k, tile.first_column // tiling.tile_n)


@gluon.jit
def post_segments(queue: TileQueue, tiling: Tiling, stream_k: StreamK) -> None:
    """Runs the scheduler warp, which posts each of this block's segments and then an empty one.

    Groups' tiles differ in cost, and SMs in their share of memory's bandwidth. So whichever block is ready claims
    the next of those tiles, unless they may be cut. A tile's bits do not depend on who computes it.
    """
    join_pair(stream_k)
    if given(tiling.table) and not tiling.follows:
        wait_for_previous_kernel()
    row_tiles, column_tiles = count_tiles(tiling)
    column_tiles = ceil_div(column_tiles, stream_k.cluster)
    if given(tiling.table) and not given(stream_k.parts):
        DEALT: gl.constexpr = queue.posted.shape[0] + 1  # waves; an early block would claim all these before it is busy
        number, slot, index = 0, 0, gl.program_id(0)
        while index < row_tiles * column_tiles:
            tile = locate(tiling, index, row_tiles, column_tiles)
            _post(queue, slot, _describe(tiling, stream_k, tile, 0, stream_k.chunks))
            number += 1
            slot = _await_room(queue, number)
            index = index + gl.num_programs(0) if number < DEALT else DEALT * gl.num_programs(0) + claim_tile(tiling)
    else:
        work = assign_work(row_tiles * column_tiles, stream_k)
        for number in range(work.segments):
            index, first, last = segment_of(work, stream_k, number)
            fields = _describe(tiling, stream_k, locate(tiling, index, row_tiles, column_tiles), first, last)
            if given(stream_k.parts):
                fields += split_tile_of(work, stream_k, index)
            _post(queue, _await_room(queue, number), fields)
        slot = _await_room(queue, work.segments)
    _post(queue, slot, (0,))


@gluon.jit
def _read(queue: TileQueue, slot: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return queue.fields.index(slot * _FIELDS + FIELD).load(LAYOUT).item()


@gluon.jit
def has_segment(queue: TileQueue, number: gl.tensor) -> gl.tensor:
    """Tells whether the block has a segment of this number, once the scheduler has posted that."""
    slot, lap = place_in(queue.posted, number)
    mbarrier.wait(queue.posted.index(slot), lap)
    return _read(queue, slot, 0) != 0


@gluon.jit
def take_segment(queue: TileQueue, tiling: Tiling, number: gl.tensor) -> gl.tuple:
    """Reads a segment and frees its slot. Returns its tile, the range of its chunks, and how the tile is split."""
    slot, fields = place_in(queue.posted, number)[0], ()
    for field in gl.static_range(_FIELDS):
        fields += (_read(queue, slot, field),)
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(queue.taken.index(slot))
    last, first, batch, first_row, row_end, column = fields[:6]
    if not given(tiling.table):
        first_row, row_end = first_row * tiling.tile_m, tiling.m
    row_end = gl.minimum(row_end, first_row + tiling.tile_m)
    tile = Tile(batch, 0 * batch if tiling.contiguous else batch, first_row, row_end, column * tiling.tile_n)
    return tile, first, last, SplitTile(*fields[6:])
