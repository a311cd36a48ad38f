"""Numbers the output's tiles and finds each one's place, for dense, masked and contiguous groups alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from cudnn_srelu.kernels.memory import VectorRef
from cudnn_srelu.kernels.tiles import given

# Row tiles are visited in bands at most this tall, so that the tiles of one wave share their operands in L2.
BAND = tl.constexpr(16)
# A row of A has more bytes than one of the weights, so a dense GEMM reads less in waves that are wider than tall.
_ROWS_IN_A_DENSE_BAND = tl.constexpr(2048)
TABLE_PROGRAMS = tl.constexpr(4)  # programs that fill in a table of row tiles


class Tiling(NamedTuple):
    m: tl.tensor
    n: tl.tensor
    batches: tl.tensor
    # Where the groups' sizes are on the device, `fill_tile_table` has filled this in: the number of row tiles, two
    # counters of claimed tiles, then from element 4 on, each row tile's batch, first row and end row.
    table: tl.tensor | None
    contiguous: tl.constexpr
    tile_m: tl.constexpr
    tile_n: tl.constexpr
    # In a layer, the first GEMM lets the second start only once it has itself waited. So when the second starts, all
    # but its A is settled, and it need not wait to read its table and weights.
    leads: tl.constexpr = False
    follows: tl.constexpr = False


class Tile(NamedTuple):
    batch: tl.tensor  # of B
    row_batch: tl.tensor  # of whatever is indexed by row
    first_row: tl.tensor
    row_end: tl.tensor  # where its group ends, which may be past the tile
    first_column: tl.tensor


def table_bytes(row_tiles: int) -> int:
    return 16 * (row_tiles + 1)


@triton.jit
def ceil_div(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return (value + divisor - 1) // divisor


@triton.jit
def count_tiles(tiling: Tiling) -> tl.tuple:
    """Counts the tiles along M, for all batches together, and those along N."""
    row_tiles = tl.load(tiling.table) if given(tiling.table) else ceil_div(tiling.m, tiling.tile_m) * tiling.batches
    return row_tiles, ceil_div(tiling.n, tiling.tile_n)


@triton.jit
def claim_tile(tiling: Tiling) -> tl.tensor:
    """Claims a tile, and returns how many claims came before. A layer's two GEMMs may share their table."""
    return tl.atomic_add(tiling.table + (2 if tiling.follows else 1), 1, sem="relaxed")


@triton.jit
def locate(
    tiling: Tiling, index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, first_row_tile: tl.tensor = 0
) -> Tile:
    TALL: tl.constexpr = BAND if given(tiling.table) else min(BAND, _ROWS_IN_A_DENSE_BAND // tiling.tile_m)
    band, within = index // (TALL * column_tiles), index % (TALL * column_tiles)
    height = tl.minimum(row_tiles - band * TALL, TALL)
    return tile_at(tiling, band * TALL + within % height + first_row_tile, within // height)


@triton.jit
def tile_at(tiling: Tiling, row_tile: tl.tensor, column_tile: tl.tensor) -> Tile:
    if not given(tiling.table):
        per_batch = ceil_div(tiling.m, tiling.tile_m)
        batch, first_row, row_end = row_tile // per_batch, row_tile % per_batch * tiling.tile_m, tiling.m
    else:
        entry = tiling.table + 4 + 4 * row_tile
        batch, first_row, row_end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return Tile(batch, 0 * batch if tiling.contiguous else batch, first_row, row_end, column_tile * tiling.tile_n)


@triton.jit
def rows_in_groups(group_rows: VectorRef, batch: tl.tensor, groups: tl.tensor, CONTIGUOUS: tl.constexpr) -> tl.tensor:
    """Finds where the rows that belong to some group end, in one batch of A or D. It is not clamped to M."""
    if CONTIGUOUS:
        ends = tl.zeros((128,), tl.int32)
        for first in range(0, groups, 128):
            group = first + tl.arange(0, 128)
            pointers = group_rows.pointer + group * group_rows.batch_stride
            ends = tl.maximum(ends, tl.load(pointers, group < groups, other=0))
        end = tl.max(ends)
    else:
        end = tl.load(group_rows.pointer + batch * group_rows.batch_stride)
    return end


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def fill_tile_table(program: tl.tensor, table: tl.tensor, tile_m: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """Lists the row tiles, given each group's first row and end row. The programs take turns at a group's tiles."""
    tiles = ceil_div(tl.maximum(end - start, 0), tile_m)
    entries = table + 4 + 4 * (tl.cumsum(tiles, 0) - tiles)
    tl.store(table + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 0, tl.sum(tiles), 0), program == 0)
    for tile in range(program, tl.max(tiles), TABLE_PROGRAMS):
        tl.store(entries + 4 * tile, tl.arange(0, tiles.shape[0]), tile < tiles)
        tl.store(entries + 4 * tile + 1, start + tile * tile_m, tile < tiles)
        tl.store(entries + 4 * tile + 2, end, tile < tiles)


@triton.jit
def list_row_tiles(
    program: tl.tensor,
    group_rows: VectorRef,
    m: tl.tensor,
    groups: tl.tensor,
    table: tl.tensor,
    tile_m: tl.tensor,
    CONTIGUOUS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """This job fills in the table of row tiles. Whatever `group_rows` holds, the rows listed are in bounds."""
    group = tl.arange(0, GROUPS)
    pointers = group_rows.pointer + group * group_rows.batch_stride
    end = tl.minimum(tl.maximum(tl.load(pointers, group < groups, other=0), 0), m)
    start = tl.zeros_like(end)
    if CONTIGUOUS:
        previous = tl.load(pointers - group_rows.batch_stride, (group > 0) & (group < groups), other=0)
        start = tl.associative_scan(tl.minimum(tl.maximum(previous, 0), m), 0, _larger)
    fill_tile_table(program, table, tile_m, start, end)
