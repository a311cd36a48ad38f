"""A model of the kernel's time, good enough to rank its configurations. The constants were fitted on an H100."""

from cudnn_srelu.device import Device
from cudnn_srelu.engines.hopper.config import Config, possible_configs, stage_bytes, stage_count
from cudnn_srelu.formats import E2M1, FP16, ceil_div
from cudnn_srelu.problem import Problem

_CLOCKS = 1750  # in a microsecond
_BYTES = 3e6  # from memory, in a microsecond
_L2_BYTES = 12e6


def ranked_configs(problem: Problem, device: Device) -> list[Config]:
    return sorted(possible_configs(problem, device), key=lambda config: microseconds(problem, device, config))


def microseconds(problem: Problem, device: Device, config: Config) -> float:
    """Less the launches, which cost every configuration the same."""
    groups = min(problem.l, problem.m) if problem.grouping == "contiguous" else problem.l
    tiles = groups * ceil_div(problem.typical_m, config.tile_m) * ceil_div(problem.n, config.tile_n)
    chunks = max(ceil_div(problem.k, config.chunk), 1)

    # The busiest SM's work: whole tiles, and parts of the last wave's.
    blocks = device.sm_count * config.blocks_per_sm
    waves, left = divmod(tiles, blocks)
    share = max(ceil_div(left * chunks, blocks), ceil_div(chunks, config.splits))
    parts = ceil_div(chunks, share) if left else 0
    last_wave = min(ceil_div(left * parts, device.sm_count), config.blocks_per_sm)
    multiplying = (waves * config.blocks_per_sm * chunks + last_wave * share) * _chunk_time(problem, device, config)
    area = config.tile_m * config.tile_n / 32768
    finishing = (waves + bool(left)) * (0.5 + 4.4 * area)
    combining = (1.0 + (3.0 + 1.5 * parts) * area + 0.3 * (parts > 4)) * (parts > 1) + 0.01 * config.splits

    reading = groups * problem.n * problem.k * problem.b.element.bits / 8 / _BYTES
    copying = tiles * chunks * stage_bytes(problem, config) / _L2_BYTES
    # Neither quite hides behind the other.
    streaming = (multiplying**4 + reading**4 + copying**4) ** 0.25
    return _preparing(problem, config) + streaming + finishing + combining


def _chunk_time(problem: Problem, device: Device, config: Config) -> float:
    """On one SM. A step is 64 weight rows by 64 of K."""
    steps = config.tile_n * config.chunk // (64 * 64)
    if config.method == "decode":
        tensor_cores = 2 * config.tile_m * (2 if problem.a.element == FP16 else 1)
        decoding = 100 if problem.b.element == E2M1 else 140
        step = max(tensor_cores, decoding) + 0.15 * min(tensor_cores, decoding)
    else:
        step = max(1.1 * config.tile_m, 40)
    starved = 1.1 if stage_count(problem, device, config) < 3 else 1.0
    return starved * (steps * step + 200 / config.blocks_per_sm) / _CLOCKS


def _preparing(problem: Problem, config: Config) -> float:
    a, b = problem.row_batches * problem.m * problem.k, problem.l * problem.n * problem.k
    if config.method == "fold":
        return 5 + 1.7 * (a + b) / _BYTES
    return 2 + (2 + problem.a.element.bits / 8) * a / _BYTES if config.method == "decode" else 0.0
