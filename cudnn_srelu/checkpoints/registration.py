"""Registering our quantizer with transformers, whichever of the two a program imports first."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_REGISTRY = "transformers.quantizers"
_QUANTIZER = "cudnn_srelu.checkpoints.quantizer"


class _AfterImport:
    """An import hook. The registry takes seconds to import, which a program without transformers must not pay."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                importlib.import_module(_QUANTIZER)

            spec.loader.exec_module = execute_and_register
        return spec


def register() -> None:
    if _REGISTRY in sys.modules:
        importlib.import_module(_QUANTIZER)
    else:
        sys.meta_path.insert(0, _AfterImport())
