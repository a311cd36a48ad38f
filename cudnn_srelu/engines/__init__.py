"""The engines, by name. Each is imported on first use, with whatever it needs."""

import importlib
from typing import cast

from cudnn_srelu.engines.protocol import Engine, Knobs, KnobValue, Plan

__all__ = ["ENGINE_NAMES", "Engine", "KnobValue", "Knobs", "Plan", "load_engine"]

# Each engine's module, in order of preference.
_MODULES = {
    "cudnn": "cudnn.native",
    "hopper": "hopper",
    "triton": "triton",
    "cudnn_expanded": "cudnn.expanded",
    "reference": "reference",
}
ENGINE_NAMES = tuple(_MODULES)


def load_engine(name: str) -> Engine:
    return cast(Engine, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
