"""The jobs that only the Hopper GEMM needs. These tests read what they write in its place, byte by byte."""

import oracle
import pytest
import torch
from emulator import emulated, emulated_gpu
from gemm_calls import Call, Case
from oracle import BF16, E5M2, FP32

from cudnn_srelu.dispatch.observers import dry_run
from cudnn_srelu.kernels import fold
from cudnn_srelu.lowering.gemm import Lowering

N, K, L, PITCH = 140, 352, 2, 384


class Jobs:
    """A lowering of a call, to which a test adds jobs on B."""

    def __init__(self, format, b=None, k=K, **layout):
        call = Call(Case(format, (8, N, k, L), **layout), "cpu", b=b)
        with dry_run() as problems:
            call.wrapper()
        self.b, self.tensors = call.b, {role: call.inputs[f"{role}_tensor"] for role in ("b", "sfb")}
        self.lowering = Lowering(problems[0][0], emulated_gpu(90), range(8, 9))

    def run(self):
        self.workspace = oracle.poisoned((self.lowering.workspace.size,), (1,), torch.uint8, "cpu")
        with emulated(90):
            self.lowering.plan(None).launch(self.tensors, {"m": 8}, self.workspace, 0)
        oracle.assert_guards_intact("the workspace", self.workspace)

    def read(self, pointer, dtype, *shape):
        return self.workspace[pointer.offset :][: torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)

    def read_scales(self, pointer, dtype, blocks):
        atoms = self.read(pointer, dtype, L, oracle.ceil_div(N, 128), oracle.ceil_div(blocks, 4), 32, 4, 4)
        return oracle.read_scales(atoms, L, N, blocks)


def padded(values, columns):
    return torch.nn.functional.pad(values, (0, columns - values.shape[-1]))


@pytest.mark.parametrize(
    ("format", "layout"),
    [("nvfp4", {"view": "offset"}), ("mxfp8", {"view": "offset"}), ("mxfp4", {"majors": "knn"})],
    ids=str,
)
def test_repack_aligns_the_codes(format, layout):
    jobs = Jobs(format, k=K - 2, **layout)
    target = jobs.lowering.repack("b", PITCH)
    jobs.run()
    element = jobs.b.format.element
    got = oracle.read(jobs.read(target, element, L, N, PITCH).permute(1, 2, 0))
    oracle.assert_equal("B", got, padded(oracle.CODES[element][jobs.b.codes.long()], got.shape[-1]))


def test_copy_scales_swizzles_them():
    jobs = Jobs("nvfp4", scale_layout="rows")
    target, _ = jobs.lowering.swizzle_scales("b", jobs.lowering.problem.sfb)
    jobs.run()
    dtype = jobs.b.format.scale
    oracle.assert_equal("SFB", jobs.read_scales(target, dtype, K // 16), oracle.decode(jobs.b.scale_codes.view(dtype)))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_expand_puts_k_in_the_order_of_weights_in_registers(format):
    jobs = Jobs(format)
    target = jobs.lowering.expand("b", PITCH, span=128)
    jobs.run()
    # wgmma takes a pair from each of four threads in turn, and each thread holds 32 consecutive codes.
    fp4_pairs = [(8 * word + pair, 8 * word + pair + 4) for word in range(4) for pair in range(4)]
    pairs = fp4_pairs if format == "nvfp4" else [(code, code + 1) for code in range(0, 32, 2)]
    order = [32 * thread + code for pair in pairs for thread in range(4) for code in pair]
    wanted = padded(jobs.b.values, PITCH).unflatten(-1, (-1, 128))[..., order].flatten(-2)
    oracle.assert_equal("B", jobs.read(target, BF16, L, N, PITCH).double(), wanted)


@pytest.mark.parametrize("in_registers", [False, True], ids=["fold", "fold_scales"])
def test_folding_is_exact_and_flags_just_the_strays(in_registers):
    b = oracle.random_operand("mxfp4", N, K, L, seed=0)
    b.scale_codes[0, 3], b.scale_codes[0, 3, 1:3] = 127, torch.tensor([127 - 28, 127 - 29])  # the window's very edge
    b.scale_codes[1, 130, 9] -= 40
    b.scale_codes[1, 5, 4], b.codes[1, 5, 128:160] = 0, 0  # zeros are no stray under any scale
    jobs, blocks = Jobs("mxfp4", b), PITCH // 32
    lowering, reserve = jobs.lowering, jobs.lowering.workspace.reserve
    units, strays, target = reserve(4 * L * 256, "fp32"), reserve(L * 2 * blocks, "u8"), reserve(L * N * PITCH, "i32")
    folded = fold.Folded(lowering.arguments.matrix("b", words=True), units, strays)
    lowering.rewrite(fold.find_units, "b", folded, (fold.PANEL, PITCH), PITCH, among=lowering.first)
    if in_registers:
        lowering.rewrite(fold.fold_scales, "b", folded, (fold.PANEL, fold.SCALES_WIDTH), PITCH, target, blocks // 4)
    else:
        lowering.rewrite(fold.fold, "b", folded, (fold.PANEL, fold.WIDTH), PITCH, target, PITCH // 4)
    jobs.run()

    flags = jobs.read(strays, torch.uint8, L, 2, blocks)
    assert flags.nonzero().tolist() == [[0, 0, 2], [1, 1, 9]]
    if in_registers:
        elements = padded(oracle.CODES[oracle.E2M1][b.codes.long()], PITCH)
        got = elements * jobs.read_scales(target, E5M2, blocks).repeat_interleave(32, -1)
    else:  # (eighth of a block, block, code) to the order of K
        got = oracle.decode(jobs.read(target, E5M2, L, N, PITCH // 128, 8, 4, 4)).transpose(3, 4).flatten(2)
    kept = (flags == 0).repeat_interleave(128, 1).repeat_interleave(32, 2)[:, :N]
    oracle.assert_equal("B", got * jobs.read(units, FP32, L, 256, 1)[:, :N], padded(b.values, PITCH) * kept)
