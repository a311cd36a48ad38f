"""Jobs that work expert by expert around a contiguous GEMM. Whatever the offsets hold, they stay in bounds."""

from typing import NamedTuple

import triton
import triton.language as tl

from cudnn_srelu.kernels.memory import VectorRef, wide

ATOM = tl.constexpr(512)  # bytes of swizzled scales
STACKED = tl.constexpr(32768)  # bytes that one program copies
SUMMED = tl.constexpr(64)  # columns that one program adds up


class Groups(NamedTuple):
    offsets: VectorRef
    count: tl.tensor
    m: tl.tensor
    padded_count: tl.constexpr  # to a power of two


class ColumnSums(NamedTuple):
    """Holds a row of fp32 sums for each piece that the epilogue takes. An expert's rows follow one another."""

    pointer: tl.tensor
    n: tl.tensor
    tile_m: tl.constexpr
    piece_rows: tl.constexpr
    pieces: tl.constexpr  # in a tile


@triton.jit
def column_sums_of(sums: ColumnSums, expert: tl.tensor, tile_row: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Returns where a piece's sums start.

    Adding the expert separates two tiles that begin in the same `tile_m` rows.
    """
    return sums.pointer + wide((tile_row // sums.tile_m + expert) * sums.pieces + piece) * sums.n


@triton.jit
def _clamped_offsets(groups: Groups) -> tl.tensor:
    group = tl.arange(0, groups.padded_count)
    offsets = tl.load(groups.offsets.pointer + group * groups.offsets.batch_stride, group < groups.count, other=0)
    return tl.minimum(tl.maximum(offsets, 0), groups.m)


@triton.jit
def _rows_of(offsets: tl.tensor, expert: tl.tensor) -> tl.tuple:
    group = tl.arange(0, offsets.shape[0])
    return tl.max(tl.where(group < expert, offsets, 0)), tl.max(tl.where(group <= expert, offsets, 0))


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, size: tl.tensor, first: tl.tensor) -> None:
    for step in range(STACKED // 4096):
        index = first + step * 4096 + tl.arange(0, 4096)
        tl.store(target + index, tl.load(source + index, index < size), index < size)


@triton.jit
def stack(program: tl.tensor, addresses: VectorRef, groups: Groups, target: tl.tensor, size: tl.tensor) -> None:
    """Copies `size` bytes from each expert's address, one after the other. An idle expert's is never followed."""
    parts = tl.cdiv(size, STACKED).to(tl.int32)
    expert, first = program // parts, wide(program % parts) * STACKED
    start, end = _rows_of(_clamped_offsets(groups), expert)
    if start < end:
        address = tl.load(addresses.pointer + expert * addresses.batch_stride)
        place = target + wide(expert) * size
        if address % 16 == 0:
            _copy(tl.multiple_of((address & -16).to(tl.pointer_type(tl.uint8)), 16), place, size, first)
        else:
            _copy(address.to(tl.pointer_type(tl.uint8)), place, size, first)


@triton.jit
def sum_columns(program: tl.tensor, parts: ColumnSums, groups: Groups, sums: VectorRef) -> None:
    """Adds up each expert's pieces in a fixed order."""
    across = tl.cdiv(parts.n, SUMMED)
    expert, columns = program // across, program % across * SUMMED + tl.arange(0, SUMMED)
    start, end = _rows_of(_clamped_offsets(groups), expert)
    total = tl.zeros((16, SUMMED), tl.float32)
    for first in range(0, tl.cdiv(end - start, parts.tile_m) * parts.pieces, 16):
        piece = first + tl.arange(0, 16)[:, None]
        row = start + piece // parts.pieces * parts.tile_m + piece % parts.pieces * parts.piece_rows
        inside = (row < end) & (columns[None, :] < parts.n)
        total += tl.load(column_sums_of(parts, expert, start, piece) + columns[None, :], inside, other=0.0)
    pointers = sums.pointer + wide(expert) * sums.batch_stride + wide(columns) * sums.stride
    tl.store(pointers, tl.sum(total, 0).to(sums.pointer.dtype.element_ty), columns < parts.n)


@triton.jit
def order_scales_by_expert(
    program: tl.tensor, source: tl.tensor, target: tl.tensor, groups: Groups, panels: tl.tensor, ATOM_ROWS: tl.constexpr
) -> None:
    """Moves one atom of column-wise scales to the expert of its first row. The rows of no expert come last."""
    offsets, atoms = _clamped_offsets(groups), tl.cdiv(groups.m, ATOM_ROWS)
    panel, atom = program // atoms, program % atoms
    expert = tl.min(tl.where(offsets > atom * ATOM_ROWS, tl.arange(0, groups.padded_count), groups.count))
    start, end = _rows_of(offsets, expert)
    first, last = tl.cdiv(start, ATOM_ROWS), tl.where(expert < groups.count, tl.cdiv(end, ATOM_ROWS), atoms)
    place, within = first * panels + panel * (last - first) + atom - first, tl.arange(0, ATOM)
    tl.store(target + wide(place) * ATOM + within, tl.load(source + wide(program) * ATOM + within))
