"""Rounds block-scaled weights to FP8, for `allow_fp8`: each code times its scale is rounded once, to nearest.

FP8 cannot span every scale, so a constant or the row's largest scale is taken out, and the sums get it back.

    weights             become                                    which is exact unless
    NVFP4               E4M3 of code * scale / 8                  the product has more than four bits
    FP4, E8M0 scales    E5M2 of code * scale / largest * 2^13     a block lies 2^28 below the row's largest
    FP8, E8M0 scales    itself: code * scale / largest            the result is subnormal

Further down than that, FP4 is truncated, and an FP8 block 2^25 below its row's largest is dropped. The largest scale
may be that of a block of zeros, since only the scales are read to find it. A job does that, or the main loop of a
short MXFP4 tile: it uses the largest so far, under which a block loses no more.
"""

import triton
import triton.language as tl

from cudnn_srelu.kernels.fold import HIGHEST_SHIFT, PANEL, atom_rows, fold_words, largest_scales, look_up_codes
from cudnn_srelu.kernels.jobs import Extent
from cudnn_srelu.kernels.memory import ScalesRef, wide


@triton.constexpr_function
def gain_of(element: str, scale: str) -> float:
    """Returns the constant that rounding takes out of such weights."""
    return 8.0 if scale == "e4m3" else 2.0 ** -int(HIGHEST_SHIFT) if element == "e2m1" else 1.0


@triton.jit
def find_largest_scales(program: tl.tensor, scales: ScalesRef, extent: Extent, largest: tl.tensor) -> None:
    """This job writes each row's largest E8M0 code, with a program for each panel of swizzled scales."""
    tl.store(largest + wide(program) * PANEL + atom_rows(), largest_scales(program, scales, extent))


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    """Returns 2 to each exponent in fp32, or zero where that would be subnormal."""
    return (tl.maximum(exponents + 127, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def narrow_scales(codes: tl.tensor, largest: tl.tensor, ELEMENT: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """Turns the low bytes of `codes` into the fp16 scales that `round_words` takes."""
    if SCALE == "e4m3":
        scales = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        scales = power_of_two((codes & 255) - largest + (HIGHEST_SHIFT if ELEMENT == "e2m1" else 0)).to(tl.float16)
    return scales


@triton.jit
def _eighths(scale: tl.tensor, PAIRS: tl.constexpr, MORE_PAIRS: tl.constexpr) -> tl.tensor:
    """Returns four fp16 numbers times `scale`, which fp16 holds exactly, rounded to E4M3."""
    ASM: tl.constexpr = """{
        .reg .b32 scale, low, high; .reg .b16 first, second;
        mov.b32 scale, {$1, $1};
        mul.f16x2 low, scale, $2;
        mul.f16x2 high, scale, $3;
        cvt.rn.satfinite.e4m3x2.f16x2 first, low;
        cvt.rn.satfinite.e4m3x2.f16x2 second, high;
        mov.b32 $0, {first, second};
    }"""
    return tl.inline_asm_elementwise(ASM, "=r,h,r,r", [scale, PAIRS, MORE_PAIRS], tl.int32, True, 1)


@triton.constexpr_function
def _rescaling(element: str) -> str:
    return f"""{{
        .reg .b32 scale, low, high; .reg .b16 first, second;
        mov.b32 scale, {{$2, $2}};
        mov.b32 {{first, second}}, $1;
        cvt.rn.f16x2.{element}x2 low, first;
        cvt.rn.f16x2.{element}x2 high, second;
        mul.f16x2 low, low, scale;
        mul.f16x2 high, high, scale;
        cvt.rn.satfinite.{element}x2.f16x2 first, low;
        cvt.rn.satfinite.{element}x2.f16x2 second, high;
        mov.b32 $0, {{first, second}};
    }}"""


@triton.jit
def round_words(words: tl.tensor, scales: tl.tensor, ELEMENT: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """Rounds `(rows, W)` words of codes, times fp16 `scales`, to words of four FP8 codes in the order of K."""
    if ELEMENT != "e2m1":
        return tl.inline_asm_elementwise(_rescaling(ELEMENT), "=r,r,h", [words, scales], tl.int32, True, 1)
    else:
        if SCALE == "e4m3":
            small = _eighths(scales, 0x2C000000, 0x32003000)  # of 0, 0.5, 1, 1.5
            large = _eighths(scales, 0x36003400, 0x3A003800)  # of 2, 3, 4, 6
            halves = look_up_codes(words, small, large)
        else:
            halves = fold_words(words, scales)
        return tl.reshape(halves, (words.shape[0], 2 * words.shape[1]))
