"""Puts our classes and wrappers in the `cudnn` module, in place of NVIDIA's."""

import importlib
from types import ModuleType
from typing import Any

import torch

from cudnn_srelu.api.nvidia.backward import GemmDsreluSm100, gemm_dsrelu_wrapper_sm100
from cudnn_srelu.api.nvidia.forward import GemmSreluSm100, gemm_srelu_wrapper_sm100
from cudnn_srelu.api.nvidia.grouped import GroupedGemmSreluSm100, grouped_gemm_srelu_wrapper_sm100
from cudnn_srelu.api.nvidia.grouped_backward import GroupedGemmDsreluSm100, grouped_gemm_dsrelu_wrapper_sm100
from cudnn_srelu.locks import ForkSafeLock

_DENSE = (GemmSreluSm100, gemm_srelu_wrapper_sm100, GemmDsreluSm100, gemm_dsrelu_wrapper_sm100)
_GROUPED = {
    each.__name__: each
    for each in (
        GroupedGemmSreluSm100,
        grouped_gemm_srelu_wrapper_sm100,
        GroupedGemmDsreluSm100,
        grouped_gemm_dsrelu_wrapper_sm100,
    )
}
_TOUCHED = (*(each.__name__ for each in _DENSE), *_GROUPED, "__getattr__")

_lock = ForkSafeLock()
# What the module held before. The frontend loads these names lazily, so only its __dict__ is ever looked at.
_originals: dict[ModuleType, dict[str, Any]] = {}


def install() -> None:
    """Make `from cudnn import GemmSreluSm100, gemm_srelu_wrapper_sm100` and their backward twins give ours.

    The grouped classes and wrappers stay NVIDIA's where those run on every visible GPU. The GPUs are asked only when
    such a name is looked up: installing imports `cudnn`, but does not initialize CUDA.
    """
    cudnn = importlib.import_module("cudnn")
    names = vars(cudnn)
    with _lock:
        if cudnn in _originals:
            return
        originals = _originals[cudnn] = {name: names[name] for name in _TOUCHED if name in names}

        def look_up(name: str) -> Any:
            if name in _GROUPED and not _nvidia_runs_grouped():
                return _GROUPED[name]
            if name in originals:
                return originals[name]
            if "__getattr__" in originals:
                return originals["__getattr__"](name)
            raise AttributeError(f"module 'cudnn' has no attribute {name!r}")

        names.update({each.__name__: each for each in _DENSE}, __getattr__=look_up)
        for name in _GROUPED:
            names.pop(name, None)


def uninstall() -> None:
    """Give the `cudnn` module NVIDIA's own back. Names that were already imported from it keep their meaning."""
    with _lock:
        while _originals:
            cudnn, originals = _originals.popitem()
            for name in _TOUCHED:
                vars(cudnn).pop(name, None)
            vars(cudnn).update(originals)


def _nvidia_runs_grouped() -> bool:
    majors = [torch.cuda.get_device_capability(index)[0] for index in range(torch.cuda.device_count())]
    return bool(majors) and all(major >= 10 and major != 12 for major in majors)
