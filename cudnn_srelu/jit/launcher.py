"""Launches compiled kernels straight through the driver.

A plan knows every argument but the addresses and a few scalars. So each thread packs the driver's structures once,
and a warm launch overwrites only the words that have changed.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import add, itemgetter
from typing import Any, NamedTuple

import torch

from cudnn_srelu.errors import Unsupported
from cudnn_srelu.jit import driver
from cudnn_srelu.jit.compile_queue import Postponed
from cudnn_srelu.jit.compiler import (
    Launch,
    Multiple,
    Pointer,
    Scalar,
    TensorMap,
    compile_kernel,
    parameter_count,
    passed_arguments,
)
from cudnn_srelu.jit.reassembly import hopper_cubin
from cudnn_srelu.jit.tensor_maps import REMEMBERED, EncodedMap
from cudnn_srelu.problem import KNOWN_GPUS, Device, Scalars, Tensors
from cudnn_srelu.problem.counts import Count, as_function, most

WORKSPACE = "workspace"  # the name that a Pointer gives it

_SCRATCH_POINTERS = 2  # which Triton adds to every kernel's parameters
_address_of = torch.Tensor.data_ptr

Addresses = tuple[int, ...]


class Fitting(NamedTuple):
    """Variants of a launch, best first. The first that fits in `shared_memory` runs, which only compiling can tell."""

    launches: Sequence[Launch]
    shared_memory: int


def fitted(launch: Launch | Fitting, arch: int) -> Launch:
    if isinstance(launch, Launch):
        return launch
    *better, last = launch.launches
    return next((each for each in better if compile_kernel(each, arch).metadata.shared <= launch.shared_memory), last)


class LoadedKernel:
    """Compiles a launch's kernel, and loads it if the device is present."""

    def __init__(self, launch: Launch, device: Device) -> None:
        self.binary = binary = compile_kernel(launch, device.arch)
        self.blocks, self.cluster, self.arguments = launch.blocks, launch.cluster, passed_arguments(launch)
        name, shared = binary.metadata.name, binary.metadata.shared
        if shared > device.shared_memory:
            raise Unsupported(
                f"{name} needs {shared} bytes of shared memory, and {device.name} has {device.shared_memory}"
            )
        maps = sum(isinstance(each, TensorMap) for each in self.arguments)
        expected = len(self.arguments) + 4 * maps + _SCRATCH_POINTERS
        if parameter_count(binary) != expected or binary.metadata.global_scratch_size:
            raise Unsupported(f"this version of Triton gives {name} parameters that the launcher does not know")
        cubin, limit = hopper_cubin(binary) if device.host_arch else binary.kernel, shared
        if launch.most_on_an_sm:  # Only a claim on shared memory can set that. The driver adds 1 KiB to each.
            limit = (KNOWN_GPUS[device.host_arch] if device.host_arch else device).shared_memory
            shared = max(shared, (limit + 1024) // (launch.most_on_an_sm + 1) - 1024 + 1)
        self.shared_memory = shared
        self.function = 0 if device.index is None else driver.load_kernel(cubin, name, limit, device.index)


class KernelPlan:
    """Launches kernels one after another, with programmatic dependent launch (PDL) on SM90 and later."""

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
        lacking: list[Hashable] = []
        for launch in wanted:
            try:
                self.launches.append(LoadedKernel(fitted(launch, device.arch), device))
            except Postponed as postponed:
                lacking += postponed.args  # and go on, so that the others join the compile queue too
        if lacking:
            raise Postponed(*lacking)
        arguments = [getattr(each, "base", each) for launch in self.launches for each in launch.arguments]
        self.tensor_names = sorted({each.tensor for each in arguments if isinstance(each, Pointer)} - {WORKSPACE})
        self._thread = threading.local()

    def get_ready(self) -> None:
        """Packs this thread's launch structures ahead of its first launch. The current device stays as it is."""
        if self.device.index is not None and not hasattr(self._thread, "frame"):
            self._thread.frame = _Frame(self)

    def launch(self, tensors: Tensors, scalars: Scalars, workspace: torch.Tensor | None, stream: int) -> None:
        addresses = map(_address_of, map(tensors.__getitem__, self.tensor_names))
        self.launch_at((*addresses, 0 if workspace is None else workspace.data_ptr()), dict(scalars), stream)

    def launch_at(self, addresses: Addresses, scalars: Scalars, stream: int) -> None:
        """Launches on the current device. `addresses` are those of `tensor_names`, and then the workspace's.

        `scalars` must not be changed afterwards, since the same object again is taken for the same values.
        """
        try:
            frame = self._thread.frame
        except AttributeError:
            self.get_ready()
            frame = self._thread.frame
        if scalars is not frame.scalars:
            frame.set_scalars(scalars)
        if addresses != frame.addresses:
            if binding := frame.bindings.get(addresses):
                frame.bound[:], frame.addresses = binding, addresses
            else:
                frame.bind(addresses)
        if stream != frame.stream:
            frame.switch_to(stream)
        launch = frame.launch
        for name, arguments in frame.launches:
            if status := launch(*arguments):
                driver.check(status, f"launch {name}")


class _Frame:
    """Holds one thread's parameters for a plan. The driver takes a pointer to each, so the launches share them.

    Every address and integer has a cell of 64 bits. An int32 parameter is its low half, which comes first in memory.
    """

    def __init__(self, plan: KernelPlan) -> None:
        assert plan.device.index is not None
        self._device_index, self._device = plan.device.index, plan.device
        self.launch = driver.library().cuLaunchKernelEx
        # As last set.
        self.m: int | None = None
        self.scalars: Scalars | None = None
        self.addresses: Addresses | None = None  # None until the maps are encoded
        self.stream: int | None = None

        arguments = [each for kernel in plan.launches for each in kernel.arguments]
        matrices = [each for each in arguments if isinstance(each, TensorMap)]
        self._index_of = [*plan.tensor_names, WORKSPACE].index
        pointers = [each for each in arguments if isinstance(each, Pointer)] + [each.base for each in matrices]
        # All that follows the addresses lies together, so that one copy restores it: a model's layers take turns here.
        self.bound = _aligned(driver.TENSOR_MAP_SIZE * len(matrices) + 8 * len(pointers))
        self.bindings: dict[Addresses, bytes] = {}
        self._pointers = _Cells(map(self._place, pointers), self.bound[driver.TENSOR_MAP_SIZE * len(matrices) :])
        self._pick = _picker([index for index, _ in self._pointers.places])
        self._offsets = [offset for _, offset in self._pointers.places]

        sizes = [size for each in matrices for size in (*each.shape, each.pitch)]
        numbers = [0, 1, *sizes, *(each.value if isinstance(each, Multiple) else each for each in arguments)]
        self._integers = _Cells(each for each in numbers if isinstance(each, int))
        self._integers.write(*self._integers.places)
        self._counts = _Cells(each.formula for each in numbers if isinstance(each, Count))
        self._floats = {each.name: ctypes.c_float() for each in arguments if isinstance(each, Scalar)}

        self._maps: list[EncodedMap] = []
        self._configs: list[driver.LaunchConfig] = []
        self.launches = [(each.binary.metadata.name, self._add_launch(each)) for each in plan.launches]
        maps = list(zip(self._maps, matrices, strict=True))
        self._targets = [(self._index_of(matrix.base.tensor), each.bytes, each.known, each) for each, matrix in maps]
        self._growing_maps = [each for each, matrix in maps if isinstance(matrix.shape[0], Count)]
        # A config's first field is its grid.
        grids = zip(
            map(ctypes.c_uint32.from_buffer, self._configs), (each.blocks for each in plan.launches), strict=True
        )
        varying = [(grid, blocks) for grid, blocks in grids if isinstance(blocks, Count)]
        self._grids = [grid for grid, _ in varying]
        counts = tuple(Count(formula, 0) for formula in self._counts.places)
        self._evaluate = as_function((counts, tuple(blocks for _, blocks in varying)))

    def set_scalars(self, scalars: Scalars) -> None:
        self.scalars = None  # After an error, they are all set again.
        if (m := scalars.get("m")) != self.m:
            self._set_row_count(m)
        for name, cell in self._floats.items():
            cell.value = scalars[name]
        self.scalars = scalars

    def _set_row_count(self, m: Any) -> None:
        self.m, (counts, blocks) = None, self._evaluate(m)
        self._counts.write(*counts)
        for grid, value in zip(self._grids, blocks):  # noqa: B905  (a keyword takes longer than the loop)
            grid.value = value
        self.bindings.clear()
        if self._growing_maps:
            bound, self.addresses = self.addresses, None  # after an error, `bind` encodes them all
            for each in self._growing_maps if bound else ():
                each.encode()
            self.addresses = bound
        self.m = m

    def bind(self, addresses: Addresses) -> None:
        """Writes addresses that are not among the `bindings`, and adds them."""
        before, self.addresses = self.addresses, None  # an error leaves nothing bound
        if len(self.bindings) == REMEMBERED:
            self.bindings.clear()
        self._pointers.write(*map(add, self._pick(addresses), self._offsets))
        if before is None:
            driver.ensure_context(self._device_index)
            for each in self._maps:
                each.encode()
        else:
            for index, encoded, known, tensor_map in self._targets:
                if (address := addresses[index]) != before[index]:
                    encoded[:] = known.get(address) or tensor_map.retarget(address)
        self.bindings[addresses], self.addresses = self.bound.tobytes(), addresses

    def switch_to(self, stream: int) -> None:
        for config in self._configs:
            config.stream = stream
        self.stream = stream

    def _place(self, pointer: Pointer) -> tuple[int, int]:
        return self._index_of(pointer.tensor), pointer.offset

    def _integer(self, value: Count | int) -> int:
        """Returns the address of the cell that holds `value`."""
        return self._counts.places[value.formula] if isinstance(value, Count) else self._integers.places[value]

    def _add_launch(self, kernel: LoadedKernel) -> tuple[Any, ...]:
        """Packs a kernel's config and parameters, and returns the arguments of `cuLaunchKernelEx`."""
        metadata, parameters = kernel.binary.metadata, []
        layouts = iter(metadata.tensordesc_meta or ())
        for argument in kernel.arguments:
            if isinstance(argument, Pointer):
                parameters.append(self._pointers.places[self._place(argument)])
            elif isinstance(argument, TensorMap):
                parameters += self._add_map(argument, next(layouts))
            elif isinstance(argument, Scalar):
                parameters.append(ctypes.addressof(self._floats[argument.name]))
            else:
                value: Any = argument.value if isinstance(argument, Multiple) else argument
                parameters.append(self._integer(value))
        parameters += [self._integer(0)] * _SCRATCH_POINTERS
        table = (ctypes.c_uint64 * len(parameters))(*parameters)
        grid = most(kernel.blocks), kernel.cluster, 32 * metadata.num_warps
        config = driver.launch_config(*grid, kernel.shared_memory, uses_pdl=self._device.arch >= 90)
        self._configs.append(config)
        function = ctypes.c_char.from_address(kernel.function)  # It is never read.
        return *map(ctypes.byref, (config, function, table)), None  # ctypes passes these with no conversion.

    def _add_map(self, matrix: TensorMap, layout: dict[str, Any]) -> Iterable[int]:
        """Returns the addresses of a descriptor's parameters: Triton passes the map, its shape and its strides."""
        place, cells = self._place(matrix.base), [*map(self._integer, (*matrix.shape, matrix.pitch, 1))]
        if matrix.declared_rows:
            layout = layout | {"block_size": matrix.box}
        memory = self.bound[driver.TENSOR_MAP_SIZE * len(self._maps) :][: driver.TENSOR_MAP_SIZE]
        self._maps.append(
            EncodedMap(memory, layout, self._pointers.places[place], cells[:3], self._device.hardware_arch)
        )
        return self._maps[-1].address, *cells


class _Cells:
    """Holds an int64 for each distinct key, at the address in `places`. `write` sets them all, in that order."""

    def __init__(self, keys: Iterable[Hashable], within: memoryview | None = None) -> None:
        distinct = dict.fromkeys(keys)
        array = ctypes.c_int64 * len(distinct)
        memory = array() if within is None else array.from_buffer(within)
        self.places: dict[Any, int] = {key: ctypes.addressof(memory) + 8 * index for index, key in enumerate(distinct)}
        self.write = functools.partial(struct.Struct(f"{len(distinct)}q").pack_into, memory, 0)


def _aligned(size: int) -> memoryview:
    """Returns `size` bytes at a multiple of 128, as TMA requires of a tensor map."""
    memory = ctypes.create_string_buffer(size + driver.TENSOR_MAP_SIZE)
    return memoryview(memory).cast("B")[-ctypes.addressof(memory) % driver.TENSOR_MAP_SIZE :][:size]


def _picker(indices: Sequence[int]) -> Callable[[Sequence[int]], Sequence[int]]:
    """Returns a getter of those items and two spare ones, since `itemgetter` gives a tuple only for several."""
    return itemgetter(*indices, 0, 0)
