"""The engine for SM90."""

import contextlib
import warnings
from collections.abc import Iterator

import triton

from cudnn_srelu.engines.hopper.model import ranked_tactics
from cudnn_srelu.engines.hopper.tactics import KNOBS, Tactic
from cudnn_srelu.engines.knobs import agreeing
from cudnn_srelu.engines.protocol import Knobs, Plan, check_known
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit.launcher import fitted
from cudnn_srelu.lowering.gemm import KNOWN_ACTIVATIONS, KNOWN_ROLES, Gemm, Lowering
from cudnn_srelu.problem import Device, Problem

__all__ = ["KNOBS", "build", "candidates", "lower"]

# Gluon's API moves. Under these versions an error in a kernel's source is a bug, and is raised as one.
KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")

_incompatibility: str | None = None


def candidates(problem: Problem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.arch != 90:
        raise Unsupported(f"it needs SM90, and this is {device.arch_name}")
    if _incompatibility:
        raise Unsupported(_incompatibility)
    check_known(problem, KNOWN_ROLES, KNOWN_ACTIVATIONS)
    return agreeing(ranked_tactics(problem.at_most_rows(), device, pinned), pinned)


def build(problem: Problem, device: Device, knobs: Knobs) -> Plan:
    lowering = Lowering(problem.at_most_rows(), device, problem.row_counts)
    with _declining_an_unknown_triton():
        return lowering.plan(lower(lowering, knobs))


def lower(lowering: Lowering, knobs: Knobs) -> Gemm:
    with _declining_an_unknown_triton():
        from cudnn_srelu.engines.hopper.plan import lower_tactic

        gemm = lower_tactic(lowering, Tactic(**knobs))  # type: ignore[arg-type]
        if gemm is not None and not _is_known_triton():
            fitted(gemm, lowering.device.arch)  # compiles it here, where a failure is understood
        return gemm


def _is_known_triton() -> bool:
    return ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITONS


@contextlib.contextmanager
def _declining_an_unknown_triton() -> Iterator[None]:
    global _incompatibility
    try:
        yield
    except (ImportError, AttributeError, TypeError, triton.CompilationError) as error:
        if _is_known_triton():
            raise
        cause = str(error).strip().splitlines()[-1]
        _incompatibility = f"Triton {triton.__version__} cannot compile its kernels ({cause})"
        warnings.warn(f"the hopper engine is off: {_incompatibility}", RuntimeWarning, stacklevel=2)
        raise Unsupported(_incompatibility) from error
