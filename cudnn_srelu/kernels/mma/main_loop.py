"""Multiplies the chunks in the ring. No value leaves the thread that loaded it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from cudnn_srelu.kernels.decode import NVFP4_GAIN, decode_scaled, decode_to_fp16, scale_factors, unpack
from cudnn_srelu.kernels.gemm.compat import reinterpret, sync_warps
from cudnn_srelu.kernels.mma.layouts import tokens_in_registers
from cudnn_srelu.kernels.mma.ring import Operands, Ring, Sources, request_chunk
from cudnn_srelu.kernels.tiles import given, split_columns


@gluon.constexpr_function
def missing_gain(loop: object) -> float:
    """Returns the constant factor that the weights lose on their way to the tensor cores."""
    return NVFP4_GAIN.value if loop.scale == "e4m3" else 1.0


@gluon.jit
def _load_factors(
    ring: Ring, slot: gl.tensor, operands: Operands, chunk: gl.tensor, words: gl.tensor, LOOP: gl.constexpr
) -> gl.tensor:
    """Returns each word's scale, twice over in 16 bits."""
    BLOCKS: gl.constexpr = LOOP.chunk // LOOP.block
    by_block = gl.reshape(words, (LOOP.rows, LOOP.atoms, BLOCKS // LOOP.atoms, LOOP.words // BLOCKS))
    EACH: gl.constexpr = gl.SliceLayout(3, by_block.type.layout)
    stage = ring.scales.index(slot).reshape([LOOP.panels, LOOP.atoms, LOOP.quarter, 4])
    fours = stage.permute([0, 3, 2, 1]).reshape([LOOP.rows, LOOP.atoms]).load(gl.SliceLayout(2, EACH))[:, :, None]
    byte = gl.arange(0, BLOCKS // LOOP.atoms, gl.SliceLayout(0, gl.SliceLayout(1, EACH)))[None, :][:, None, :]
    factors = scale_factors(fours, byte + chunk * BLOCKS % 4, LOOP.scale, LOOP.in_fp16)
    if given(operands.scales.blocks):
        atom = gl.arange(0, LOOP.atoms, gl.SliceLayout(0, gl.SliceLayout(2, EACH)))[None, :][:, :, None]
        factors = gl.where(chunk * BLOCKS + 4 * atom + byte < operands.scales.blocks, factors, 0)
    factors, _ = gl.broadcast(factors[:, :, :, None], by_block)
    return gl.convert_layout(gl.reshape(factors, words.shape), words.type.layout, assert_trivial=True)


@gluon.jit
def _by_step(words: gl.tensor, LOOP: gl.constexpr) -> gl.tuple:
    """Splits a chunk's words, or their factors, into steps."""
    EACH: gl.constexpr = 8 // LOOP.per_word
    by_thread = gl.reshape(words, (LOOP.rows, LOOP.chunk // LOOP.span, 4 * LOOP.slices, LOOP.run // 8, EACH))
    return split_columns(gl.reshape(gl.permute(by_thread, (0, 1, 3, 2, 4)), words.shape), 4 * LOOP.slices * EACH)


@gluon.jit
def _load_tokens(strip: gl.shared_memory_descriptor, LOOP: gl.constexpr) -> gl.tensor:
    """Loads one step of a strip. If it has fewer tokens than an MMA's eight, they repeat."""
    TOKENS: gl.constexpr = strip.shape[0]
    COLUMNS: gl.constexpr = max(TOKENS, 8)
    blank = gl.zeros((COLUMNS, LOOP.step), strip.dtype, tokens_in_registers(COLUMNS, LOOP.slices, LOOP.row_warps))
    repeats = gl.reshape(blank, (COLUMNS // TOKENS, TOKENS, LOOP.step))
    tokens, _ = gl.broadcast(strip.load(gl.SliceLayout(0, repeats.type.layout))[None, :, :], repeats)
    return gl.reshape(tokens, blank.shape)


@gluon.jit
def _decode_left_operand(words: gl.tensor, factors: gl.tensor | None, LOOP: gl.constexpr) -> gl.tensor:
    if LOOP.in_fp16:
        values = unpack(decode_to_fp16(words, factors)).to(gl.float16, bitcast=True)
    else:
        values = unpack(decode_scaled(words, factors, LOOP.element, LOOP.scale == "e4m3"))
    if LOOP.reorders_weights:
        values = gl.permute(values, (0, 1, 3, 2))
    operand = gl.permute(gl.reshape(values, (LOOP.rows, LOOP.slices, 32)), (1, 0, 2))
    return gl.convert_layout(operand, gl.DotOperandLayout(0, LOOP.accumulators, 8), assert_trivial=True)


@gluon.jit
def _as_right_operand(tokens: gl.tensor, LOOP: gl.constexpr) -> gl.tensor:
    HALVES: gl.constexpr = 2 if LOOP.element == "e2m1" and not LOOP.reorders_weights else 1
    by_thread = gl.reshape(tokens, (tokens.shape[0], LOOP.slices, 4, HALVES, 8 // HALVES))
    operand = gl.reshape(gl.permute(by_thread, (1, 2, 4, 3, 0)), (LOOP.slices, 32, tokens.shape[0]))
    return gl.convert_layout(operand, gl.DotOperandLayout(1, LOOP.accumulators, 8), assert_trivial=True)


@gluon.jit
def _multiply_strip(acc: gl.tensor, weights: gl.tensor, tokens: gl.tensor, LOOP: gl.constexpr) -> gl.tensor:
    if LOOP.terms == 2:
        whole = tokens.to(gl.float32)
        leading = whole.to(gl.bfloat16)
        acc, rest = mma_v2(weights, _as_right_operand(leading, LOOP), acc), whole - leading.to(gl.float32)
        tokens = gl.where(rest == rest, rest, 0.0).to(gl.bfloat16)
    return mma_v2(weights, _as_right_operand(tokens, LOOP), acc)


@gluon.jit
def zero_accumulators(LOOP: gl.constexpr) -> gl.tuple:
    """Returns `(slices, rows, tokens)` zeros for each strip."""
    acc = ()
    for strip in gl.static_range(len(LOOP.strips)):
        acc += (gl.zeros((LOOP.slices, LOOP.rows, max(LOOP.strips[strip], 8)), gl.float32, LOOP.accumulators),)
    return acc


@gluon.jit
def multiply_chunk(
    acc: gl.tuple, ring: Ring, slot: gl.tensor, operands: Operands, chunk: gl.tensor, LOOP: gl.constexpr
) -> gl.tuple:
    """Waits for the oldest stage, and adds its product. Afterwards the stage may be filled again."""
    async_copy.wait_group(LOOP.stages - 1)
    sync_warps()
    stage = reinterpret(ring.tokens.index(slot), ring.tokens.dtype, [LOOP.ring_tokens, LOOP.chunk], LOOP.tokens_by_step)
    words = ring.weights.index(slot).load(LOOP.weights_in_registers)
    if given(operands.scales):
        factors = _by_step(_load_factors(ring, slot, operands, chunk, words, LOOP), LOOP)
    words = _by_step(words, LOOP)
    for step in gl.static_range(len(words)):
        weights = _decode_left_operand(words[step], factors[step] if given(operands.scales) else None, LOOP)
        columns, updated = stage.slice(step * LOOP.step, LOOP.step, 1), ()
        for strip in gl.static_range(len(acc)):
            tokens = columns.slice(LOOP.tokens & -2 * LOOP.strips[strip], LOOP.strips[strip], 0)
            updated += (_multiply_strip(acc[strip], weights, _load_tokens(tokens, LOOP), LOOP),)
        acc = updated
    sync_warps()
    return acc


@gluon.jit
def next_slot(slot: gl.tensor, LOOP: gl.constexpr) -> gl.tensor:
    return gl.where(slot == LOOP.stages - 1, 0, slot + 1)


@gluon.jit
def fill_ring(
    ring: Ring, operands: Operands, sources: Sources, first: gl.tensor, last: gl.tensor, LOOP: gl.constexpr
) -> None:
    """Requests the first of the chunks `[first, last)`. A stage is one group of copies, even if it stays empty."""
    for slot in gl.static_range(LOOP.stages):
        if first + slot < last:
            request_chunk(ring, slot, operands, sources, first + slot, LOOP)
        async_copy.commit_group()


@gluon.jit
def multiply(
    ring: Ring, operands: Operands, sources: Sources, first: gl.tensor, last: gl.tensor, LOOP: gl.constexpr
) -> gl.tuple:
    """Returns each slice's product over the chunks `[first, last)`, after `fill_ring`."""
    acc, slot = zero_accumulators(LOOP), 0
    for chunk in range(first, last):
        acc = multiply_chunk(acc, ring, slot, operands, chunk, LOOP)
        if chunk + LOOP.stages < last:
            request_chunk(ring, slot, operands, sources, chunk + LOOP.stages, LOOP)
        async_copy.commit_group()
        slot = next_slot(slot, LOOP)
    return acc
