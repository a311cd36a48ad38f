"""The kernel's configurations, and what each takes of an SM."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import is_in_words
from cudnn_srelu.formats import E2M1, FORMATS, FP16
from cudnn_srelu.problem import Problem, format_of

KNOBS = {
    "method": ("decode", "fold", "fp8"),
    "tile_m": (8, 16, 32, 64, 128),
    "tile_n": (64, 128, 256),
    "chunk": (128, 256),
    "splits": (1, 2, 3, 4, 6, 8),
}


@dataclass(frozen=True)
class Config:
    # decode: B becomes bf16 in registers. fold: both MXFP4 operands become E5M2 first. fp8: both are FP8 already.
    method: str
    tile_m: int
    tile_n: int
    chunk: int  # of K, in each stage of the ring
    splits: int  # the most parts that a tile of the last wave is cut into

    @property
    def consumers(self) -> int:
        return 1 if self.tile_n == 64 else 2

    @property
    def blocks_per_sm(self) -> int:
        return 3 if self.tile_n == 64 else 1

    @property
    def piece(self) -> int:
        """The tokens that the epilogue takes at a time."""
        return min(self.tile_m, 32 if self.method == "decode" else 64)


def registers(config: Config) -> tuple[int, int, int]:
    """For each thread at launch, then for a consumer and a producer, who divide them. All are multiples of 8."""
    warpgroups = config.consumers + 1
    # A small tile leaves room on the SM for the next call's jobs to start early.
    each = min(512 // (warpgroups * config.blocks_per_sm) // 8 * 8, 112 if config.tile_m <= 16 else 168)
    producer = 32 if config.method == "decode" else 24
    return each, (warpgroups * each - producer) // config.consumers // 8 * 8, producer


def stage_bytes(problem: Problem, config: Config) -> int:
    if config.method != "decode":
        return (config.tile_m + config.tile_n) * config.chunk
    tokens = config.tile_m * config.chunk * (4 if problem.a.element == FP16 else 2)
    scales = max(config.tile_n, 128) * config.chunk // problem.sfb.block if problem.sfb else 0
    return tokens + config.tile_n * config.chunk * problem.b.element.bits // 8 + scales


def shared_memory(device: Device, config: Config) -> int:
    """For one block. The driver keeps 1 KiB for each."""
    return (device.shared_memory + 1024) // config.blocks_per_sm - 1024


def stage_count(problem: Problem, device: Device, config: Config) -> int:
    epilogue = config.consumers * 4 * (64 * config.piece + 2 * config.tile_m)
    return min((shared_memory(device, config) - epilogue - 512) // stage_bytes(problem, config), 6)


def possible_configs(problem: Problem, device: Device) -> Iterator[Config]:
    chunks = (128, 256) if problem.b.element == E2M1 and problem.k > 128 else (128,)
    shapes = [
        ("decode", tile_m, tile_n, chunk)
        for tile_m, tile_n, chunk in itertools.product((8, 16, 32, 64, 128), (64, 128, 256), chunks)
        if _fits_registers(tile_m, tile_n, chunk)
    ]
    if _may_use_fp8_cores(problem):
        if problem.sfb is None:
            shapes += [("fp8", tile_m, tile_n, 128) for tile_m in (16, 32, 64, 128) for tile_n in (128, 256)]
        elif _folds(problem):
            shapes += [("fold", 128, tile_n, 128) for tile_n in (128, 256)]
    # A column-wise block must lie within one piece.
    least_rows = problem.sfd_col.block if problem.sfd_col else 1
    for shape, splits in itertools.product(shapes, (1, 2, 3, 4, 6, 8)):
        config = Config(*shape, splits)
        if config.tile_m >= least_rows and stage_count(problem, device, config) >= (3 if config.tile_n == 64 else 2):
            yield config


def _fits_registers(tile_m: int, tile_n: int, chunk: int) -> bool:
    """A thread holds its sums and a whole chunk of its packed weights, and three blocks leave it fewer registers."""
    if tile_m > 64:
        return tile_n > 64 and chunk == 128
    return tile_n <= 128 or chunk == 128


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
