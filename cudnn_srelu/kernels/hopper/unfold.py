"""Turns the product of two folded MXFP4 operands into the true one. `kernels/fold.py` explains the format."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from cudnn_srelu.kernels.decode import decode_byte, decode_pairs, unpack
from cudnn_srelu.kernels.fold import BLOCK, PANEL, Folded
from cudnn_srelu.kernels.gemm.compat import sync_warps
from cudnn_srelu.kernels.hopper.wgmma import accumulator_layout
from cudnn_srelu.kernels.memory import MatrixRef, element_pointers, scale_pointers, wide
from cudnn_srelu.kernels.schedule import Tile, Tiling, ceil_div
from cudnn_srelu.kernels.tiles import indices

NONE_LEFT = gl.constexpr(1 << 30)


class Folding(NamedTuple):
    a: Folded
    b: Folded
    k: gl.tensor
    most_blocks: gl.constexpr  # a power of two


@gluon.jit
def _panels(tiling: Tiling, tile: Tile, first_column: gl.tensor) -> gl.tuple:
    """Returns the numbers of the panels of A and B. A warpgroup's rows lie within one of each."""
    a_panel = tile.batch * ceil_div(tiling.m, PANEL) + tile.first_row // PANEL
    b_panel = tile.batch * ceil_div(tiling.n, PANEL) + gl.minimum(first_column, tiling.n - 1) // PANEL
    return wide(a_panel), wide(b_panel)


@gluon.jit
def load_outliers(
    folding: Folding,
    tiling: Tiling,
    tile: Tile,
    first_column: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    chunks: gl.tensor,
) -> gl.tensor:
    """Loads the flags of the columns of blocks that the chunks `[first, last)` leave out."""
    block = gl.arange(0, folding.most_blocks, gl.BlockedLayout([1], [32], [4], [0]))
    mine = (block >= 4 * first) & (block < 4 * last)
    a_panel, b_panel = _panels(tiling, tile, first_column)
    in_a = gl.load(folding.a.outliers + a_panel * (4 * chunks) + block, mine, other=0)
    return in_a | gl.load(folding.b.outliers + b_panel * (4 * chunks) + block, mine, other=0)


@gluon.jit
def _load_block(
    source: MatrixRef,
    batch: gl.tensor,
    first_row: gl.tensor,
    row_end: gl.tensor,
    block: gl.tensor,
    k: gl.tensor,
    ROWS: gl.constexpr,
) -> gl.tuple:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = 4 * block + gl.arange(0, 4, gl.SliceLayout(0, LAYOUT))[None, :]
    words = gl.load(element_pointers(source, batch, rows, columns), (rows < row_end) & (8 * columns < k), other=0)
    return words, gl.load(scale_pointers(source.scales, batch, rows, block), rows < row_end, other=0)


@gluon.jit
def _decode_block(words: gl.tensor, codes: gl.tensor) -> gl.tensor:
    """Decodes a block to bf16, with K in the order that wgmma takes pairs from a quad."""
    pairs = unpack(decode_pairs(words, decode_byte(codes, "e8m0"), "e2m1"))
    return gl.reshape(gl.permute(pairs, (0, 2, 1, 3)), (words.shape[0], BLOCK))


@gluon.jit
def unfold(
    slabs: gl.tuple, outliers: gl.tensor, folding: Folding, tiling: Tiling, tile: Tile, first_column: gl.tensor
) -> gl.tuple:
    TOKENS: gl.constexpr = slabs[0].shape[1]
    BF16_LAYOUT: gl.constexpr = accumulator_layout(TOKENS, 16)
    gl.static_assert(TOKENS == PANEL)
    slabs = [gl.convert_layout(each, BF16_LAYOUT, assert_trivial=True) for each in slabs]
    a_panel, b_panel = _panels(tiling, tile, first_column)
    a_units = gl.load(folding.a.units + a_panel * PANEL + indices(slabs[0], 1))
    b_units = folding.b.units + b_panel * PANEL + first_column % PANEL + indices(slabs[0], 0)
    scaled = ()
    for slab in gl.static_range(len(slabs)):
        scaled += (slabs[slab] * (gl.load(b_units + 64 * slab)[:, None] * a_units[None, :]),)

    blocks = gl.where(outliers != 0, gl.arange(0, folding.most_blocks, outliers.type.layout), NONE_LEFT)
    block = gl.min(blocks)
    while block != NONE_LEFT:
        tokens = _load_block(folding.a.source, tile.batch, tile.first_row, tiling.m, block, folding.k, TOKENS)
        weights = ()
        for slab in gl.static_range(len(slabs)):
            first_row = first_column + 64 * slab
            weights += (_load_block(folding.b.source, tile.batch, first_row, tiling.n, block, folding.k, 64),)
        right = gl.allocate_shared_memory(
            gl.bfloat16, [TOKENS, BLOCK], gl.NVMMASharedLayout(64, 16), _decode_block(*tokens)
        )
        fence_async_shared()
        sync_warps()
        corrected = ()
        for slab in gl.static_range(len(slabs)):
            left = gl.convert_layout(_decode_block(*weights[slab]), gl.DotOperandLayout(0, BF16_LAYOUT, 2))
            corrected += (warpgroup_mma(left, right.permute((1, 0)), scaled[slab]),)
        scaled = corrected
        sync_warps()
        block = gl.min(gl.where(blocks > block, blocks, NONE_LEFT))
    return scaled
