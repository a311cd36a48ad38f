"""The kernel's tactics, and what each takes of an SM."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cudnn_srelu.formats import BF16, E2M1, E8M0, FORMATS, FP16, ceil_div
from cudnn_srelu.lowering.arguments import is_in_words
from cudnn_srelu.lowering.tiles import finishes_in_registers
from cudnn_srelu.problem import Device, Problem, format_of

SPLITS = (1, 2, 3, 4, 6, 8)
HEIGHTS = (*range(8, 80, 8), 80, 96, 112, 128, 136, *range(144, 257, 16))
KNOBS = {
    "method": ("decode", "direct", "fold", "fold_in_registers", "fp8", "round"),
    "tile_m": HEIGHTS,
    "tile_n": (64, 128, 192, 256),
    "chunk": (64, 128, 256),
    "splits": SPLITS,
}

_LONGEST_ROUNDED_ROW = 1 << 16  # one program holds it in registers
_FEWEST_ROWS_FOR_PAIRS = 1024
_MANY_COLUMN_TILES = 64
_LARGEST_STAGE_IN_PAIRS = 96 * 1024  # Beside two larger ones, a pair's barriers may not fit.
_TWO_JOBS = 18 * 1024  # of shared memory


class Tactic(NamedTuple):
    # decode: B becomes bf16 in registers. direct: likewise, but in K's own order, so that a bf16 A is read in place.
    # fp8: both operands are FP8 already.
    # fold: both MXFP4 operands become E5M2 first. fold_in_registers: only A does, and B on its way.
    # round: with `allow_fp8`, A is rounded to FP8 first, and B on its way.
    method: str
    tile_m: int
    tile_n: int
    chunk: int  # of K, in each stage of the ring
    splits: int  # the most parts that a tile of the last wave is cut into

    @property
    def consumers(self) -> int:
        return 2 if self.tile_n == 256 else self.tile_n // 64

    @property
    def blocks_per_sm(self) -> int:
        return 3 if self.tile_n == 64 else 1

    @property
    def steps(self) -> int:
        """In a chunk."""
        return self.chunk // (64 if self.in_bf16 else 128)

    @property
    def span(self) -> int:
        """How much of K is reordered together.

        A whole chunk lets a thread read its weights in the fewest loads. But the GEMM before it, in a layer, writes 64
        columns at a time, which a longer span would scatter. That costs more, unless rows are few.
        """
        if self.method == "direct":
            return 8
        return 64 if self.method == "decode" and self.tile_m > 32 else self.chunk

    @property
    def in_bf16(self) -> bool:
        return self.method in ("decode", "direct")

    @property
    def decodes_in_steps(self) -> bool:
        return self.in_bf16 or self.method == "round"

    @property
    def slack(self) -> int:
        """The chunks that take as long as handing in a part of a tile."""
        return 512 // self.chunk

    @property
    def leaves_room(self) -> bool:
        """On its SM, for the next call's jobs to start early."""
        is_small = self.tile_m <= 16 or (self.decodes_in_steps and self.tile_m <= 128 and self.tile_n == 128)
        return is_small and self.blocks_per_sm == 1

    @property
    def takes_turns(self) -> bool:
        """Turns only hold up a consumer that overlaps its own work: one with two slabs, or that reads ahead."""
        reads_ahead = self.steps == 1 and self.consumers == 2
        return self.decodes_in_steps and self.tile_m > 64 and self.tile_n < 256 and not reads_ahead


def short_height(problem: Problem, tactic: Tactic) -> int:
    """A group's tile multiplies only so many tokens, if its rows end within those. Zero if no tile does."""
    has_short_tiles = problem.grouping != "dense" and tactic.decodes_in_steps and tactic.tile_m > 32
    return 1 << (tactic.tile_m - 1).bit_length() - 1 if has_short_tiles else 0


def cluster_size(problem: Problem, tactic: Tactic) -> int:
    """Blocks share their tokens in pairs where the GPU will reach its power limit. At full clocks that gains nothing.

    Each loads half a tile, in whole swizzles of 8 rows. Among few column tiles, an odd one out would idle too many SMs.
    """
    is_large = problem.grouping == "dense" and problem.m >= _FEWEST_ROWS_FOR_PAIRS
    can_halve = tactic.decodes_in_steps and tactic.tile_m >= 128 and tactic.tile_m % 16 == 0
    column_tiles = ceil_div(problem.n, tactic.tile_n)
    pays = is_large and (column_tiles % 2 == 0 or column_tiles > _MANY_COLUMN_TILES)
    return 2 if pays and can_halve and stage_bytes(problem, tactic) <= _LARGEST_STAGE_IN_PAIRS else 1


def finds_largest_scales(problem: Problem, tactic: Tactic) -> bool:
    """In the main loop, which rescales the sums for each chunk. That beats a pass over the scales while sums are few.

    FP8 weights lose bits under a larger scale, so theirs must not depend on the tactic.
    """
    is_mxfp4 = problem.b.element == E2M1 and problem.sfb is not None and problem.sfb.element == E8M0
    return tactic.method == "round" and is_mxfp4 and tactic.tile_m <= 72


def piece(problem: Problem, tactic: Tactic) -> int:
    """The tokens that the epilogue takes at a time. Twice as many hide the wait for a gradient."""
    strips = [power for power in (256, 128, 64, 32, 16, 8) if tactic.tile_m & power]
    tallest = short_height(problem, tactic) or strips[0]
    if finishes_in_registers(problem):
        return min(tallest, 64)  # which takes as much shared memory as 32 in fp32
    has_registers = tactic.tile_n != 192 and problem.d_col is None
    most = 64 if tactic.method == "fp8" or (problem.backward and has_registers) else 32
    # Only the last strip may be shorter than a piece.
    return min(most, tallest, strips[max(len(strips) - 2, 0)])


def registers(tactic: Tactic) -> tuple[int, int, int]:
    """For each thread at launch, then for a consumer and a producer, who divide them. All are multiples of 8."""
    warpgroups = tactic.consumers + 1
    wanted = 168 if not tactic.leaves_room else 112 if tactic.tile_m <= 16 else 128
    each = min(512 // (warpgroups * tactic.blocks_per_sm) // 8 * 8, wanted)
    producer = 32 if tactic.decodes_in_steps else 24
    return each, (warpgroups * each - producer) // tactic.consumers // 8 * 8, producer


def token_bytes(problem: Problem, tactic: Tactic) -> int:
    """In a stage."""
    return tactic.tile_m * tactic.chunk * (1 if not tactic.in_bf16 else 4 if problem.a.element == FP16 else 2)


def stage_bytes(problem: Problem, tactic: Tactic) -> int:
    if tactic.method == "fold":
        return (tactic.tile_m + tactic.tile_n) * tactic.chunk
    atoms = ceil_div(tactic.tile_n, 128) * ceil_div(tactic.chunk, 4 * problem.sfb.block) if problem.sfb else 0
    return token_bytes(problem, tactic) + tactic.tile_n // problem.b.element.packing * tactic.chunk + 512 * atoms


def shared_memory(device: Device, tactic: Tactic) -> int:
    """For one block. The driver keeps 1 KiB for each."""
    return (device.shared_memory + 1024) // tactic.blocks_per_sm - 1024


def stage_count(problem: Problem, device: Device, tactic: Tactic) -> int:
    staged = 64 * piece(problem, tactic) * (2 if finishes_in_registers(problem) else 4)
    epilogue = tactic.consumers * (staged + (8 << (tactic.tile_m - 1).bit_length()))
    # With FP8 weights, a tall tile needs the fourth stage more.
    spare = _TWO_JOBS if tactic.leaves_room and (tactic.tile_m <= 64 or problem.b.element == E2M1) else 0
    # A pair's barriers take the place of a slab.
    barriers = 512 + (cluster_size(problem, tactic) > 1) * 64 * tactic.chunk // problem.b.element.packing
    return min((shared_memory(device, tactic) - epilogue - spare - barriers) // stage_bytes(problem, tactic), 6)


def possible_shapes(problem: Problem, device: Device, heights: Collection[int]) -> Iterator[tuple[Tactic, int]]:
    """Unsplit, each with its stages. It also takes every other value of `splits`."""
    shapes = [("decode", *shape) for shape in _shapes_in_registers(problem, heights, step=64)]
    if _can_read_a_in_place(problem):  # only a tall tile hides the longer decoding, and that has no room for more
        tall = [shape[1:] for shape in shapes if shape[1] >= 96 and shape[2] < 256 and shape[3] < 256]
        shapes += [("direct", *shape) for shape in tall]
    if _may_round(problem):
        shapes += [("round", *shape) for shape in _shapes_in_registers(problem, heights, step=128)]
    if _may_use_fp8_cores(problem):
        if problem.sfb is None:
            shapes += [("fp8", tile_m, tile_n, 128) for tile_m in (8, 16, 32) for tile_n in (64, 128)]
            shapes += [("fp8", tile_m, tile_n, 128) for tile_m in (64, 128) for tile_n in (128, 256)]
        elif _folds(problem):
            shapes += [("fold", 128, 128, 128), ("fold", 128, 256, 128), ("fold_in_registers", 128, 128, 128)]
    # A column-wise block must lie within one piece.
    whole_rows = problem.sfd_col.block if problem.sfd_col else 1
    for shape in shapes:
        unsplit = Tactic(*shape, 1)
        stages = stage_count(problem, device, unsplit)
        if unsplit.tile_m % whole_rows == 0 and stages >= (3 if unsplit.tile_n == 64 else 2):
            yield unsplit, stages


def _shapes_in_registers(problem: Problem, heights: Collection[int], step: int) -> Iterator[tuple[int, int, int]]:
    """Those that fit the registers, which hold a thread's sums and a whole chunk of its packed weights."""
    has_long_chunks = problem.b.element == E2M1 and problem.k > 128
    for tile_m, (tile_n, tallest) in itertools.product(heights, {64: 64, 128: 256, 192: 224, 256: 128}.items()):
        if tile_m > tallest:
            continue
        # Tall tiles of bf16 would leave room for too few stages.
        yield tile_m, tile_n, 64 if step == 64 and tile_m > 160 else 128
        if has_long_chunks and tile_n < 256 and tile_m <= (64 if tile_n == 192 else 2 * step):
            yield tile_m, tile_n, 256


def _can_read_a_in_place(problem: Problem) -> bool:
    a, (pitch, step, batch_stride) = problem.a, problem.a.strides
    is_plain = problem.grouping == "dense" and not problem.chained and problem.b.element == E2M1
    is_aligned = a.alignment == 16 and pitch % 8 == 0 and 0 < problem.k <= pitch
    return is_plain and a.element == BF16 and step == 1 and is_aligned and (problem.l == 1 or batch_stride % pitch == 0)


def _may_round(problem: Problem) -> bool:
    return problem.allow_fp8 and not problem.exact and problem.sfb is not None and 0 < problem.k <= _LONGEST_ROUNDED_ROW


def _may_use_fp8_cores(problem: Problem) -> bool:
    outputs = (problem.d, problem.c) if problem.c else (problem.d,)
    return not problem.exact and all(output.element.bits <= 16 for output in outputs)


def _folds(problem: Problem) -> bool:
    operands = (problem.a, problem.sfa, problem.m), (problem.b, problem.sfb, problem.n)
    return (
        problem.grouping == "dense"
        and problem.k > 0
        and all(
            scales is not None
            and format_of(matrix, scales) == FORMATS["mxfp4"]
            and is_in_words(matrix, problem.k, problem.l)
            and scales.is_swizzled(rows, problem.k)
            and scales.alignment == 16
            and scales.strides[5] % 16 == 0
            for matrix, scales, rows in operands
        )
    )
