"""Expands the weights a slab at a time, and finds the tiles of the output that each slab serves."""

from typing import NamedTuple

import triton
import triton.language as tl

from cudnn_srelu.kernels.decode import load_values
from cudnn_srelu.kernels.jobs import ROWS, WIDTH, Extent, corner
from cudnn_srelu.kernels.memory import MatrixRef, wide
from cudnn_srelu.kernels.schedule import Tile, Tiling, ceil_div, locate
from cudnn_srelu.kernels.staging import StagedOperand, store_terms
from cudnn_srelu.kernels.tiles import given


class WeightSlab(NamedTuple):
    """Says which part of B is in the workspace. All are run-time values, so that slabs share their binaries."""

    first_batch: tl.tensor
    end_batch: tl.tensor
    first_column: tl.tensor  # of D, and so a row of B
    columns: tl.tensor  # whole tiles, unless they end at N
    batch_rows: tl.tensor  # from one batch to the next in the workspace


@triton.jit
def _row_tiles_before(table: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """Counts the row tiles of all earlier batches. A table lists them in order of batch, so this bisects it."""
    low, high = tl.full((), 0, tl.int32), tl.load(table)
    while low < high:
        middle = (low + high) >> 1
        is_earlier = tl.load(table + 4 + 4 * middle) < batch
        low, high = tl.where(is_earlier, middle + 1, low), tl.where(is_earlier, high, middle)
    return low


@triton.jit
def _has_rows(table: tl.tensor, batch: tl.tensor) -> tl.tensor:
    first = _row_tiles_before(table, batch)
    return tl.load(table + 4 + 4 * first, first < tl.load(table), other=-1) == batch


@triton.jit
def expand_slab(
    program: tl.tensor,
    source: MatrixRef,
    extent: Extent,
    staged: StagedOperand,
    slab: WeightSlab,
    table: tl.tensor | None,
) -> None:
    """This job stages a slab in bf16. A batch that has no tile in the `table` is neither read nor written."""
    place, first_row, first_k = corner(program, slab.columns, staged.pitch, ROWS, WIDTH)
    batch = slab.first_batch + place
    if _has_rows(table, batch) if given(table) else True:
        rows, columns = first_row + tl.arange(0, ROWS), first_k + tl.arange(0, WIDTH)[None, :]
        values = load_values(source, batch, slab.first_column + rows, extent.rows, first_k, extent.k, WIDTH)
        inside = (rows[:, None] < slab.columns) & (columns < staged.pitch)
        store_terms(staged, values, wide(place) * slab.batch_rows + rows[:, None], columns, inside)


@triton.jit
def count_slab_tiles(tiling: Tiling, slab: WeightSlab) -> tl.tuple:
    """Returns a slab's first row tile, and how many tiles it has along M and along N."""
    if given(tiling.table):
        first, end = _row_tiles_before(tiling.table, slab.first_batch), _row_tiles_before(tiling.table, slab.end_batch)
    else:
        per_batch = ceil_div(tiling.m, tiling.tile_m)
        first, end = slab.first_batch * per_batch, slab.end_batch * per_batch
    return first, end - first, ceil_div(slab.columns, tiling.tile_n)


@triton.jit
def locate_in_slab(
    tiling: Tiling,
    slab: WeightSlab,
    index: tl.tensor,
    first_row_tile: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
) -> Tile:
    """Returns the place in the whole output of one of a slab's tiles."""
    tile = locate(tiling, index, row_tiles, column_tiles, first_row_tile)
    return Tile(tile.batch, tile.row_batch, tile.first_row, tile.row_end, slab.first_column + tile.first_column)
