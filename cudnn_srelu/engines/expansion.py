"""Both operands as plain bf16, for a GEMM that is not ours."""

from typing import NamedTuple

from cudnn_srelu.device import Device
from cudnn_srelu.engines.stages import Stages
from cudnn_srelu.formats import round_up
from cudnn_srelu.problem import Problem


class Expanded(NamedTuple):
    """A k-major `(batch, rows, pitch)` array in the workspace, zero past K."""

    offset: int
    pitch: int


class Expansion:
    def __init__(self, problem: Problem, device: Device) -> None:
        stages, pitch = Stages(problem, device), round_up(problem.k, 8)
        self.a, self.b = (Expanded(stages.expand(operand, pitch).offset, pitch) for operand in "ab")
        self.workspace_size = stages.workspace_size
        self.launch = stages.plan(None).launch


def expand_operands(problem: Problem, device: Device) -> Expansion:
    return Expansion(problem, device)
