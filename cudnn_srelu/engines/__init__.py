"""The engines, by name. Each is imported on first use, with whatever it needs."""

import importlib
from typing import NamedTuple, cast

from cudnn_srelu.engines.protocol import Engine, Knobs, KnobValue, Plan
from cudnn_srelu.problem import Auxiliary, LayerProblem, Problem

__all__ = ["ENGINES", "ENGINE_NAMES", "Engine", "KnobValue", "Knobs", "Plan", "load_engine"]


class Listing(NamedTuple):
    """What planning knows of an engine without importing it."""

    module: str
    runs: tuple[type, ...]  # It is asked only about these kinds of task.
    plans_ahead: bool = False  # Its plans are quick to make once their kernels are compiled.


# In order of preference.
ENGINES = {
    "cudnn": Listing("cudnn.native", (Problem,)),
    "mma": Listing("mma", (Problem, LayerProblem), plans_ahead=True),
    "hopper": Listing("hopper", (Problem, LayerProblem), plans_ahead=True),
    "triton": Listing("triton", (Problem, LayerProblem, Auxiliary), plans_ahead=True),
    "cudnn_expanded": Listing("cudnn.expanded", (Problem,)),
    "reference": Listing("reference", (Problem, Auxiliary)),
}
ENGINE_NAMES = tuple(ENGINES)


def load_engine(name: str) -> Engine:
    return cast(Engine, importlib.import_module(f"{__name__}.{ENGINES[name].module}"))
