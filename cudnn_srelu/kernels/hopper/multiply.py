"""The main loops. Each adds the chunks `[first, last)` to a warpgroup's slabs, which start at `ROW` of the tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from cudnn_srelu.kernels.hopper.fragments import STEP, as_left_operand, decode_step, load_chunk
from cudnn_srelu.kernels.hopper.pipeline import Ring, Tokens, Weights, release, wait_filled


@gluon.constexpr_function
def accumulator_layout(tokens: int, operand_bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 256 // operand_bits])


@gluon.jit
def _start_step(
    total: gl.tensor, pairs: gl.tensor, ring: Ring, stage: gl.tensor, TERMS: gl.constexpr, STEP_INDEX: gl.constexpr
) -> gl.tensor:
    """Returns once the step before it has finished."""
    left = as_left_operand(pairs, total)
    for term in gl.static_range(TERMS):
        right = ring.tokens.index(stage * TERMS + term).slice(STEP_INDEX * STEP, STEP, dim=1).permute((1, 0))
        total = warpgroup_mma(left, right, total, is_async=True)
    return warpgroup_mma_wait(TERMS, deps=[total])


@gluon.jit
def multiply_decoded(
    slabs: gl.tuple,
    tokens: Tokens,
    weights: Weights,
    ring: Ring,
    position: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    upper_half: gl.tensor,
    ROW: gl.constexpr,
) -> gl.tuple:
    """Decodes each step while the one before it multiplies. Other warpgroups fill the gap between chunks.

    Nothing may be in flight where a loop turns: ptxas would count those registers against the producers too, and
    then serialize every wgmma.
    """
    SLABS: gl.constexpr = len(slabs)
    for chunk in range(first, last):
        stage = wait_filled(ring, position)
        words, scales = load_chunk(weights, ring, stage, chunk, upper_half, ROW, SLABS)
        for step in gl.static_range(len(words[0])):
            sums = ()
            for slab in gl.static_range(SLABS):
                pairs = decode_step(weights, words, scales, step * SLABS + slab)
                sums += (_start_step(slabs[slab], pairs, ring, stage, tokens.terms, step),)
            slabs = sums
        slabs = [warpgroup_mma_wait(0, deps=[each]) for each in slabs]
        release(ring, position)
        position += 1
    return slabs


@gluon.jit
def multiply_decoded_ahead(
    slabs: gl.tuple,
    tokens: Tokens,
    weights: Weights,
    ring: Ring,
    position: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    upper_half: gl.tensor,
    ROW: gl.constexpr,
) -> gl.tuple:
    """The same, with each chunk's first step decoded during the chunk before. That pays for the largest FP4 tile."""
    SLABS: gl.constexpr = len(slabs)
    stage = wait_filled(ring, position)
    words, scales = load_chunk(weights, ring, stage, first, upper_half, ROW, SLABS)
    STEPS: gl.constexpr = len(words[0])
    pairs = decode_step(weights, words, scales, 0)
    for following in range(first + 1, last + 1):
        for step in gl.static_range(STEPS):
            started = ()
            for slab in gl.static_range(SLABS):
                started += (_start_step(slabs[slab], pairs, ring, stage, tokens.terms, step),)
                if step == STEPS - 1 and slab == SLABS - 1:
                    # After the last chunk this decodes whatever the stage holds, and nothing uses it.
                    stage = wait_filled(ring, position + 1, following < last)
                    words, scales = load_chunk(weights, ring, stage, following, upper_half, ROW, SLABS)
                pairs = decode_step(weights, words, scales, (step * SLABS + slab + 1) % (STEPS * SLABS))
            slabs = started
        slabs = [warpgroup_mma_wait(0, deps=[each]) for each in slabs]
        release(ring, position)
        position += 1
    return slabs


@gluon.jit
def multiply_fp8(
    slabs: gl.tuple, ring: Ring, position: gl.tensor, first: gl.tensor, last: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    """The FP8 tensor cores keep about 14 bits of a sum, so each chunk's is added to the total in fp32.

    The tensor cores serve the other warpgroup meanwhile.
    """
    part = gl.zeros_like(slabs[0])
    for _ in range(first, last):
        stage = wait_filled(ring, position)
        right = ring.tokens.index(stage).permute((1, 0))
        sums = ()
        for slab in gl.static_range(len(slabs)):
            left = ring.weights.index(stage).slice(ROW + 64 * slab, 64)
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
            if slab == len(slabs) - 1:
                release(ring, position)
            sums += (slabs[slab] + part,)
        slabs = sums
        position += 1
    return slabs
