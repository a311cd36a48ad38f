"""Everything in plain torch: the engine for CPU tensors, and what the others are checked against."""

from collections.abc import Mapping

from cudnn_srelu.engines.protocol import Knobs, KnobValue, Plan, check_known
from cudnn_srelu.engines.reference import gemm
from cudnn_srelu.engines.reference.auxiliary import AuxiliaryPlan
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.problem import ACTIVATIONS, Auxiliary, Device, Problem

KNOBS: Mapping[str, tuple[KnobValue, ...] | type] = {}


def candidates(task: Problem | Auxiliary, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    # `quantize` works on a GPU that is too old for our kernels.
    has_a_faster_way = device.is_gpu if isinstance(task, Problem) else device.arch >= 80
    if has_a_faster_way and pinned is None:
        raise Unsupported("it is far too slow for a GPU, so it runs there only on request")
    if isinstance(task, Problem):
        check_known(task, gemm.KNOWN_ROLES, ACTIVATIONS)
    return [{}]


def build(task: Problem | Auxiliary, device: Device, knobs: Knobs) -> Plan:
    return gemm.gemm_plan(task, device) if isinstance(task, Problem) else AuxiliaryPlan(task)
