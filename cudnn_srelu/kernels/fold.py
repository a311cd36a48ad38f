"""Folds MXFP4's scales into E5M2 codes, exactly, so that the FP8 tensor cores can take it.

With one power of two taken out of a row, `e2m1 * 2^s` is an E5M2 number for 29 values of `s`. A non-zero block
outside that window is a stray. Its column of blocks is zeroed in the whole panel of 128 rows and flagged, and the
GEMM adds the flagged columns afterwards in bf16, from the original operands.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cudnn_srelu.kernels.decode import decode_byte
from cudnn_srelu.kernels.jobs import Extent, place
from cudnn_srelu.kernels.memory import Matrix, load_scale_codes, load_words, scale_pointers, wide

PANEL = tl.constexpr(128)
BLOCK = tl.constexpr(32)
WIDTH = tl.constexpr(128)  # columns for each program
# 6 * 2^13 is E5M2's last binade, and 0.5 * 2^-15 its smallest number.
HIGHEST_SHIFT = tl.constexpr(13)
LOWEST_SHIFT = tl.constexpr(-15)
# Rows' units stay within 2^±60, so that the product of two is a normal fp32 number.
UNIT_RANGE = tl.constexpr(60)


class Folded(NamedTuple):
    """What the GEMM needs beside the codes. Both arrays cover whole panels."""

    source: Matrix | None
    units: tl.tensor  # fp32, (batch, rows): the power of two taken out
    strays: tl.tensor  # uint8, (batch, panels, blocks)


@triton.jit
def _larger_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four low nibbles picks one of eight bytes."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def find_units(program: tl.tensor, folded: Folded, extent: Extent) -> None:
    """A job for each panel, which reads its swizzled scales as words of four blocks."""
    ATOMS: tl.constexpr = 32
    panels, blocks = tl.cdiv(extent.rows, PANEL), tl.cdiv(extent.k, BLOCK)
    start = scale_pointers(folded.source.scales, program // panels, program % panels * PANEL, 0)
    start = tl.multiple_of(start, 16)
    largest = tl.zeros((ATOMS, PANEL), tl.int32)
    for first in range(0, tl.cdiv(blocks, 4), ATOMS):
        atom = first + tl.arange(0, ATOMS)[:, None]
        pointers = start.to(tl.pointer_type(tl.int32)) + atom * PANEL + tl.arange(0, PANEL)[None, :]
        words = tl.load(pointers, 4 * atom < blocks, other=0) << 8 * tl.minimum(tl.maximum(4 * atom + 4 - blocks, 0), 3)
        largest = _larger_halves(largest, _larger_halves(words, words << 8))  # the top byte of each half decides
    largest = tl.max(tl.maximum(largest >> 8 & 255, largest >> 24 & 255), 0)
    unit = tl.minimum(tl.maximum(largest - HIGHEST_SHIFT, 127 - UNIT_RANGE), 127 + UNIT_RANGE)
    row = tl.arange(0, PANEL) % 4 * 32 + tl.arange(0, PANEL) // 4
    tl.store(folded.units + wide(program) * PANEL + row, decode_byte(unit, "e8m0"))


@triton.jit
def _magnitudes(scale: tl.tensor, PAIRS: tl.constexpr, MORE_PAIRS: tl.constexpr) -> tl.tensor:
    """Four fp16 numbers times `scale`, as E5M2: that is the top byte of fp16."""
    ASM: tl.constexpr = """{
        .reg .b32 scale, low, high;
        mov.b32 scale, {$1, $1};
        mul.f16x2 low, scale, $2;
        mul.f16x2 high, scale, $3;
        prmt.b32 $0, low, high, 0x7531;
    }"""
    return tl.inline_asm_elementwise(ASM, "=r,h,r,r", [scale, PAIRS, MORE_PAIRS], tl.int32, True, 1)


@triton.jit
def fold(program: tl.tensor, folded: Folded, extent: Extent, target: tl.tensor, pitch: tl.tensor) -> None:
    """Writes rows of `pitch` words. Within each 128 of K the order changes, in the same way for both operands."""
    BLOCKS: tl.constexpr = WIDTH // BLOCK
    batch, first_row, row_end, first_k = place(program, extent, 4 * pitch, PANEL, WIDTH)
    rows = first_row + tl.arange(0, PANEL)
    words = tl.reshape(load_words(folded.source, batch, rows, row_end, first_k, extent.k, WIDTH), (PANEL, BLOCKS, 4))
    codes = load_scale_codes(folded.source.scales, batch, rows, row_end, first_k, extent.k, WIDTH).to(tl.int32)
    panel = wide(batch * tl.cdiv(extent.rows, PANEL) + first_row // PANEL)
    unit = tl.load(folded.units + panel * PANEL + tl.arange(0, PANEL)).to(tl.int32, bitcast=True) >> 23
    shift, sizes = codes - unit[:, None], words & 0x77777777
    fits = (shift >= LOWEST_SHIFT) & (shift <= HIGHEST_SHIFT)
    stray = tl.max((~fits & ((tl.max(sizes, 2) != 0) | (codes == 255))).to(tl.int32), 0)
    blocks = first_k // BLOCK + tl.arange(0, BLOCKS)
    tl.store(folded.strays + panel * (pitch // 8) + blocks, stray, blocks < pitch // 8)

    scale = tl.where(fits & (stray[None, :] == 0), (shift + 127 << 23).to(tl.float32, bitcast=True), 0.0).to(tl.float16)
    small = _magnitudes(scale, 0x38000000, 0x3E003C00)[:, :, None]  # 0, 0.5, 1, 1.5
    large = _magnitudes(scale, 0x42004000, 0x46004400)[:, :, None]  # 2, 3, 4, 6
    word = tl.multiple_of(first_k // 8, WIDTH // 8) + tl.arange(0, WIDTH // 8)[None, :]
    columns = word // 16 * 32 + word % 16
    pointers = target + (wide(batch) * extent.rows + rows[:, None]) * pitch + columns
    for half in tl.static_range(2):
        signs = _pick_bytes(words << 4, words, 0x5140 + 0x2222 * half) & 0x80808080 - 2**32
        bytes = tl.reshape(_pick_bytes(small, large, sizes >> 16 * half) | signs, (PANEL, WIDTH // 8))
        tl.store(pointers + 16 * half, bytes, (rows[:, None] < row_end) & (word < pitch // 2))
