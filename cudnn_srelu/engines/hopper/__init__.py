"""The engine for SM90."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import triton

from cudnn_srelu.engines.hopper.model import ranked_tactics
from cudnn_srelu.engines.hopper.tactics import KNOBS, Tactic
from cudnn_srelu.engines.knobs import agreeing
from cudnn_srelu.engines.layers import chained_candidate, gemm_or_layer_plan
from cudnn_srelu.engines.protocol import Knobs, KnobValue, Plan, check_known
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.lowering.gemm import KNOWN_ACTIVATIONS, KNOWN_ROLES, Gemm, Lowering
from cudnn_srelu.problem import Device, LayerProblem, Problem

__all__ = ["KNOBS", "build", "candidates"]

# Gluon's API moves. Under these versions an error in a kernel's source is a bug, and is raised as one.
KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")

_incompatibility: str | None = None


def candidates(task: Problem | LayerProblem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.arch != 90:
        raise Unsupported(f"it needs SM90, and this is {device.arch_name}")
    if _incompatibility:
        raise Unsupported(_incompatibility)
    if isinstance(task, LayerProblem):
        return [chained_candidate(candidates, task, device, pinned)]
    check_known(task, KNOWN_ROLES, KNOWN_ACTIVATIONS)
    return agreeing(_ranked(task.at_most_rows(), device, tuple((pinned or {}).items())), pinned)


# Ranking is most of the time that a plan takes, and a layer's GEMMs are asked about more than once.
@functools.lru_cache(maxsize=512)
def _ranked(problem: Problem, device: Device, pins: tuple[tuple[str, KnobValue], ...]) -> list[Tactic]:
    return ranked_tactics(problem, device, dict(pins))


def build(task: Problem | LayerProblem, device: Device, knobs: Knobs) -> Plan:
    with _declining_an_unknown_triton():
        return gemm_or_layer_plan(lower, task, device, knobs)


def lower(knobs: Knobs, lowering: Lowering) -> Gemm:
    from cudnn_srelu.engines.hopper.plan import lower_tactic

    return lower_tactic(lowering, Tactic(**knobs))  # type: ignore[arg-type]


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
