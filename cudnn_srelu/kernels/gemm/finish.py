"""Two ways to pass transposed accumulators to the common epilogue. Both transpose them back in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.epilogue import Epilogue, Factors, finish_piece, load_factors, load_gradient, record_amax
from cudnn_srelu.kernels.gemm.compat import reinterpret
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import given, split_columns

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gluon.constexpr_function
def _buffer_layout(tokens: int) -> gl.SharedLinearLayout:
    """Swizzles a row-major buffer so that neither wgmma's layout nor eight outputs a thread meets a bank conflict."""
    columns = [[0, 1], [0, 2], [0, 4], [0, 8], [0, 16], [0, 32 + 4]]
    rows = [[1, 0], [2, 8], [4, 16], [8, 0], [16, 0], [32, 0]]
    return gl.SharedLinearLayout(columns + rows[: tokens.bit_length() - 1])


@gluon.jit
def _thread_peaks(sizes: gl.tensor, COLUMN_MAJOR: gl.constexpr) -> gl.tensor:
    """Returns the largest of each eight values that a thread holds. Threads compare theirs only once for a tile."""
    lines = gl.permute(sizes, (1, 0)) if COLUMN_MAJOR else sizes
    return gl.max(gl.reshape(lines, (sizes.numel // 8, 8)), 1)


@gluon.jit
def load_tile_factors(out: Epilogue, tile: Tile, TOKENS: gl.constexpr, IN_REGISTERS: gl.constexpr) -> Factors:
    """Loads each row's factors, or only the first row's if all are the same and none past the end need be zero."""
    if IN_REGISTERS and not (given(out.a_scale) or given(out.a_units) or given(out.prob) or given(out.amax)):
        return load_factors(out, tile, tile.first_row)
    else:
        rows = gl.arange(0, _power_of_two(TOKENS), gl.BlockedLayout([1], [32], [4], [0]))
        return load_factors(out, tile, tile.first_row + rows)


@gluon.jit
def _share_factors(factors: Factors, GAIN: gl.constexpr) -> gl.shared_memory_descriptor:
    """Puts the tile's alphas and its values of `prob` in shared memory, as two rows."""
    by_row = gl.allocate_shared_memory(gl.float32, [2, factors.alpha.shape[0]], _PLAIN)
    by_row.index(0).store(factors.alpha * GAIN)
    by_row.index(1).store(factors.prob)
    return by_row


@gluon.jit
def as_pieces(acc: gl.tuple, PIECE: gl.constexpr) -> gl.tuple:
    """Cuts each accumulator into pieces of at most `PIECE` tokens."""
    pieces = ()
    for each in gl.static_range(len(acc)):
        pieces += split_columns(acc[each], PIECE)
    return pieces


@gluon.jit
def finish_in_registers(
    acc: gl.tuple,
    factors: Factors,
    out: Epilogue,
    tile: Tile,
    first_column: gl.tensor,
    GAIN: gl.constexpr,
    SLABS: gl.constexpr,
    wanted: gl.tensor = -1,
) -> None:
    """Runs a short epilogue with 16-bit outputs. It is unrolled, and only what it stores is transposed back.

    Code that runs once for a tile comes from beyond the SM's instruction cache, at some five clocks an instruction.

    `acc` is in pieces, and `wanted` has a bit for each.
    """
    ACROSS: gl.constexpr = len(acc) // SLABS
    VARIES: gl.constexpr = len(factors.alpha.shape) > 0
    if VARIES:
        by_row = _share_factors(factors, GAIN)
    peaks = gl.zeros((64,), gl.float32, gl.SliceLayout(1, acc[0].type.layout))
    for slab in gl.static_range(SLABS):
        column, pieces = first_column + 64 * slab, ()
        for piece in gl.static_range(ACROSS):
            pieces += (acc[slab * ACROSS + piece],)
        for piece in gl.static_range(ACROSS):
            row = tile.first_row + _first_token(pieces, piece)
            if row < tile.row_end and column < out.n and wanted >> slab * ACROSS + piece & 1 != 0:
                product = gl.permute(pieces[piece], (1, 0))
                prob = gl.full((product.shape[0],), 1.0, gl.float32, gl.SliceLayout(1, product.type.layout))
                alpha = _of_piece(by_row, 0, pieces, piece, product) if VARIES else prob * (factors.alpha * GAIN)
                if given(out.prob) or given(out.amax):
                    prob = _of_piece(by_row, 1, pieces, piece, product)
                sizes = finish_piece(product, Factors(alpha, prob, 1.0), 0, out, tile, row, column)
                if given(out.amax):
                    peaks = gl.maximum(peaks, gl.convert_layout(gl.max(sizes, 0), peaks.type.layout))
    record_amax(out, tile, peaks)


@gl._core.builtin
def _first_token(pieces: gl.tuple, index: gl.constexpr, _semantic=None) -> gl.constexpr:
    return gl.constexpr(sum(int(each.shape[1]) for each in list(pieces)[: index.value]))


@gluon.jit
def _of_piece(
    by_row: gl.shared_memory_descriptor, WHICH: gl.constexpr, pieces: gl.tuple, INDEX: gl.constexpr, product: gl.tensor
) -> gl.tensor:
    factors = by_row.index(WHICH).slice(_first_token(pieces, INDEX), product.shape[0])
    return factors.load(gl.SliceLayout(1, product.type.layout))


@gluon.jit
def finish_in_shared_memory(
    acc: gl.tuple,
    factors: Factors,
    out: Epilogue,
    tile: Tile,
    first_column: gl.tensor,
    GAIN: gl.constexpr,
    TOKENS: gl.constexpr,
    PIECE: gl.constexpr,
) -> None:
    """Passes `PIECE` tokens of one slab at a time to the epilogue. The accumulators lack a factor of `GAIN`.

    Only the last strip can be shorter than a piece. The rest of that piece is stale, and lies past the tile's end.
    """
    # Eight consecutive outputs for each thread.
    if out.d.column_major:
        LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [2, 16], [1, 4], [0, 1])
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    ACROSS: gl.constexpr = (TOKENS + PIECE - 1) // PIECE
    by_row = _share_factors(factors, GAIN)
    by_piece = reinterpret(by_row, gl.float32, [2 * _power_of_two(ACROSS), PIECE], _PLAIN)
    buffer = gl.allocate_shared_memory(gl.float32, [PIECE, 64], _buffer_layout(PIECE))
    pieces = as_pieces(acc, PIECE)
    blank = gl.zeros((PIECE, 64), gl.float32, LAYOUT)
    peaks = _thread_peaks(blank, out.d.column_major)
    row, column = tile.first_row, first_column
    end_column = gl.minimum(out.n, first_column + 64 * (len(pieces) // ACROSS))
    next_grad = load_gradient(out, tile, row, column, blank)
    # A real loop, so that the epilogue is compiled once. Registers cannot be indexed, hence the inner switch.
    while column < end_column:
        across = (row - tile.first_row) // PIECE
        piece = (column - first_column) // 64 * ACROSS + across
        slab_is_done = row + PIECE >= tile.row_end
        next_row, next_column = gl.where(slab_is_done, tile.first_row, row + PIECE), column + 64 * slab_is_done
        # The gradient is requested a piece ahead. Beyond the last piece, it is read in vain.
        grad, next_grad = next_grad, load_gradient(out, tile, next_row, next_column, blank)
        for each in gl.static_range(len(pieces)):
            if piece == each:
                buffer.slice(0, pieces[each].shape[1]).store(gl.permute(pieces[each], (1, 0)))
        product = buffer.load(LAYOUT)
        alpha, prob = by_piece.index(across).load(BY_ROW), by_piece.index(_power_of_two(ACROSS) + across).load(BY_ROW)
        sizes = finish_piece(product, Factors(alpha, prob, factors.norm), grad, out, tile, row, column)
        if given(out.amax):
            peaks = gl.maximum(peaks, _thread_peaks(sizes, out.d.column_major))
        row, column = next_row, next_column
    record_amax(out, tile, peaks)
