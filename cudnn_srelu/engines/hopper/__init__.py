"""The engine for SM90."""

import warnings

import triton

from cudnn_srelu.engines.hopper.model import ranked_tactics
from cudnn_srelu.engines.hopper.tactics import KNOBS, Tactic
from cudnn_srelu.engines.knobs import agreeing
from cudnn_srelu.engines.protocol import Knobs, Plan, check_known
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.lowering.gemm import KNOWN_ACTIVATIONS, KNOWN_ROLES
from cudnn_srelu.problem import Device, Problem

__all__ = ["KNOBS", "build", "candidates"]

# Gluon's API moves. Under these versions an error in a kernel's source is a bug, and is raised as one.
KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")

_incompatibility: str | None = None


def candidates(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.arch != 90:
        raise Unsupported(f"it needs SM90, and this is {device.arch_name}")
    if _incompatibility:
        raise Unsupported(_incompatibility)
    check_known(problem, KNOWN_ROLES, KNOWN_ACTIVATIONS)
    return agreeing(ranked_tactics(problem.at_most_rows(), device), pinned)


def build(problem: Problem, device: Device, knobs: Knobs) -> Plan:
    global _incompatibility
    try:
        from cudnn_srelu.engines.hopper.plan import make_plan

        return make_plan(problem.at_most_rows(), device, Tactic(**knobs))  # type: ignore[arg-type]
    except (ImportError, AttributeError, TypeError, triton.CompilationError) as error:
        if ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITONS:
            raise
        cause = str(error).strip().splitlines()[-1]
        _incompatibility = f"Triton {triton.__version__} cannot compile its kernels ({cause})"
        warnings.warn(f"the hopper engine is off: {_incompatibility}", RuntimeWarning, stacklevel=2)
        raise Unsupported(_incompatibility) from error
