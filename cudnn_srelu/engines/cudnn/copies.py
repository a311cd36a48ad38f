"""Copies in the workspace, for tensors that cuDNN cannot use where they lie or that M's bucket outgrows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from cudnn_srelu.formats import ceil_div, round_up, swizzled_shape, swizzled_strides
from cudnn_srelu.graph.declarations import POINTER_ALIGNMENT, Axes, declare, in_whole_atoms
from cudnn_srelu.problem import ROLES, Matrix, Problem, Scales, Tensors, Vector

Layout = Matrix | Scales | Vector

OPERANDS = ("a", "sfa", "b", "sfb")
REDUCTIONS = tuple(name for name, role in ROLES.items() if role.written and role.kind == "vector")
# One value of these is not shared among rows: the zeros that pad `prob` keep added rows out of amax.
NEVER_SHARED = ("prob", "dprob")
SLOT_ALIGNMENT = 256

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Box(NamedTuple):
    """A strided view, from a tensor's first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this view of `tensor` as integers, which torch can copy and clear whatever format they hold."""
        bits = tensor.view(_INTEGERS[tensor.element_size()])
        return bits.as_strided(self.shape, self.strides, bits.storage_offset() + self.offset)


class Slot(NamedTuple):
    start: int
    size: int

    def of(self, workspace: torch.Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return workspace[self.start : self.start + self.size].view(dtype)


class Allocator:
    """Lays out a workspace."""

    def __init__(self, start: int = 0) -> None:
        self.end = round_up(start, SLOT_ALIGNMENT)

    def take(self, size: int) -> Slot:
        slot = Slot(self.end, size)
        self.end += round_up(size, SLOT_ALIGNMENT)
        return slot


def fit(problem: Problem, m: int, any_operands: bool = False) -> Problem:
    """Returns the problem with `m` rows, in layouts that cuDNN takes. With `any_operands`, A and B may keep theirs."""
    fitted = replace(problem, m=m, k=problem.k or 32, expected_m=None, exact=False)
    layouts: dict[str, Any] = {}
    for role in problem.roles:
        size = _stored_extent(fitted, role)
        resized = size != _stored_extent(problem, role)
        if not (any_operands and role in OPERANDS) or resized:
            layouts[role] = _fit_layout(role, getattr(problem, role), size, resized)
    return replace(fitted, **layouts)


def _stored_extent(problem: Problem, role: str) -> Axes:
    """Returns a role's size in memory. A value that all rows or columns share stays one, which cuDNN broadcasts."""
    layout, (batch, rows, columns) = getattr(problem, role), problem.extent(role)
    if isinstance(layout, Vector) and not layout.stride and role not in NEVER_SHARED:
        return batch, 1, 1
    return batch, rows, columns


def _fit_layout(role: str, layout: Layout, size: Axes, resized: bool) -> Layout:
    batch, rows, columns = size
    if isinstance(layout, Scales):
        return Scales(layout.element, layout.block, swizzled_strides(rows, ceil_div(columns, layout.block)))
    if isinstance(layout, Vector):
        length = rows * columns
        batch_stride = round_up(length, 8) if length > 1 or role in NEVER_SHARED else 1
        return Vector(layout.element, int(length > 1), batch_stride if batch > 1 and layout.batch_stride else 0)
    if not resized and _has_aligned_gaps(layout, size):
        return layout
    return Matrix.compact(layout.element, rows, columns, layout.column_major)


def _has_aligned_gaps(matrix: Matrix, size: Axes) -> bool:
    """Tells whether a matrix is a compact array but for padding that keeps each line and batch aligned."""
    (_, rows, columns), (step, pitch, batch_stride) = size, matrix.strides
    length, lines = rows, columns
    if not matrix.column_major:
        step, pitch, length, lines = pitch, step, columns, rows
    aligned = all(each * matrix.element.dtype.itemsize % POINTER_ALIGNMENT == 0 for each in (pitch, batch_stride))
    ordered = step == 1 and pitch * matrix.element.packing >= length and batch_stride >= pitch * lines
    return aligned and ordered and matrix.alignment >= POINTER_ALIGNMENT


@dataclass(frozen=True)
class Copy:
    role: str
    dtype: torch.dtype
    slot: Slot
    boxes: list[tuple[Box, Box]]  # in the caller's tensor, and in the copy
    only_if_misaligned: bool  # a Problem does not say how a vector is aligned


class Copies:
    """Turns the tensors of `problem` into those of `fitted`, and brings the results back.

    Whatever a copy has beyond the original is zero: rows of A, their scales and their `prob`, and padded scale blocks.
    """

    def __init__(self, problem: Problem, fitted: Problem, memory: Allocator, any_operands: bool = False) -> None:
        moves = {role: _move(problem, fitted, role, any_operands) for role in problem.roles}
        padded = [role for role, move in moves.items() if move == "pad" and not ROLES[role].written]
        others = [role for role, move in moves.items() if move != "none" and role not in padded]

        def copy_of(role: str) -> Copy:
            old, new, size = getattr(problem, role), getattr(fitted, role), _stored_extent(problem, role)
            if isinstance(new, Vector) and not new.batch_stride:
                size = (1, size[1], size[2])
            boxes = list(zip(_boxes(old, size), _boxes(new, size), strict=True))
            if role == "group_rows":  # cuDNN wants each expert's first row, which is where the previous one ends
                boxes = [(Box((problem.l - 1,), (old.batch_stride,)), Box((problem.l - 1,), (1,), offset=1))]
            slot = memory.take(declare(fitted, role).span)
            return Copy(role, new.element.dtype, slot, boxes, moves[role] == "align")

        start = memory.end
        self._copies = [copy_of(role) for role in padded]
        self._padded = Slot(start, memory.end - start)
        self._copies += [copy_of(role) for role in others]
        accumulated = {role: declare(fitted, role) for role in REDUCTIONS if role in moves}
        self._reductions = {role: Box(each.dim, each.stride) for role, each in accumulated.items()}
        self._sfd_padding = _whole_atoms(problem) if moves.get("sfd") == "pad" else None

    def enter(self, tensors: Tensors, workspace: torch.Tensor) -> Tensors:
        if self._padded.size:
            self._padded.of(workspace).zero_()
        placed = dict(tensors)
        for copy in self._copies:
            original = tensors[copy.role]
            if copy.only_if_misaligned and original.data_ptr() % POINTER_ALIGNMENT == 0:
                continue
            placed[copy.role] = copy.slot.of(workspace, copy.dtype)
            if not ROLES[copy.role].written:
                for outer, inner in copy.boxes:
                    inner.of(placed[copy.role]).copy_(outer.of(original))
        for role, box in self._reductions.items():
            box.of(placed[role]).zero_()
        return placed

    def leave(self, tensors: Tensors, placed: Tensors) -> None:
        if self._sfd_padding:
            self._sfd_padding.of(tensors["sfd"]).zero_()
        for copy in self._copies:
            original, result = tensors[copy.role], placed[copy.role]
            if ROLES[copy.role].written and result is not original:
                for outer, inner in copy.boxes:
                    outer.of(original).copy_(inner.of(result))


def _move(problem: Problem, fitted: Problem, role: str, any_operands: bool) -> str:
    """Says why a tensor is copied: to "pad" it, to "rearrange" it, perhaps to "align" it, or for "none"."""
    old, new, size = getattr(problem, role), getattr(fitted, role), _stored_extent(problem, role)
    batch, rows, columns = size
    if size != _stored_extent(fitted, role) or role == "group_rows":
        return "pad"
    if any_operands and role in OPERANDS:
        return "none"
    if isinstance(old, Scales) and _has_harmful_padding(role, rows, ceil_div(columns, old.block)):
        return "pad"
    if isinstance(old, Vector):
        same = (rows * columns == 1 or old.stride == new.stride) and (
            batch == 1 or old.batch_stride == new.batch_stride
        )
        return "align" if same else "rearrange"
    return "none" if old == new else "rearrange"


def _has_harmful_padding(role: str, rows: int, blocks: int) -> bool:
    """Tells whether scales need a copy: cuDNN multiplies by padded blocks, NaN or not, and may not write SFD's."""
    padded_rows, padded_blocks = in_whole_atoms(rows, blocks)
    return blocks < padded_blocks or (ROLES[role].written and rows < padded_rows)


def _boxes(layout: Layout, size: Axes) -> Iterator[Box]:
    """Yields views that cover `size` and nothing more."""
    batch, rows, columns = size
    if not batch * rows * columns:
        return
    if isinstance(layout, Vector):
        yield Box((rows * columns, batch), (layout.stride, layout.batch_stride))
    elif isinstance(layout, Matrix):
        packing = layout.element.packing
        shape = (rows // packing, columns) if layout.column_major else (rows, columns // packing)
        yield Box((*shape, batch), layout.strides)
    else:
        blocks = ceil_div(columns, layout.block)
        rows_in_group, groups, _, blocks_in_atom, _, _ = swizzled_shape(rows, blocks, batch)
        row_runs, block_runs = _runs(rows, (rows_in_group, groups)), _runs(blocks, (blocks_in_atom,))
        for (row_shape, row_start), (block_shape, block_start) in itertools.product(row_runs, block_runs):
            offset = sum(i * stride for i, stride in zip((*row_start, *block_start, 0), layout.strides, strict=True))
            yield Box((*row_shape, *block_shape, batch), layout.strides, offset)


def _runs(count: int, radices: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cuts `range(count)` into (shape, start) boxes over its digits, lowest first: 165 rows are 128, 32 and 5."""
    digits = []
    for radix in radices:
        count, digit = divmod(count, radix)
        digits.append(digit)
    digits.append(count)
    for axis, digit in enumerate(digits):
        if digit:
            higher = digits[axis + 1 :]
            yield (*radices[:axis], digit, *[1] * len(higher)), (*[0] * (axis + 1), *higher)


def _whole_atoms(problem: Problem) -> Box | None:
    if problem.sfd is None or not problem.sfd.padded:
        return None
    shape = swizzled_shape(problem.m, ceil_div(problem.n, problem.sfd.block), problem.row_batches)
    return Box(shape, problem.sfd.strides)
