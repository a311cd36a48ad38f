"""The few CUDA driver calls that load and launch a compiled kernel."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p

_MAX_DYNAMIC_SHARED_SIZE = 8
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType by size: a copy does not look at values
_L2_PROMOTION_256B = 3
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

TENSOR_MAP_SIZE = 128  # and its alignment


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_memory", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint32),
    )


_PDL = LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


def launch_config(blocks: int, threads: int, shared_memory: int, uses_pdl: bool) -> LaunchConfig:
    return LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared_memory, None, ctypes.pointer(_PDL), int(uses_pdl))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA could not {action}: {(text.value or b'unknown error').decode()} ({status})")


def ensure_context(index: int) -> None:
    """A new thread has no context until it calls the CUDA runtime, which torch's cached allocations do not."""
    cuda, context, device = library(), c_void_p(), c_int()
    check(cuda.cuCtxGetCurrent(byref(context)), "get the context")
    check(cuda.cuCtxGetDevice(byref(device)) if context else 0, "get the device")
    if not context or device.value != index:
        check(cuda.cuDeviceGet(byref(device), index), "get the device")
        check(cuda.cuDevicePrimaryCtxRetain(byref(context), device), "get the primary context")
        check(cuda.cuCtxSetCurrent(context), "set the context")


@functools.cache
def load_kernel(cubin: bytes, name: str, shared_memory: int, index: int) -> int:
    """Never unloaded: a captured CUDA graph may outlive the plan."""
    ensure_context(index)
    cuda, module, function = library(), c_void_p(), c_void_p()
    check(cuda.cuModuleLoadData(byref(module), cubin), f"load {name}")
    check(cuda.cuModuleGetFunction(byref(function), module, name.encode()), f"find {name}")
    check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, shared_memory), f"give {name} its shared memory")
    return function.value or 0


def encode_tensor_map(
    target: int, address: int, size: int, shape: tuple[int, int], pitch: int, box: list[int], swizzle: int
) -> None:
    """Writes a CUtensorMap for a row-major matrix of `size`-byte elements. The driver lists axes inner first."""
    status = library().cuTensorMapEncodeTiled(
        c_void_p(target),
        _UNSIGNED_TYPES[size],
        2,
        c_void_p(address),
        (c_uint64 * 2)(*reversed(shape)),
        (c_uint64 * 1)(pitch * size),
        (c_uint32 * 2)(*reversed(box)),
        (c_uint32 * 2)(1, 1),
        0,
        swizzle,
        _L2_PROMOTION_256B,
        0,
    )
    check(status, f"describe a {shape} matrix to TMA")
