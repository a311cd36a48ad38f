"""The tensor maps that a plan passes to TMA, which follow their tensors' addresses and row counts from call to call."""

import ctypes
from typing import Any

from cudnn_srelu.jit import driver

REMEMBERED = 128  # addresses: more than a model has layers

# For Blackwell, bit 85 of a small tensor's map must be cleared after drivers up to CUDA 13.1 have written the map.
# CUTLASS and Triton 3.8 do the same.
_LAST_FAULTY_DRIVER = 13010
_SMALL_TENSOR = 128 * 1024  # bytes
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)


class EncodedMap:
    """A CUtensorMap in `memory`.

    It reads its base address from the int64 at `target`, and its rows, columns and pitch from those at `sizes`.
    """

    def __init__(self, memory: memoryview, layout: dict[str, Any], target: int, sizes: list[int], arch: int) -> None:
        self.bytes, self.address = memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.known: dict[int, bytes] = {}  # by its tensor's address, for when only the activations are somewhere new
        # ctypes passes these two as they are, and would have to convert ints.
        self._handle, self._target = ctypes.c_void_p(self.address), ctypes.c_void_p.from_address(target)
        self._replace_address = driver.library().cuTensorMapReplaceAddress
        self._layout, self._sizes = layout, [*map(ctypes.c_int64.from_address, sizes)]
        self._has_faulty_driver = arch >= 100 and driver.version() <= _LAST_FAULTY_DRIVER
        self._is_faulty = False

    def retarget(self, address: int) -> bytes:
        """Points the map at its new base, and returns its bytes, which it remembers under the tensor's `address`."""
        if status := self._replace_address(self._handle, self._target):
            driver.check(status, "point a tensor map at an operand")
        if self._is_faulty:
            self._mend()
        if len(self.known) == REMEMBERED:
            self.known.clear()
        encoded = self.known[address] = bytes(self.bytes)
        return encoded

    def encode(self) -> None:
        size, box, swizzle = (self._layout[key] for key in ("elem_size", "block_size", "swizzle"))
        rows, columns, pitch = (cell.value for cell in self._sizes)
        self.known.clear()
        driver.encode_tensor_map(self.address, self._target.value or 0, size, (rows, columns), pitch, box, swizzle)
        self._is_faulty = self._has_faulty_driver and ((rows - 1) * pitch + columns - 1) * size + 1 < _SMALL_TENSOR
        if self._is_faulty:
            self._mend()

    def _mend(self) -> None:
        self.bytes[_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
