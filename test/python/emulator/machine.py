"""Builds the emulated GPU from the C++ in gpu/, and loads kernels into it."""

import array
import ctypes
import functools
import hashlib
import subprocess
import tempfile
from ctypes import c_bool, c_char_p, c_int, c_uint32, c_void_p
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from emulator import ptx

SOURCES = Path(__file__).with_name("gpu")
_COMMAND = ["c++", "-std=c++20", "-O2", "-shared", "-fPIC", "-fno-semantic-interposition", "-fno-math-errno"]


class KernelFault(RuntimeError):
    """A kernel did what a GPU forbids, or would hang on one."""


@functools.cache
def _library():
    """Compiles the machine once, into Triton's cache. PyDLL keeps the GIL, so launches from threads take turns."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCES.iterdir()))
    cache = get_cache_manager(hashlib.sha256(sources + repr(_COMMAND).encode()).hexdigest())
    if (path := cache.get_file("emulator.so")) is None:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*_COMMAND, SOURCES / "library.cpp", "-o", built := Path(folder, "emulator.so")], check=True)
            path = cache.put(built.read_bytes(), built.name)
    library = ctypes.PyDLL(path)
    library.new_kernel.argtypes, library.new_kernel.restype = (c_char_p, c_int), c_void_p
    library.add_step.argtypes = c_void_p, c_char_p, c_char_p, c_int, c_int, c_bool
    library.launch.argtypes = c_void_p, c_char_p, c_char_p, *[c_int] * 5, c_bool, c_void_p, c_void_p
    library.add_step.restype = library.launch.restype = c_char_p
    return library


def _packed(kind, numbers):
    """Returns a C array and its length."""
    return array.array(kind, numbers).tobytes(), len(numbers)


@functools.cache
def _decoded(name, text):
    return Kernel(name, text)


def decoded(binary):
    """Returns the `Kernel` of what Triton compiled."""
    return _decoded(binary.metadata.name, binary.asm["ptx"])


class Kernel:
    """A kernel's PTX, decoded and ready to run."""

    def __init__(self, name, text):
        program = ptx.Program(text)
        self.name, self.instructions, self.parameter_sizes = name, program.instructions, program.parameter_sizes
        self._handle = _library().new_kernel(*_packed("Q", program.initial_values))
        for each in self.instructions:
            numbers = _packed("i", [number for operand in each.operands for number in (*operand, -1)])
            if error := _library().add_step(self._handle, each.opcode.encode(), *numbers, each.guard, each.is_negated):
                raise NotImplementedError(self._explained(error, each))

    def run(self, arguments, order, grid_width, threads, shared_bytes, overlaps, cluster=1):
        """Takes the address of each argument, as the driver does. Returns how many warps executed each instruction."""
        values = (ctypes.string_at(*each) for each in zip(arguments, self.parameter_sizes, strict=True))
        parameters = b"".join(value.ljust(ptx.PARAMETER_SLOT, b"\0") for value in values)
        executions, failed = (ctypes.c_uint64 * len(self.instructions))(), c_uint32()
        grid = *_packed("i", order), grid_width, cluster, threads, shared_bytes
        if error := _library().launch(self._handle, parameters, *grid, overlaps, executions, ctypes.byref(failed)):
            raise KernelFault(self._explained(error, self.instructions[failed.value]))
        return executions

    def _explained(self, error, instruction):
        file, line = instruction.stack[0]
        return f"{error.decode()}: `{' '.join(instruction.text.split())[:200]}` in {self.name}, from {file}:{line}"
