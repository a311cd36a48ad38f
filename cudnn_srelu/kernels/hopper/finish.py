"""Turns a warpgroup's transposed slabs around in shared memory, and feeds them to the common epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue, finish_piece, record_amax
from cudnn_srelu.kernels.hopper.compat import reinterpret
from cudnn_srelu.kernels.memory import element_pointers
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import split_columns


@gluon.constexpr_function
def _staging_layout(tokens: int) -> gl.SharedLinearLayout:
    """Row-major, swizzled so that neither wgmma's layout nor eight outputs a thread meets a bank conflict."""
    columns = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 16], [0, 32 + 4]]
    rows = [[1, 0], [2, 8], [4, 16], [8, 0], [16, 0], [32, 0]]
    return gl.SharedLinearLayout(columns + rows[: tokens.bit_length() - 1])


@gluon.jit
def finish(
    slabs: gl.tuple,
    alpha: gl.tensor,
    prob: gl.tensor,
    out: Epilogue,
    tile: Tile,
    first_column: gl.tensor,
    PIECE: gl.constexpr,
) -> None:
    """Takes `PIECE` tokens of one slab at a time. `alpha` and `prob` have a value for each token of the tile."""
    # Eight consecutive outputs for each thread.
    if out.d.column_major:
        LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [2, 16], [1, 4], [0, 1])
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    ACROSS: gl.constexpr = slabs[0].shape[1] // PIECE
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    factors = gl.allocate_shared_memory(gl.float32, [2, ACROSS * PIECE], PLAIN)
    factors.index(0).store(alpha)
    factors.index(1).store(prob)
    by_piece = reinterpret(factors, gl.float32, [2 * ACROSS, PIECE], PLAIN)
    staging = gl.allocate_shared_memory(gl.float32, [PIECE, 64], _staging_layout(PIECE))
    pieces = ()
    for slab in gl.static_range(len(slabs)):
        pieces += split_columns(slabs[slab], PIECE)
    peaks = gl.zeros((PIECE,), gl.float32, BY_ROW)
    # A real loop, so that the epilogue is compiled once. Registers cannot be indexed, hence the inner switch.
    for piece in range(len(pieces)):
        row, column = tile.first_row + piece % ACROSS * PIECE, first_column + piece // ACROSS * 64
        for each in gl.static_range(len(pieces)):
            if piece == each:
                staging.store(gl.permute(pieces[each], (1, 0)))
        product = staging.load(LAYOUT)
        alphas = by_piece.index(piece % ACROSS).load(BY_ROW)
        probs = by_piece.index(ACROSS + piece % ACROSS).load(BY_ROW)
        peaks = gl.maximum(finish_piece(product, alphas, probs, out, tile, row, column), peaks)
    record_amax(out, tile, peaks)


@gluon.jit
def prefetch_gradient(
    out: Epilogue, tile: Tile, rows: gl.tensor, first_column: gl.tensor, COLUMNS: gl.constexpr
) -> None:
    """Into L2, so that no piece of the epilogue waits for memory. A slab's part of a 16-bit row is one line."""
    for column in gl.static_range(0, COLUMNS, 64):
        row, start = gl.minimum(rows, tile.row_end - 1), gl.minimum(first_column + column, out.n - 1)
        pointers = element_pointers(out.grad, tile.row_batch, row, start)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)
