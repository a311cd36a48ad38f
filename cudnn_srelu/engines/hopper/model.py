"""A model of the kernel's time, good enough to rank its configurations. The constants come from an H100."""

import math

from cudnn_srelu.device import Device
from cudnn_srelu.engines.hopper.config import Config, possible_configs, stage_bytes, stage_count
from cudnn_srelu.formats import FP16, ceil_div
from cudnn_srelu.problem import Problem

# In a microsecond.
_CLOCKS = 1750
_MEMORY_BYTES = 3e6
_L2_BYTES = 12e6

# Clocks of one SM. A step is 64 weight rows by 64 of K.
_DECODE_STEP = {4: 110, 8: 150}  # by the weights' bits
_LONE_STEP = 330  # a warpgroup cannot hide its own latencies
_CHUNK_BARRIERS = 200


def ranked_configs(problem: Problem, device: Device) -> list[Config]:
    return sorted(
        possible_configs(problem, device), key=lambda config: (microseconds(problem, device, config), config.splits)
    )


def microseconds(problem: Problem, device: Device, config: Config) -> float:
    groups = min(problem.l, problem.m) if problem.grouping == "contiguous" else problem.l
    tiles = math.ceil(groups * _row_tiles(problem, config)) * ceil_div(problem.n, config.tile_n)
    chunks = max(ceil_div(problem.k, config.chunk), 1)

    # The busiest SM's work: whole tiles, then its shares of the last wave's.
    blocks = device.sm_count * config.blocks_per_sm
    waves, left = divmod(tiles, blocks)
    share = max(ceil_div(left * chunks, blocks), ceil_div(chunks, config.splits))
    parts = ceil_div(chunks, share) if left else 0
    multiplying = waves * chunks * _chunk_time(problem, device, config, config.blocks_per_sm)
    if left:
        resident = min(ceil_div(left * parts, device.sm_count), config.blocks_per_sm)
        multiplying += share * _chunk_time(problem, device, config, resident)
    reading = groups * problem.n * problem.k * problem.b.element.bits / 8 / _MEMORY_BYTES
    copying = tiles * chunks * stage_bytes(problem, config) / _L2_BYTES
    streaming = (multiplying**4 + reading**4 + copying**4) ** 0.25  # none quite hides behind another

    area = config.tile_m * config.tile_n / (128 * 256)
    finishing = (waves + bool(left)) * (0.5 + 4.4 * area)
    combining = 1.0 + (4.0 + 2.0 * parts) * area if parts > 1 else 0.0
    # A short tile is over quickly, and with one block on the SM nothing hides its start and end.
    exposed = 0.8 if config.blocks_per_sm == 1 and config.tile_m <= 64 else 0.0
    return _preparing(problem, config) + streaming + finishing + (combining + exposed)


def _row_tiles(problem: Problem, config: Config) -> float:
    """For one group. One whose size varies leaves half a tile empty on average."""
    if problem.typical_m < problem.m:
        return max(problem.typical_m / config.tile_m + 0.5, 1)
    return ceil_div(problem.m, config.tile_m)


def _chunk_time(problem: Problem, device: Device, config: Config, resident: int) -> float:
    """For each of the blocks that share an SM to get through a chunk."""
    steps = config.tile_n * config.chunk // (64 * 64)
    if config.method == "decode":
        tokens = config.tile_m * (2 if problem.a.element == FP16 else 1)
        step = max(2 * tokens, _DECODE_STEP[problem.b.element.bits] + tokens)
        clocks = steps * max(resident * step, _LONE_STEP / config.consumers)
    else:
        clocks = steps * max(1.1 * config.tile_m, 40)
    starved = 1.1 if stage_count(problem, device, config) < 3 else 1.0
    return starved * (clocks + _CHUNK_BARRIERS) / _CLOCKS


def _preparing(problem: Problem, config: Config) -> float:
    a, b = problem.row_batches * problem.m * problem.k, problem.l * problem.n * problem.k
    if config.method == "fold":
        return 5 + 1.7 * (a + b) / _MEMORY_BYTES
    return 2 + (2 + problem.a.element.bits / 8) * a / _MEMORY_BYTES if config.method == "decode" else 0.0
