"""What a plan is made of: a workspace, and launches, of which the small ones are jobs that share a kernel."""

from collections.abc import Sequence
from typing import Any

from triton.language import constexpr

from cudnn_srelu.formats import ceil_div, round_up
from cudnn_srelu.jit.compiler import Launch, Pointer
from cudnn_srelu.jit.launcher import WORKSPACE
from cudnn_srelu.kernels.jobs import Job, run_jobs
from cudnn_srelu.problem.counts import Count, most


class Workspace:
    def __init__(self) -> None:
        self.size = 0
        self._named: dict[str, Pointer] = {}

    def reserve(self, size: Count | int, dtype: str) -> Pointer:
        """Bytes enough for the largest row count."""
        offset = round_up(self.size, 256)
        self.size = offset + max(most(size), 1)
        return Pointer(WORKSPACE, dtype, offset=offset)

    def reserve_once(self, name: str, size: int, dtype: str) -> Pointer:
        """Gives all who ask under one name the same memory, to use in turn. They must ask for the same size."""
        if name not in self._named:
            self._named[name] = self.reserve(size, dtype)
        return self._named[name]


def job(run: Any, programs: Count | int, *arguments: Any) -> Job:
    return Job(run, programs, arguments)


def row_pieces(columns: int) -> tuple[constexpr, constexpr, int]:
    """Returns the pieces, their width and the warps for a job that holds a whole row in registers."""
    warps = 4 if columns <= 8192 else 8 if columns <= 32768 else 16
    return constexpr(ceil_div(columns, 256 * warps)), constexpr(256 * warps), warps


def run_together(jobs: Sequence[Job], warps: int = 4) -> Launch:
    programs = sum(each.programs for each in jobs)
    return Launch(run_jobs, programs, (tuple(jobs), constexpr(len(jobs))), {"num_warps": warps})
