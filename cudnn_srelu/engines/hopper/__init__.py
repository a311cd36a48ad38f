"""The engine for SM90."""

import functools

from cudnn_srelu.engines.gluon import check_switched_on, declining_an_unknown_triton
from cudnn_srelu.engines.hopper.model import ranked_tactics
from cudnn_srelu.engines.hopper.tactics import KNOBS, Tactic
from cudnn_srelu.engines.knobs import agreeing
from cudnn_srelu.engines.layers import chained_candidate, gemm_or_layer_plan
from cudnn_srelu.engines.protocol import Knobs, KnobValue, Plan, check_known
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.lowering.gemm import KNOWN_ACTIVATIONS, KNOWN_ROLES, Gemm, Lowering
from cudnn_srelu.problem import Device, LayerProblem, Problem

__all__ = ["KNOBS", "build", "candidates"]


def candidates(task: Problem | LayerProblem, device: Device, pinned: Knobs | None = None) -> list[Knobs]:
    if device.arch != 90:
        raise Unsupported(f"it needs SM90, and this is {device.arch_name}")
    check_switched_on("hopper")
    if isinstance(task, LayerProblem):
        return [chained_candidate(candidates, task, device, pinned)]
    check_known(task, KNOWN_ROLES, KNOWN_ACTIVATIONS)
    return agreeing(_ranked(task.at_most_rows(), device, tuple((pinned or {}).items())), pinned)


# Ranking is most of the time that a plan takes, and a layer's GEMMs are asked about more than once.
@functools.lru_cache(maxsize=512)
def _ranked(problem: Problem, device: Device, pins: tuple[tuple[str, KnobValue], ...]) -> list[Tactic]:
    return ranked_tactics(problem, device, dict(pins))


def build(task: Problem | LayerProblem, device: Device, knobs: Knobs) -> Plan:
    with declining_an_unknown_triton("hopper"):
        return gemm_or_layer_plan(lower, task, device, knobs)


def lower(knobs: Knobs, lowering: Lowering) -> Gemm:
    from cudnn_srelu.engines.hopper.plan import lower_tactic

    return lower_tactic(lowering, Tactic(**knobs))  # type: ignore[arg-type]
