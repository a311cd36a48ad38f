"""The jobs and device functions of the Hopper method "round", in the emulator."""

import oracle
import pytest
import torch
import triton
import triton.language as tl
from emulator import EmulatedKernel, emulated, emulated_gpu
from gemm_calls import PlainCall, PlainCase, label
from oracle import BF16, CODES, E2M1, E4M3, E5M2, E8M0, FORMATS, FP16, FP32
from test_hopper_jobs_emulated import Jobs, K, L, N, padded

from cudnn_srelu.dispatch.observers import dry_run
from cudnn_srelu.kernels.rounding import find_largest_scales, gain_of, narrow_scales, round_words
from cudnn_srelu.lowering.gemm import Lowering

NAMES = {E2M1: "e2m1", E4M3: "e4m3", E5M2: "e5m2", E8M0: "e8m0"}


@triton.jit
def round_all(words, scales, largest, target, WORDS: tl.constexpr, ELEMENT: tl.constexpr, SCALE: tl.constexpr):
    rows = tl.arange(0, 256)[:, None]
    codes = tl.load(words + rows * WORDS + tl.arange(0, WORDS)[None, :])
    rounded = round_words(codes, narrow_scales(tl.load(scales + rows), largest, ELEMENT, SCALE), ELEMENT, SCALE)
    tl.store(target + rows * 64 + tl.arange(0, 64)[None, :], rounded)


@pytest.mark.parametrize("largest", [0, 30, 127, 254])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_every_code_under_every_scale(name, largest):
    format = FORMATS[name]
    element, scale = NAMES[format.element], NAMES[format.scale]
    scale_codes = torch.arange(256).clamp(max=255 if format.scale == E4M3 else largest)
    every_byte = torch.arange(256, dtype=torch.uint8)
    codes = (every_byte + every_byte // 16) % 16 if format.element == E2M1 else every_byte  # each in every place
    b = oracle.Operand(format._replace(block=256), codes.expand(1, 256, 256), scale_codes[None, :, None])
    words, target = oracle.bits(b.data())[..., 0].clone(), torch.zeros(256, 256, dtype=torch.uint8)
    scales = (scale_codes + 0x5A5A5A00).int()  # only the low byte counts
    EmulatedKernel(round_all)[1,](
        words.view(torch.int32), scales, largest, target.view(torch.int32), words.shape[1] // 4, element, scale
    )

    got = oracle.decode(target.view(E4M3 if E4M3 in format else E5M2)) * gain_of(element, scale)
    got = got if format.scale == E4M3 else got * CODES[E8M0][largest]
    in_one_row = b.values.view(1, 1, -1), CODES[format.scale][scale_codes].view(1, 1, -1)
    oracle.assert_equal("B", got[None], oracle.rounded_weights(*in_one_row, b.format).view(1, 256, 256))


@pytest.mark.parametrize(("format", "k"), [("mxfp8", K), ("mxfp4_16", 2080)])
def test_the_largest_scale_of_each_row_ignores_the_padding(format, k):
    jobs = Jobs(format, k=k)
    largest = jobs.lowering.workspace.reserve(4 * L * 256, "i32")
    jobs.lowering.rewrite(find_largest_scales, "b", jobs.lowering.arguments.scales("b"), (128, 1), 1, largest)
    jobs.run()
    assert torch.equal(jobs.read(largest, torch.int32, L, 256)[:, :N], jobs.b.scale_codes.amax(-1).int())


@pytest.mark.parametrize(
    ("case", "chunk"),
    [
        (PlainCase(BF16, size=(9, 64, 1184, 1)), 256),
        (PlainCase(FP16, size=(9, 64, 350, 2), view="offset", masked_m=(9, 2)), 128),
        (PlainCase("nvfp4", size=(5, 64, 352, 2)), 128),
        (PlainCase("mxfp8", size=(5, 64, 1100, 1)), 256),
    ],
    ids=label,
)
def test_each_row_of_a_is_rounded_under_its_own_unit(case, chunk):
    (m, _, k, l), call = case.size, PlainCall(case, "cpu")
    if isinstance(case.a, str):
        tensors, values = {"a": call.a.data, "sfa": call.a.scales}, call.a_values
    else:
        a = call.a if l == 1 else call.a[0]
        a[0], a[1, -1], a[2, 7] = 0, torch.nan, -torch.inf
        a[3, 0], a[4, 0] = 448 / 32, 450 / 32  # the largest that a unit holds, and a little more
        a[5] *= 2.0**-30 if case.a == BF16 else 2.0**-20
        a[6] *= 2.0**30 if case.a == BF16 else 2.0**14
        tensors = {"a": call.a, "group_rows": call.options.get("masked_m")}
        values = oracle.decode(call.a).view(l, m, k)
    with dry_run() as problems:
        call.function()
    lowering, pitch = (
        Lowering(problems[0][0], emulated_gpu(90), range(m, m + 1)),
        oracle.ceil_div(k, chunk) * chunk,
    )
    codes, units = lowering.round_a(pitch, chunk, spare_rows=0)
    workspace = oracle.poisoned((lowering.workspace.size,), (1,), torch.uint8, "cpu")
    with emulated(90):
        lowering.plan(None).launch(tensors, {"m": m}, workspace, 0)
    oracle.assert_guards_intact("the workspace", workspace)

    units = oracle.decode(workspace[units.offset :][: 4 * l * m].view(FP32)).view(l, m, 1)
    oracle.assert_equal("the units", units, oracle.row_units(values), call.routing.valid)
    # wgmma takes four codes from each of four threads in turn, and each thread holds a quarter of the chunk.
    stored = oracle.decode(workspace[codes.offset :][: l * m * pitch].view(E4M3)).view(l, m, -1, chunk // 16, 4, 4)
    wanted = oracle.rounded_rows(padded(values, pitch))
    oracle.assert_equal("A", stored.transpose(3, 4).flatten(2) * units, wanted, call.routing.valid)
