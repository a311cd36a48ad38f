"""What only experts have: weights behind pointers, a bias gradient, and column-wise scales in their own order."""

from typing import Any

import triton
from triton.language import constexpr

from cudnn_srelu.formats import ceil_div
from cudnn_srelu.formats.scale_layout import PANEL_ROWS
from cudnn_srelu.jit.compiler import hinted
from cudnn_srelu.jit.launcher import KernelPlan
from cudnn_srelu.kernels import groups
from cudnn_srelu.kernels.jobs import Job
from cudnn_srelu.lowering.arguments import Arguments
from cudnn_srelu.lowering.launches import Workspace, job, run_together
from cudnn_srelu.problem import Device, Problem, Scales
from cudnn_srelu.problem.counts import count_over


def stack_weights(arguments: Arguments, workspace: Workspace, m: Any) -> list[Job]:
    """Copies B and its scales from behind their pointers to the workspace, where `arguments` then finds them."""
    jobs, problem = [], arguments.problem
    for role, (pointers, size) in problem.behind_pointers.items():
        target = arguments.places[role] = workspace.reserve(problem.l * size, "u8")
        programs = problem.l * ceil_div(size, int(groups.STACKED))
        jobs.append(
            job(groups.stack, programs, arguments.vector(pointers), _groups(arguments, m), target, hinted(size))
        )
    return jobs


def stacking_plan(problem: Problem, device: Device) -> tuple[KernelPlan, dict[str, int]]:
    """Returns a plan that only stacks the weights, and where in the workspace it puts each role."""
    arguments, workspace = Arguments(problem), Workspace()
    launch = run_together(stack_weights(arguments, workspace, count_over(problem.row_counts)))
    return KernelPlan([launch], workspace.size, device), {role: each.offset for role, each in arguments.places.items()}


def sum_dbias(
    arguments: Arguments, workspace: Workspace, m: Any, tile_m: int, piece_rows: int
) -> tuple[groups.ColumnSums, Job]:
    """Returns where the epilogue leaves the sums of its pieces, and the job that adds them up."""
    problem, pieces = arguments.problem, ceil_div(tile_m, piece_rows)
    memory = workspace.reserve(4 * (problem.m // tile_m + problem.l) * pieces * problem.n, "fp32")
    parts = groups.ColumnSums(memory, hinted(problem.n), *map(constexpr, (tile_m, piece_rows, pieces)))
    programs = problem.l * ceil_div(problem.n, int(groups.SUMMED))
    return parts, job(groups.sum_columns, programs, parts, _groups(arguments, m), arguments.vector("dbias"))


def order_by_expert(arguments: Arguments, workspace: Workspace, role: str) -> Job:
    """Sends the column-wise scales `role` to the workspace, and returns the job that takes them on from there."""
    problem = arguments.problem
    scales: Scales = getattr(problem, role)
    panels, atom_rows = ceil_div(problem.n, PANEL_ROWS), 4 * scales.block
    atoms, target = panels * ceil_div(problem.m, atom_rows), arguments.pointer(role, "u8", scales.alignment)
    source = arguments.places[role] = workspace.reserve(atoms * int(groups.ATOM), "u8")
    experts = _groups(arguments, problem.m)
    return job(groups.order_scales_by_expert, atoms, source, target, experts, panels, constexpr(atom_rows))


def _groups(arguments: Arguments, m: Any) -> groups.Groups:
    offsets, count = arguments.vector("group_rows"), arguments.problem.l
    assert offsets is not None
    return groups.Groups(offsets, count, m, constexpr(max(triton.next_power_of_2(count), 128)))
