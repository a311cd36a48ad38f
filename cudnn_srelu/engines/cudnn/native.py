"""The whole graph as one cuDNN execution plan, on GPUs with block-scaled tensor cores."""

from cudnn_srelu.engines.cudnn import plan
from cudnn_srelu.engines.cudnn.backend import backend_version
from cudnn_srelu.engines.protocol import Knobs, Plan
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.problem import Device, Problem

__all__ = ["KNOBS", "backend_version", "build", "candidates"]

KNOBS = plan.KnobTypes()


def candidates(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.hardware_arch < 100:
        found = f"sm{device.host_arch}" if device.host_arch else device.arch_name
        raise Unsupported(f"cuDNN has no block-scale engine before sm100, and this is {found}")
    if problem.sfb and not problem.sfa:
        raise Unsupported("cuDNN's block-scale engines need scales for both operands")
    if device.arch >= 120 and problem.format_name == "mxfp4_16":
        raise Unsupported(f"cuDNN plans E8M0 scales at 16 for {device.arch_name}, but its kernel does not compile")
    return plan.candidates(problem, device, pinned, expands=False)


def build(problem: Problem, device: Device, knobs: Knobs) -> Plan:
    return plan.build(problem, device, knobs, expands=False)
