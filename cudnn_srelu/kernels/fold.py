"""Folds MXFP4's scales into E5M2 codes, exactly, so that the FP8 tensor cores can take it.

With one power of two taken out of a row, `e2m1 * 2^s` is an E5M2 number for 29 values of `s`. A non-zero block
outside that window is an outlier. Its column of blocks is zeroed in the whole panel of 128 rows and flagged, and the
GEMM adds the flagged columns afterwards in bf16, from the original operands.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cudnn_srelu.kernels.decode import decode_byte, pick_bytes
from cudnn_srelu.kernels.jobs import Extent, place
from cudnn_srelu.kernels.memory import (
    MatrixRef,
    ScalesRef,
    element_pointers,
    load_scale_codes,
    load_words,
    scale_pointers,
    wide,
)

PANEL = tl.constexpr(128)
BLOCK = tl.constexpr(32)
WIDTH = tl.constexpr(128)  # columns for each program
SCALES_WIDTH = tl.constexpr(512)
# 6 * 2^13 is E5M2's last binade, and 0.5 * 2^-15 its smallest number.
HIGHEST_SHIFT = tl.constexpr(13)
LOWEST_SHIFT = tl.constexpr(-15)
# Rows' units stay within 2^±60, so that the product of two is a normal fp32 number.
UNIT_RANGE = tl.constexpr(60)


class Folded(NamedTuple):
    """Holds what the GEMM needs beside an operand's folded codes. Both arrays cover whole panels."""

    source: MatrixRef | None
    units: tl.tensor  # fp32, (batch, rows): the power of two taken out
    outliers: tl.tensor  # uint8, (batch, panels, blocks)


@triton.jit
def _larger_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def atom_rows() -> tl.tensor:
    """Returns the row of the panel whose scales each word of an atom holds."""
    return tl.arange(0, PANEL) % 4 * 32 + tl.arange(0, PANEL) // 4


@triton.jit
def _panel_words(scales: ScalesRef, batch: tl.tensor, first_row: tl.tensor, atoms: tl.tensor) -> tl.tensor:
    start = tl.multiple_of(scale_pointers(scales, batch, first_row, 0), 16).to(tl.pointer_type(tl.int32))
    return start + atoms * PANEL + tl.arange(0, PANEL)[None, :]


@triton.jit
def largest_scales(program: tl.tensor, scales: ScalesRef, extent: Extent) -> tl.tensor:
    """Finds the largest E8M0 code in each of a panel's `atom_rows`, reading its swizzled scales as words of four."""
    ATOMS: tl.constexpr = 32
    panels, blocks = tl.cdiv(extent.rows, PANEL), tl.cdiv(extent.k, scales.block)
    largest = tl.zeros((ATOMS, PANEL), tl.int32)
    for first in range(0, tl.cdiv(blocks, 4), ATOMS):
        atom = first + tl.arange(0, ATOMS)[:, None]
        pointers = _panel_words(scales, program // panels, program % panels * PANEL, atom)
        words = tl.load(pointers, 4 * atom < blocks, other=0) << 8 * tl.minimum(tl.maximum(4 * atom + 4 - blocks, 0), 3)
        largest = _larger_halves(largest, _larger_halves(words, words << 8))  # the top byte of each half decides
    return tl.max(tl.maximum(largest >> 8 & 255, largest >> 24 & 255), 0)


@triton.jit
def find_units(program: tl.tensor, folded: Folded, extent: Extent) -> None:
    """This job finds the power of two to take out of each row, with a program for each panel."""
    largest = largest_scales(program, folded.source.scales, extent)
    unit = tl.minimum(tl.maximum(largest - HIGHEST_SHIFT, 127 - UNIT_RANGE), 127 + UNIT_RANGE)
    tl.store(folded.units + wide(program) * PANEL + atom_rows(), decode_byte(unit, "e8m0"))


@triton.jit
def _magnitudes(scale: tl.tensor, PAIRS: tl.constexpr, MORE_PAIRS: tl.constexpr) -> tl.tensor:
    """Returns four fp16 numbers times `scale` in E5M2, which is the top byte of fp16."""
    ASM: tl.constexpr = """{
        .reg .b32 scale, low, high;
        mov.b32 scale, {$1, $1};
        mul.f16x2 low, scale, $2;
        mul.f16x2 high, scale, $3;
        prmt.b32 $0, low, high, 0x7531;
    }"""
    return tl.inline_asm_elementwise(ASM, "=r,h,r,r", [scale, PAIRS, MORE_PAIRS], tl.int32, True, 1)


@triton.jit
def fold_words(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Converts words of eight FP4 codes, times fp16 `scales`, to two words of E5M2 each, along a new last axis."""
    small = _magnitudes(scales, 0x38000000, 0x3E003C00)  # 0, 0.5, 1, 1.5
    large = _magnitudes(scales, 0x42004000, 0x46004400)  # 2, 3, 4, 6
    return look_up_codes(words, small, large)


@triton.jit
def _upper_half(sizes: tl.tensor) -> tl.tensor:
    """Shifts a word right by 16. Codes without signs read as finite fp16, so the idle FMA pipe can do that."""
    ASM: tl.constexpr = """{
        .reg .b32 pair, zeros; .reg .b16 low, high;
        mov.b32 {low, high}, $1;
        mov.b32 pair, {high, high};
        mov.b32 zeros, 0;
        add.f16x2 $0, pair, zeros;
    }"""
    return tl.inline_asm_elementwise(ASM, "=r,r", [sizes], tl.int32, True, 1)


@triton.jit
def look_up_codes(words: tl.tensor, small: tl.tensor, large: tl.tensor) -> tl.tensor:
    """Looks each FP4 code up in a table of eight bytes, and adds its sign. A word gives two, along a new last axis."""
    sizes, halves = words & 0x77777777, ()
    for half in tl.static_range(2):
        signs = pick_bytes(words << 4, words, 0x5140 + 0x2222 * half) & 0x80808080 - 2**32
        halves += (pick_bytes(small, large, _upper_half(sizes) if half else sizes) ^ signs,)
    return tl.join(halves[0], halves[1])


@triton.jit
def _shifted_scales(
    folded: Folded, extent: Extent, batch: tl.tensor, first_row: tl.tensor, rows: tl.tensor, codes: tl.tensor
) -> tl.tuple:
    """Returns the panel's number, and its scales over their rows' units in fp16: zero outside the window."""
    panel = wide(batch * tl.cdiv(extent.rows, PANEL) + first_row // PANEL)
    shift = codes - (tl.load(folded.units + panel * PANEL + rows).to(tl.int32, bitcast=True) >> 23)
    fits = (shift >= LOWEST_SHIFT) & (shift <= HIGHEST_SHIFT)
    return panel, tl.where(fits, (shift + 127 << 23).to(tl.float32, bitcast=True), 0.0).to(tl.float16)


@triton.jit
def fold(program: tl.tensor, folded: Folded, extent: Extent, target: tl.tensor, pitch: tl.tensor) -> None:
    """Writes rows of `pitch` words, each 128 of K in the order that wgmma takes four codes from a quad's threads."""
    BLOCKS: tl.constexpr = WIDTH // BLOCK
    batch, first_row, row_end, first_k = place(program, extent, 4 * pitch, PANEL, WIDTH)
    rows = first_row + tl.arange(0, PANEL)
    words = tl.reshape(load_words(folded.source, batch, rows, row_end, first_k, extent.k, WIDTH), (PANEL, BLOCKS, 4))
    codes = load_scale_codes(folded.source.scales, batch, rows, row_end, first_k, extent.k, WIDTH).to(tl.int32)
    panel, scales = _shifted_scales(folded, extent, batch, first_row, tl.arange(0, PANEL)[:, None], codes)
    flagged = tl.max(((scales == 0) & ((tl.max(words & 0x77777777, 2) != 0) | (codes == 255))).to(tl.int32), 0)
    tl.store(folded.outliers + panel * (pitch // 8) + first_k // BLOCK + tl.arange(0, BLOCKS), flagged)

    by_block = fold_words(words, tl.where(flagged[None, :] == 0, scales, 0.0).to(tl.float16)[:, :, None])
    columns = tl.multiple_of(first_k // 4, WIDTH // 4) + tl.arange(0, WIDTH // 4)[None, :]
    pointers = target + (wide(batch) * extent.rows + rows[:, None]) * pitch + columns
    tl.store(pointers, tl.reshape(tl.permute(by_block, (0, 2, 3, 1)), (PANEL, WIDTH // 4)), rows[:, None] < row_end)


@triton.jit
def fold_scales(program: tl.tensor, folded: Folded, extent: Extent, target: tl.tensor, atoms: tl.tensor) -> None:
    """This job writes swizzled E5M2 scales, `atoms` for each panel, for an operand that the GEMM folds in registers."""
    batch, first_row, row_end, first_k = place(program, extent, 4 * BLOCK * atoms, PANEL, SCALES_WIDTH)
    atom = first_k // (4 * BLOCK) + tl.arange(0, SCALES_WIDTH // (4 * BLOCK))[:, None]
    byte, rows = tl.arange(0, 4)[None, None, :], atom_rows()[None, :, None]
    blocks = 4 * atom[:, :, None] + byte
    words = tl.load(_panel_words(folded.source.scales, batch, first_row, atom), atom < atoms)
    codes = words[:, :, None] >> 8 * byte & 255
    panel, scales = _shifted_scales(folded, extent, batch, first_row, rows, codes)
    inside = (first_row + rows < row_end) & (BLOCK * blocks < extent.k)
    outlying = (inside & (scales == 0)).to(tl.int32)
    if tl.max(outlying) != 0:  # only then are the codes worth reading
        occupied, row = tl.zeros_like(words), first_row + atom_rows()[None, :]
        for word in range(16):  # a bit for each
            wanted = (row < row_end) & (8 * (16 * atom + word) < extent.k)
            values = tl.load(element_pointers(folded.source, batch, row, 16 * atom + word), wanted, other=0)
            occupied |= (values & 0x77777777 != 0).to(tl.int32) << word
        outlying &= ((occupied[:, :, None] >> 4 * byte & 15 != 0) | (codes == 255)).to(tl.int32)
    flagged = tl.max(outlying, 1, keep_dims=True)
    tl.store(folded.outliers + panel * (4 * atoms) + blocks, flagged, blocks < 4 * atoms)

    kept = tl.where(inside & (flagged == 0), scales.to(tl.int16, bitcast=True).to(tl.int32) >> 8, 0)
    pointers = target + (panel * atoms + atom) * PANEL + tl.arange(0, PANEL)[None, :]
    tl.store(pointers, tl.sum(kept << 8 * byte, 2), atom < atoms)
