"""The configurations that can run a problem, ranked by a model of their time."""

import itertools
from dataclasses import dataclass

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import is_in_words
from cudnn_srelu.engines.stages import X
from cudnn_srelu.formats import E2M1, FP16, ceil_div
from cudnn_srelu.problem import Problem

KNOBS = {
    "method": ("decode", "fold", "fp8"),
    "tile_m": (16, 32, 64, 128, 256),
    "tile_n": (128, 256),
    "chunk": (128, 256),
    "blocks_per_sm": (1, 2),
    "splits": (1, 2, 4, 8, 16),
}


@dataclass(frozen=True)
class Config:
    method: str
    tile_m: int
    tile_n: int
    chunk: int
    blocks_per_sm: int
    splits: int


def stage_bytes(problem: Problem, config: Config) -> int:
    if config.method != "decode":
        return (config.tile_m + config.tile_n) * config.chunk
    tokens = config.tile_m * config.chunk * (4 if problem.a.element == FP16 else 2)
    weights = config.tile_n * config.chunk
    return tokens + weights * problem.b.element.bits // 8 + (max(config.tile_n, 128) * config.chunk // problem.sfb.block if problem.sfb else 0)


def stage_count(problem: Problem, device: Device, config: Config) -> int:
    scratch = X.get("c", 2) * (64 * min(config.tile_m, X.get("piece", 32)) * 4 + 8 * config.tile_m) + 512
    available = (device.shared_memory + 1024) // config.blocks_per_sm - 1024 - scratch
    return min(available // stage_bytes(problem, config), 16)


def ranked_configs(problem: Problem, device: Device) -> list[Config]:
    m = problem.typical_m
    tile = next((t for t in (16, 32, 64) if m <= t and (t > 16 or not problem.d_col)), 128)
    chunk = 256 if problem.b.element == E2M1 and tile <= 64 and problem.a.element != FP16 else 128
    method = "decode"
    narrow = not problem.exact and problem.d.element.bits <= 16 and (not problem.c or problem.c.element.bits <= 16)
    if narrow and problem.sfb is None:
        method, chunk = "fp8", 128
    if narrow and m > 256 and problem.grouping == "dense" and problem.format_name == "mxfp4" and problem.sfa and problem.a.element == E2M1 and problem.sfa.block == 32 and problem.sfa.is_swizzled(problem.m, problem.k) and problem.sfb.is_swizzled(problem.n, problem.k) and is_in_words(problem.a, problem.k, problem.l) and is_in_words(problem.b, problem.k, problem.l):
        method = "fold"
    return [Config(method, tile, 128, chunk, 1, 4), Config(method, tile, 256, 128, 1, 1)]
