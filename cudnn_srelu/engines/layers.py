"""Whole layers made of an engine's own GEMMs, which is how `hopper` and `triton` run them."""

import functools
from collections.abc import Callable

from cudnn_srelu.engines.knobs import join_stages, split_stages
from cudnn_srelu.engines.protocol import Knobs, Plan
from cudnn_srelu.lowering.gemm import Gemm, Lowering
from cudnn_srelu.lowering.layer import layer_plan
from cudnn_srelu.problem import Device, LayerProblem, Problem

Candidates = Callable[[Problem, Device, Knobs | None], list[Knobs]]
Lower = Callable[[Knobs, Lowering], Gemm]


def chained_candidate(candidates: Candidates, layer: LayerProblem, device: Device, pinned: Knobs | None) -> Knobs:
    """Returns the layer's candidate in which each GEMM runs as it best would alone."""
    pins = split_stages(pinned or {}, len(layer.gemms))
    return join_stages(candidates(gemm, device, each)[0] for gemm, each in zip(layer.gemms, pins, strict=True))


def gemm_or_layer_plan(lower: Lower, task: Problem | LayerProblem, device: Device, knobs: Knobs) -> Plan:
    if isinstance(task, LayerProblem):
        by_stage = split_stages(knobs, len(task.gemms))
        return layer_plan(task, device, [functools.partial(lower, each) for each in by_stage])
    lowering = Lowering(task.at_most_rows(), device, task.row_counts)
    return lowering.plan(lower(knobs, lowering))
