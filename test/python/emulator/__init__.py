"""Executes our compiled kernels on the CPU: their real PTX, launched by our real launcher.

    with emulated(90, method="decode", splits=2) as ran:
        d = cudnn_srelu.gemm_srelu(a, b)  # CPU tensors, planned, compiled and run as on a small H100
    assert "hopper_gemm" in ran and "reduce_parts" in ran

docs/contributing.md says what this can and cannot show.
"""

import contextlib
import sys
from dataclasses import replace

import pytest
import torch

from cudnn_srelu import compat
from cudnn_srelu.jit import driver as real_driver
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem import KNOWN_GPUS
from emulator.driver import Driver
from emulator.machine import KernelFault
from emulator.plain_triton import EmulatedKernel
from emulator.trace import Trace

__all__ = ["EmulatedKernel", "KernelFault", "emulated", "emulated_gpu", "forget_calls", "standing_for"]

_DRIVER = Driver()
_CALL_CACHES = tuple(f"cudnn_srelu.{package}" for package in ("api", "dispatch", "layer", "nn"))


def emulated_gpu(arch=80, sm_count=2):
    """Returns the device that `emulated` plans for. It has so few SMs that a persistent block takes several tiles."""
    return replace(KNOWN_GPUS[arch], name=f"an emulated SM{arch}", sm_count=sm_count, index=0)


@contextlib.contextmanager
def emulated(arch=80, engine=None, *, sm_count=2, order=reversed, **knobs):
    """Runs calls on CPU tensors as a GPU of this architecture would, and yields the `Trace` of what it executes.

    The planner chooses unless an engine or knobs are given. Knobs alone pin `hopper` on SM90, and `triton` elsewhere.
    Blocks, or their clusters, run one at a time, in the `order` of their indices. By default the last goes first, so
    that one which strays into its successor's part is not covered up.
    """
    engine = engine or (("hopper" if arch == 90 else "triton") if knobs else None)
    allocator = compat.allocator
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_DRIVER, "trace", Trace())
        patch.setattr(_DRIVER, "order", order)
        patch.setattr(real_driver, "library", lambda: _DRIVER)
        patch.setattr(real_driver, "load_kernel", _DRIVER.load_kernel)
        patch.setattr(real_driver, "encode_tensor_map", _DRIVER.encode_tensor_map)
        patch.setattr(real_driver, "ensure_context", lambda index: None)
        patch.setattr(real_driver, "version", lambda: 13000)
        patch.setattr(compat, "allocator", lambda device, index: allocator(device, None))
        with standing_for(emulated_gpu(arch, sm_count)), pinned(engine, knobs) if engine else contextlib.nullcontext():
            yield _DRIVER.trace


@contextlib.contextmanager
def standing_for(device):
    """Calls on CPU tensors are planned for `device`. Plans are kept by device, so a new name gets new plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cudnn_srelu.problem.device.CPU", device)
        patch.setattr(torch.cuda, "device", _NoDevice)
        patch.setattr(torch.cuda, "device_count", lambda: 0)  # A CUDA build of torch would ask the driver.
        patch.setattr(compat, "current_device", lambda: 0)
        patch.setattr(compat, "current_stream", lambda index: 0)
        forget_calls()
        try:
            yield
        finally:
            forget_calls()


class _NoDevice(contextlib.nullcontext):
    """It is a class, as `torch.cuda.device` is."""


def forget_calls():
    """The caches above planning know a call by its tensors, which do not say what the CPU stands for."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_CALL_CACHES):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear") and value.cache_info().maxsize:
                    value.cache_clear()
