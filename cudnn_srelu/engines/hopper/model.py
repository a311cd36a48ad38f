"""A model of the kernel's time, good enough to rank its tactics.

The constants are fitted to sweeps of tactics in whole layers, on an H100 and an H200. Bandwidth and clock come from
the device.
"""

import functools
import math
from typing import NamedTuple

from cudnn_srelu.engines.hopper.tactics import (
    HEIGHTS,
    SPLITS,
    Tactic,
    finds_largest_scales,
    finishes_in_registers,
    possible_shapes,
    short_height,
    stage_bytes,
    stage_count,
)
from cudnn_srelu.engines.protocol import Knobs
from cudnn_srelu.formats import E8M0, FP16, ceil_div
from cudnn_srelu.kernels.schedule import BAND
from cudnn_srelu.problem import Device, Problem

# Shares of what the device promises.
_CLOCK_SHARE = 0.88
_BANDWIDTH_SHARE = 0.83
_L2_BYTES_A_CLOCK = 45.0  # for each SM
_IDLE_SMS_BOOST = 0.18  # with SMs idle, the clock is higher
_UNEVEN_BLOCKS = 0.28  # blocks that share an SM drift apart over several waves, and the last one reads alone
_WIDE_STAGES = 0.045  # so large that pacing cannot keep the queue to memory short
_L2_SHARE = 0.76  # of its size, that holds operands while blocks walk K out of step

# Clocks of one SM. A step is 64 weight rows by 64 of K in bf16, or by 128 in FP8; each token costs it two clocks.
# By method: to decode a step, and the part of that which shows even where the tensor cores set the pace.
_DECODING = {"decode": (104.0, 2.1), "direct": (185.0, 47.0), "round": (168.0, 50.0)}
_ROUNDING_MXFP4 = 0.85  # takes so many times as long: its tables need no conversion
_FP8_WEIGHTS = 1.25  # take so many times as long
_PROMOTING = {"fp8": 2.5, "fold": 2.65, "fold_in_registers": 3.7}  # these methods' clocks for each token
_SHARED_ISSUE = 1.4  # for each token, while decoding sets the pace
_TWO_SLABS = 0.055  # for each consumer, which then waits for one slab before it decodes the other's next step
_OUT_OF_STEP = (0.7, 0.93)  # consumers in blocks of their own fill each other's gaps: dense, and with groups
_LONG_LOOPS = 0.32  # for a group's tall tile, where three consumers each have two loops of four steps
_SHORT_SPANS = 15.0  # more to decode, for twice the loads; a tall tile hides that
_LONE_LATENCY = 2.25  # a warpgroup cannot hide its own: this times the decoding
_BARRIERS = 240.0  # for each chunk
_LONE_BARRIERS = 130.0
_SHALLOW_RING = 0.65  # over the square of the stages
_ABLE_TO_SPLIT = 0.012  # such a kernel has fewer registers to spare
_DEALT_GROUPS = 0.04  # nor do its blocks claim the groups' tiles, so they end further apart
_CROWDED = (0.045, 0.06)  # three consumers on an SM have too few registers for a tall tile: unsplit, and split

# Microseconds, some for each 128 × 256 of a tile's area.
_LAUNCHES = 3.0
_FINISH, _FINISH_AREA, _STAGED_FINISH_AREA = 0.12, 0.55, 1.6
_COMBINE, _COMBINE_AREA, _PART_AREA, _STRADDLE_AREA = 1.4, 1.35, 1.5, 6.5
_RELAY, _RELAY_AREA = 2.6, 3.9
_NO_REWRITE = 2.4  # less, where A is read in place
_NO_ROOM = 0.45  # the next kernel cannot start beside this one
_ROUNDED_CHAIN = 1.5  # a launch between the two GEMMs
_SCALES_PASS = 1.5  # for the rows' largest scales: so many times as long as reading them
_SCATTERED_CHAIN = 2.4  # the GEMM before it stores pairs of values, for each 2^22 of those

_COMMON_HEIGHTS = (8, 16, 32, 64, 128, 192, 256)
_WORTH_COMPILING = 0.02  # the least gain for which any other height is chosen

_SKEWED_SHARE = 0.45  # of routings
_FAVOURED_SHARE = 0.6  # of the groups, that skewed routing uses
_RARELY_SHARED = 0.1  # rows for each group: below this, nearly every row has a group to itself


class _Tiles(NamedTuple):
    """Of all groups together, along M. A short one multiplies only its first rows."""

    total: float
    short: float
    busy_groups: float
    varies: bool


class _Cut(NamedTuple):
    """How `kernels/hopper/work.py` will share out the tiles of the last, partial wave."""

    share: int  # one block's chunks
    parts: int  # of each tile
    straddles: bool  # a share may lie in two tiles
    relays: bool = False  # the wave before is shared out too


def ranked_tactics(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Tactic]:
    heights = HEIGHTS if pinned and "tile_m" in pinned else _likely_heights(problem, has_pins=bool(pinned))
    timed = []
    for shape, stages in possible_shapes(problem, device, heights):
        handicap = 1 if shape.tile_m in _COMMON_HEIGHTS else 1 + _WORTH_COMPILING
        times = zip(_times(problem, device, shape, stages), SPLITS, strict=True)
        timed += [(time * handicap, splits, shape[:-1]) for time, splits in times]
    return [Tactic(*shape, splits) for _, splits, shape in sorted(timed)]


def microseconds(problem: Problem, device: Device, tactic: Tactic) -> float:
    return _times(problem, device, tactic, stage_count(problem, device, tactic))[SPLITS.index(tactic.splits)]


def _likely_heights(problem: Problem, has_pins: bool) -> set[int]:
    """Each height is another kernel to compile, so the uncommon ones must save rows that are worth it.

    A tile that is usually half empty would pay only under very uneven routing, and one of a few rows among many never
    does. But another knob's pin may need them.
    """
    m = problem.typical_m
    if m < problem.m:
        m += round(2 * m**0.5)  # nearly every group is within this
    snug = {
        min(height for height in HEIGHTS if height * tiles >= m)
        for tiles in range(1, 9)
        if m <= tiles * HEIGHTS[-1] and (tiles == 1 or m > 96 * tiles)
    }
    lowest = min(m // 8, 64 if m < 4096 else 128)
    return snug | {height for height in _COMMON_HEIGHTS if has_pins or lowest <= height <= max(2 * m, 16)}


def _times(problem: Problem, device: Device, shape: Tactic, stages: int) -> list[float]:
    """For each of `SPLITS`."""
    clocks, bandwidth = _CLOCK_SHARE * device.clock_mhz, _BANDWIDTH_SHARE * 1e3 * device.memory_gb_per_s
    rows = _row_tiles(problem, shape)
    tiles = math.ceil(rows.total) * ceil_div(problem.n, shape.tile_n)
    chunks, slots = max(ceil_div(problem.k, shape.chunk), 1), device.sm_count * shape.blocks_per_sm

    reading, tile_bytes = _reading(problem, shape, rows.busy_groups, bandwidth), chunks * stage_bytes(problem, shape)
    reading *= (1 + _UNEVEN_BLOCKS * (shape.blocks_per_sm > 1) * min(tiles // slots / 4, 1)) / max(tiles, 1)
    copying = tile_bytes / (_L2_BYTES_A_CLOCK * device.sm_count * clocks)
    short = rows.short / rows.total if rows.total else 0.0
    shared, alone = _chunk_clocks(problem, shape, short)
    shallowness = 1 + _SHALLOW_RING / (stages * shape.blocks_per_sm) ** 2

    def chunk_time(resident: float) -> float:
        return max(resident * shared + _BARRIERS, alone) * shallowness / clocks

    area = shape.tile_m * shape.tile_n / (128 * 256)
    finish = _FINISH + (_FINISH_AREA if finishes_in_registers(problem) else _STAGED_FINISH_AREA) * area
    fixed = _preparing(problem, shape, bandwidth) + _NO_ROOM * (shape.blocks_per_sm == 1 and not shape.leaves_room)
    whole_wave = _longest(chunks * chunk_time(shape.blocks_per_sm) + finish, slots * reading, slots * copying)
    # Where the routing decides the number of tiles, the last wave is half full on average.
    left = slots // 2 if rows.varies and tiles > slots else tiles % slots
    whole_waves = (tiles - left) / slots * whole_wave

    def missed(tiles: int) -> float:
        """Of a tile. Shares that straddle no longer read the rows that they have in common at the same time."""
        return max(1 - _L2_SHARE * device.l2_size / _footprint(problem, shape, tiles), 0) * tile_bytes / bandwidth

    def last_wave(cut: _Cut) -> float:
        if cut.relays:
            return _longest(left / slots * whole_wave, left * missed(slots)) + _RELAY + _RELAY_AREA * area
        load = left * cut.parts / device.sm_count
        # Blocks that start beside the previous kernel's are dealt out unevenly.
        resident = 1 if load <= 1 else min(0.3 * math.ceil(load) + 0.7 * shape.blocks_per_sm, shape.blocks_per_sm)
        multiplying = cut.share * chunk_time(resident) * (1 - _IDLE_SMS_BOOST * max(1 - load, 0))
        memory = max(reading, missed(left) if cut.straddles else 0)
        time = _longest(multiplying, left * memory, left * copying) + finish * bool(left)
        if cut.parts > 1:
            time += _COMBINE + area * (_COMBINE_AREA + _PART_AREA * cut.parts + _STRADDLE_AREA * cut.straddles)
        return time

    is_crowded = shape.tile_m > {64: 32, 192: 128}.get(shape.tile_n, HEIGHTS[-1])
    times, cut, last = [], None, 0.0
    for splits in SPLITS:
        if cut != (cut := _cut(shape, splits, left, chunks, slots, tiles > slots)):
            last = last_wave(cut)
        penalty = (splits > 1) * (_ABLE_TO_SPLIT + _DEALT_GROUPS * rows.varies)
        times.append(fixed + (whole_waves * (1 + penalty) + last) * (1 + _CROWDED[splits > 1] * is_crowded))
    return times


def _reading(problem: Problem, shape: Tactic, groups: float, bandwidth: float) -> float:
    """The time to read those groups' weights once."""
    bytes_a_weight = problem.b.element.bits / 8 + (1 / problem.sfb.block if problem.sfb else 0)
    return groups * problem.n * problem.k * bytes_a_weight * (1 + _WIDE_STAGES * (shape.tile_n > 128)) / bandwidth


def _footprint(problem: Problem, shape: Tactic, tiles: int) -> float:
    """The bytes of A and B under so many neighbouring tiles."""
    height = min(ceil_div(problem.typical_m or 1, shape.tile_m), int(BAND), tiles)
    token_bytes = 2 if shape.in_bf16 else 1
    return max(problem.k, 1) * (
        height * shape.tile_m * token_bytes + tiles / height * shape.tile_n * problem.b.element.bits / 8
    )


def _longest(first: float, second: float, third: float = 0.0) -> float:
    """Of things that overlap, though none quite hides behind another."""
    return (first**6 + second**6 + third**6) ** (1 / 6)


def _row_tiles(problem: Problem, shape: Tactic) -> _Tiles:
    if problem.typical_m >= problem.m:
        return _Tiles(problem.l * ceil_div(problem.m, shape.tile_m), 0.0, problem.l, False)
    mean = problem.m / problem.l if problem.grouping == "contiguous" else max(problem.typical_m, 1)
    tall = _tiles_of_a_group(mean, shape.tile_m, short_height(problem, shape))
    total = _tiles_of_a_group(mean, shape.tile_m, 0)
    busy = _tiles_of_a_group(mean, problem.m, 0)
    return _Tiles(problem.l * total, problem.l * (total - tall), problem.l * busy, varies=mean > _RARELY_SHARED)


@functools.lru_cache(maxsize=256)
def _tiles_of_a_group(mean: float, tile_m: int, rows: int) -> float:
    """How many are expected to hold more than so many rows.

    Even routing gives Poisson's sizes, which are nearly normal, and skewed routing geometric ones.
    """
    reach = range(rows, round(mean + 5 * mean**0.5) + 1, tile_m)
    even = sum(math.erfc((row + 0.5 - mean) / (2 * mean) ** 0.5) / 2 if row else -math.expm1(-mean) for row in reach)
    ratio = mean / (_FAVOURED_SHARE + mean)
    skewed = _FAVOURED_SHARE * ratio ** (rows + 1) / (1 - ratio**tile_m)
    return (1 - _SKEWED_SHARE) * even + _SKEWED_SHARE * skewed


def _cut(shape: Tactic, splits: int, left: int, chunks: int, slots: int, has_whole_wave: bool) -> _Cut:
    if not left:
        return _Cut(0, 0, False)
    smallest, can_relay = ceil_div(chunks, splits), has_whole_wave and splits > 1
    share = max(ceil_div(left * chunks, slots), 0 if can_relay else smallest)
    even_share = max(ceil_div(chunks, slots // left), smallest)
    if even_share <= share + shape.slack:
        return _Cut(even_share, ceil_div(chunks, even_share), False)
    return _Cut(share + chunks, 2, True, True) if can_relay else _Cut(share, ceil_div(chunks, share), True)


def _chunk_clocks(problem: Problem, shape: Tactic, short: float) -> tuple[float, float]:
    """What a chunk takes of its SM, and how long it takes even with the SM to itself."""
    slabs = shape.tile_n // 64
    if not shape.decodes_in_steps:
        return slabs * shape.steps * max(_PROMOTING[shape.method] * shape.tile_m, 130), 0.0
    decoding, unhidden = _DECODING[shape.method]
    if problem.b.element.bits == 8:
        decoding, unhidden = _FP8_WEIGHTS * decoding, unhidden + (_FP8_WEIGHTS - 1) * decoding
    elif shape.method == "round" and problem.sfb and problem.sfb.element == E8M0:
        decoding *= _ROUNDING_MXFP4
    terms = 2 if problem.a.element == FP16 and shape.method == "decode" else 1
    first = short_height(problem, shape)
    if shape.blocks_per_sm > 1 and shape.tile_m <= 32:
        decoding *= _OUT_OF_STEP[problem.grouping != "dense"]
    decoding += _SHORT_SPANS * (shape.span < shape.chunk and (first or shape.tile_m) < 64)
    tokens = terms * (short * first + (1 - short) * shape.tile_m)
    step = max(2 * tokens + unhidden, decoding + _SHARED_ISSUE * tokens) * (1 + _TWO_SLABS * (slabs > shape.consumers))
    step *= 1 + _LONG_LOOPS * (1 - short) * (shape.consumers * shape.steps > 8 and first > 0)
    alone = slabs / shape.consumers * shape.steps * (_LONE_LATENCY * decoding + 2 * tokens) + _LONE_BARRIERS
    return slabs * shape.steps * step, alone


def _preparing(problem: Problem, shape: Tactic, bandwidth: float) -> float:
    """The launches themselves, and the jobs that rewrite operands."""
    a, b = problem.row_batches * problem.m * problem.k, problem.l * problem.n * problem.k
    if shape.method == "decode" and problem.chained:
        return _LAUNCHES - 1.5 + _SCATTERED_CHAIN * (shape.span // 128) * a / 2**22
    if shape.method == "decode":
        return _LAUNCHES + (2 + problem.a.element.bits / 8) * a / bandwidth
    if shape.method == "direct":
        return _LAUNCHES - _NO_REWRITE
    if shape.method == "round":
        reads_scales = problem.sfb and problem.sfb.element == E8M0 and not finds_largest_scales(problem, shape)
        scales = b / problem.sfb.block if problem.sfb and reads_scales else 0
        latency = 0.7 * (problem.k > 8192) + 1.2 * bool(scales) + _ROUNDED_CHAIN * problem.chained
        return _LAUNCHES + latency + ((1 + problem.a.element.bits / 8) * a + _SCALES_PASS * scales) / bandwidth
    if shape.method == "fp8":
        return _LAUNCHES - 0.8
    return _LAUNCHES + 3.9 + 1.8 * (a + b if shape.method == "fold" else a) / bandwidth
