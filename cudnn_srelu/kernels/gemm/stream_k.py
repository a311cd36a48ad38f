"""Stream-K: the tiles of the last, partial wave are cut along K and shared by all blocks.

If the tiles do not divide evenly, the wave before is shared out with them, which is two-tile stream-K. A share is then
longer than a tile, so a tile has two parts at most. A block takes its share backwards: first it hands in a tile's head,
and last it works on another's tail, whose head has long arrived. So it stores one part and loads one, with no
contention for either.

The blocks of a cluster take the same chunks of neighbouring tiles, so here they count as one block with one wide tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.schedule import ceil_div
from cudnn_srelu.kernels.tiles import given


class StreamK(NamedTuple):
    cluster: gl.constexpr  # blocks
    chunks: gl.tensor  # along K, in a whole tile
    smallest_share: gl.tensor  # in chunks; bounds the number of parts
    slack: gl.tensor  # chunks that take as long as handing in a part
    parts: gl.tensor | None  # fp32
    arrivals: gl.tensor | None  # int64: the counters of `parts.py`, which a job has cleared or the kernel opens


class Assignment(NamedTuple):
    """A block takes `waves` whole tiles, then the chunks `[start, end)` of the shared ones, a segment for each."""

    shared_tiles: gl.tensor
    span: gl.tensor  # a shared tile's length in the stream, padding included
    share: gl.tensor
    start: gl.tensor
    end: gl.tensor
    waves: gl.tensor
    segments: gl.tensor


class SplitTile(NamedTuple):
    """Says which blocks share a tile, and where they count their arrivals."""

    name: gl.tensor  # its counter; adding the program that starts a block's cluster gives the block's part
    first_block: gl.tensor
    last_block: gl.tensor
    finishers: gl.tensor  # how many of them, from the last one down, end on this tile and so can afford to wait


@gluon.jit
def own_block(stream_k: StreamK) -> gl.tensor:
    return gl.program_id(0) // stream_k.cluster


@gluon.jit
def in_cluster(stream_k: StreamK, wide: gl.tensor) -> gl.tensor:
    """Numbers this block's own tile, among those of a wide one."""
    return wide * stream_k.cluster + gl.program_id(0) % stream_k.cluster


@gluon.jit
def assign_work(tiles: gl.tensor, stream_k: StreamK) -> Assignment:
    blocks = gl.num_programs(0) // stream_k.cluster
    waves, shared_tiles = tiles // blocks, tiles % blocks
    allows_two_tile = (waves > 0) & (shared_tiles > 0) & given(stream_k.parts)
    share = gl.maximum(
        ceil_div(shared_tiles * stream_k.chunks, blocks), gl.where(allows_two_tile, 0, stream_k.smallest_share)
    )
    # Where it costs little, tiles are padded to whole shares, so that no share lies in two.
    even_share = gl.maximum(ceil_div(stream_k.chunks, blocks // gl.maximum(shared_tiles, 1)), stream_k.smallest_share)
    is_even = even_share <= share + stream_k.slack
    if allows_two_tile and not is_even:
        waves, shared_tiles, share = waves - 1, shared_tiles + blocks, share + stream_k.chunks
    share = gl.where(is_even, even_share, share)
    span = gl.where(is_even, ceil_div(stream_k.chunks, share) * share, stream_k.chunks)
    start = own_block(stream_k) * share
    end = gl.minimum(start + share, shared_tiles * span)
    cut = gl.where(start < end, ceil_div(end, span) - start // span, 0)
    return Assignment(shared_tiles, span, share, start, end, waves, waves + cut)


@gluon.jit
def assign_one_tile(tiles: gl.tensor) -> Assignment:
    """Where every tile has a block to itself, this saves the divisions."""
    count = (gl.program_id(0) < tiles).to(gl.int32)
    return Assignment(0, 1, 1, 0, 0, count, count)


@gluon.jit
def segment_of(work: Assignment, stream_k: StreamK, segment: gl.tensor) -> gl.tuple:
    """Returns a segment's tile, and the range of its chunks."""
    shared = work.start // work.span + work.segments - 1 - segment
    whole = work.shared_tiles + segment * (gl.num_programs(0) // stream_k.cluster) + own_block(stream_k)
    is_cut = segment >= work.waves
    first = gl.where(is_cut, gl.maximum(work.start - shared * work.span, 0), 0)
    last = gl.where(is_cut, gl.minimum(work.end - shared * work.span, stream_k.chunks), stream_k.chunks)
    return gl.where(is_cut, shared, whole), first, last


@gluon.jit
def split_tile_of(work: Assignment, stream_k: StreamK, tile: gl.tensor) -> gl.tuple:
    """Returns the fields of a `SplitTile`. Tiles and blocks advance together, so the lower number can name it."""
    first_block, last_block = tile * work.span // work.share, ((tile + 1) * work.span - 1) // work.share
    finishers = last_block - first_block + (first_block * work.share == tile * work.span).to(gl.int32)
    return in_cluster(stream_k, gl.minimum(tile, first_block)), first_block, last_block, finishers
