"""Stands in for the CUDA driver behind `cudnn_srelu.jit.driver`, and refuses what the real one refuses."""

import ctypes
import re

from cudnn_srelu.jit import compile_queue, driver
from emulator.machine import decoded

_TensorMap = ctypes.c_int64 * 8  # the struct of that name in gpu/copies.h


class Driver:
    """There is one for the process, since cached plans keep its functions and its handles."""

    def __init__(self):
        self._loaded = [None]  # a handle is an index, and never null
        self.trace = self.order = None  # set by `emulated`

    def load_kernel(self, cubin, name, shared_memory, index):
        self._loaded.append(next(binary for binary in compile_queue.binaries.values() if binary.kernel == cubin))
        return len(self._loaded) - 1

    def encode_tensor_map(self, target, address, size, shape, pitch, box, swizzle):
        swizzle_width, box_width = 16 << swizzle, box[1] * size
        assert target % 64 == address % 16 == pitch * size % 16 == box_width % 16 == 0, "a tensor map is misaligned"
        assert address and min(shape) > 0 and 0 < min(box) <= max(box) <= 256, f"TMA refuses {box} of {shape}"
        assert not swizzle or box_width == swizzle_width, "a box is not as wide as its swizzle"
        fields = address, size, shape[0], shape[1] * size, pitch * size, box[0], box_width, swizzle_width
        _TensorMap.from_address(target)[:] = fields

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert address.value % 16 == 0, "a tensor map is misaligned"
        _TensorMap.from_address(tensor_map.value)[0] = address.value
        return 0

    def cuLaunchKernelEx(self, config, function, table, extra):
        config, binary = config._obj, self._loaded[ctypes.addressof(function._obj)]
        kernel, blocks, threads = decoded(binary), config.grid[0], config.block[0]
        assert blocks > 0, f"{kernel.name} is launched with no blocks"
        assert threads == int(re.search(r"\.reqntid (\d+)", binary.asm["ptx"])[1]), f"{threads} threads are wrong"
        arguments = (ctypes.c_uint64 * len(kernel.parameter_sizes)).from_buffer(table._obj)
        attributes = {each.id: each.value[0] for each in config.attributes[: config.attribute_count]}
        cluster, uses_pdl = attributes.get(driver.CLUSTER, 1), driver.PDL in attributes
        assert blocks % cluster == 0, f"{blocks} blocks are not whole clusters of {cluster}"
        order = list(self.order(range(blocks // cluster)))
        self.trace.add(kernel, kernel.run(arguments, order, blocks, threads, config.shared_memory, uses_pdl, cluster))
        return 0
