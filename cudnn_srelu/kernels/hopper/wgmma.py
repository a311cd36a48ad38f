"""wgmma for any multiple of 8 tokens, in PTX. Gluon's own takes only powers of two, as its tensors do.

So while a tile is multiplied, its accumulators are not a tensor. They are PTX registers that the kernel declares by
name, and that ptxas allocates like any other. For each slab and each 8 tokens a thread has four: two in one row, then
two in another.
"""

import itertools
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cudnn_srelu.kernels.gemm.compat import address_of_largest

STEP_BYTES = gl.constexpr(128)  # of K, for each token: the width of the swizzle, and four wgmmas

_PTX_TYPES = {"bf16": "bf16", "fp8e4nv": "e4m3", "fp8e5": "e5m2"}
_BESIDE_ACCUMULATORS = 32  # registers that a wgmma needs
_DESCRIPTOR_HIGH = 1 << 30 | 1024 // 16  # that swizzle, and the distance from 8 tokens to the next 8
# A slab's left operand, with a row for each thread of a quad. wgmma takes a register from each of two rows in turn.
_LEFT = gl.DistributedLinearLayout(
    reg_bases=[[32, 0], [0, 1], [0, 2], [0, 4]],
    lane_bases=[[1, 0], [2, 0], [4, 0], [8, 0], [16, 0]],
    warp_bases=[[64, 0], [128, 0]],
    block_bases=[],
    shape=[256, 8],
)


@gluon.constexpr_function
def accumulator_layout(tokens: int, operand_bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 256 // operand_bits])


def _registers(slab: gl.constexpr, tokens: gl.constexpr, first_token: gl.constexpr = 0) -> list[str]:
    return [f"acc{int(slab)}_{int(first_token) // 2 + index}" for index in range(int(tokens) // 2)]


def _emit(semantic: Any, lines: list[str], *inputs: gl.tensor, held: int = 1) -> gl.tensor:
    """Emits PTX once in each thread, which has `held` values of each input. The fp32 result's operands come first."""
    kinds = ["=f", *("f" if each.dtype == gl.float32 else "r" for each in inputs)]
    operands = ",".join(kind for kind in kinds for _ in range(held))
    return gl.inline_asm_elementwise("\n".join(lines), operands, inputs, gl.float32, False, held, _semantic=semantic)


@gl._core.builtin
def declare_accumulators(_semantic=None) -> None:
    """Declares the accumulators' registers, which must happen once, at the kernel's start."""
    _emit(_semantic, [".reg .f32 acc0_<128>, acc1_<128>;"])


@gl._core.builtin
def clear_accumulators(slab: gl.constexpr, tokens: gl.constexpr, _semantic=None) -> None:
    _emit(_semantic, [f"mov.b32 {each}, 0;" for each in _registers(slab, tokens)])


@gluon.jit
def describe(buffers: gl.shared_memory_descriptor) -> gl.tensor:
    """Returns the low word of the wgmma descriptor of the first buffer. It counts in units of 16 bytes."""
    return address_of_largest(buffers) >> 4 & 0x3FFF


@gl._core.builtin
def start_step(
    slab: gl.constexpr,
    tokens: gl.constexpr,
    left: gl.tensor,
    left_type: gl.constexpr,
    rights: gl.tuple,
    right_type: gl.constexpr,
    _semantic=None,
) -> None:
    """Adds the products of `left`, in words, and each of the matrices that `rights` describe, as one group."""
    types = [_PTX_TYPES[str(getattr(each, "value", each))] for each in (left_type, right_type)]
    depth, flags = (16, "1, 1, 1, 0") if types[0] == "bf16" else (32, "1, 1, 1")
    # ptxas holds an instruction to the registers of the launch, not those that a consumer takes over. The cut is where
    # a short tile ends: ptxas serializes wgmmas whose accumulators overlap only in part.
    fits = int(tokens) // 2 + _BESIDE_ACCUMULATORS <= _semantic.builder.options.maxnreg
    parts, lines = {0: int(tokens)} if fits else {0: 128, 128: int(tokens) - 128}, []
    for term, (first_token, height), quarter in itertools.product(range(len(rights)), parts.items(), range(4)):
        wgmma = f"wgmma.mma_async.sync.aligned.m64n{height}k{depth}.f32.{'.'.join(types)}"
        acc, words = _registers(slab, height, first_token), [f"${16 + 4 * quarter + index}" for index in range(4)]
        offset = (4 * first_token + quarter) * int(STEP_BYTES) // 4
        lines += [
            f"add.u32 low, ${32 + 16 * term}, {offset // 16}; mov.b64 right, {{low, {_DESCRIPTOR_HIGH}}};",
            f"{wgmma} {{{', '.join(acc)}}}, {{{', '.join(words)}}}, right, {flags};",
        ]
    opening = "{ .reg .b32 low; .reg .b64 right; wgmma.fence.sync.aligned;"
    left = gl.convert_layout(left, _LEFT, assert_trivial=True, _semantic=_semantic)
    _emit(_semantic, [opening, *lines, "wgmma.commit_group.sync.aligned; }"], left, *rights, held=16)


@gl._core.builtin
def await_steps(unfinished: gl.constexpr, _semantic=None) -> None:
    _emit(_semantic, [f"wgmma.wait_group.sync.aligned {int(unfinished)};"])


@gl._core.builtin
def scale_accumulators(slab: gl.constexpr, tokens: gl.constexpr, by_row: gl.tensor, _semantic=None) -> None:
    by_row = gl.convert_layout(by_row, gl.SliceLayout(1, accumulator_layout(8, 16)), _semantic=_semantic)
    lines = [f"mul.f32 {each}, {each}, ${2 + index // 2 % 2};" for index, each in enumerate(_registers(slab, tokens))]
    _emit(_semantic, lines, by_row, held=2)


@gl._core.builtin
def read_accumulators(slab: gl.constexpr, tokens: gl.constexpr, _semantic=None) -> gl.tuple:
    """Reads a slab's accumulators as strips: a tensor for each power of two in `tokens`, tallest first."""
    strips, first_token = [], 0
    for height in (power for power in (256, 128, 64, 32, 16, 8) if int(tokens) & power):
        shaped = gl.full((64, height), 0, gl.int32, accumulator_layout(height, 16), _semantic=_semantic)
        lines = [f"mov.b32 ${index}, {each};" for index, each in enumerate(_registers(slab, height, first_token))]
        strips.append(_emit(_semantic, lines, shaped, held=height // 2))
        first_token += height
    return gl.tuple(strips)
