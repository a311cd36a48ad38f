"""Stream-K: the tiles of the last, partial wave are cut along K and shared by all blocks.

Each block takes its share last, when the memory system is quiet and the sums are exchanged quickly.
Whichever block finishes a tile last adds the parts in the order of K. Nobody waits, and the bits never vary.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.hopper.compat import sync_warpgroup
from cudnn_srelu.kernels.schedule import Tiling, ceil_div, count_tiles
from cudnn_srelu.kernels.tiles import given, indices, wait_for_previous_kernel


class Split(NamedTuple):
    chunks: gl.tensor  # along K, in a whole tile
    smallest_share: gl.tensor  # in chunks; bounds the number of parts
    slack: gl.tensor  # chunks that take as long as handing in a part
    parts: gl.tensor | None  # fp32
    arrivals: gl.tensor | None  # int32 counters, zero at launch


class Work(NamedTuple):
    """One block's work: `waves` whole tiles, then the chunks `[start, end)` of the shared ones, a segment for each."""

    row_tiles: gl.tensor
    column_tiles: gl.tensor
    shared_tiles: gl.tensor
    span: gl.tensor  # a shared tile's length in the stream, padding included
    share: gl.tensor
    start: gl.tensor
    end: gl.tensor
    waves: gl.tensor
    segments: gl.tensor


@gluon.jit
def my_work(tiling: Tiling, split: Split) -> Work:
    if given(tiling.table) and not tiling.follows:
        wait_for_previous_kernel()
    row_tiles, column_tiles = count_tiles(tiling)
    blocks = gl.num_programs(0)
    waves, shared_tiles = row_tiles * column_tiles // blocks, row_tiles * column_tiles % blocks
    share = gl.maximum(ceil_div(shared_tiles * split.chunks, blocks), split.smallest_share)
    # A share that straddles two tiles is handed in twice. Where it costs little, tiles are padded to whole shares.
    even_share = gl.maximum(ceil_div(split.chunks, blocks // gl.maximum(shared_tiles, 1)), share)
    is_even = even_share <= share + split.slack
    share = gl.where(is_even, even_share, share)
    span = gl.where(is_even, ceil_div(split.chunks, share) * share, split.chunks)
    start = gl.program_id(0) * share
    end = gl.minimum(start + share, shared_tiles * span)
    cut = gl.where(start < end, ceil_div(end, span) - start // span, 0)
    return Work(row_tiles, column_tiles, shared_tiles, span, share, start, end, waves, waves + cut)


@gluon.jit
def segment_of(work: Work, split: Split, segment: gl.tensor) -> gl.tuple:
    """The tile, and the range of its chunks."""
    shared = work.start // work.span + segment - work.waves
    whole = work.shared_tiles + segment * gl.num_programs(0) + gl.program_id(0)
    is_cut = segment >= work.waves
    first = gl.where(is_cut, gl.maximum(work.start - shared * work.span, 0), 0)
    last = gl.where(is_cut, gl.minimum(work.end - shared * work.span, split.chunks), split.chunks)
    return gl.where(is_cut, shared, whole), first, last


@gluon.jit
def _places(sums: gl.tuple, start: gl.tensor) -> gl.tuple:
    """Where each of a warpgroup's sums lies in its part."""
    places = ()
    for each in gl.static_range(len(sums)):
        rows, tokens = indices(sums[each], 0)[:, None], indices(sums[each], 1)[None, :]
        places += (start + (tokens // 8 * 512 + rows * 8 + tokens % 8),)
        start += sums[each].numel
    return places


@gluon.jit
def combine_parts(
    sums: gl.tuple,
    work: Work,
    split: Split,
    tile: gl.tensor,
    PART: gl.constexpr,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> gl.tuple:
    """Hands in this warpgroup's `PART` sums of a tile. Returns whether it was the last, and then the whole sums."""
    IN_FLIGHT: gl.constexpr = 4 if PART <= 64 * 32 else 2 if PART <= 64 * 64 else 1
    # Blocks and tiles both advance along the stream, so their sum names a segment.
    places = _places(sums, split.parts + (tile * GROUPS + GROUP) * PART)
    for each in gl.static_range(len(sums)):
        gl.store(places[each] + gl.program_id(0) * GROUPS * PART, sums[each], cache_modifier=".cg")
    sync_warpgroup()
    first_block, last_block = tile * work.span // work.share, ((tile + 1) * work.span - 1) // work.share
    is_last = gl.atomic_add(split.arrivals + tile * GROUPS + GROUP, 1, sem="acq_rel") == last_block - first_block
    if is_last:
        sums = [gl.zeros_like(own) for own in sums]
        for first in range(first_block, last_block + 1, IN_FLIGHT):
            totals = ()
            for each in gl.static_range(len(sums)):
                total = sums[each]
                for ahead in gl.static_range(IN_FLIGHT):
                    part = places[each] + (first + ahead) * GROUPS * PART
                    total += gl.load(part, first + ahead <= last_block, other=0.0, cache_modifier=".cg")
                totals += (total,)
            sums = totals
    return is_last, sums
