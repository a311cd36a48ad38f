"""The engines, by name. Each is imported on first use, with whatever it needs."""

import importlib
from typing import cast

from cudnn_srelu.engines.protocol import Engine, Knobs, KnobValue, Plan, Unsupported

__all__ = ["ENGINE_NAMES", "Engine", "KnobValue", "Knobs", "Plan", "Unsupported", "load_engine"]

# In order of preference.
ENGINE_NAMES = ("cudnn", "hopper", "triton", "cudnn_expanded", "reference")


def load_engine(name: str) -> Engine:
    return cast(Engine, importlib.import_module(f"{__name__}.{name}"))
