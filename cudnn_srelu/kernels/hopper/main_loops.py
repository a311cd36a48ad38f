"""The main loops. Each multiplies the chunks `[first, last)`, and returns an accumulator for each slab and strip."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from cudnn_srelu.kernels.hopper.consumers import ConsumerConfig, await_turn, pass_turn
from cudnn_srelu.kernels.hopper.fragments import (
    decode_step,
    fold_slab,
    left_type,
    load_chunk,
    restore_largest_scales,
    round_step,
)
from cudnn_srelu.kernels.hopper.pipeline import Ring, TokenTiles, WeightTiles, is_short, release, slab_in, wait_filled
from cudnn_srelu.kernels.hopper.wgmma import (
    STEP_BYTES,
    accumulator_layout,
    await_steps,
    clear_accumulators,
    describe,
    read_accumulators,
    scale_accumulators,
    start_step,
)
from cudnn_srelu.kernels.rounding import power_of_two
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import given


@gluon.jit
def _add_chunks(
    tokens: TokenTiles,
    weights: WeightTiles,
    largest: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    config: ConsumerConfig,
    GROUP: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> gl.tuple:
    """Decodes each step, to bf16 or FP8, while the one before it multiplies. Other warpgroups fill the gaps.

    Nothing may be in flight where a loop turns: ptxas would count those registers against the producers too, and
    then serialize every wgmma.
    """
    SLABS: gl.constexpr = len(largest)
    RIGHT: gl.constexpr = ring.tokens.dtype
    IN_BF16: gl.constexpr = RIGHT.is_bf16()
    LEFT: gl.constexpr = RIGHT if IN_BF16 else left_type(weights.element, weights.scales.element)
    BOX: gl.constexpr = tokens.height * STEP_BYTES // 16
    # With a single long step, the next chunk is read during it.
    EARLY: gl.constexpr = tokens.steps == 1 and config.consumers == 2
    start = describe(ring.tokens)
    if EARLY:
        stage = wait_filled(ring, position)
        words, scales, peaks = load_chunk(weights, ring, stage, tile, first, largest, GROUP * SLABS)
    for chunk in range(first, last):
        if not EARLY:
            stage = wait_filled(ring, position)
            words, scales, peaks = load_chunk(weights, ring, stage, tile, chunk, largest, GROUP * SLABS)
        if given(weights.scales) and weights.scales.finds_largest:
            # Accumulators are in units of their row's largest scale, so they shrink when a larger one is found.
            for slab in gl.static_range(SLABS):
                scale_accumulators(slab, HEIGHT, gl.reshape(power_of_two(largest[slab] - peaks[slab]), (64,)))
        largest = peaks
        for step in gl.static_range(tokens.steps):
            right = start + (stage * tokens.steps + step) * (tokens.terms * BOX)
            rights = (right,) if tokens.terms == 1 else (right, right + BOX)
            for slab in gl.static_range(SLABS):
                if IN_BF16:
                    left = decode_step(weights, words[slab], scales[slab], step)
                else:
                    left = round_step(weights, words[slab], scales[slab], step)
                if step == 0 and slab == 0:
                    await_turn(config, GROUP)
                start_step(slab, HEIGHT, gl.reshape(left, (256, 8)), LEFT, rights, RIGHT)
                if step == tokens.steps - 1 and slab == SLABS - 1:
                    pass_turn(config, GROUP)
                await_steps(1)
        if EARLY:  # after the last chunk this reads whatever the stage holds, and nothing uses it
            stage = wait_filled(ring, position + 1, chunk + 1 < last)
            words, scales, peaks = load_chunk(weights, ring, stage, tile, chunk + 1, largest, GROUP * SLABS)
        await_steps(0)
        release(ring, position)
        position += 1
    return largest


@gluon.jit
def multiply_from_registers(
    tokens: TokenTiles,
    weights: WeightTiles,
    largest: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    config: ConsumerConfig,
    GROUP: gl.constexpr,
) -> gl.tuple:
    for slab in gl.static_range(len(largest)):
        clear_accumulators(slab, tokens.height)
    if given(tokens.short) and is_short(tokens, tile):
        largest = _add_chunks(
            tokens, weights, largest, ring, position, tile, first, last, config, GROUP, tokens.short_height
        )
    else:
        largest = _add_chunks(tokens, weights, largest, ring, position, tile, first, last, config, GROUP, tokens.height)
    acc = ()
    for slab in gl.static_range(len(largest)):
        acc += read_accumulators(slab, tokens.height)
    return restore_largest_scales(weights, acc, largest)


@gluon.jit
def multiply_with_promotion(
    weights: WeightTiles,
    ring: Ring,
    position: gl.tensor,
    tile: Tile,
    first: gl.tensor,
    last: gl.tensor,
    SLABS: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Multiplies FP8 operands, and adds each chunk's sum to the total in fp32: the tensor cores keep only 14 bits.

    The tensor cores serve the other warpgroup meanwhile.
    """
    TOKENS: gl.constexpr = ring.tokens.shape[1]
    part, acc = gl.zeros((64, TOKENS), gl.float32, accumulator_layout(TOKENS, 8)), ()
    for _ in gl.static_range(SLABS):
        acc += (part,)
    for chunk in range(first, last):
        stage = wait_filled(ring, position)
        right = ring.tokens.index(stage).permute((1, 0))
        advanced = ()
        for slab in gl.static_range(SLABS):
            if given(weights.scales):
                left = fold_slab(weights, ring, stage, tile, chunk, part, GROUP * SLABS + slab)
            else:
                left = slab_in(ring, weights, stage, GROUP * SLABS + slab)
            part = warpgroup_mma_wait(0, deps=[warpgroup_mma(left, right, part, use_acc=False, is_async=True)])
            if slab == SLABS - 1:
                release(ring, position)
            advanced += (acc[slab] + part,)
        acc = advanced
        position += 1
    return acc
