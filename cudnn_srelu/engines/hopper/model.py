"""Predicts the kernel's time from bytes, waves and clocks, well enough to rank its tactics.

Blocks take tiles in waves. A wave lasts as long as the slowest of three things that overlap: the SMs' own work, the
weights' way from memory, and both operands' way from L2. Before the first wave come the jobs that rewrite operands, and
after the last, the parts of split tiles are added up.
"""

import math
from collections.abc import Iterable

from cudnn_srelu.engines.estimates import overlapped, weight_bytes
from cudnn_srelu.engines.hopper.costs import COSTS, Costs
from cudnn_srelu.engines.hopper.tactics import (
    HEIGHTS,
    SPLITS,
    Tactic,
    cluster_size,
    finds_largest_scales,
    possible_shapes,
    short_height,
    stage_bytes,
    stage_count,
    token_bytes,
)
from cudnn_srelu.engines.hopper.waves import Cut, cut_last_wave, row_tiles
from cudnn_srelu.engines.protocol import Knobs
from cudnn_srelu.formats import E8M0, FP16, ceil_div
from cudnn_srelu.kernels.schedule import BAND
from cudnn_srelu.lowering.tiles import finishes_in_registers
from cudnn_srelu.problem import Device, Problem

# These stay out of the fit, since a sweep on one GPU says too little about them.
_BANDWIDTH_SHARE = 0.83  # of memory's figure on paper
_L2_SHARE = 0.75  # of its size, that holds operands
_WAVES_TO_DRIFT = 4  # until blocks on one SM are as far apart as they get
_TENSOR_CLOCKS = 2  # for each token in a step

_COMMON_HEIGHTS = (8, 16, 32, 64, 128, 192, 256)
_WORTH_COMPILING = 0.02  # the least gain for which any other height is chosen


def ranked_tactics(problem: Problem, device: Device, pinned: Knobs | None = None, costs: Costs = COSTS) -> list[Tactic]:
    """Returns the tactics that can run the problem, fastest first."""
    heights = HEIGHTS if pinned and "tile_m" in pinned else _likely_heights(problem, has_pins=bool(pinned))
    timed = []
    for shape, stages in possible_shapes(problem, device, heights):
        factor, times = handicap(shape), _times(problem, device, shape, stages, SPLITS, costs)
        timed += [(time * factor, splits, shape[:-1]) for time, splits in zip(times, SPLITS, strict=True)]
    return [Tactic(*shape, splits) for _, splits, shape in sorted(timed)]


def microseconds(problem: Problem, device: Device, tactic: Tactic, costs: Costs = COSTS) -> float:
    return _times(problem, device, tactic, stage_count(problem, device, tactic), [tactic.splits], costs)[0]


def handicap(tactic: Tactic) -> float:
    """Returns a factor on the tactic's time. Each height is another kernel to compile, so an uncommon one must pay."""
    return 1 if tactic.tile_m in _COMMON_HEIGHTS else 1 + _WORTH_COMPILING


def _likely_heights(problem: Problem, has_pins: bool) -> set[int]:
    """Returns the heights that fit the rows snugly, and the common ones of about the right size.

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


def _times(
    problem: Problem, device: Device, shape: Tactic, stages: int, splits: Iterable[int], costs: Costs
) -> list[float]:
    """Returns the microseconds that a shape of tile takes, for each of `splits`."""
    rows, per_sm = row_tiles(problem, shape), shape.blocks_per_sm
    tiles, slots = math.ceil(rows.total) * ceil_div(problem.n, shape.tile_n), device.sm_count * per_sm
    chunks = max(ceil_div(problem.k, shape.chunk), 1)
    # Where the routing decides the number of tiles, the last wave is half full on average.
    left = slots // 2 if rows.varies and tiles > slots else tiles % slots

    # What one tile takes of memory's time, and of L2's.
    bandwidth, tile_bytes = _BANDWIDTH_SHARE * 1e3 * device.memory_gb_per_s, chunks * stage_bytes(problem, shape)
    drift = min(tiles / slots / _WAVES_TO_DRIFT, 1) if per_sm > 1 else 0
    queueing = 1 + costs.drift * drift + costs.wide_stages * (shape.tile_n > 128)
    reading = rows.busy_groups * weight_bytes(problem) / max(tiles, 1) / bandwidth * queueing
    multicast = (cluster_size(problem, shape) > 1) * chunks * token_bytes(problem, shape) / 2
    copying = (tile_bytes - multicast) / (device.sm_count * device.clock_mhz) / costs.l2_bytes

    # What a chunk takes where its SM is full, and where its block is alone there.
    busy, latency = _chunk_clocks(problem, shape, rows.tall_share, costs)
    clock = (1 + costs.shallow_ring / (stages * per_sm) ** 2) / device.clock_mhz
    chunk_among_others = (overlapped(per_sm * busy, latency) + costs.barriers) * clock
    chunk_alone = (overlapped(busy, latency) + costs.barriers) * clock

    def last_wave(cut: Cut) -> float:
        is_alone = tiles < slots and left * cut.parts <= device.sm_count
        multiplying, memory = cut.share * (chunk_alone if is_alone else chunk_among_others), reading
        if cut.straddles:
            missed = _missed_share(problem, device, shape, slots if cut.takes_two_waves else left)
            memory = overlapped(reading, missed * tile_bytes / bandwidth)
            multiplying *= 1 if cut.takes_two_waves else 1 + costs.out_of_step
        return overlapped(multiplying, left * memory, left * copying) + _adding_parts(problem, shape, cut, costs)

    whole_wave = overlapped(chunks * chunk_among_others, slots * reading, slots * copying)
    with_stream_k = whole_wave * (1 + costs.static_schedule * rows.varies) + costs.stream_k
    waves = (tiles - left) / slots
    crowding = 1 + costs.few_registers * _has_few_registers(shape)
    before = _preparing(problem, shape, bandwidth, costs) + costs.no_room * (per_sm == 1 and not shape.leaves_room)

    # Neighbouring values of `splits` often cut the tiles alike.
    times, cut, last = [], Cut(0, 0), 0.0
    for each in splits:
        if left and cut != (cut := cut_last_wave(shape, each, left, chunks, slots, tiles > slots)):
            last = last_wave(cut)
        times.append(before + (waves * (with_stream_k if each > 1 else whole_wave) + last) * crowding)
    return times


def _chunk_clocks(problem: Problem, shape: Tactic, tall_share: float, costs: Costs) -> tuple[float, float]:
    """Returns the clocks for which a chunk keeps its SM busy, and those that one consumer needs to get through it."""
    short, steps = short_height(problem, shape), shape.tile_n // 64 * shape.steps
    tokens = short + (shape.tile_m - short) * tall_share
    if problem.a.element == FP16 and shape.method == "decode":
        tokens *= 2  # An fp16 value is the sum of two bf16 ones.
    tensor_cores, cuda_cores = _TENSOR_CLOCKS * tokens, _cuda_core_clocks(problem, shape, costs)
    interleaves = shape.decodes_in_steps and shape.consumers == 1 and shape.tile_m <= 32 and problem.grouping == "dense"
    busy = steps * overlapped(tensor_cores, cuda_cores * (1 - costs.interleaving * interleaves) + costs.issue * tokens)
    if not shape.decodes_in_steps:
        return busy, 0.0
    if shape.tile_n > 64 * shape.consumers:
        busy *= 1 + costs.two_slabs
    if short and shape.consumers * shape.steps > 8:
        busy *= 1 + costs.long_loops * tall_share
    waiting = costs.exposed_latency * cuda_cores * (shape.consumers == 1)
    return busy, steps / shape.consumers * (cuda_cores + waiting + tensor_cores)


def _cuda_core_clocks(problem: Problem, shape: Tactic, costs: Costs) -> float:
    """Returns the clocks of a step's work outside the tensor cores."""
    if not shape.decodes_in_steps:
        return costs.promote + costs.round * (shape.method == "fold_in_registers")
    shows_loads = shape.span < shape.chunk and (short_height(problem, shape) or shape.tile_m) < 64
    return getattr(costs, shape.method) * (1 + costs.short_spans * shows_loads)


def _adding_parts(problem: Problem, shape: Tactic, cut: Cut, costs: Costs) -> float:
    """Returns the microseconds in which blocks hand in their parts of split tiles, and the last ones add them up."""
    if cut.parts == 1:
        return 0.0
    area = shape.tile_m * shape.tile_n / (128 * 256)
    ends_on_a_part = cut.straddles and not cut.takes_two_waves
    # Blocks that all end on a tile each add up only their own lots of it.
    lots = ceil_div(shape.tile_m, 64) * shape.tile_n // 64 if finishes_in_registers(problem) else shape.consumers
    finishers = 1 if cut.straddles else min(cut.parts, lots)
    moving = costs.store_part + costs.add_part * (cut.parts - 1) / finishers + costs.large_part * area
    return costs.hand_in * (1 + cut.straddles) + area * (moving + costs.second_part * ends_on_a_part)


def _has_few_registers(shape: Tactic) -> bool:
    """Three consumers on an SM have fewer registers each, two slabs take twice the sums, and rounding needs more."""
    if shape.method == "round" and shape.tile_n > 128:
        return shape.tile_m >= 128
    return shape.tile_m > {64: 32, 192: 128}.get(shape.tile_n, HEIGHTS[-1])


def _missed_share(problem: Problem, device: Device, shape: Tactic, tiles: int) -> float:
    """Returns the share of their operands that neighbouring tiles miss in L2, once they walk K out of step."""
    height = min(ceil_div(problem.typical_m or 1, shape.tile_m), int(BAND), tiles)
    tokens = height * shape.tile_m * (2 if shape.in_bf16 else 1)
    weights = tiles / height * shape.tile_n * problem.b.element.bits / 8
    return max(1 - _L2_SHARE * device.l2_size / (max(problem.k, 1) * (tokens + weights)), 0)


def _preparing(problem: Problem, shape: Tactic, bandwidth: float, costs: Costs) -> float:
    """Returns the microseconds that it takes to bring the operands into the form that the method reads."""
    a, b = problem.row_batches * problem.m * problem.k, problem.l * problem.n * problem.k
    a_bytes = problem.a.element.bits / 8
    match shape.method:
        case "decode" if problem.chained:
            return costs.scatter * (shape.span // 128) * a / 2**22
        case "decode":
            return costs.job + (a_bytes + 2) * a / bandwidth
        case "direct":
            return costs.bare_start
        case "round":
            moved = (a_bytes + 1) * a
            if problem.sfb and problem.sfb.element == E8M0 and not finds_largest_scales(problem, shape):
                moved += b / problem.sfb.block
            return costs.job + moved / bandwidth
        case "fold":
            return 2 * (costs.job + (a + b) / bandwidth)
        case "fold_in_registers":
            return 2 * (costs.job + a / bandwidth)
    return 0.0
