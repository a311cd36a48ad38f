"""Executes a kernel that is launched in Triton's own way, as `kernel[grid](...)`, and not through a plan."""

import math

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from emulator.machine import decoded

_POINTEES = {torch.int32: "i32", torch.int64: "i64", torch.float32: "fp32", torch.bfloat16: "bf16"}


class EmulatedKernel:
    """Takes the place of a `@triton.jit` kernel. Its arguments are CPU tensors, ints and constants."""

    def __init__(self, kernel, arch=90):
        self._kernel, self._target = kernel, GPUTarget("cuda", arch, 32)

    def __getitem__(self, grid):
        return lambda *values, **options: self._launch(grid, values, options)

    def _launch(self, grid, values, options):
        signature, constants, passed = {}, {}, []
        for parameter, value in zip(self._kernel.params, values, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                is_tensor = isinstance(value, torch.Tensor)
                signature[parameter.name] = f"*{_POINTEES[value.dtype]}" if is_tensor else "i32"
                passed.append(value.data_ptr() if is_tensor else value)
        binary = triton.compile(ASTSource(self._kernel, signature, constants), self._target, options)
        cells = torch.tensor([*passed, 0, 0])  # Triton adds two pointers to scratch memory
        threads, order = 32 * binary.metadata.num_warps, range(math.prod(grid))[::-1]
        decoded(binary).run([each.data_ptr() for each in cells], order, grid[0], threads, binary.metadata.shared, False)
