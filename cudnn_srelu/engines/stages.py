"""What both GEMM kernels need around them: workspace, jobs that run before, and the sum that runs after."""

from typing import Any

import triton
from triton.language import constexpr

from cudnn_srelu.device import Device
from cudnn_srelu.engines.arguments import SLOTS, WORKSPACE, Arguments, matrix_argument, scales_argument
from cudnn_srelu.engines.compiler import ALPHA, Call, Multiple, Pointer, hinted
from cudnn_srelu.engines.launcher import KernelPlan
from cudnn_srelu.formats import FP16, FP32, ceil_div, round_up, swizzled_shape, swizzled_strides
from cudnn_srelu.kernels import jobs, memory
from cudnn_srelu.kernels.epilogue import Epilogue, sum_rows
from cudnn_srelu.kernels.schedule import Tiling, list_row_tiles
from cudnn_srelu.problem import Matrix, Problem, Scales


def job(run: Any, programs: int, *arguments: Any) -> jobs.Job:
    return jobs.Job(run, programs, arguments)


def run_together(work: list[jobs.Job], warps: int = 4) -> Call:
    return Call(
        jobs.run_jobs, sum(each.programs for each in work), (tuple(work), constexpr(len(work))), {"num_warps": warps}
    )


class Stages:
    """Collects one plan's workspace and jobs. Operands are named "a" and "b"."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.arguments = Arguments(problem)
        self.workspace_size = 0
        self.first: list[jobs.Job] = []  # what other jobs depend on
        self.before: list[jobs.Job] = []
        self.after: list[jobs.Job] = []

    def plan(self, gemm: Call | None) -> KernelPlan:
        calls = [
            run_together(self.first),
            run_together(self.before),
            *([gemm] if gemm else []),
            run_together(self.after),
        ]
        return KernelPlan(calls, self.workspace_size, self.device)

    def reserve(self, size: int, dtype: str) -> Pointer:
        offset = round_up(self.workspace_size, 256)
        self.workspace_size = offset + max(size, 1)
        return Pointer(WORKSPACE, dtype, offset=offset)

    def rows(self, operand: str) -> int:
        return self.problem.m if operand == "a" else self.problem.n

    def all_rows(self, operand: str) -> int:
        return self.rows(operand) * self.arguments.batches(operand)

    def terms(self, operand: str) -> int:
        """fp16 does not fit bf16, but is the sum of two numbers that do."""
        return 2 if getattr(self.problem, operand).element == FP16 else 1

    def rewrite(
        self,
        run: Any,
        operand: str,
        source: Any,
        tile: tuple[Any, Any],
        columns: int,
        *rest: Any,
        rows: int | None = None,
        early: bool = False,
    ) -> None:
        """Adds a job with one program for each tile of an operand's `columns`, and of all its rows or just `rows`."""
        counts = self.arguments.vector("group_rows") if self._is_masked(operand) else None
        extent = jobs.Extent(self.rows(operand), hinted(self.problem.k), counts)
        tiles = ceil_div(rows or self.rows(operand), int(tile[0])) * ceil_div(columns, int(tile[1]))
        (self.first if early else self.before).append(
            job(run, self.arguments.batches(operand) * tiles, source, extent, *rest)
        )

    def _is_masked(self, operand: str) -> bool:
        return operand == "a" and self.problem.grouping == "masked"

    def expand(self, operand: str, pitch: int, chunk: int | None = None, spare_rows: int = 0) -> Pointer:
        """To k-major bf16, `pitch` columns for each term. `chunk` asks for the order of B decoded in registers."""
        target = self.reserve(2 * (self.all_rows(operand) + spare_rows) * self.terms(operand) * pitch, "bf16")
        order = (None, None) if chunk is None else (constexpr(chunk), self.problem.b.element.name)
        source, reach = self.arguments.matrix(operand, words=True), self.rows(operand)
        if self._is_masked(operand):
            reach = round_up(min(reach, 2 * max(self.problem.typical_m, 1)), int(jobs.ROWS))
        rest = target, hinted(pitch), reach, *order
        self.rewrite(jobs.expand, operand, source, (jobs.ROWS, jobs.WIDTH), pitch, *rest, rows=reach)
        return target

    def repack(self, operand: str, pitch: int) -> Pointer:
        """To k-major codes, `pitch` bytes a row."""
        target = self.reserve(self.all_rows(operand) * pitch, "i32")
        matrix: Matrix = getattr(self.problem, operand)
        source, columns = self.arguments.matrix(operand, words=True), pitch * matrix.element.packing
        row_stride, column_stride, _ = matrix.strides
        shift = source is not None and not (source.in_words or matrix.column_major) and column_stride == 1
        shift &= row_stride >= 8  # the next row covers what is touched past this one
        # Unaligned loads cannot be vectorized, and stores that were would need a trip through shared memory.
        words = pitch // 4 if shift else hinted(pitch // 4)
        self.rewrite(jobs.repack, operand, source, (jobs.ROWS, jobs.WIDTH), columns, target, words, shift)
        return target

    def swizzle_scales(self, operand: str, given: Scales) -> tuple[Pointer, Scales]:
        columns, batches = max(self.problem.k, 1), self.arguments.batches(operand)
        scales = Scales(
            given.element, given.block, swizzled_strides(self.rows(operand), ceil_div(columns, given.block))
        )
        base = self.reserve(batches * scales.strides[5], "u8")
        target = scales_argument(base, scales, batches)
        self.rewrite(
            jobs.copy_scales, operand, self.arguments.scales(operand), (128, jobs.WIDTH), self.problem.k, target
        )
        return base, scales

    def clear(self, pointer: Pointer, count: int, stride: int = 1) -> None:
        self.before.append(job(jobs.clear, ceil_div(count, int(jobs.CLEARED)), pointer, count, Multiple(stride, 1)))

    def tiling(self, tile_m: int, tile_n: int) -> tuple[Tiling, int]:
        """With the most tiles that there can be."""
        problem, contiguous = self.problem, self.problem.grouping == "contiguous"
        row_tiles = ceil_div(problem.m, tile_m) * problem.row_batches
        if contiguous:
            row_tiles = min(row_tiles + problem.l - 1, problem.m) if problem.l else 0
        table = None if problem.grouping == "dense" else self.reserve(16 * (row_tiles + 1), "i32")
        sizes = self.arguments.m, hinted(problem.n), problem.l
        tiling = Tiling(*sizes, table, contiguous, constexpr(tile_m), constexpr(tile_n))
        if table is not None:
            groups = max(triton.next_power_of_2(problem.l), 128)
            entries = max(1024 // groups, 1)
            arguments = tiling, self.arguments.vector("group_rows"), constexpr(groups), constexpr(entries)
            self.before.append(job(list_row_tiles, ceil_div(row_tiles, entries), *arguments))
        return tiling, row_tiles * ceil_div(problem.n, tile_n)

    def epilogue(self, piece_columns: int) -> Epilogue:
        problem, arguments = self.problem, self.arguments
        if problem.amax is not None:
            stride = problem.amax.batch_stride
            self.clear(Pointer(SLOTS["amax"], "fp32", 4), problem.l if stride else 1, stride)
        self._clear_scale_padding("d", problem.sfd, problem.m, problem.n)
        self._clear_scale_padding("d_col", problem.sfd_col, problem.n, problem.m)
        by_column = problem.b_scale is not None and problem.b_scale.stride != 0
        transposed = arguments.matrix("d_col")
        if transposed is not None:
            transposed = transposed._replace(row_stride=transposed.column_stride, column_stride=transposed.row_stride)
        as_given: dict[str, Any] = {name: arguments.matrix(name) for name in ("grad", "c", "d")}
        as_given |= {
            name: arguments.vector(name) for name in ("a_scale", "bias", "prob", "norm_const", "d_scale", "amax")
        }
        return Epilogue(
            **as_given,
            activation=problem.activation,
            n=hinted(problem.n),
            ragged=problem.n % piece_columns != 0,
            alpha=ALPHA,
            batch_alpha=arguments.vector("alpha"),
            b_batch_scale=None if by_column else arguments.vector("b_scale"),
            b_scale=arguments.vector("b_scale") if by_column else None,
            d_transposed=transposed,
            dprob_parts=None if problem.dprob is None else self._dprob_parts(ceil_div(problem.n, piece_columns)),
        )

    def _clear_scale_padding(self, owner: str, scales: Scales | None, rows: int, columns: int) -> None:
        if scales is None or not scales.padded:
            return
        blocks, batches = ceil_div(columns, scales.block), self.problem.row_batches
        _, _, panels, _, atoms, _ = swizzled_shape(rows, blocks, batches)
        kept = (rows, blocks) if self.problem.grouping == "dense" else (0, 0)
        programs = 0 if kept == (128 * panels, 4 * atoms) else panels * ceil_div(512 * atoms, int(jobs.CLEARED))
        arguments = self.arguments.scales(owner), jobs.Extent(128 * panels, 4 * atoms, None), *kept
        self.before.append(job(jobs.clear_scales, batches * programs, *arguments))

    def _dprob_parts(self, pieces: int) -> memory.Matrix:
        m, batches, rows = self.problem.m, self.problem.row_batches, 32
        layout = Matrix(FP32, (1, round_up(m + 1, 16), round_up(m + 1, 16) * pieces), column_major=True)
        parts = matrix_argument(self.reserve(4 * batches * layout.strides[2], "fp32"), layout, batches)
        arguments = parts, self.arguments.vector("dprob"), m, pieces, constexpr(rows), constexpr(64)
        self.after.append(job(sum_rows, batches * ceil_div(m, rows), *arguments))
        return parts
