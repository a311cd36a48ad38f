"""The two main loops: weights decoded to bf16 in registers, and FP8 straight from shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma, warpgroup_mma_wait

from cudnn_srelu.kernels.decode import E2M1_BIAS, decode_byte, decode_pairs, unpack
from cudnn_srelu.kernels.hopper.pipeline import release, wait_filled
from cudnn_srelu.kernels.memory import per_word
from cudnn_srelu.kernels.tiles import given, indices, split_columns

# An E4M3 scale can absorb all of FP4's bias but this much, which the epilogue makes up.
NVFP4_GAIN = gl.constexpr(2.0**7)


@gluon.constexpr_function
def accumulator_layout(tokens: int, operand_bits: int, sync: bool = False) -> gl.NVMMADistributedLayout:
    if sync:
        return gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 256 // operand_bits])


@gluon.constexpr_function
def _quad_layout(columns: int) -> gl.DistributedLinearLayout:
    """A slab's rows as wgmma deals them out, each thread of a quad holding a consecutive quarter of the columns."""
    quarter = columns // 4
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1 << bit] for bit in range(quarter.bit_length() - 1)] + [[8, 0]],
        lane_bases=[[0, quarter], [0, 2 * quarter], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, columns],
    )


@gluon.jit
def _load_scales(weights, ring, stage, chunk, upper_half, ROW: gl.constexpr):
    """For each of its blocks in turn, a thread's fp32 scales in the slab that starts at `ROW`."""
    if not given(weights.scales):
        scales = gl.full((64, 4), 1.0, gl.float32, _quad_layout(4))
    else:
        PANELS: gl.constexpr = (ring.weights.shape[1] + 64) // 128
        BLOCKS: gl.constexpr = 2 * ring.scales.shape[1]
        atoms = ring.scales.index(stage * PANELS + ROW // 128).reshape([BLOCKS // 4, 32, 4, 4])
        panel = atoms.permute([2, 1, 0, 3]).reshape([128, BLOCKS])
        codes = panel.slice(ROW % 128, 64).load(_quad_layout(BLOCKS))
        if ring.weights.shape[1] == 64:
            codes = gl.where(upper_half, panel.slice(64, 64).load(_quad_layout(BLOCKS)), codes)
        if given(weights.blocks):
            codes = gl.where((chunk * BLOCKS + indices(codes, 1) < weights.blocks)[None, :], codes, 0)
        scales = decode_byte(codes, weights.scale_element)
        if weights.scale_element == "e4m3":
            scales *= E2M1_BIAS / NVFP4_GAIN
    return split_columns(gl.reshape(scales, (256, scales.shape[1] // 4)), 1)


@gluon.jit
def _load_chunk(weights, ring, stage, chunk, upper_half, ROW: gl.constexpr, SLABS: gl.constexpr, STEP: gl.constexpr):
    """For each slab, a thread's words step by step and its scales block by block."""
    WORDS: gl.constexpr = ring.weights.shape[2]
    words, scales = (), ()
    for slab in gl.static_range(SLABS):
        quarters = ring.weights.index(stage).slice(ROW + 64 * slab, 64).load(_quad_layout(WORDS))
        words += (split_columns(gl.reshape(quarters, (256, WORDS // 4)), STEP // 4 // per_word(weights.element)),)
        scales += (_load_scales(weights, ring, stage, chunk, upper_half, ROW + 64 * slab),)
    return words, scales


@gluon.jit
def _decode_step(weights, words, scales, TURN: gl.constexpr):
    """The slabs take turns within each step."""
    SLAB: gl.constexpr = TURN % len(words)
    STEP_INDEX: gl.constexpr = TURN // len(words)
    step = words[SLAB][STEP_INDEX]
    scale = gl.reshape(scales[SLAB][STEP_INDEX * len(scales[SLAB]) // len(words[SLAB])], (256,))
    scale = gl.convert_layout(scale, gl.SliceLayout(1, step.type.layout), assert_trivial=True)
    return decode_pairs(step, scale[:, None], weights.element, BIASED=weights.scale_element == "e4m3")


@gluon.jit
def _fence(MODE: gl.constexpr):
    if MODE == 1:
        gl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], gl.int32, False, 1)
    if MODE == 2:
        gl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _issue(total, pairs, ring, stage, TERMS: gl.constexpr, STEP_INDEX: gl.constexpr, PENDING: gl.constexpr):
    """Starts one step's wgmmas, and waits for the step before. No decoded value leaves its thread."""
    STEP: gl.constexpr = pairs.numel // 32
    SUMS: gl.constexpr = total.type.layout
    values = gl.reshape(gl.permute(gl.reshape(unpack(pairs), (64, 4, STEP // 8, 2)), (0, 2, 1, 3)), (64, STEP))
    left = gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
    for term in gl.static_range(TERMS):
        right = ring.tokens.index(stage * TERMS + term).slice(STEP_INDEX * STEP, STEP, dim=1).permute((1, 0))
        if SUMS.version[0] == 2:
            total = mma_v2(left, right.load(gl.DotOperandLayout(1, SUMS, 2)), total)
        else:
            total = warpgroup_mma(left, right, total, is_async=True)
    if SUMS.version[0] == 3:
        total = warpgroup_mma_wait(PENDING * TERMS, deps=[total])
    return total


@gluon.jit
def multiply_plain(slabs, tokens, weights, ring, position, first, last, upper_half, team, ROW: gl.constexpr):
    SLABS: gl.constexpr = len(slabs)
    for chunk in range(first, last):
        stage = wait_filled(ring, position)
        words, scales = _load_chunk(weights, ring, stage, chunk, upper_half, ROW, SLABS, team.step)
        for step in gl.static_range(len(words[0])):
            issued = ()
            for slab in gl.static_range(SLABS):
                pairs = _decode_step(weights, words, scales, step * SLABS + slab)
                _fence(team.fence)
                issued += (_issue(slabs[slab], pairs, ring, stage, tokens.terms, step, team.pending),)
                _fence(team.fence)
            slabs = issued
        if team.loop != 2:
            slabs = [warpgroup_mma_wait(0, deps=[each]) for each in slabs]
        release(ring, position)
        position += 1
    return slabs


@gluon.jit
def multiply_decoded(slabs, tokens, weights, ring, position, first, last, upper_half, team, ROW: gl.constexpr):
    """Decodes each step while the one before it multiplies.

    The loop turns with the next step decoded and nothing in flight: ptxas would count what is in flight there
    against the producers' registers too, and then serialize every wgmma.
    """
    SLABS: gl.constexpr = len(slabs)
    stage = wait_filled(ring, position)
    words, scales = _load_chunk(weights, ring, stage, first, upper_half, ROW, SLABS, team.step)
    STEPS: gl.constexpr = len(words[0])
    pairs = _decode_step(weights, words, scales, 0)
    for chunk in range(first + 1, last + 1):
        for step in gl.static_range(STEPS):
            issued = ()
            for slab in gl.static_range(SLABS):
                issued += (_issue(slabs[slab], pairs, ring, stage, tokens.terms, step, team.pending),)
                _fence(team.fence)
                if step == STEPS - 1 and slab == SLABS - 1:
                    stage = wait_filled(ring, position + 1, chunk < last)
                    words, scales = _load_chunk(weights, ring, stage, chunk, upper_half, ROW, SLABS, team.step)
                pairs = _decode_step(weights, words, scales, (step * SLABS + slab + 1) % (STEPS * SLABS))
                _fence(team.fence)
            slabs = issued
        slabs = [warpgroup_mma_wait(0, deps=[each]) for each in slabs]
        release(ring, position)
        position += 1
    return slabs


@gluon.jit
def multiply_fp8(slabs, ring, position, first, last, ROW: gl.constexpr):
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
