"""From a whole layer to one plan, where both of its GEMMs go to our own kernels."""

import functools
import warnings
from dataclasses import replace

from cudnn_srelu.engines import Knobs, load_engine
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit.switches import print_plan
from cudnn_srelu.planning.active import Settings
from cudnn_srelu.planning.ranking import choices, under
from cudnn_srelu.planning.selection import CACHE_SIZE, Selection, building
from cudnn_srelu.problem import Device, Problem
from cudnn_srelu.problem.layer import Layer


@functools.lru_cache(maxsize=CACHE_SIZE)
def select_layer(layer: Layer, device: Device, settings: Settings) -> tuple[Selection, Selection] | None:
    """What each GEMM runs on; the two share their plan. None if they must run one by one, as on cuDNN or the CPU."""
    layer = replace(layer, up=under(settings, layer.up), down=under(settings, layer.down))
    up, down = (_best_of_our_own(problem, device, settings) for problem in (layer.up, layer.down))
    if up is None or down is None:
        return None
    from cudnn_srelu.lowering.layer import layer_plan

    lower_up, lower_down = (
        functools.partial(load_engine(engine).lower, knobs=knobs)  # type: ignore[attr-defined]
        for engine, knobs in (up, down)
    )
    try:
        with building:
            plan = layer_plan(layer, device, lower_up, lower_down)
    except Unsupported as reason:
        warnings.warn(f"the layer's GEMMs run one by one, which is slower: {reason}", stacklevel=1)
        return None
    print_plan(layer.up, device, *up)
    print_plan(layer.down, device, *down)
    return Selection(*up, plan, layer.token_counts), Selection(*down, plan, layer.token_counts)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _best_of_our_own(problem: Problem, device: Device, settings: Settings) -> tuple[str, Knobs] | None:
    """The first candidate, if its engine can lower a GEMM into a larger plan."""
    for choice in choices(problem, device, settings):
        try:
            knobs = choice.candidates(problem, device)[0]
        except Unsupported as reason:
            choice.give_up(reason, device)
        else:
            return (choice.rule.engine, knobs) if hasattr(load_engine(choice.rule.engine), "lower") else None
    return None
