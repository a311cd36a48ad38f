"""The main loops. Each adds the chunks `[first, last)` to a warpgroup's sums: for each slab, one for each strip."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from cudnn_srelu.kernels.hopper.fragments import (
    decode_step,
    fold_slab,
    follow_largest_scales,
    load_chunk,
    restore_largest_scales,
    round_step,
    step_of,
)
from cudnn_srelu.kernels.hopper.pipeline import Ring, Tokens, Weights, release, wait_filled
from cudnn_srelu.kernels.hopper.team import Team, await_turn, pass_turn
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import given


@gluon.constexpr_function
def accumulator_layout(tokens: int, operand_bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 256 // operand_bits])


@gluon.jit
def zero_sums(TOKENS: gl.constexpr, OPERAND_BITS: gl.constexpr) -> gl.tensor:
    return gl.zeros((64, TOKENS), gl.float32, accumulator_layout(TOKENS, OPERAND_BITS))


@gluon.jit
def _start_step(
    total: gl.tensor,
    left: gl.tensor,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    TERMS: gl.constexpr,
    STEP_INDEX: gl.constexpr,
) -> gl.tensor:
    STEP: gl.constexpr = left.shape[1]
    # Every strip takes the same registers, but each has a layout of its own name.
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, STEP // 32), assert_trivial=True)
    for term in gl.static_range(TERMS):
        right = buffers.index(stage * TERMS + term).slice(STEP_INDEX * STEP, STEP, dim=1).permute((1, 0))
        total = warpgroup_mma(left, right, total, is_async=True)
    return total


@gluon.jit
def multiply_from_registers(
    sums: gl.tuple,
    tokens: Tokens,
    weights: Weights,
    largest: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    team: Team,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Decodes each step, to bf16 or FP8, while the one before it multiplies. Other warpgroups fill the gaps.

    Nothing may be in flight where a loop turns: ptxas would count those registers against the producers too, and
    then serialize every wgmma.
    """
    SLABS: gl.constexpr = weights.slabs // team.consumers
    BITS: gl.constexpr = ring.tokens[0].dtype.primitive_bitwidth
    STRIPS: gl.constexpr = len(sums) // SLABS
    STEPS: gl.constexpr = ring.tokens[0].shape[2] // step_of(BITS)
    # With a single long step, the next chunk is read during it.
    EARLY: gl.constexpr = STEPS == 1 and team.consumers == 2
    if EARLY:
        stage = wait_filled(ring, position)
        words, scales, peaks = load_chunk(weights, ring, stage, tile, first, largest, GROUP * SLABS)
    for chunk in range(first, last):
        if not EARLY:
            stage = wait_filled(ring, position)
            words, scales, peaks = load_chunk(weights, ring, stage, tile, chunk, largest, GROUP * SLABS)
        sums, largest = follow_largest_scales(weights, sums, largest, peaks), peaks
        for step in gl.static_range(STEPS):
            advanced = ()
            for slab in gl.static_range(SLABS):
                if BITS == 8:
                    left = round_step(weights, words[slab], scales[slab], sums[0], step)
                else:
                    left = decode_step(weights, words[slab], scales[slab], sums[0], step)
                if step == 0 and slab == 0:
                    await_turn(team, GROUP)
                started = ()
                for strip in gl.static_range(STRIPS):
                    total = sums[slab * STRIPS + strip]
                    started += (_start_step(total, left, ring.tokens[strip], stage, tokens.terms, step),)
                if step == STEPS - 1 and slab == SLABS - 1:
                    pass_turn(team, GROUP)
                advanced += [warpgroup_mma_wait(tokens.terms * STRIPS, deps=[each]) for each in started]
            sums = advanced
        if EARLY:  # after the last chunk this reads whatever the stage holds, and nothing uses it
            stage = wait_filled(ring, position + 1, chunk + 1 < last)
            words, scales, peaks = load_chunk(weights, ring, stage, tile, chunk + 1, largest, GROUP * SLABS)
        sums = [warpgroup_mma_wait(0, deps=[each]) for each in sums]
        release(ring, position)
        position += 1
    return restore_largest_scales(weights, sums, largest)


@gluon.jit
def multiply_first_strips(
    sums: gl.tuple,
    tokens: Tokens,
    weights: Weights,
    largest: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    team: Team,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """`multiply_from_registers` for a tile whose rows end within its first strip, as a group's last one often does."""
    firsts = ()
    for each in gl.static_range(0, len(sums), tokens.strips):
        firsts += (sums[each],)
    firsts = multiply_from_registers(firsts, tokens, weights, largest, ring, position, tile, first, last, team, GROUP)
    merged = ()
    for each in gl.static_range(len(sums)):
        merged += (sums[each] if each % tokens.strips else firsts[each // tokens.strips],)
    return merged


@gluon.jit
def multiply_with_promotion(
    sums: gl.tuple,
    weights: Weights,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """The FP8 tensor cores keep about 14 bits of a sum, so each chunk's is added to the total in fp32.

    The tensor cores serve the other warpgroup meanwhile.
    """
    SLABS: gl.constexpr = len(sums)
    part = gl.zeros_like(sums[0])
    for chunk in range(first, last):
        stage = wait_filled(ring, position)
        right = ring.tokens[0].index(stage).permute((1, 0))
        advanced = ()
        for slab in gl.static_range(SLABS):
            if given(weights.scales):
                left = fold_slab(weights, ring, stage, tile, chunk, part, GROUP * SLABS + slab)
            else:
                left = ring.weights.index(stage * weights.slabs + GROUP * SLABS + slab)
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
            if slab == SLABS - 1:
                release(ring, position)
            advanced += (sums[slab] + part,)
        sums = advanced
        position += 1
    return sums
