"""How kernels see a Problem's tensors, and how they read them whatever the layout."""

from typing import NamedTuple

import triton
import triton.language as tl


class ScalesRef(NamedTuple):
    pointer: tl.tensor  # uint8
    strides: tuple[tl.tensor, ...]  # of the six documented axes
    element: tl.constexpr
    block: tl.constexpr


class MatrixRef(NamedTuple):
    pointer: tl.tensor  # uint8 for FP4 and FP8
    row_stride: tl.tensor
    column_stride: tl.tensor
    batch_stride: tl.tensor
    element: tl.constexpr
    column_major: tl.constexpr
    in_words: tl.constexpr  # every row is whole, aligned 32-bit words, and the strides count those
    scales: ScalesRef | None


class VectorRef(NamedTuple):
    pointer: tl.tensor
    stride: tl.tensor
    batch_stride: tl.tensor


@triton.constexpr_function
def per_word(element: str) -> int:
    return 8 if element == "e2m1" else 4


@triton.jit
def wide(index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64)


@triton.jit
def offset_of(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Multiplies an index by a stride in 64 bits. Neither is negative, and saying so makes one instruction of five."""
    return _natural(index) * _natural(stride)


@triton.jit
def _natural(number: tl.tensor) -> tl.tensor:
    number = tl.core.to_tensor(number)
    return wide(number.to(tl.uint32, bitcast=True)) if number.dtype == tl.int32 else number


@triton.jit
def element_pointers(matrix: MatrixRef, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    start = matrix.pointer + wide(batch) * matrix.batch_stride
    return start + wide(columns) * matrix.column_stride + offset_of(rows, matrix.row_stride)


@triton.jit
def scale_pointers(scales: ScalesRef, batch: tl.tensor, rows: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    s = scales.strides
    row_offsets = (rows & 31) * wide(s[0]) + (rows >> 5 & 3) * wide(s[1]) + (rows >> 7) * wide(s[2])
    return scales.pointer + wide(batch) * s[5] + row_offsets + (blocks % 4 * wide(s[3]) + blocks // 4 * wide(s[4]))


@triton.jit
def load_vector(vector: VectorRef, batch: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    pointers = vector.pointer + wide(batch) * vector.batch_stride + wide(positions) * vector.stride
    return tl.load(pointers, positions < end, other=0.0).to(tl.float32)


@triton.jit
def load_scale_codes(
    scales: ScalesRef,
    batch: tl.tensor,
    rows: tl.tensor,
    row_end: tl.tensor,
    first_k: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads the scale bytes of `WIDTH` columns, with zero in place of padding, which is never read."""
    blocks = (first_k // scales.block + tl.arange(0, WIDTH // scales.block))[None, :]
    inside = (rows[:, None] < row_end) & (blocks * scales.block < k)
    return tl.load(scale_pointers(scales, batch, rows[:, None], blocks), inside, other=0)


@triton.jit
def load_words(
    matrix: MatrixRef,
    batch: tl.tensor,
    rows: tl.tensor,
    row_end: tl.tensor,
    first_k: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads `WIDTH` columns of FP4 or FP8 as int32 words in k-major order, with zero outside the matrix."""
    PER_WORD: tl.constexpr = per_word(matrix.element)
    words = tl.multiple_of(first_k // PER_WORD, WIDTH // PER_WORD) + tl.arange(0, WIDTH // PER_WORD)
    if matrix.in_words:
        inside = (rows[:, None] < row_end) & (words[None, :] < k // PER_WORD)
        packed = tl.load(element_pointers(matrix, batch, rows[:, None], words[None, :]), inside, other=0)
    else:
        NIBBLES: tl.constexpr = matrix.element == "e2m1" and matrix.column_major
        PARTS: tl.constexpr = 8 if NIBBLES else 4
        row = rows[:, None]
        packed = tl.zeros((rows.shape[0], WIDTH // PER_WORD), tl.int32)
        for part in tl.static_range(PARTS):
            column = words[None, :] * PARTS + part
            inside = (row < row_end) & (column < k // (PER_WORD // PARTS))
            stored = tl.load(element_pointers(matrix, batch, row // 2 if NIBBLES else row, column), inside, other=0)
            stored = stored.to(tl.int32)
            packed |= (stored >> row % 2 * 4 & 15 if NIBBLES else stored) << 32 // PARTS * part
    return packed


@triton.jit
def load_unaligned_words(
    matrix: MatrixRef, batch: tl.tensor, rows: tl.tensor, first_k: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Does `load_words` for k-major rows that start at any byte. It touches up to seven bytes beside each row."""
    PER_WORD: tl.constexpr = per_word(matrix.element)
    starts = element_pointers(matrix, batch, rows[:, None], first_k // (PER_WORD // 4)).to(tl.int64, bitcast=True)
    words = tl.arange(0, WIDTH // PER_WORD)[None, :]
    bits_left = (tl.minimum(k - first_k, WIDTH) - PER_WORD * words) * (32 // PER_WORD)
    aligned = (starts & -4).to(tl.pointer_type(tl.int32), bitcast=True) + words
    low, high = tl.load(aligned, bits_left > 0), tl.load(aligned + 1, bits_left > 0)
    # The funnel shift takes its amount modulo 32.
    ASM: tl.constexpr = "shf.r.wrap.b32 $0, $1, $2, $3;"
    shifted = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [low, high, 8 * starts.to(tl.int32)], tl.int32, True, 1)
    return shifted & tl.where(bits_left >= 32, -1, (1 << tl.minimum(tl.maximum(bits_left, 0), 31)) - 1)
