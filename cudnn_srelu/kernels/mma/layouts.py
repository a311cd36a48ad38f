"""The shape of a main loop, and where each value lies in shared memory and in registers."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

PANEL_ROWS = 128
ATOM_BLOCKS = 4


@gluon.constexpr_function
def _doublings(first: int, end: int) -> list[int]:
    return [first << bit for bit in range(max(end // first, 1).bit_length() - 1)]


@dataclass(frozen=True)
class Loop:
    """The warps of a block divide its tile's K into slices, or its rows among them."""

    element: str
    scale: str | None
    block: int
    has_fp16_tokens: bool
    tokens: int
    rows: int  # of the weights, over all the tiles
    chunk: int  # of K, in each stage of the ring
    stages: int
    slices: int = 1
    row_warps: int = 1
    tiles: int = 1  # Two experts' tiles, of one token each, can share their MMAs.

    @property
    def warps(self) -> int:
        return self.slices * self.row_warps

    @property
    def in_fp16(self) -> bool:
        """Says whether the weights are decoded to fp16, which only E4M3 scales are sure to fit."""
        return self.has_fp16_tokens and self.scale == "e4m3"

    @property
    def terms(self) -> int:
        """Counts the numbers that a token's value is multiplied as. fp16 is the sum of two bf16 numbers."""
        return 2 if self.has_fp16_tokens and not self.in_fp16 else 1

    @property
    def per_word(self) -> int:
        return 8 if self.element == "e2m1" else 4

    @property
    def words(self) -> int:
        """Counts the words in a row of a chunk."""
        return self.chunk // self.per_word

    @property
    def run(self) -> int:
        """Counts the neighbours along K that one thread takes: at most 16 bytes of weights."""
        return min(self.chunk // self.slices // 4, 4 * self.per_word)

    @property
    def span(self) -> int:
        """Measures the part of a chunk in which each thread has one run."""
        return 4 * self.run * self.slices

    @property
    def step(self) -> int:
        """Measures what is multiplied at a time: eight of K from each thread, which is two MMAs deep."""
        return 32 * self.slices

    @property
    def strips(self) -> list[int]:
        """Cuts the tokens into powers of two, as Gluon's tensors must be."""
        return [strip for strip in reversed(_doublings(1, 256)) if self.tokens & strip]

    @property
    def ring_tokens(self) -> int:
        return 1 << (self.tokens - 1).bit_length()

    @property
    def reorders_weights(self) -> bool:
        """Decoding FP4 pairs values that are four apart. Whichever operand a warp has less of gives way."""
        return self.element == "e2m1" and self.rows // self.row_warps < self.tokens

    @property
    def atoms(self) -> int:
        """Counts the scale atoms along a chunk, which may need only half of one."""
        return max(self.chunk // (ATOM_BLOCKS * self.block), 1)

    @property
    def tile_rows(self) -> int:
        return self.rows // self.tiles

    @property
    def panels(self) -> int:
        return self.tiles * max(self.tile_rows // PANEL_ROWS, 1)

    @property
    def quarter(self) -> int:
        """Counts the rows that a tile has in each quarter of a panel."""
        return min(self.tile_rows, PANEL_ROWS) // 4

    @property
    def stage_bytes(self) -> int:
        return 2 * self.ring_tokens * self.chunk + 4 * self.rows * (self.words + (self.atoms if self.scale else 0))

    @property
    def accumulators(self) -> gl.NVMMADistributedLayout:
        return gl.NVMMADistributedLayout([2, 0], [self.slices, self.row_warps, 1], [1, 16, 8])

    @property
    def weights_in_registers(self) -> gl.DistributedLinearLayout:
        """Lays out a chunk's words: rows as the MMA deals them out, and a quad's runs side by side."""
        run, span = self.run // self.per_word, self.span // self.per_word
        along_k = [[0, word] for word in _doublings(1, run) + _doublings(span, self.words)]
        registers = [*along_k, [8, 0], *([row, 0] for row in _doublings(16 * self.row_warps, self.rows))]
        warps = [[row, 0] for row in _doublings(16, 16 * self.row_warps)]
        warps += [[0, word] for word in _doublings(4 * run, span)]
        return gl.DistributedLinearLayout(registers, _lanes(run), warps, [], [self.rows, self.words])

    @property
    def weights_in_ring(self) -> gl.SharedLinearLayout:
        return _swizzled(self.rows, self.words, unit=4, run=self.run // self.per_word)

    @property
    def tokens_in_ring(self) -> gl.SharedLinearLayout:
        return _swizzled(self.ring_tokens, self.chunk, unit=8, run=self.run)

    @property
    def tokens_by_step(self) -> gl.SharedLinearLayout:
        """Renumbers the columns of `tokens_in_ring`, so that a step, which takes eight from every run, is a slice."""

        def renumbered(k: int) -> int:
            (spans, in_span), eighth = divmod(k, self.span), k % 8
            thread, in_run = divmod(in_span, self.run)
            return spans * self.span + in_run // 8 * self.step + 8 * thread + eighth

        return gl.SharedLinearLayout([[token, renumbered(k)] for token, k in self.tokens_in_ring.offset_bases])


@dataclass(frozen=True)
class CompiledIn:
    """Shows a `Loop` to a kernel, which takes only a `constexpr` for a size."""

    loop: Loop

    def __getattr__(self, name: str) -> gl.constexpr:
        return gl.constexpr(getattr(self.loop, name))


@gluon.constexpr_function
def _lanes(run: int) -> list[list[int]]:
    return [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]


def _swizzled(rows: int, columns: int, unit: int, run: int) -> gl.SharedLinearLayout:
    """Returns a row-major layout whose units of 16 bytes are swapped about, so that loading runs meets no conflict.

    Eight lanes load at a time: two quads, which differ by a row. Whatever takes one of them into another line of 128
    bytes also moves it to banks that the others leave free.
    """
    apart = [run, 2 * run, columns]
    free = [place for place in _doublings(unit, 8 * unit) if place not in apart]
    moves = dict(zip((each for each in apart if each >= 8 * unit), free, strict=False))
    places = [place + moves.get(place, 0) for place in _doublings(1, rows * columns)]
    return gl.SharedLinearLayout([list(divmod(place, columns)) for place in places])


@gluon.constexpr_function
def tokens_in_registers(tokens: int, slices: int, row_warps: int) -> gl.DistributedLinearLayout:
    """Lays out one step of a strip of tokens."""
    registers = [[0, k] for k in (1, 2, 4)] + [[token, 0] for token in _doublings(8, tokens)]
    warps = [[0, 0] for _ in _doublings(1, row_warps)] + [[0, k] for k in _doublings(32, 32 * slices)]
    return gl.DistributedLinearLayout(registers, _lanes(8), warps, [], [tokens, 32 * slices])


@gluon.constexpr_function
def copying(columns: int, unit: int, warps: int) -> gl.BlockedLayout:
    """Lays out a copy in which neighbouring threads move neighbouring units of 16 bytes."""
    lanes = min(columns // unit, 32)
    across = min(columns // unit // lanes, warps)
    return gl.BlockedLayout([1, unit], [32 // lanes, lanes], [warps // across, across], [1, 0])
