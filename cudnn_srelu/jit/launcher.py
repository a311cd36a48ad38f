"""Launches compiled kernels straight through the driver.

A plan knows every argument but the addresses and a few scalars. So each thread packs the driver's structures once,
and a warm launch overwrites only the words that have changed.
"""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit import driver
from cudnn_srelu.jit.backlog import Postponed
from cudnn_srelu.jit.compiler import (
    Launch,
    Multiple,
    Pointer,
    Scalar,
    TensorMap,
    compile_kernel,
    integer_type,
    parameter_count,
    passed_arguments,
)
from cudnn_srelu.problem import Device, Scalars, Tensors
from cudnn_srelu.problem.counts import Count, as_function, most

WORKSPACE = "workspace"  # the name that a Pointer gives it

_SCRATCH_POINTERS = 2  # which Triton adds to every kernel's parameters
_address_of = torch.Tensor.data_ptr


class Fitting(NamedTuple):
    """Variants of a launch, best first. Only the compiler knows which is the first to fit in `shared_memory`."""

    launches: Sequence[Launch]
    shared_memory: int


def fitted(launch: Launch | Fitting, arch: int) -> Launch:
    if isinstance(launch, Launch):
        return launch
    *better, last = launch.launches
    return next((each for each in better if compile_kernel(each, arch).metadata.shared <= launch.shared_memory), last)


class LoadedKernel:
    """A compiled launch, loaded if the device is present."""

    def __init__(self, launch: Launch, device: Device) -> None:
        self.binary = binary = compile_kernel(launch, device.arch)
        self.blocks, self.arguments = launch.blocks, passed_arguments(launch)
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
    """Launches in a row, with programmatic dependent launch (PDL) on SM90 and later."""

    def __init__(
        self,
        launches: Sequence[Launch | Fitting | None],
        workspace_size: int,
        device: Device,
        row_counts: range = range(0),
    ) -> None:
        self.workspace_size, self.device, self.row_counts = workspace_size, device, row_counts
        wanted = [each for each in launches if each and (isinstance(each, Fitting) or most(each.blocks))]
        self.launches: list[LoadedKernel] = []
        for launch in wanted:
            with contextlib.suppress(Postponed):  # so that the others join the backlog too
                self.launches.append(LoadedKernel(fitted(launch, device.arch), device))
        if len(self.launches) < len(wanted):
            raise Postponed
        arguments = [getattr(each, "base", each) for launch in self.launches for each in launch.arguments]
        self.tensor_names = sorted({each.tensor for each in arguments if isinstance(each, Pointer)} - {WORKSPACE})
        self._thread = threading.local()

    def launch(self, tensors: Tensors, scalars: Scalars, workspace: torch.Tensor | None, stream: int) -> None:
        addresses = [*map(_address_of, map(tensors.__getitem__, self.tensor_names))]
        addresses.append(0 if workspace is None else workspace.data_ptr())
        self.launch_at(addresses, scalars, stream)

    def launch_at(self, addresses: Sequence[int], scalars: Scalars, stream: int) -> None:
        """`addresses` are those of `tensor_names`, and then the workspace's."""
        try:
            frame = self._thread.frame
        except AttributeError:
            frame = self._thread.frame = _Frame(self)
        m = scalars.get("m")
        if m != frame.m:
            frame.count(m)
        if addresses != frame.addresses or stream != frame.stream:
            frame.bind(addresses, stream)
        for name, cell in frame.scalars:
            cell.value = scalars[name]
        for name, arguments in frame.launches:
            if status := frame.launch(*arguments):
                driver.check(status, f"launch {name}")


class _Frame:
    """One thread's memory for a plan. The driver takes a pointer to each parameter, so the launches share theirs."""

    def __init__(self, plan: KernelPlan) -> None:
        assert plan.device.index is not None
        driver.ensure_context(plan.device.index)
        self.launch, self._retarget = driver.library().cuLaunchKernelEx, driver.library().cuTensorMapReplaceAddress
        # As last set.
        self.m: int | None = None
        self.addresses: Sequence[int] = []
        self.stream: int | None = None

        arguments = [each for kernel in plan.launches for each in kernel.arguments]
        self._index_of = [*plan.tensor_names, WORKSPACE].index
        self._places = list(dict.fromkeys(self._place(each) for each in arguments if isinstance(each, Pointer)))
        self._pointers = (ctypes.c_uint64 * len(self._places))()
        self._pack_pointers = struct.Struct(f"{len(self._places)}Q").pack_into
        self._floats = {each.name: ctypes.c_float() for each in arguments if isinstance(each, Scalar)}
        self.scalars = list(self._floats.items())

        self._kept: list[Any] = []  # all else that the driver is given the address of
        self._maps: list[_Map] = []
        self._configs: list[driver.LaunchConfig] = []
        self._counted: list[tuple[Any, Count]] = []  # each cell that follows the row count
        uses_pdl = plan.device.arch >= 90
        self.launches = [(each.binary.metadata.name, self._add_launch(each, uses_pdl)) for each in plan.launches]
        self._cells = [cell for cell, _ in self._counted]
        self._evaluate = as_function(tuple(count for _, count in self._counted))

    def count(self, m: int) -> None:
        for cell, value in zip(self._cells, self._evaluate(m), strict=False):
            cell.value = value
        for each in self._maps:
            if each.rows_vary:
                each.target, self.addresses = None, []
        self.m = m

    def bind(self, addresses: Sequence[int], stream: int) -> None:
        self.addresses = []  # an error leaves nothing bound
        self._pack_pointers(self._pointers, 0, *[addresses[index] + offset for index, offset in self._places])
        for each in self._maps:
            target = addresses[each.index] + each.offset
            if each.target is None:
                each.encode(target)
            elif target != each.target and (status := self._retarget(each.address, target)):
                driver.check(status, "point a tensor map at an operand")
            each.target = target
        if stream != self.stream:
            for config in self._configs:
                config.stream = stream
        self.addresses, self.stream = addresses, stream

    def _place(self, pointer: Pointer) -> tuple[int, int]:
        return self._index_of(pointer.tensor), pointer.offset

    def _integer(self, value: Count | int, kind: Any = None) -> Any:
        cell = (kind or (ctypes.c_int32 if integer_type(most(value)) == "i32" else ctypes.c_int64))(most(value))
        self._kept.append(cell)
        if isinstance(value, Count):
            self._counted.append((cell, value))
        return cell

    def _add_launch(self, kernel: LoadedKernel, uses_pdl: bool) -> tuple[ctypes.c_void_p, ...]:
        """The arguments of `cuLaunchKernelEx`."""
        metadata, parameters = kernel.binary.metadata, []
        layouts = iter(metadata.tensordesc_meta or ())
        for argument in kernel.arguments:
            if isinstance(argument, Pointer):
                parameters.append(ctypes.addressof(self._pointers) + 8 * self._places.index(self._place(argument)))
            elif isinstance(argument, TensorMap):
                parameters += self._add_map(argument, next(layouts))
            elif isinstance(argument, Scalar):
                parameters.append(ctypes.addressof(self._floats[argument.name]))
            else:
                value: Any = argument.value if isinstance(argument, Multiple) else argument
                parameters.append(ctypes.addressof(self._integer(value)))
        parameters += [ctypes.addressof(self._integer(0, ctypes.c_uint64))] * _SCRATCH_POINTERS
        table = (ctypes.c_uint64 * len(parameters))(*parameters)
        config = driver.launch_config(most(kernel.blocks), 32 * metadata.num_warps, metadata.shared, uses_pdl)
        if isinstance(kernel.blocks, Count):
            self._counted.append((ctypes.c_uint32.from_buffer(config), kernel.blocks))  # its first field
        self._configs.append(config)
        self._kept.append(table)
        return tuple(map(ctypes.c_void_p, (ctypes.addressof(config), kernel.function, ctypes.addressof(table), None)))

    def _add_map(self, matrix: TensorMap, layout: dict[str, Any]) -> Iterable[int]:
        """Triton passes a descriptor as the map itself, then its shape and strides."""
        shape = [self._integer(each, ctypes.c_int32) for each in matrix.shape]
        strides = [self._integer(each, ctypes.c_int64) for each in (matrix.pitch, 1)]
        self._maps.append(_Map(matrix, layout, shape, *self._place(matrix.base)))
        return self._maps[-1].address, *map(ctypes.addressof, shape + strides)


class _Map:
    """A CUtensorMap, and what it points at: None until it is encoded for the present shape."""

    def __init__(self, matrix: TensorMap, layout: dict[str, Any], shape: list[Any], index: int, offset: int) -> None:
        self._memory = ctypes.create_string_buffer(2 * driver.TENSOR_MAP_SIZE)
        start = ctypes.addressof(self._memory)
        self.address = start + -start % driver.TENSOR_MAP_SIZE
        self.index, self.offset, self.rows_vary = index, offset, isinstance(matrix.shape[0], Count)
        self.target: int | None = None
        self._pitch, self._layout, self._shape = matrix.pitch, layout, shape

    def encode(self, target: int) -> None:
        size, box, swizzle = (self._layout[key] for key in ("elem_size", "block_size", "swizzle"))
        rows, columns = (cell.value for cell in self._shape)
        driver.encode_tensor_map(self.address, target, size, (rows, columns), self._pitch, box, swizzle)
