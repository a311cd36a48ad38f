"""A model of the kernel's time, good enough to rank its tactics. The constants are fitted to an H100."""

import math
from typing import NamedTuple

from cudnn_srelu.engines.hopper.tactics import HEIGHTS, Tactic, possible_tactics, stage_bytes, stage_count
from cudnn_srelu.engines.protocol import Knobs
from cudnn_srelu.formats import FP16, ceil_div
from cudnn_srelu.problem import Device, Problem

# In a microsecond.
_CLOCKS = 1750
_MEMORY_BYTES = 2.9e6
_L2_BYTES = 12e6
_UNSHARED_L2_BYTES = 5.3e6  # small groups: no two SMs want the same tokens at once

# Clocks of one SM, by the weights' bits. A step is 64 weight rows by 64 of K.
_DECODING = {4: 125, 8: 150}
_UNHIDDEN_DECODING = {4: 35, 8: 73}  # even where the tensor cores set the pace
_LONE_DECODING = {4: 257, 8: 293}  # a warpgroup cannot hide its own latencies
_BARRIERS, _LONE_BARRIERS = 100, 150  # for each chunk


class _Waves(NamedTuple):
    """What `kernels/hopper/work.py` will decide."""

    whole: int
    left: int  # tiles in the last, partial wave
    share: int  # one block's chunks of those
    parts: int  # of each
    straddles: bool  # a share may lie in two tiles


def ranked_tactics(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Tactic]:
    heights = HEIGHTS if pinned and "tile_m" in pinned else _likely_heights(problem)
    tactics = possible_tactics(problem, device, heights)
    return sorted(tactics, key=lambda tactic: (microseconds(problem, device, tactic), tactic.splits))


def _likely_heights(problem: Problem) -> set[int]:
    """Each height is another kernel to compile, so the uncommon ones must save rows that are worth it."""
    m = problem.typical_m
    if problem.grouping != "dense":
        m += round(2 * m**0.5)  # nearly every group is within this
    snug = {min(height for height in HEIGHTS if height * tiles >= m) for tiles in (1, 2, 3) if m <= tiles * HEIGHTS[-1]}
    return {8, 16, 32, 64, 128, 192, 256} | snug


def microseconds(problem: Problem, device: Device, tactic: Tactic) -> float:
    groups = _busy_groups(problem)
    tiles = math.ceil(groups * _row_tiles(problem, tactic)) * ceil_div(problem.n, tactic.tile_n)
    chunks, slots = max(ceil_div(problem.k, tactic.chunk), 1), device.sm_count * tactic.blocks_per_sm
    waves = _waves(tactic, tiles, chunks, slots)

    reading = groups * problem.n * problem.k * problem.b.element.bits / 8 / _MEMORY_BYTES
    copied = tiles * chunks * stage_bytes(problem, tactic)
    multiplying = _multiplying(problem, device, tactic, waves, chunks)
    streaming = (multiplying**4 + reading**4 + (copied / _L2_BYTES) ** 4) ** 0.25  # none quite hides behind another
    if problem.grouping != "dense" and tactic.tile_m <= 64:
        streaming = max(streaming, copied / _UNSHARED_L2_BYTES)

    area = tactic.tile_m * tactic.tile_n / (128 * 256)
    finishing = (waves.whole + bool(waves.left)) * (0.45 + 3.5 * area)
    combining = 0.8 + (0.8 + 1.6 * waves.parts + 8 * waves.straddles) * area if waves.parts > 1 else 0.0
    is_full = waves.whole or waves.left * waves.parts > 0.9 * slots
    delays = (
        (0.4, tactic.splits > 1),  # the counters are cleared first
        (0.7, stage_count(problem, device, tactic) < 3),
        (0.6, tactic.blocks_per_sm == 1 and tactic.tile_m <= 32),  # nothing hides a short tile's start and end
        (0.5, is_full and tactic.method == "decode" and not tactic.leaves_room),
    )
    fixed = sum(delay for delay, applies in delays if applies)
    return _preparing(problem, tactic) + streaming + finishing + combining + fixed


def _busy_groups(problem: Problem) -> float:
    """Experts that get a row, if routing is random."""
    if problem.grouping == "contiguous" and problem.l:
        return problem.l * (1 - (1 - 1 / problem.l) ** problem.m)
    return problem.l


def _row_tiles(problem: Problem, tactic: Tactic) -> float:
    """For one group. One whose size varies leaves half a tile empty on average."""
    if problem.typical_m < problem.m:
        return max(problem.typical_m / tactic.tile_m + 0.5, 1)
    return ceil_div(problem.m, tactic.tile_m)


def _waves(tactic: Tactic, tiles: int, chunks: int, slots: int) -> _Waves:
    whole, left = divmod(tiles, slots)
    if not left:
        return _Waves(whole, 0, 0, 0, False)
    share = max(ceil_div(left * chunks, slots), ceil_div(chunks, tactic.splits))
    even_share = max(ceil_div(chunks, slots // left), share)
    straddles = even_share > share + tactic.slack
    share = share if straddles else even_share
    return _Waves(whole, left, share, ceil_div(chunks, share), straddles)


def _multiplying(problem: Problem, device: Device, tactic: Tactic, waves: _Waves, chunks: int) -> float:
    """On the busiest SM: whole tiles, then its shares of the last wave's."""
    load = waves.left * waves.parts / device.sm_count
    # Blocks that start beside the previous kernel's are dealt out unevenly.
    resident = 1 if load <= 1 else 0.3 * math.ceil(load) + 0.7 * tactic.blocks_per_sm
    slowness = 0.7 + 0.3 * min(load, 1)  # with SMs idle, the clock and L2 are faster
    clocks = waves.whole * chunks * _chunk_clocks(problem, tactic, tactic.blocks_per_sm)
    clocks *= 1.02 if tactic.splits > 1 else 1  # a kernel that can split has fewer registers to spare
    clocks += waves.share * _chunk_clocks(problem, tactic, min(resident, tactic.blocks_per_sm)) * slowness
    return clocks / _CLOCKS


def _chunk_clocks(problem: Problem, tactic: Tactic, resident: float) -> float:
    """For each of the blocks that share an SM to get through a chunk."""
    steps, bits = tactic.tile_n * tactic.chunk // (64 * 64), problem.b.element.bits
    if tactic.method != "decode":
        step = max((1.9 if tactic.method == "fold_in_registers" else 1.25) * tactic.tile_m, 65)
        return resident * steps * step + _BARRIERS
    tokens = tactic.tile_m * (2 if problem.a.element == FP16 else 1)
    tensor_cores = (2 if len(tactic.strips) == 1 else 2.2) * tokens
    step = max(tensor_cores + _UNHIDDEN_DECODING[bits], _DECODING[bits] + 1.23 * tokens)
    alone = steps / tactic.consumers * (_LONE_DECODING[bits] + 2 * tokens) + _LONE_BARRIERS
    return max(resident * steps * step + _BARRIERS, alone)


def _preparing(problem: Problem, tactic: Tactic) -> float:
    """The launches themselves, and the jobs that rewrite operands."""
    a, b = problem.row_batches * problem.m * problem.k, problem.l * problem.n * problem.k
    if tactic.decodes_in_steps:
        return 3.2 + (2 + problem.a.element.bits / 8) * a / _MEMORY_BYTES
    if tactic.method == "fp8":
        return 2.4
    return 7.1 + 1.8 * (a + b if tactic.method == "fold" else a) / _MEMORY_BYTES
