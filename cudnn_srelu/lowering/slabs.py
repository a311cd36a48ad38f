"""Bounds the workspace of weights that are expanded to bf16, by expanding and multiplying them a slab at a time.

    expand slab 0 → GEMM on slab 0 → expand slab 1 → GEMM on slab 1 → ...

All slabs of a plan lie in the same memory. That is safe under PDL, because each of these kernels waits for the end of
the one before it, and only then touches memory. K is never cut, so every sum is what it would be with whole weights.
"""

import itertools

from triton.language import constexpr

from cudnn_srelu.formats import ceil_div, round_up
from cudnn_srelu.jit.compiler import Launch, Multiple, hinted
from cudnn_srelu.kernels import jobs
from cudnn_srelu.kernels.schedule import Tiling
from cudnn_srelu.kernels.slabs import WeightSlab, expand_slab
from cudnn_srelu.kernels.staging import StagedOperand
from cudnn_srelu.lowering.gemm import Lowering
from cudnn_srelu.lowering.launches import job, run_together
from cudnn_srelu.problem import Problem

LIMIT = 128 << 20  # bytes of expanded weights in one plan

_LONGEST_PADDING = 64  # of a row's pitch
_WIDEST_TILE = 256


def _row_bytes(problem: Problem) -> int:
    return 2 * round_up(problem.k, _LONGEST_PADDING)


def _whole_bytes(problem: Problem) -> int:
    return problem.l * problem.n * _row_bytes(problem)


def needs_slabs(lowering: Lowering) -> bool:
    """Says whether B cannot be expanded by the plan's first jobs, which run before it is known who is idle."""
    is_large = sum(map(_whole_bytes, lowering.stages)) > LIMIT
    return lowering.problem.k > 0 and (is_large or lowering.problem.grouping != "dense")


def _room(problem: Problem) -> int:
    """Returns the bytes for a GEMM's slabs. They pass the limit only if a single tile's weights do."""
    return min(_whole_bytes(problem), max(LIMIT, min(problem.n, _WIDEST_TILE) * _row_bytes(problem)))


def _step(total: int, most: int, tiles_each: int, blocks: int) -> int:
    """Cuts `total` things into the fewest slabs of at most `most`, so that their tiles take the fewest waves."""
    slabs = ceil_div(total, most)

    def waves(step: int) -> int:
        last = total - (slabs - 1) * step
        return (slabs - 1) * ceil_div(step * tiles_each, blocks) + ceil_div(last * tiles_each, blocks)

    return min(range(ceil_div(total, slabs), min(most, total) + 1), key=waves)


class Slabs:
    """Cuts B into runs of whole batches, or along N if one batch is too large.

    Each slab is a k-major `(batches, rows, pitch)` array at `base`. `blocks` share the GEMM's `tiles` in all.
    """

    def __init__(self, lowering: Lowering, tiling: Tiling, pitch: int, tiles: int, blocks: int) -> None:
        problem, tile_n = lowering.problem, int(tiling.tile_n)
        self._lowering, self._table, self._pitch = lowering, tiling.table, pitch
        self.base = lowering.workspace.reserve_once("slab", max(map(_room, lowering.stages)), "bf16")
        fitting_rows, tiles_in_batch = _room(problem) // (2 * pitch), ceil_div(tiles, problem.l)
        if problem.n <= fitting_rows:
            self.batches, self.rows = _step(problem.l, fitting_rows // problem.n, tiles_in_batch, blocks), problem.n
        else:
            across = ceil_div(problem.n, tile_n)
            step = _step(across, fitting_rows // tile_n, ceil_div(tiles_in_batch, across), blocks)
            self.batches, self.rows = 1, step * tile_n
        self.all: list[WeightSlab] = []
        for batch, column in itertools.product(range(0, problem.l, self.batches), range(0, problem.n, self.rows)):
            end_batch, columns = min(batch + self.batches, problem.l), min(self.rows, problem.n - column)
            self.all.append(WeightSlab(batch, end_batch, Multiple(column, tile_n), columns, self.rows))

    def expansion(self, slab: WeightSlab) -> Launch:
        problem, source = self._lowering.problem, self._lowering.arguments.matrix("b", words=True)
        extent = jobs.Extent(hinted(problem.n), hinted(problem.k), None)
        staged = StagedOperand(self.base, hinted(self._pitch), constexpr(1))
        in_batch = ceil_div(slab.columns, int(jobs.ROWS)) * ceil_div(self._pitch, int(jobs.WIDTH))
        programs = (slab.end_batch - slab.first_batch) * in_batch
        return run_together([job(expand_slab, programs, source, extent, staged, slab, self._table)])
