"""From a stage's packed weights to the tensor cores' left operand. No value leaves its thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.decode import E2M1_BIAS, decode_byte, decode_pairs, unpack
from cudnn_srelu.kernels.fold import fold_words
from cudnn_srelu.kernels.hopper.pipeline import Ring, Weights, panels
from cudnn_srelu.kernels.memory import per_word
from cudnn_srelu.kernels.schedule import Tile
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


@gluon.constexpr_function
def _atom_layout(atoms: int) -> gl.DistributedLinearLayout:
    """As `_quad_layout`, for a chunk's atoms of scales. The last axis counts the threads of a quad that share one."""
    sharing = 4 // atoms
    quad = [[0, thread // sharing, thread % sharing] for thread in (1, 2)]
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0, 0]],
        lane_bases=[*quad, [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        warp_bases=[[16, 0, 0], [32, 0, 0]],
        block_bases=[],
        shape=[64, atoms, sharing],
    )


@gluon.jit
def _load_scale_words(weights: Weights, ring: Ring, stage: gl.tensor, tile: Tile, SLAB: gl.constexpr) -> gl.tensor:
    """For each row, the word that holds each thread's scales."""
    ATOMS: gl.constexpr = ring.scales.shape[1]
    LAYOUT: gl.constexpr = gl.SliceLayout(2, _atom_layout(ATOMS))
    # A tile with an odd number of slabs may start in the middle of a panel.
    half = SLAB + (tile.first_column >> 6 & 1) if weights.slabs % 2 else SLAB
    atoms = ring.scales.index(stage * panels(weights.slabs) + (half >> 1)).reshape([ATOMS, 32, 4])
    panel = atoms.permute([2, 1, 0]).reshape([128, ATOMS])
    words = gl.where(half & 1 == 0, panel.slice(0, 64).load(LAYOUT), panel.slice(64, 64).load(LAYOUT))
    words, _ = gl.broadcast(words[:, :, None], gl.zeros((64, ATOMS, 4 // ATOMS), gl.int32, _atom_layout(ATOMS)))
    return gl.convert_layout(gl.reshape(words, (64, 4)), _quad_layout(4), assert_trivial=True)


@gluon.jit
def _load_scales(
    weights: Weights, ring: Ring, stage: gl.tensor, tile: Tile, chunk: gl.tensor, SLAB: gl.constexpr
) -> gl.tuple:
    """A thread's fp32 scales, for each of its blocks in turn."""
    if not given(weights.scales):
        scales = (gl.full((64, 4), 1.0, gl.float32, _quad_layout(4)),)
    else:
        BLOCKS: gl.constexpr = weights.scales.chunk_blocks
        words = _load_scale_words(weights, ring, stage, tile, SLAB)
        first_block = chunk * BLOCKS + (indices(words, 1) * BLOCKS >> 2)[None, :]
        words >>= 8 * (first_block & 3)
        scales = ()
        for block in gl.static_range((BLOCKS + 3) // 4):
            codes = words >> 8 * block
            if given(weights.scales.blocks):
                codes = gl.where(first_block + block < weights.scales.blocks, codes, 0)
            scale = decode_byte(codes, weights.scales.element)
            scales += (scale * (E2M1_BIAS / NVFP4_GAIN) if weights.biased else scale,)
    return scales


@gluon.jit
def _load_words(weights: Weights, ring: Ring, stage: gl.tensor, SLAB: gl.constexpr) -> gl.tensor:
    """A row for each thread's quarter of a row."""
    WORDS: gl.constexpr = ring.weights.shape[2]
    return gl.reshape(ring.weights.index(stage * weights.slabs + SLAB).load(_quad_layout(WORDS)), (256, WORDS // 4))


@gluon.jit
def _beside(scales: gl.tensor, words: gl.tensor) -> gl.tensor:
    column = gl.convert_layout(gl.reshape(scales, (256,)), gl.SliceLayout(1, words.type.layout), assert_trivial=True)
    return column[:, None]


@gluon.jit
def _as_left_operand(values: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Takes a register from each thread of a quad in turn. The tokens were written in that order of K."""
    PACKED: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    WIDTH: gl.constexpr = values.numel // 64
    by_register = gl.permute(gl.reshape(values, (64, 4, WIDTH // 4 // PACKED, PACKED)), (0, 2, 1, 3))
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, PACKED)
    return gl.convert_layout(gl.reshape(by_register, (64, WIDTH)), LAYOUT, assert_trivial=True)


@gluon.jit
def load_chunk(
    weights: Weights,
    ring: Ring,
    stage: gl.tensor,
    tile: Tile,
    chunk: gl.tensor,
    FIRST_SLAB: gl.constexpr,
    SLABS: gl.constexpr,
) -> gl.tuple:
    """For each slab, a thread's words step by step and its scales block by block."""
    words, scales = (), ()
    for slab in gl.static_range(FIRST_SLAB, FIRST_SLAB + SLABS):
        words += (split_columns(_load_words(weights, ring, stage, slab), STEP // 4 // per_word(weights.element)),)
        scales += (_load_scales(weights, ring, stage, tile, chunk, slab),)
    return words, scales


@gluon.jit
def decode_step(
    weights: Weights, words: gl.tuple, scales: gl.tuple, total: gl.tensor, STEP_INDEX: gl.constexpr
) -> gl.tensor:
    """One step of one slab, in bf16."""
    scale = _beside(scales[STEP_INDEX * len(scales) // len(words)], words[STEP_INDEX])
    return _as_left_operand(unpack(decode_pairs(words[STEP_INDEX], scale, weights.element, weights.biased)), total)


@gluon.jit
def fold_slab(
    weights: Weights, ring: Ring, stage: gl.tensor, tile: Tile, chunk: gl.tensor, total: gl.tensor, SLAB: gl.constexpr
) -> gl.tensor:
    """A chunk of MXFP4 in E5M2. Each thread has one block of a row."""
    words = _load_words(weights, ring, stage, SLAB)
    scale = _beside(_load_scales(weights, ring, stage, tile, chunk, SLAB)[0], words)
    fours = fold_words(words, scale.to(gl.float16))
    # Triton splits a register into bytes only for an instruction with as many inputs as outputs.
    copies = gl.join(gl.join(fours, fours), gl.join(fours, fours))
    codes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [copies], gl.float8e5, True, 4)
    return _as_left_operand(codes, total)
