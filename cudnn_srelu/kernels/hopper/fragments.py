"""From a stage's packed weights to the tensor cores' left operand. No value leaves its thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.decode import E2M1_BIAS, decode_byte, decode_pairs, unpack
from cudnn_srelu.kernels.hopper.pipeline import Ring, Weights, panels
from cudnn_srelu.kernels.memory import per_word
from cudnn_srelu.kernels.tiles import given, indices, split_columns

STEP = gl.constexpr(64)  # of K, decoded at a time: 16 weights from each thread of a quad
# An E4M3 scale can absorb all of FP4's bias but this much, which the epilogue makes up.
NVFP4_GAIN = gl.constexpr(2.0**7)


@gluon.constexpr_function
def _quad_layout(columns: int) -> gl.DistributedLinearLayout:
    """A slab's rows as the tensor cores deal them out; a quad's threads hold consecutive quarters of the columns."""
    quarter = columns // 4
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1 << bit] for bit in range(quarter.bit_length() - 1)] + [[8, 0]],
        lane_bases=[[0, quarter], [0, 2 * quarter], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, columns],
    )


@gluon.jit
def _load_scales(
    weights: Weights, ring: Ring, stage: gl.tensor, chunk: gl.tensor, upper_half: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    """For each of its blocks in turn, a thread's fp32 scales in the slab that starts at `ROW`."""
    if not given(weights.scales):
        scales = gl.full((64, 4), 1.0, gl.float32, _quad_layout(4))
    else:
        PANELS: gl.constexpr = panels(ring.weights.shape[1])
        BLOCKS: gl.constexpr = 2 * ring.scales.shape[1]
        atoms = ring.scales.index(stage * PANELS + ROW // 128).reshape([BLOCKS // 4, 32, 4, 4])
        panel = atoms.permute([2, 1, 0, 3]).reshape([128, BLOCKS])
        codes = panel.slice(ROW % 128, 64).load(_quad_layout(BLOCKS))
        if ring.weights.shape[1] == 64:  # the tile is half a panel
            codes = gl.where(upper_half, panel.slice(64, 64).load(_quad_layout(BLOCKS)), codes)
        if given(weights.blocks):
            codes = gl.where((chunk * BLOCKS + indices(codes, 1) < weights.blocks)[None, :], codes, 0)
        scales = decode_byte(codes, weights.scale_element)
        if weights.scale_element == "e4m3":
            scales *= E2M1_BIAS / NVFP4_GAIN
    return split_columns(gl.reshape(scales, (256, scales.shape[1] // 4)), 1)


@gluon.jit
def load_chunk(
    weights: Weights,
    ring: Ring,
    stage: gl.tensor,
    chunk: gl.tensor,
    upper_half: gl.tensor,
    ROW: gl.constexpr,
    SLABS: gl.constexpr,
) -> gl.tuple:
    """For each slab, a thread's words step by step and its scales block by block."""
    WORDS: gl.constexpr = ring.weights.shape[2]
    words, scales = (), ()
    for slab in gl.static_range(SLABS):
        quarters = ring.weights.index(stage).slice(ROW + 64 * slab, 64).load(_quad_layout(WORDS))
        words += (split_columns(gl.reshape(quarters, (256, WORDS // 4)), STEP // 4 // per_word(weights.element)),)
        scales += (_load_scales(weights, ring, stage, chunk, upper_half, ROW + 64 * slab),)
    return words, scales


@gluon.jit
def decode_step(weights: Weights, words: gl.tuple, scales: gl.tuple, TURN: gl.constexpr) -> gl.tensor:
    """The slabs take turns within each step."""
    SLAB: gl.constexpr = TURN % len(words)
    STEP_INDEX: gl.constexpr = TURN // len(words)
    step = words[SLAB][STEP_INDEX]
    scale = gl.reshape(scales[SLAB][STEP_INDEX * len(scales[SLAB]) // len(words[SLAB])], (256,))
    scale = gl.convert_layout(scale, gl.SliceLayout(1, step.type.layout), assert_trivial=True)
    return decode_pairs(step, scale[:, None], weights.element, BIASED=weights.scale_element == "e4m3")


@gluon.jit
def as_left_operand(pairs: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Takes a pair from each thread of a quad in turn. The tokens were written in that order of K."""
    values = gl.reshape(gl.permute(gl.reshape(unpack(pairs), (64, 4, STEP // 8, 2)), (0, 2, 1, 3)), (64, STEP))
    return gl.convert_layout(values, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
