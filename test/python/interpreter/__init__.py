"""Runs the plain Triton kernels on the CPU, in Triton's interpreter. Gluon has none, so the Hopper GEMM cannot run.

    with interpreted() as ran:
        d = cudnn_srelu.gemm_srelu(a, b)  # CPU tensors, planned and run as on an SM80
    assert {"expand", "portable_gemm"} <= ran

Any `KernelPlan` that is built inside the block is interpreted, so a new job or plan needs nothing here. A new
instruction in inline assembly needs a line in `ptx.py`. All is put back afterwards, so other tests can still compile.
Programs run one after another: races, PDL and the compiler's own faults show only on a GPU.
"""

import contextlib
import sys
from dataclasses import replace

import pytest
import torch

from cudnn_srelu import compat
from cudnn_srelu.jit import compiler, launcher
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem import KNOWN_GPUS
from cudnn_srelu.problem.counts import Count, as_function
from interpreter import language

__all__ = ["interpreted", "interpreted_device", "standing_for"]


def interpreted_device(arch=80, name=None):
    """With few SMs, so that a persistent program takes several tiles."""
    return replace(KNOWN_GPUS[arch], name=name or f"an interpreted SM{arch}", sm_count=2)


@contextlib.contextmanager
def interpreted(arch=80, **knobs):
    """Pins the `triton` engine with these knobs, and yields the names of all kernels and device functions run."""
    ran = set()

    def launch_at(plan, addresses, scalars, stream):
        places = dict(zip([*plan.tensor_names, launcher.WORKSPACE], addresses, strict=True))
        with language.interpreting(plan.device.arch, ran):
            for launch in (each.launch for each in plan.launches):
                arguments = [_bound(compiler.sealed(each), places, scalars) for each in launch.arguments]
                language.run_grid(launch.kernel, _number(launch.blocks, scalars), arguments)

    with pytest.MonkeyPatch.context() as patch, pinned("triton", knobs), standing_for(interpreted_device(arch)):
        patch.setattr(launcher, "LoadedKernel", _UncompiledKernel)
        patch.setattr(launcher.KernelPlan, "launch_at", launch_at)
        yield ran


@contextlib.contextmanager
def standing_for(device):
    """Calls on CPU tensors are planned for `device`. Plans are kept by device, so give each use its own name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cudnn_srelu.problem.device.CPU", device)
        patch.setattr(torch.cuda, "device", _NoDevice)
        patch.setattr(compat, "current_stream", lambda index: 0)
        _forget_calls()
        try:
            yield
        finally:
            _forget_calls()


class _UncompiledKernel:
    def __init__(self, launch, device):
        self.launch, self.blocks, self.arguments = launch, launch.blocks, compiler.passed_arguments(launch)


class _NoDevice(contextlib.nullcontext):
    """A class, as `torch.cuda.device` is."""


def _forget_calls():
    """The caches above planning know a call by its tensors, which do not say what the CPU stands for."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("cudnn_srelu.dispatch", "cudnn_srelu.api", "cudnn_srelu.nn", "cudnn_srelu.layer")):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear") and value.cache_info().maxsize:
                    value.cache_clear()


def _number(value, scalars):
    return as_function((value,))(scalars["m"])[0] if isinstance(value, Count) else value


def _bound(tree, places, scalars):
    """What the kernel sees of an argument. The promises that the compiler would rely on are checked."""
    if isinstance(tree, tuple):
        branches = [_bound(branch, places, scalars) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
    if isinstance(tree, compiler.Pointer):
        address = places[tree.tensor] + tree.offset
        assert address % tree.alignment == 0, f"{tree} is at {address:#x}"
        return language.scalar(address, f"*{tree.dtype}")
    if isinstance(tree, compiler.TensorMap):
        base, *sizes = _bound((tree.base, *tree.shape, tree.pitch), places, scalars)
        return language.descriptor(base, *sizes, tree.box)
    if isinstance(tree, compiler.Scalar):
        return language.scalar(scalars[tree.name], "fp32")
    if isinstance(tree, compiler.Multiple):
        assert _number(tree.value, scalars) % tree.of == 0, f"{tree} is no multiple"
        return _bound(tree.value, places, scalars)
    if type(tree) in (int, Count):
        value = _number(tree, scalars)
        return language.scalar(value, compiler.integer_type(value))
    return language.unwrapped(tree)
