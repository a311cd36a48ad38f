"""The kernels' tactics, and what each takes of an SM."""

import functools
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from cudnn_srelu.formats import FP16, ceil_div
from cudnn_srelu.kernels.mma.layouts import Loop
from cudnn_srelu.lowering.arguments import has_aligned_16_bit_rows, has_swizzled_scales, is_in_words
from cudnn_srelu.problem import Device, Problem

HEIGHTS = (1, *range(8, 129, 8))
SPLITS = (1, 2, 4, 8, 16)
KNOBS = {
    "method": ("few_tokens", "tiles"),
    "tile_m": HEIGHTS,
    "tile_n": (16, 32, 64, 128),
    "chunk": (64, 128, 256, 512, 1024),
    "warps": (4, 8),
    "splits": SPLITS,
}

MEMORY_LATENCY = 0.7  # microseconds
_REGISTERS = 1 << 16  # of an SM
_RESERVED = 1024  # bytes of shared memory that the driver keeps for each block
_MOST_STAGES = 4
# For each height, the widths, chunks and warps that give a thread 32 to 256 weights to decode between two barriers.
_NARROW_TILES = {
    1: ((16, 512, 4), (16, 1024, 4), (16, 1024, 8), (32, 512, 4)),
    8: ((16, 512, 4), (16, 1024, 8), (32, 256, 4), (32, 512, 4), (64, 512, 4)),
    16: ((16, 512, 4), (32, 256, 4), (32, 512, 4), (32, 1024, 8)),
    32: ((32, 256, 4),),
}


class Tactic(NamedTuple):
    # few_tokens: a block takes a few rows of the weights, and its warps share K. tiles: they share the rows.
    method: str
    tile_m: int
    tile_n: int
    chunk: int  # of K, in each stage of the ring
    warps: int
    splits: int = 1  # the most parts that a tile of the last wave is cut into


class Occupancy(NamedTuple):
    loop: Loop
    registers: int  # for each thread
    blocks: int  # on each SM


def has_plain_weights(problem: Problem) -> bool:
    """Says whether the ring can copy B's codes as they lie."""
    return is_in_words(problem.b, problem.k, problem.l)


def has_job(problem: Problem) -> bool:
    """Says whether a launch must come first, to rewrite an operand or to clear amax."""
    has_plain_a = problem.k % 8 == 0 and has_aligned_16_bit_rows(problem.a, problem.row_batches)
    return not (has_plain_a and has_plain_weights(problem) and has_swizzled_scales(problem)) or bool(problem.amax)


def possible_shapes(problem: Problem, heights: Collection[int]) -> Iterator[Tactic]:
    """Yields the tactics that suit the epilogue, unsplit. A narrow tile's columns are not neighbours."""
    if not (problem.backward or problem.sfd):
        for tile_m in heights:
            yield from (Tactic("few_tokens", tile_m, *shape) for shape in _NARROW_TILES.get(tile_m, ()))
    # A column-wise block must lie within one piece of the epilogue.
    whole_rows = 32 if problem.sfd_col or problem.sf_recomputed else 8
    for tile_m, chunk in itertools.product(heights, (64, 128, 256)):
        if tile_m % whole_rows == 0 and tile_m * chunk >= 1024 and (tile_m <= 64 or chunk == 64):
            yield Tactic("tiles", tile_m, 128, chunk, 4)


def occupancy(problem: Problem, device: Device, tactic: Tactic, blocks: int, in_pairs: bool = False) -> Occupancy:
    """Fits as many of `blocks` on an SM as it has room and need for, which is none if a block is too large.

    `in_pairs` is for the down projection of unsorted experts, whose blocks multiply two tiles of half the width.
    """
    scale, block = (problem.sfb.element.name, problem.sfb.block) if problem.sfb else (None, 32)
    formats = problem.b.element.name, scale, block, problem.a.element == FP16
    loop = _shallowest_loop(formats, tactic._replace(splits=1), in_pairs)
    registers, memory = _registers(loop), device.shared_memory + _RESERVED
    room = min(_REGISTERS // (32 * loop.warps * registers), memory // (2 * loop.stage_bytes + _RESERVED))
    if not (resident := min(room, max(ceil_div(blocks, device.sm_count), 1))):
        return Occupancy(loop, registers, 0)
    # Memory stays busy if all that it can deliver within its latency has been requested, beside the stages in use.
    in_flight = 1e3 * device.memory_gb_per_s * MEMORY_LATENCY / device.sm_count
    wanted = 1 + ceil_div(round(in_flight), resident * 4 * loop.rows * loop.words)
    stages = max(min(wanted, (memory // resident - _RESERVED) // loop.stage_bytes, _MOST_STAGES), 2)
    return Occupancy(_with_stages(loop, stages), registers, resident)


@functools.cache
def _shallowest_loop(formats: tuple[str, str | None, int, bool], tactic: Tactic, in_pairs: bool) -> Loop:
    slices, row_warps = (tactic.warps, 1) if tactic.method == "few_tokens" else (1, tactic.warps)
    tiles = 2 if in_pairs else 1
    return Loop(*formats, tiles * tactic.tile_m, tactic.tile_n, tactic.chunk, 2, slices, row_warps, tiles)


@functools.cache
def _with_stages(loop: Loop, stages: int) -> Loop:
    return replace(loop, stages=stages)


def _registers(loop: Loop) -> int:
    """Returns the registers that a thread needs not to spill: for accumulators, a chunk's words, and a step."""
    if loop.slices == 1:
        return 255 if loop.tokens > 64 else 168 if loop.tokens > 32 or loop.words > 32 else 128
    if loop.rows * max(loop.tokens, 8) > 16 * 32 or loop.rows > 32:
        return 168
    is_lean = loop.element == "e2m1" and loop.terms == 1 and loop.tokens <= 8
    return 128 if not is_lean else 96 if loop.tiles == 2 else 80
