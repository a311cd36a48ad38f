"""Brings chunks of both operands into a ring in shared memory, with zeros past the end of K."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.gemm.compat import async_load
from cudnn_srelu.kernels.memory import MatrixRef, element_pointers, offset_of
from cudnn_srelu.kernels.mma.layouts import PANEL_ROWS, copying
from cudnn_srelu.kernels.schedule import Tile
from cudnn_srelu.kernels.tiles import arch_at_least, given

PANEL = gl.constexpr(PANEL_ROWS)
ATOM_WORDS = gl.constexpr(128)
_PREFETCHED = gl.constexpr(1024)  # of K
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))


class Atoms(NamedTuple):
    """The weights' swizzled scales, as words."""

    pointer: gl.tensor
    per_panel: gl.tensor
    per_batch: gl.tensor
    blocks: gl.tensor | None  # along K, if they end inside an atom, whose padding may hold anything


class Operands(NamedTuple):
    tokens: MatrixRef  # 16-bit rows at multiples of 16 bytes
    weights: MatrixRef  # in words
    scales: Atoms | None
    n: gl.tensor
    k: gl.tensor
    words: gl.tensor  # in a row of the weights


class Ring(NamedTuple):
    tokens: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


class Sources(NamedTuple):
    """Where each thread's copies of the first chunk come from."""

    tokens: gl.tensor
    weights: gl.tensor
    scales: gl.tensor
    token_units: gl.tensor  # Their places along K, in 16 bytes. A row that need not be read seems to lie past K.


@gluon.jit
def make_ring(operands: Operands, LOOP: gl.constexpr) -> Ring:
    DTYPE: gl.constexpr = operands.tokens.pointer.dtype.element_ty
    return Ring(
        gl.allocate_shared_memory(DTYPE, [LOOP.stages, LOOP.ring_tokens, LOOP.chunk], LOOP.tokens_in_ring),
        gl.allocate_shared_memory(gl.int32, [LOOP.stages, LOOP.rows, LOOP.words], LOOP.weights_in_ring),
        gl.allocate_shared_memory(gl.int32, [LOOP.stages, LOOP.panels * LOOP.atoms, 4 * LOOP.quarter], _PLAIN),
    )


@gluon.jit
def weight_rows(first_column: gl.tensor, index: gl.tensor, LOOP: gl.constexpr) -> gl.tensor:
    """Returns the row of the weights that is a tile's `index`-th.

    Rows 32 apart share 16 bytes of scales. So a tile that is narrower than a panel takes a few rows of each quarter.
    """
    if LOOP.tile_rows < PANEL:
        first_row = (first_column & -PANEL) + (first_column & PANEL - 1) // 4
        return first_row + index // LOOP.quarter % 4 * 32 + index % LOOP.quarter
    else:
        return first_column + index


@gluon.jit
def own_rows(tile: Tile, LOOP: gl.constexpr) -> Tile:
    """Ends a tile at its own last row, since the ring and the accumulators may have room for more."""
    batch, row_batch, first_row, row_end, first_column = tile
    return Tile(batch, row_batch, first_row, gl.minimum(row_end, first_row + LOOP.tokens), first_column)


@gluon.jit
def _axes(stages: gl.shared_memory_descriptor) -> gl.tuple:
    LAYOUT: gl.constexpr = copying(stages.shape[2], 128 // stages.dtype.primitive_bitwidth, gl.num_warps())
    rows = gl.arange(0, stages.shape[1], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, stages.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def find_sources(ring: Ring, operands: Operands, tile: Tile, other: Tile, LOOP: gl.constexpr) -> Sources:
    """Locates a tile's operands, and the `other` tile's if the loop has two.

    Past an operand's last row, that row is read again. Nothing keeps those products, and the copies share one mask.
    """
    index, word = _axes(ring.weights)
    rows = gl.minimum(weight_rows(tile.first_column, index, LOOP), operands.n - 1)
    weights = element_pointers(operands.weights, gl.where(index < LOOP.tile_rows, tile.batch, other.batch), rows, word)

    scales = 0
    if given(operands.scales):
        index, word = _axes(ring.scales)
        batch, panel = tile.batch, tile.first_column // PANEL
        if LOOP.tiles == 2:
            batch = gl.where(index < LOOP.atoms, batch, other.batch)
        else:
            panel = gl.minimum(panel + index // LOOP.atoms, (operands.n - 1) // PANEL)
        atoms = offset_of(batch, operands.scales.per_batch) + panel * operands.scales.per_panel + index % LOOP.atoms
        scales = operands.scales.pointer + atoms * ATOM_WORDS + (tile.first_column >> 2 & 31) * 4 + word

    index, columns = _axes(ring.tokens)
    rows = gl.where(index == 0, tile.first_row, other.first_row) if LOOP.tiles == 2 else tile.first_row + index
    last = other.row_end - 1
    tokens = element_pointers(operands.tokens, tile.row_batch, gl.minimum(rows, last), columns)
    units = columns // 8
    if LOOP.slices > 1 and LOOP.tokens >= 8:  # Beside so few weights, the tokens' bytes matter.
        units += gl.where(rows > last, operands.k, 0)
    return Sources(tokens, weights, scales, units)


@gluon.jit
def request_chunk(
    ring: Ring, slot: gl.tensor, operands: Operands, sources: Sources, chunk: gl.tensor, LOOP: gl.constexpr
) -> None:
    """Starts to fill a stage."""
    # If LLVM sees that this counts up, it gives every address and bound a 64-bit counter of its own.
    chunk = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [chunk], gl.int32, True, 1)
    first_word, k_left = chunk * LOOP.words, operands.k - chunk * LOOP.chunk
    inside = _axes(ring.weights)[1] < operands.words - first_word
    async_load(ring.weights.index(slot), sources.weights + first_word, inside)
    if given(operands.scales):
        first_atom = chunk * LOOP.atoms if LOOP.chunk >= 4 * LOOP.block else chunk >> 1
        inside = _axes(ring.scales)[0] % LOOP.atoms * (4 * LOOP.block) < k_left
        async_load(ring.scales.index(slot), sources.scales + first_atom * ATOM_WORDS, inside)
    inside = sources.token_units < k_left >> 3
    async_load(ring.tokens.index(slot), sources.tokens + chunk * LOOP.chunk, inside)


@gluon.jit
def _prefetch(pointers: gl.tensor, size: gl.tensor) -> None:
    """Asks L2 for `size` bytes at each address, less whatever lies outside whole units of 16 bytes."""
    address = pointers.to(gl.int64, bitcast=True)
    head = -address.to(gl.int32) & 15
    ASM: gl.constexpr = "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0"
    gl.inline_asm_elementwise(ASM, "=r,l,r", [address + head, size - head & -16], gl.int32, False, 1)


@gluon.jit
def prefetch_weights(operands: Operands, tile: Tile, LOOP: gl.constexpr) -> None:
    """Asks L2 for the start of a narrow tile's weights. More would crowd out what the previous kernel still reads.

    Every write goes through L2, so this cannot give a stale value even while that kernel is running.
    """
    if arch_at_least(90):
        # Each row has a thread. A warp issues its requests one by one, so the rows are spread over all the warps.
        thread = gl.arange(0, 32 * LOOP.warps, gl.BlockedLayout([1], [32], [LOOP.warps], [0]))
        index = thread % 32 * LOOP.warps + thread // 32
        rows, size = (
            weight_rows(tile.first_column, index, LOOP),
            4 * gl.minimum(_PREFETCHED // LOOP.per_word, operands.words),
        )
        wanted = (index < LOOP.rows) & (rows < operands.n)
        _prefetch(element_pointers(operands.weights, tile.batch, rows, 0), gl.where(wanted, size, 0))
        if given(operands.scales):  # The tiles of a panel each ask for an equal share of its first atoms.
            count = gl.minimum(_PREFETCHED // (4 * LOOP.block), operands.scales.per_panel)
            first = (
                offset_of(tile.batch, operands.scales.per_batch)
                + tile.first_column // PANEL * operands.scales.per_panel
            )
            share = operands.scales.pointer + first * ATOM_WORDS + count * (tile.first_column % PANEL)
            _prefetch(share, gl.where(thread == 0, 4 * LOOP.rows * count, 0))
