"""What Gluon has renamed or gained since Triton 3.6."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

_TELLS_ADDRESSES = gl.constexpr(hasattr(gl, "inline_asm"))


@gluon.jit
def address_of_largest(buffers: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns the address of the kernel's largest allocation in shared memory.

    Before 3.9 Triton cannot be asked, but it always places that one first.
    """
    if _TELLS_ADDRESSES:
        return gl.inline_asm("mov.u32 $0, $1;", "=r,r", [buffers], gl.int32)
    else:
        return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1)
