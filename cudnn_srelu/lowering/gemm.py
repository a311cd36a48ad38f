"""What our GEMM kernels need around them: workspace, jobs that run before, and the sums that run after."""

from collections.abc import Sequence
from typing import Any, cast

import triton
from triton.language import constexpr

from cudnn_srelu.formats import BF16, FP16, FP32, ceil_div, round_up, swizzled_shape, swizzled_strides
from cudnn_srelu.jit.compiler import Launch, Multiple, Pointer, Scalar, hinted
from cudnn_srelu.jit.launcher import Fitting, KernelPlan
from cudnn_srelu.kernels import activations, jobs, memory
from cudnn_srelu.kernels.epilogue import Epilogue, sum_rows
from cudnn_srelu.kernels.schedule import TABLE_PROGRAMS, Tiling, list_row_tiles, table_bytes
from cudnn_srelu.kernels.staging import StagedOperand, expand, round_rows
from cudnn_srelu.lowering.arguments import Arguments, has_aligned_16_bit_rows, matrix_argument, pointee, scales_argument
from cudnn_srelu.lowering.groups import order_by_expert, stack_weights, sum_dbias
from cudnn_srelu.lowering.launches import Workspace, job, row_pieces, run_together
from cudnn_srelu.problem import ACTIVATIONS, ROLES, Device, Matrix, Problem, Scales
from cudnn_srelu.problem.counts import count_over, most

# What the operands' jobs and the epilogue below know, and so each of our own engines.
KNOWN_ROLES = (
    *("a", "sfa", "b", "sfb", "group_rows", "alpha", "a_scale", "b_scale", "bias", "prob", "grad"),
    *("c", "d", "sfd", "d_col", "sfd_col", "norm_const", "d_scale", "amax", "dprob"),
    *("saved_c", "recomputed", "sf_recomputed", "dbias", "b_ptrs", "sfb_ptrs"),
)
KNOWN_ACTIVATIONS = [name for name, each in ACTIVATIONS.items() if hasattr(activations, each.device_function)]

Gemm = Launch | Fitting | list[Launch] | None  # a list if it goes slab by slab, and None if there is no tile


def launches_of(gemm: Gemm) -> Sequence[Launch | Fitting | None]:
    return gemm if isinstance(gemm, list) else [gemm]


class Lowering:
    """Collects one plan's workspace and jobs. Operands are named "a" and "b".

    Decisions are made for `problem`, which has the most rows of `row_counts`. Kernels are given `m`, which is a
    run-time value if there are several counts.
    """

    leads = follows = False  # its place in a layer; see `Tiling`

    def __init__(self, problem: Problem, device: Device, row_counts: range, workspace: Workspace | None = None) -> None:
        self.problem, self.device, self.row_counts = problem, device, row_counts
        self.m = count_over(row_counts)
        self.arguments = Arguments(problem)
        self.workspace = workspace or Workspace()
        self.chain: StagedOperand | None = None  # to write in place of D
        self.stacking = stack_weights(self.arguments, self.workspace, self.m)  # even earlier than these:
        self.first: list[jobs.Job] = []  # what other jobs depend on
        self.before: list[jobs.Job] = []
        self.staging: list[jobs.Job] = []  # likewise before the GEMM, but they read A's values
        self.warps = 4  # for those
        self.after: list[jobs.Job] = []
        self.stages: Sequence[Problem] = (problem,)  # all the GEMMs of its plan

    def plan(self, gemm: Gemm) -> KernelPlan:
        before = run_together(self.before + self.staging, self.warps)
        launches = [run_together(self.stacking), run_together(self.first), before, *launches_of(gemm)]
        launches.append(run_together(self.after))
        return KernelPlan(launches, self.workspace.size, self.device, self.row_counts)

    def rows(self, operand: str) -> Any:
        return self.m if ROLES[operand].rows == "M" else self.problem.n

    def all_rows(self, operand: str) -> Any:
        return self.rows(operand) * self.arguments.batches(operand)

    def terms(self, operand: str) -> int:
        """Counts the bf16 numbers that add up to one of an operand's values: two for fp16, which does not fit one."""
        return 2 if getattr(self.problem, operand).element == FP16 else 1

    def rewrite(
        self,
        run: Any,
        operand: str,
        source: Any,
        tile: tuple[Any, Any],
        columns: int,
        *rest: Any,
        rows: Any = None,
        among: list[jobs.Job] | None = None,
    ) -> None:
        """Adds a job with one program for each tile of an operand's `columns`, and of all its rows or just `rows`.

        It runs `among` those jobs, by default the ones before the GEMM.
        """
        counts = self.arguments.vector("group_rows") if self._is_masked(operand) else None
        extent = jobs.Extent(self.rows(operand), hinted(self.problem.k), counts)
        tiles = ceil_div(self.rows(operand) if rows is None else rows, int(tile[0])) * ceil_div(columns, int(tile[1]))
        (self.before if among is None else among).append(
            job(run, self.arguments.batches(operand) * tiles, source, extent, *rest)
        )

    def _is_masked(self, operand: str) -> bool:
        return operand == "a" and self.problem.grouping == "masked"

    def expand(self, operand: str, pitch: int, span: int | None = None, spare_rows: int = 0) -> Pointer:
        """Rewrites an operand as k-major bf16, `pitch` columns a term. `span` asks for the order of decoded B."""
        terms = self.terms(operand)
        target = self._place_staged(operand, 2 * (most(self.all_rows(operand)) + spare_rows) * terms * pitch, "bf16")
        order = () if span is None else (constexpr(span), self.problem.b.element.name)
        self._fill(operand, StagedOperand(target, hinted(pitch), constexpr(terms), *order), pitch)
        return target

    def round_a(self, pitch: int, span: int, spare_rows: int) -> tuple[Pointer, Pointer]:
        """Rewrites A as k-major E4M3 in the order of B rounded in registers. Returns its codes and its rows' units."""
        rows = most(self.all_rows("a"))
        codes, units = (
            self._place_staged("a", (rows + spare_rows) * pitch, "u8"),
            self.workspace.reserve(4 * rows, "fp32"),
        )
        self._fill("a", StagedOperand(codes, hinted(pitch), constexpr(1), constexpr(span), units=units), pitch)
        return codes, units

    def plain_a(self) -> memory.MatrixRef:
        """Returns A as 16-bit rows of whole units of 16 bytes, in K's own order. It is copied only if it must be."""
        in_place = self.problem.k % 8 == 0 and has_aligned_16_bit_rows(self.problem.a, self.arguments.batches("a"))
        return cast(memory.MatrixRef, self.arguments.matrix("a")) if in_place else self._copy_of_a()

    def _copy_of_a(self) -> memory.MatrixRef:
        element, pitch = FP16 if self.problem.a.element == FP16 else BF16, round_up(self.problem.k, 8)
        target = self._place_staged("a", 2 * most(self.all_rows("a")) * pitch, pointee(element))
        self._fill("a", StagedOperand(target, hinted(pitch), constexpr(1)), pitch)
        return matrix_argument(target, Matrix.compact(element, self.problem.m, pitch), self.arguments.batches("a"))

    def _place_staged(self, operand: str, size: int, dtype: str) -> Pointer:
        return self.workspace.reserve(size, dtype)

    def _fill(self, operand: str, staged: StagedOperand, pitch: int) -> None:
        source, among = self.arguments.matrix(operand, words=True), self.staging if operand == "a" else self.before
        if staged.units is not None:
            *pieces, self.warps = row_pieces(pitch)
            self.rewrite(round_rows, operand, source, (1, pitch), pitch, staged, *pieces, among=among)
            return
        reach = self.rows(operand)
        if self._is_masked(operand):
            reach = round_up(min(reach, 2 * max(self.problem.typical_m, 1)), int(jobs.ROWS))
        self.rewrite(expand, operand, source, (jobs.ROWS, jobs.WIDTH), pitch, staged, reach, rows=reach, among=among)

    def repack(self, operand: str, pitch: int) -> Pointer:
        """Rewrites an operand's codes k-major, with `pitch` bytes a row."""
        target = self.workspace.reserve(self.all_rows(operand) * pitch, "i32")
        matrix: Matrix = getattr(self.problem, operand)
        source, columns = self.arguments.matrix(operand, words=True), pitch * matrix.element.packing
        row_stride, column_stride, _ = matrix.strides
        shift = source is not None and not (source.in_words or matrix.column_major) and column_stride == 1
        shift &= row_stride >= 8  # the next row covers what is touched past this one
        # Unaligned loads cannot be vectorized, and stores that were would need a trip through shared memory.
        words = pitch // 4 if shift else hinted(pitch // 4)
        self.rewrite(jobs.repack, operand, source, (jobs.ROWS, jobs.WIDTH), columns, target, words, shift)
        return target

    def swizzle_scales(
        self, operand: str, given: Scales, among: list[jobs.Job] | None = None
    ) -> tuple[Pointer, Scales]:
        columns, batches = max(self.problem.k, 1), self.arguments.batches(operand)
        scales = Scales(
            given.element, given.block, swizzled_strides(self.rows(operand), ceil_div(columns, given.block))
        )
        base = self.workspace.reserve(batches * scales.strides[5], "u8")
        target = scales_argument(base, scales, batches)
        self.rewrite(
            jobs.copy_scales,
            operand,
            self.arguments.scales(operand),
            (128, jobs.WIDTH),
            self.problem.k,
            target,
            among=among,
        )
        return base, scales

    def clear(self, pointer: Pointer, count: int, stride: int = 1) -> None:
        self.before.append(job(jobs.clear, ceil_div(count, int(jobs.CLEARED)), pointer, count, Multiple(stride, 1)))

    def tiling(self, tile_m: int, tile_n: int, n: int | None = None, cluster: int = 1) -> tuple[Tiling, int]:
        """Returns the kernel's description of the tiles that cover N, or `n`, and the most that there can be.

        Each row of tiles is padded to whole clusters.
        """
        problem, contiguous, n = self.problem, self.problem.grouping == "contiguous", n or self.problem.n
        row_tiles = ceil_div(problem.m, tile_m) * problem.row_batches
        if contiguous:
            row_tiles = min(row_tiles + problem.l - 1, problem.m) if problem.l else 0
        table = None if problem.grouping == "dense" else self._tile_table(row_tiles, tile_m)
        # M has no hint where none helps, so that serving compiles nothing as it changes.
        is_vectorized = (problem.d.column_major or problem.d_col is not None) and problem.m % 8 == 0
        sizes = Multiple(problem.m, 8) if is_vectorized else self.m, hinted(n), problem.l
        tiling = Tiling(*sizes, table, contiguous, constexpr(tile_m), constexpr(tile_n), self.leads, self.follows)
        return tiling, row_tiles * ceil_div(n, cluster * tile_n) * cluster

    def _tile_table(self, row_tiles: int, tile_m: int) -> Pointer:
        problem, table = self.problem, self.workspace.reserve(table_bytes(row_tiles), "i32")
        arguments = self.arguments.vector("group_rows"), self.m, problem.l, table, tile_m
        constants = problem.grouping == "contiguous", constexpr(max(triton.next_power_of_2(problem.l), 128))
        self.before.append(job(list_row_tiles, int(TABLE_PROGRAMS), *arguments, *constants))
        return table

    def epilogue(self, tile_m: int, piece: tuple[int, int], a_units: Pointer | None = None) -> Epilogue:
        """Describes the epilogue of a kernel whose tiles have `tile_m` rows, and come in pieces of this shape."""
        problem, arguments, (piece_rows, piece_columns) = self.problem, self.arguments, piece
        if problem.amax is not None:
            stride = problem.amax.batch_stride
            self.clear(arguments.pointer("amax", "fp32", 4), problem.l if stride else 1, stride)
        self.clear_scale_padding("d", problem.sfd, self.m, problem.extent("d")[2])
        dbias_parts = None
        if problem.dbias is not None:
            dbias_parts, adding = sum_dbias(arguments, self.workspace, self.m, tile_m, piece_rows)
            self.after.append(adding)
        by_column = problem.b_scale is not None and problem.b_scale.stride != 0
        as_given: dict[str, Any] = {name: arguments.matrix(name) for name in ("c", "d")}
        if self.chain is not None:
            as_given["d"] = as_given["d"]._replace(pointer=None)
        as_given |= {
            name: arguments.vector(name) for name in ("a_scale", "bias", "prob", "norm_const", "d_scale", "amax")
        }
        activation, batch_rows = ACTIVATIONS[problem.activation], problem.m if problem.row_batches > 1 else constexpr(0)
        return Epilogue(
            **as_given,
            activation=getattr(activations, activation.device_function),
            backward=getattr(activations, f"{activation.device_function}_backward") if problem.backward else None,
            scalars=tuple(map(Scalar, activation.scalars)),
            columns=constexpr(activation.columns),
            n=hinted(problem.n),
            ragged=problem.n % piece_columns != 0,
            alpha=Scalar("alpha"),
            a_units=None if a_units is None else memory.VectorRef(a_units, constexpr(1), batch_rows),
            chain=self.chain,
            batch_alpha=arguments.vector("alpha"),
            b_batch_scale=None if by_column else arguments.vector("b_scale"),
            b_scale=arguments.vector("b_scale") if by_column else None,
            grad=arguments.matrix("saved_c" if problem.saved_c else "grad"),
            product_is_grad=problem.saved_c is not None,
            d_transposed=self._quantized_along_m("d_col"),
            recomputed=self._quantized_along_m("recomputed") or arguments.matrix("recomputed"),
            dbias_parts=dbias_parts,
            dprob_parts=None if problem.dprob is None else self._dprob_parts(ceil_div(problem.n, piece_columns)),
        )

    def _quantized_along_m(self, owner: str) -> memory.MatrixRef | None:
        """Returns an output that has column-wise scales, transposed."""
        problem, role = self.problem, str(ROLES[owner].scales)
        if getattr(problem, role) is None:
            return None
        if problem.scales_by_expert:
            self.after.append(order_by_expert(self.arguments, self.workspace, role))
        self.clear_scale_padding(owner, getattr(problem, role), problem.n, problem.m)
        matrix = self.arguments.matrix(owner)
        return matrix and matrix._replace(row_stride=matrix.column_stride, column_stride=matrix.row_stride)

    def clear_scale_padding(
        self, owner: str, scales: Scales | None, rows: int, columns: int, after: bool = False
    ) -> None:
        """Before the GEMM it is not known which rows the groups have, so there all of their scales are cleared."""
        if scales is None or not scales.padded:
            return
        blocks, batches = ceil_div(columns, scales.block), self.problem.row_batches
        _, _, panels, _, atoms, _ = swizzled_shape(rows, blocks, batches)
        kept = (rows, blocks) if after or self.problem.grouping == "dense" else (0, 0)
        is_whole = isinstance(rows, int) and kept == (128 * panels, 4 * atoms)
        programs = 0 if is_whole else panels * ceil_div(512 * atoms, int(jobs.CLEARED))
        arguments = self.arguments.scales(owner), jobs.Extent(128 * panels, 4 * atoms, None), *kept
        (self.after if after else self.before).append(job(jobs.clear_scales, batches * programs, *arguments))

    def _dprob_parts(self, pieces: int) -> memory.MatrixRef:
        m, batches, rows = self.problem.m, self.problem.row_batches, 32
        layout = Matrix(FP32, (1, round_up(m + 1, 16), round_up(m + 1, 16) * pieces), column_major=True)
        parts = matrix_argument(self.workspace.reserve(4 * batches * layout.strides[2], "fp32"), layout, batches)
        groups = self.arguments.vector("group_rows"), self.problem.l, self.problem.grouping == "contiguous"
        arguments = parts, self.arguments.vector("dprob"), self.m, pieces, *groups, constexpr(rows), constexpr(64)
        self.after.append(job(sum_rows, batches * ceil_div(self.m, rows), *arguments))
        return parts
