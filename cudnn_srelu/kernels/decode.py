"""Decodes FP4 and FP8 to bf16. A code times its scale has at most 8 significant bits, so nothing is rounded."""

import triton
import triton.language as tl

from cudnn_srelu.kernels.memory import MatrixRef, element_pointers, load_scale_codes, load_words, per_word
from cudnn_srelu.kernels.tiles import arch_at_least, given

# With its three magnitude bits at 6 to 8 and its sign at 15, an E2M1 code reads in bf16 as its value over 2^126.
E2M1_BIAS = tl.constexpr(2.0**126)
_E2M1_BIAS_PAIR = tl.constexpr(0x7E807E80)


@triton.jit
def _select_bits(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", [mask, ones, zeros], tl.int32, True, 1
    )


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Builds a word of four of the eight bytes given, one for each low nibble of `selectors`."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1)


@triton.jit
def _top_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Truncates two fp32 numbers to a pair of bf16."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7632;", "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def _multiply_pairs(pairs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    # SM80 has no bf16 multiplication; adding -0 changes no bit.
    ASM: tl.constexpr = "{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [pairs, factors], tl.int32, True, 1)


@triton.jit
def _pairs_of_bytes(signs: tl.tensor, magnitudes: tl.tensor) -> tl.tuple:
    """Returns the even codes of two bytes as a pair of bf16 over `E2M1_BIAS`, and then the odd ones.

    Each half-word has its byte at bit 8 of `signs`, and at bit 2 of `magnitudes`. So one select places the odd code
    where bf16 wants it, and the even one four bits lower.
    """
    SIGNS: tl.constexpr = 0x88008800 - 2**32
    KEPT: tl.constexpr = 0x81C081C0 - 2**32
    placed = _select_bits(SIGNS, signs, magnitudes)
    return placed << 4 & KEPT, placed & KEPT


@triton.jit
def _e2m1_pairs(words: tl.tensor) -> tl.tuple:
    """Returns, for each `p`, codes `p` and `p + 4` of the words as a pair of bf16 over `E2M1_BIAS`."""
    return _pairs_of_bytes(words << 8, words << 2) + _pairs_of_bytes(words, words >> 6)


@triton.jit
def _fp8_pairs(words: tl.tensor, ELEMENT: tl.constexpr) -> tl.tuple:
    """Returns, for each `p`, codes `2p` and `2p + 1` as a pair of bf16. Going through fp32 keeps NaN and infinity."""
    if ELEMENT == "e4m3" and arch_at_least(89):
        ASM: tl.constexpr = """{
            .reg .b16 low, high; .reg .b32 pair;
            mov.b32 {low, high}, $4;
            cvt.rn.f16x2.e4m3x2 pair, low;  mov.b32 {$0, $1}, pair;
            cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {$2, $3}, pair;
        }"""
        halves = tl.inline_asm_elementwise(
            ASM, "=h,=h,=h,=h,r", [words], (tl.float16, tl.float16, tl.float16, tl.float16), True, 1
        )
        values = [half.to(tl.float32) for half in halves]
    else:
        values = [decode_byte(codes, ELEMENT) for codes in (words, words >> 8, words >> 16, words >> 24)]
    return _top_halves(values[0], values[1]), _top_halves(values[2], values[3])


@triton.jit
def decode_byte(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Returns the fp32 value of E4M3, E5M2 or E8M0 codes."""
    bits = codes.to(tl.uint8).to(tl.int32)
    if ELEMENT == "e8m0":
        value = tl.where(bits == 255, 0x7FC00000, tl.maximum(bits << 23, 0x00400000)).to(tl.float32, bitcast=True)
    elif ELEMENT == "e5m2":
        value = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif arch_at_least(89):
        value = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        value = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        value = tl.where(bits & 0x7F == 0x7F, float("nan"), value)
    return value


@triton.jit
def _scale_pairs(pairs: tl.tuple, scales: tl.tensor, LACK_BIAS: tl.constexpr) -> tl.tuple:
    if LACK_BIAS:
        pairs = [_multiply_pairs(pair, _E2M1_BIAS_PAIR) for pair in pairs]
    factors = _top_halves(scales, scales)
    return [_multiply_pairs(pair, factors) for pair in pairs]


@triton.jit
def decode_pairs(words: tl.tensor, scales: tl.tensor, ELEMENT: tl.constexpr, BIASED: tl.constexpr = False) -> tl.tensor:
    """Decodes `(rows, W)` words, times fp32 `scales` that bf16 can hold, to `(rows, W, pairs)` pairs of bf16.

    A pair is what shares a register: elements `p` and `p + 4` of an FP4 word, `2p` and `2p + 1` of an FP8 word.
    `BIASED` says that the scales of FP4 codes include `E2M1_BIAS`, which saves a multiplication.
    """
    pairs = _e2m1_pairs(words) if ELEMENT == "e2m1" else _fp8_pairs(words, ELEMENT)
    pairs = _scale_pairs(pairs, scales, ELEMENT == "e2m1" and not BIASED)
    if ELEMENT == "e2m1":
        joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
        joined = tl.reshape(joined, (words.shape[0], words.shape[1], 4))
    else:
        joined = tl.join(pairs[0], pairs[1])
    return joined


@triton.jit
def decode_neighbours(
    first: tl.tensor, second: tl.tensor, byte: tl.tensor, scales: tl.tensor, BIASED: tl.constexpr
) -> tl.tuple:
    """Decodes one byte of each of two FP4 words to a pair of bf16, which takes a third more instructions."""
    twice = pick_bytes(first, second, 0x4400 + 0x1111 * byte)
    even, odd = _pairs_of_bytes(twice, twice << 2)
    return _scale_pairs((pick_bytes(even, odd, 0x5410), pick_bytes(even, odd, 0x7632)), scales, not BIASED)


@triton.jit
def unpack(pairs: tl.tensor) -> tl.tensor:
    """Unpacks int32 pairs of bf16 along a new last axis."""
    ASM: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = tl.inline_asm_elementwise(ASM, "=h,=h,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 1)
    return tl.join(low, high)


@triton.jit
def decode_words(words: tl.tensor, scales: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Decodes `(rows, W)` words, times their `(rows, blocks)` scales, to bf16 in the order of K."""
    ROWS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    each = tl.reshape(tl.broadcast_to(scales[:, :, None], (ROWS, BLOCKS, words.shape[1] // BLOCKS)), words.shape)
    pairs = unpack(decode_pairs(words, each, ELEMENT))
    if ELEMENT == "e2m1":
        pairs = tl.permute(pairs, (0, 1, 3, 2))
    return tl.reshape(pairs, (ROWS, words.shape[1] * per_word(ELEMENT)))


@triton.jit
def ready_for_dot(matrix: MatrixRef, values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns a tile of `matrix` as `tl.dot` can take it, given a mask that is true wherever the tile is not zero.

    Where codes are read byte by byte, Triton 3.6 moves the decoder's reshape into shared memory and then fails, unless
    a mask stands in between.
    """
    if not matrix.in_words and matrix.element != "bf16" and matrix.element != "fp16":
        values = tl.where(inside, values, 0.0)
    return values


@triton.jit
def load_values(
    matrix: MatrixRef,
    batch: tl.tensor,
    rows: tl.tensor,
    row_end: tl.tensor,
    first_k: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads `WIDTH` columns of any operand, with zero outside it. FP4 and FP8 are dequantized to bf16."""
    if matrix.element == "bf16" or matrix.element == "fp16":
        columns = (tl.multiple_of(first_k, WIDTH) + tl.arange(0, WIDTH))[None, :]
        inside = (rows[:, None] < row_end) & (columns < k)
        values = tl.load(element_pointers(matrix, batch, rows[:, None], columns), inside, other=0.0)
    else:
        words = load_words(matrix, batch, rows, row_end, first_k, k, WIDTH)
        if not given(matrix.scales):
            scales = tl.full((rows.shape[0], 1), 1.0, tl.float32)
        else:
            codes = load_scale_codes(matrix.scales, batch, rows, row_end, first_k, k, WIDTH)
            scales = decode_byte(codes, matrix.scales.element)
        values = decode_words(words, scales, matrix.element)
    return values
