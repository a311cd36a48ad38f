"""The CUDA driver calls that load and launch a compiled kernel.

What happens once for a kernel or a thread goes through `cuda.bindings`. What a warm call can reach goes through ctypes,
which takes the structures that the launcher has packed as they are.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver as cuda

TENSOR_MAP_SIZE = 128  # and its alignment

# By element size, since a copy does not look at values.
_DATA_TYPES = {
    1: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
    2: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
    4: int(cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32),
}
_NO_INTERLEAVE = int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_L2_PROMOTION = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
_FILL_WITH_ZEROS = int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)


class LaunchAttribute(ctypes.Structure):
    """Has the layout of CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class LaunchConfig(ctypes.Structure):
    """Has the layout of CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_memory", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint32),
    )


PDL = int(cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
CLUSTER = int(cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)


def launch_config(blocks: int, cluster: int, threads: int, shared_memory: int, uses_pdl: bool) -> LaunchConfig:
    wanted = [LaunchAttribute(PDL, value=(1,))] if uses_pdl else []
    if cluster > 1:
        wanted.append(LaunchAttribute(CLUSTER, value=(cluster, 1, 1)))
    attributes = (LaunchAttribute * len(wanted))(*wanted)
    return LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared_memory, None, attributes, len(wanted))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, action: str) -> None:
    if status:
        _, text = cuda.cuGetErrorString(cuda.CUresult(status))
        raise RuntimeError(f"CUDA could not {action}: {(text or b'unknown error').decode()} ({status})")


def _checked(returned: tuple[Any, ...], action: str) -> Any:
    """Raises for the status that a call of `cuda.bindings` returned, or else returns the call's result."""
    check(int(returned[0]), action)
    return returned[-1]


@functools.cache
def version() -> int:
    """Returns the newest CUDA that the driver supports, as 13010 for 13.1."""
    return _checked(cuda.cuDriverGetVersion(), "get the driver's version")


@functools.cache
def _primary_context(index: int) -> Any:
    device = _checked(cuda.cuDeviceGet(index), f"find cuda:{index}")
    return _checked(cuda.cuDevicePrimaryCtxRetain(device), f"get the context of cuda:{index}")


def _is_current(index: int) -> bool:
    has_context = int(_checked(cuda.cuCtxGetCurrent(), "get the context")) != 0
    return has_context and int(_checked(cuda.cuCtxGetDevice(), "get the device")) == index


def ensure_context(index: int) -> None:
    """Lets this thread launch on the device that torch takes to be current.

    A new thread has no context until it calls the CUDA runtime, which torch's cached allocations do not.
    """
    if not _is_current(index):
        _checked(cuda.cuCtxSetCurrent(_primary_context(index)), "set the context")


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[None]:
    """Makes a device current for the block only. Torch's current device follows the thread's context."""
    if _is_current(index):
        yield
        return
    _checked(cuda.cuCtxPushCurrent(_primary_context(index)), "set the context")
    try:
        yield
    finally:
        _checked(cuda.cuCtxPopCurrent(), "restore the context")


@functools.cache
def load_kernel(cubin: bytes, name: str, shared_memory: int, index: int) -> int:
    """Returns the kernel's CUfunction. It is never unloaded, since a captured CUDA graph may outlive the plan."""
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with _on_device(index):
        module = _checked(cuda.cuModuleLoadData(cubin), f"load {name}")
        function = _checked(cuda.cuModuleGetFunction(module, name.encode()), f"find {name}")
        _checked(cuda.cuFuncSetAttribute(function, limit, shared_memory), f"give {name} its shared memory")
    return int(function)


def encode_tensor_map(
    target: int, address: int, size: int, shape: tuple[int, int], pitch: int, box: list[int], swizzle: int
) -> None:
    """Writes a CUtensorMap for a row-major matrix of `size`-byte elements. The driver lists axes inner first."""
    status = library().cuTensorMapEncodeTiled(
        c_void_p(target),
        _DATA_TYPES[size],
        2,
        c_void_p(address),
        (c_uint64 * 2)(*reversed(shape)),
        (c_uint64 * 1)(pitch * size),
        (c_uint32 * 2)(*reversed(box)),
        (c_uint32 * 2)(1, 1),
        _NO_INTERLEAVE,
        swizzle,
        _L2_PROMOTION,
        _FILL_WITH_ZEROS,
    )
    check(status, f"describe a {shape} matrix to TMA")
