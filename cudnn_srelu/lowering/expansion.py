"""Both operands as plain bf16, for a GEMM that is not ours."""

from typing import NamedTuple

from cudnn_srelu.formats import round_up
from cudnn_srelu.lowering.gemm import Lowering
from cudnn_srelu.problem import Device, Problem


class Expanded(NamedTuple):
    """A k-major `(batch, rows, pitch)` array in the workspace, zero past K."""

    offset: int
    pitch: int


class Expansion:
    def __init__(self, problem: Problem, device: Device) -> None:
        lowering, pitch = Lowering(problem, device, range(problem.m, problem.m + 1)), round_up(problem.k, 8)
        self.a, self.b = (Expanded(lowering.expand(operand, pitch).offset, pitch) for operand in "ab")
        self.workspace_size = lowering.workspace.size
        self.launch = lowering.plan(None).launch
