"""Small tools that mean the same in Triton and Gluon, and on every architecture."""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl


@tl.core.builtin
def arch_at_least(arch: tl.constexpr, _semantic=None) -> tl.constexpr:
    """Asks the target being compiled for; Triton's own test asks the GPU that is present."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) >= arch.value)


@tl.core.builtin
def given(argument: object, _semantic=None) -> tl.constexpr:
    """Tells whether `argument is not None`, which Triton 3.6 cannot say of a tuple that holds a string or None."""
    return tl.constexpr((argument.value if isinstance(argument, tl.constexpr) else argument) is not None)


@tl.core.builtin
def indices(tile: tl.tensor, axis: tl.constexpr, _semantic=None) -> tl.tensor:
    """Returns 0, 1, 2, ... along one axis of a matrix, held by the threads that hold the matrix."""
    size = tile.shape[axis.value]
    if isinstance(tile.type, gl.distributed_type):
        return gl.arange(0, size, gl.SliceLayout(1 - axis.value, tile.type.layout), _semantic=_semantic)
    return tl.arange(0, size, _semantic=_semantic)


@tl.core.builtin
def in_runs(tile: tl.tensor, run: tl.constexpr, _semantic=None) -> tl.tensor:
    """Lays out a `(rows, 64)` tile with `run` consecutive columns in each thread, and the next ones in the next thread.

    Each warp has four rows in sixteen. Triton chooses its own layouts.
    """
    if not isinstance(tile.type, gl.distributed_type):
        return tile
    height, in_thread = int(tile.shape[0]), run.value.bit_length() - 1
    columns = [[0, 1 << bit] for bit in range(6)]
    in_warp = [*columns, [1, 0], [2, 0]]
    further_rows = [[1 << bit, 0] for bit in range(4, height.bit_length() - 1)]
    registers = in_warp[:in_thread] + in_warp[in_thread + 5 :] + further_rows
    warps = [[4, 0], [8 % height, 0]]
    layout = gl.DistributedLinearLayout(registers, in_warp[in_thread : in_thread + 5], warps, [], [height, 64])
    return gl.convert_layout(tile, layout, _semantic=_semantic)


@tl.core.builtin
def coalesced(tile: tl.tensor, _semantic=None) -> tl.tensor:
    """Rearranges 16-bit outputs that are still in wgmma's layout, so that a thread stores 16 bytes.

    In one trip through shared memory, where `convert_layout` would make four, with two barriers each.
    """
    if not isinstance(getattr(tile.type, "layout", None), gl.DistributedLinearLayout) or tile.dtype.itemsize != 2:
        return tile
    shape, swizzled = list(map(int, tile.shape)), gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    staged = gl.allocate_shared_memory(tile.dtype, shape, swizzled, tile, _semantic=_semantic)
    return staged.load(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]), _semantic=_semantic)


@triton.jit
def split_columns(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Splits a matrix into a tuple of matrices `WIDTH` wide, left to right."""
    if tile.shape[1] <= WIDTH:
        return (tile,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        return split_columns(left, WIDTH) + split_columns(right, WIDTH)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Waits until what earlier kernels wrote may be touched, since under PDL a kernel starts early."""
    if arch_at_least(90):
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def let_next_kernel_start() -> None:
    if arch_at_least(90):
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
