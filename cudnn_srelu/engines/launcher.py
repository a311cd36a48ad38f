"""Launches compiled kernels straight through the driver.

A plan knows every argument but the addresses and alpha. So each thread packs the driver's structures once, and a
warm launch overwrites a few words of them.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from cudnn_srelu.device import Device
from cudnn_srelu.engines import driver
from cudnn_srelu.engines.compiler import (
    ALPHA,
    Call,
    Multiple,
    Pointer,
    TensorMap,
    compile_call,
    integer_type,
    parameter_count,
    passed_arguments,
)
from cudnn_srelu.engines.protocol import Unsupported

_STREAM_OFFSET = 32  # in CUlaunchConfig, after the grid, the block and the shared memory size
_CONFIG_SIZE = 56
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_TENSOR_MAP_SIZE = 128
_SCRATCH_POINTERS = 2


class _Frame:
    """One thread's memory for one launch: CUlaunchConfig, the addresses, alpha, then whatever never changes."""

    def __init__(self, launch: "Launch", sources: Sequence[Any]) -> None:
        binary, arguments = launch.binary, launch.arguments
        self.memory = ctypes.create_string_buffer(
            1024 + 2 * _TENSOR_MAP_SIZE * (len(launch.maps) + 1) + 24 * len(arguments)
        )
        self.config = ctypes.addressof(self.memory)
        next_pointer = self.config + _CONFIG_SIZE
        alpha = next_pointer + 8 * len(launch.pointers)
        self._end = alpha + 8
        self.maps: list[tuple[int, int, int]] = []
        self.mapped: dict[int, int] = {}  # the address that each map holds
        layouts = iter(binary.metadata.tensordesc_meta or ())
        parameters = []
        for argument in arguments:
            if isinstance(argument, Pointer):
                parameters.append(next_pointer)
                next_pointer += 8
            elif isinstance(argument, TensorMap):
                parameters += self._add_map(argument, next(layouts), sources)
            elif argument is ALPHA:
                parameters.append(alpha)
            else:
                value: Any = argument.value if isinstance(argument, Multiple) else argument
                parameters.append(self._add("i" if integer_type(value) == "i32" else "q", value))
        parameters += [self._add("Q", 0)] * _SCRATCH_POINTERS
        self.parameters = self._add(f"{len(parameters)}Q", *parameters)
        self.attribute = self._add("QQ56x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        threads, shared = 32 * binary.metadata.num_warps, binary.metadata.shared
        struct.pack_into("7I", self.memory, 0, launch.blocks, 1, 1, threads, 1, 1, shared)

    def _add(self, format: str, *values: int, alignment: int = 8) -> int:
        address = self._end + -self._end % alignment
        struct.pack_into(format, self.memory, address - self.config, *values)
        self._end = address + struct.calcsize(format)
        return address

    def _add_map(self, matrix: TensorMap, layout: dict[str, Any], sources: Sequence[Any]) -> list[int]:
        """Triton passes a descriptor as the map itself, then its shape and strides."""
        target = self._add(f"{_TENSOR_MAP_SIZE}x", alignment=_TENSOR_MAP_SIZE)
        address = sources[matrix.base.slot].data_ptr() + matrix.base.offset
        size, box, swizzle = layout["elem_size"], layout["block_size"], layout["swizzle"]
        driver.encode_tensor_map(target, address, size, matrix.shape, matrix.pitch, box, swizzle)
        self.maps.append((target, matrix.base.slot, matrix.base.offset))
        self.mapped[target] = address
        return [
            target,
            *(self._add("i", each) for each in matrix.shape),
            self._add("q", matrix.pitch),
            self._add("q", 1),
        ]


class Launch:
    """A compiled call, loaded if the device is present. On SM90 and later it is a dependent launch."""

    def __init__(self, call: Call, device: Device) -> None:
        self.binary = binary = compile_call(call, device.arch)
        self.blocks, self.arguments = call.blocks, passed_arguments(call)
        self.pointers = [(each.slot, each.offset) for each in self.arguments if isinstance(each, Pointer)]
        self.maps = [each for each in self.arguments if isinstance(each, TensorMap)]
        name, shared = binary.metadata.name, binary.metadata.shared
        if shared > device.shared_memory:
            raise Unsupported(
                f"{name} needs {shared} bytes of shared memory, and {device.name} has {device.shared_memory}"
            )
        expected = len(self.arguments) + 4 * len(self.maps) + _SCRATCH_POINTERS
        if parameter_count(binary) != expected or binary.metadata.global_scratch_size:
            raise Unsupported(f"this version of Triton gives {name} parameters that the launcher does not know")
        self._attributes = int(device.arch >= 90)
        self._pack = struct.Struct(f"3Q{len(self.pointers)}Qf").pack_into
        self._thread = threading.local()
        if device.index is not None:
            self._index = device.index
            self._function = driver.load_kernel(binary.kernel, name, shared, device.index)
            self._launch = driver.library().cuLaunchKernelEx
            self._retarget = driver.library().cuTensorMapReplaceAddress

    def __call__(self, sources: Sequence[Any], alpha: float, stream: int) -> None:
        try:
            frame = self._thread.frame
        except AttributeError:
            driver.ensure_context(self._index)
            frame = self._thread.frame = _Frame(self, sources)
        addresses = [sources[slot].data_ptr() + offset for slot, offset in self.pointers]
        self._pack(frame.memory, _STREAM_OFFSET, stream, frame.attribute, self._attributes, *addresses, alpha)
        for target, slot, offset in frame.maps:
            if (address := sources[slot].data_ptr() + offset) != frame.mapped[target]:
                if status := self._retarget(target, address):
                    driver.check(status, "point the copy engine at an operand")
                frame.mapped[target] = address
        if status := self._launch(frame.config, self._function, frame.parameters, None):
            driver.check(status, f"launch {self.binary.metadata.name}")


class KernelPlan:
    """Launches in a row. The workspace is the slot after the last tensor."""

    def __init__(self, calls: Sequence[Call], workspace_size: int, device: Device) -> None:
        self.workspace_size = workspace_size
        self.launches = [Launch(call, device) for call in calls if call.blocks]

    def launch(
        self, tensors: Sequence[torch.Tensor | None], alpha: float, workspace: torch.Tensor | None, stream: int
    ) -> None:
        sources = (*tensors, workspace)
        for launch in self.launches:
            launch(sources, alpha, stream)
