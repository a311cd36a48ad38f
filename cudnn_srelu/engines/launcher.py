"""Launches compiled kernels straight through the driver.

A plan knows every argument but the addresses and alpha. So each thread packs the driver's structures once, and a
warm launch overwrites only the words that have changed.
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

_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_STREAM_OFFSET = 32  # in CUlaunchConfig
_TENSOR_MAP_SIZE = 128
_SCRATCH_POINTERS = 2


class Launch:
    """A compiled call, loaded if the device is present."""

    def __init__(self, call: Call, device: Device) -> None:
        self.binary = binary = compile_call(call, device.arch)
        self.blocks, self.arguments = call.blocks, passed_arguments(call)
        name, shared = binary.metadata.name, binary.metadata.shared
        if shared > device.shared_memory:
            raise Unsupported(
                f"{name} needs {shared} bytes of shared memory, and {device.name} has {device.shared_memory}"
            )
        maps = sum(isinstance(each, TensorMap) for each in self.arguments)
        expected = len(self.arguments) + 4 * maps + _SCRATCH_POINTERS
        if parameter_count(binary) != expected or binary.metadata.global_scratch_size:
            raise Unsupported(f"this version of Triton gives {name} parameters that the launcher does not know")
        self.function = 0 if device.index is None else driver.load_kernel(binary.kernel, name, shared, device.index)


class KernelPlan:
    """Launches in a row, dependent ones on SM90 and later. The workspace is the slot after the last tensor."""

    def __init__(self, calls: Sequence[Call], workspace_size: int, device: Device) -> None:
        self.workspace_size, self.device = workspace_size, device
        self.launches = [Launch(call, device) for call in calls if call.blocks]
        arguments = [getattr(each, "base", each) for launch in self.launches for each in launch.arguments]
        self.slots = sorted({each.slot for each in arguments if isinstance(each, Pointer)})
        self._thread = threading.local()

    def launch(
        self, tensors: Sequence[torch.Tensor | None], alpha: float, workspace: torch.Tensor | None, stream: int
    ) -> None:
        sources: Any = (*tensors, workspace)
        addresses = [sources[slot].data_ptr() for slot in self.slots]
        try:
            frame = self._thread.frame
        except AttributeError:
            frame = self._thread.frame = _Frame(self, addresses)
        if addresses != frame.addresses or stream != frame.stream:
            frame.bind(addresses, stream)
        frame.alpha.value = alpha
        for name, arguments in frame.launches:
            if status := frame.launch(*arguments):
                driver.check(status, f"launch {name}")


class _Frame:
    """One thread's memory for a plan. The driver takes a pointer to each parameter, so the launches share theirs."""

    def __init__(self, plan: KernelPlan, addresses: list[int]) -> None:
        assert plan.device.index is not None
        driver.ensure_context(plan.device.index)
        self.addresses: list[int] = []  # of the plan's slots, as last bound
        self.stream = 0
        self.alpha = ctypes.c_float()
        self.launch, self._retarget = driver.library().cuLaunchKernelEx, driver.library().cuTensorMapReplaceAddress

        arguments = [each for launch in plan.launches for each in launch.arguments]
        self._memory = ctypes.create_string_buffer(sum(map(_room_for, arguments)) + 256 * len(plan.launches))
        self._end = ctypes.addressof(self._memory)
        self._index_of = plan.slots.index
        self._places = list(dict.fromkeys(self._place(each) for each in arguments if isinstance(each, Pointer)))
        self._pointers = self._add(f"{8 * len(self._places)}x")
        self._pack_pointers = struct.Struct(f"{len(self._places)}Q").pack_into
        self._maps: list[tuple[int, int, int]] = []
        self._streams: list[ctypes.c_uint64] = []
        dependent = plan.device.arch >= 90
        self.launches = [
            (each.binary.metadata.name, self._add_launch(each, dependent, addresses)) for each in plan.launches
        ]

    def bind(self, addresses: list[int], stream: int) -> None:
        before, self.addresses = self.addresses, []  # an error leaves nothing bound
        start = self._pointers - ctypes.addressof(self._memory)
        self._pack_pointers(self._memory, start, *[addresses[index] + offset for index, offset in self._places])
        for target, index, offset in self._maps:
            if not before or addresses[index] != before[index]:
                driver.check(self._retarget(target, addresses[index] + offset), "point the copy engine at an operand")
        for field in self._streams:
            field.value = stream
        self.addresses, self.stream = addresses, stream

    def _place(self, pointer: Pointer) -> tuple[int, int]:
        return self._index_of(pointer.slot), pointer.offset

    def _add(self, format: str, *values: int, alignment: int = 8) -> int:
        address = self._end + -self._end % alignment
        struct.pack_into(format, self._memory, address - ctypes.addressof(self._memory), *values)
        self._end = address + struct.calcsize(format)
        return address

    def _add_launch(self, launch: Launch, dependent: bool, addresses: list[int]) -> tuple[ctypes.c_void_p, ...]:
        """The arguments of `cuLaunchKernelEx`."""
        metadata, parameters = launch.binary.metadata, []
        layouts = iter(metadata.tensordesc_meta or ())
        for argument in launch.arguments:
            if isinstance(argument, Pointer):
                parameters.append(self._pointers + 8 * self._places.index(self._place(argument)))
            elif isinstance(argument, TensorMap):
                parameters += self._add_map(argument, next(layouts), addresses)
            elif argument is ALPHA:
                parameters.append(ctypes.addressof(self.alpha))
            else:
                value: Any = argument.value if isinstance(argument, Multiple) else argument
                parameters.append(self._add("i" if integer_type(value) == "i32" else "q", value))
        parameters += [self._add("Q", 0)] * _SCRATCH_POINTERS
        attribute = self._add("QQ56x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1)
        grid_and_block = launch.blocks, 1, 1, 32 * metadata.num_warps, 1, 1
        config = self._add("7I3Q", *grid_and_block, metadata.shared, 0, attribute, dependent)
        self._streams.append(ctypes.c_uint64.from_address(config + _STREAM_OFFSET))
        return tuple(
            map(ctypes.c_void_p, (config, launch.function, self._add(f"{len(parameters)}Q", *parameters), None))
        )

    def _add_map(self, matrix: TensorMap, layout: dict[str, Any], addresses: list[int]) -> list[int]:
        """Triton passes a descriptor as the map itself, then its shape and strides."""
        target = self._add(f"{_TENSOR_MAP_SIZE}x", alignment=_TENSOR_MAP_SIZE)
        index, offset = self._place(matrix.base)
        size, box, swizzle = layout["elem_size"], layout["block_size"], layout["swizzle"]
        driver.encode_tensor_map(target, addresses[index] + offset, size, matrix.shape, matrix.pitch, box, swizzle)
        self._maps.append((target, index, offset))
        shape = [self._add("i", each) for each in matrix.shape]
        return [target, *shape, self._add("q", matrix.pitch), self._add("q", 1)]


def _room_for(argument: object) -> int:
    """Its value and the pointer to that; for a map, five of each and its alignment."""
    return 2 * _TENSOR_MAP_SIZE + 5 * 16 if isinstance(argument, TensorMap) else 16
