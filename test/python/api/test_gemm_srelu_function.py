"""`cudnn_srelu.gemm_srelu`: global scales, 16-bit A, scaled FP8 and quantized D."""

import oracle
import pytest
import torch
from gemm_calls import (
    FEW_ROWS,
    MANY_ROWS,
    SMALL,
    PlainCall,
    PlainCase,
    batched,
    both_regimes,
    captured,
    label,
    on_engines,
    on_gpu_engines,
    on_own_engines,
    packed,
)
from oracle import BF16, E4M3, FP16, FP32

import cudnn_srelu
from cudnn_srelu.planning import pinned


@pytest.mark.parametrize(
    "case",
    [
        PlainCase(size=MANY_ROWS, prob=False),
        PlainCase(size=batched(FEW_ROWS, 3), bias=True, return_c=True),
        PlainCase("mxfp4", "mxfp4", FEW_ROWS, activation=None),
        PlainCase("mxfp8", "nvfp4", FEW_ROWS),
        PlainCase(E4M3, "mxfp4", MANY_ROWS),
        PlainCase("mxfp8", "mxfp8", batched(MANY_ROWS, 2), out_dtype=FP32, bias=True, activation=None, return_c=True),
    ],
    ids=label,
)
def test_block_scaled_operands(engine, device, case):
    PlainCall(case, device).run().check(engine)


@pytest.mark.parametrize(
    "case",
    [
        PlainCase(BF16, "nvfp4", FEW_ROWS),
        PlainCase(BF16, "mxfp4", MANY_ROWS, bias=True),
        PlainCase(BF16, "mxfp8", batched(FEW_ROWS, 2), out_dtype=FP32),
        PlainCase(BF16, "nvfp4", (131, 281, 330, 1), view="offset", out_dtype=FP32),
        PlainCase(FP16, "nvfp4", MANY_ROWS, out_dtype=FP32),
        PlainCase(FP16, "mxfp4", FEW_ROWS, out_dtype=FP32),
        PlainCase(FP16, "mxfp8", MANY_ROWS, return_c=True),
    ],
    ids=label,
)
def test_16_bit_a(engine, device, case):
    PlainCall(case, device).run().check(engine)


@pytest.mark.parametrize(
    ("case", "shift"),
    [
        (PlainCase(FP16, "mxfp4", FEW_ROWS, out_dtype=FP32), -30),
        (PlainCase(FP16, "mxfp8", MANY_ROWS, out_dtype=FP32), 20),
    ],
    ids=label,
)
def test_fp16_a_does_not_narrow_the_range_of_b(engine, device, case, shift):
    _, n, k, _ = case.size
    b = oracle.random_operand(case.b, n, k, seed=1)
    b.scale_codes = (b.scale_codes.int() + shift).byte()
    PlainCall(case, device, b=(packed(case.b, b, device), b.values, 1.0)).run().check(engine)


@both_regimes
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_every_bit_of_a_16_bit_a_enters_the_product(engine, device, dtype, size):
    a = oracle.normal(size[0], 256, seed=0).to(device, dtype)
    identity = packed("nvfp4", oracle.operand("nvfp4", torch.eye(256)[None]), device)
    assert torch.equal(cudnn_srelu.gemm_srelu(a, identity, activation=None), a)


@pytest.mark.parametrize(
    "case",
    [
        PlainCase(E4M3, E4M3, MANY_ROWS, fp8_scales=("tensor", "tensor")),
        PlainCase(E4M3, E4M3, FEW_ROWS, fp8_scales=("row", "row"), bias=True),
        PlainCase(E4M3, E4M3, batched(MANY_ROWS, 2), fp8_scales=("row", "row"), out_dtype=FP32),
        PlainCase(E4M3, E4M3, (140, 272, 4127, 1), fp8_scales=("tensor", "row"), return_c=True),
        PlainCase(E4M3, E4M3, (16, 272, 4127, 1), fp8_scales=(None, None), out_dtype=FP32),
    ],
    ids=label,
)
def test_scaled_fp8(engine, device, case):
    PlainCall(case, device).run().check(engine)


@both_regimes
def test_scaled_fp8_sums_reach_fp32(engine, device, size):
    """Within 128 of K always, and at once under `exact`."""

    def cancelled(k, small):
        row = torch.zeros(k).index_fill(0, torch.arange(*small), 2.0**-6)
        row[:32], row[-32:] = 256, -256
        a, b = (each.to(device, E4M3) for each in (row.repeat(size[0], 1), torch.ones(144, k)))
        return cudnn_srelu.gemm_srelu(a, b, activation=None).unique().tolist()

    assert cancelled(1024, (256, 768)) == [8.0]
    with pinned(engine, exact=True):
        assert cancelled(128, (32, 96)) == [1.0]


@pytest.mark.parametrize(
    "case",
    [
        PlainCase("nvfp4", "nvfp4", MANY_ROWS, out_format="nvfp4"),
        PlainCase("nvfp4", "nvfp4", FEW_ROWS, out_format="mxfp8", bias=True),
        PlainCase("mxfp4", "mxfp4", MANY_ROWS, out_format="mxfp4"),
        PlainCase("mxfp8", "mxfp8", (131, 202, 416, 2), out_format="nvfp4", activation=None, return_c=True),
        PlainCase(BF16, "nvfp4", FEW_ROWS, out_format="nvfp4"),
        PlainCase(FP16, "mxfp8", (13, 202, 416, 1), out_format="mxfp4"),
        PlainCase(E4M3, E4M3, MANY_ROWS, out_format="mxfp8"),
    ],
    ids=label,
)
def test_quantized_d_feeds_the_next_gemm(engine, device, case):
    hidden = PlainCall(case, device).run().check(engine).d
    m, n, _, l = case.size
    values = oracle.dequantized(hidden.data, hidden.scales, oracle.FORMATS[case.out_format].block)
    a = hidden, values, oracle.decode(hidden.global_scale).reshape(-1, 1, 1)
    down = PlainCase(case.out_format, case.out_format, (m, 144, n, l), activation=None, seed=1)
    PlainCall(down, device, a=a).run().check(engine)


@on_own_engines
@pytest.mark.parametrize("global_scale", [2.0**-12, 2.0**9], ids=["saturated", "subnormal"])
def test_nvfp4_d_at_the_ends_of_its_scales(engine, device, global_scale):
    PlainCall(PlainCase(size=MANY_ROWS, out_format="nvfp4", out_global_scale=global_scale), device).run().check(engine)


@on_own_engines
@pytest.mark.parametrize(
    "case",
    [
        PlainCase(size=(45, 304, 416, 6), offsets=(0, 1, 18, 18, 37, 45), out_format="nvfp4"),
        PlainCase("mxfp4", "mxfp4", (500, 304, 416, 3), offsets=(131, 131, 500), out_format="mxfp4", bias=True),
        PlainCase(BF16, "nvfp4", (45, 304, 416, 6), offsets=(0, 1, 18, 18, 37, 40), bias=True),
        PlainCase(BF16, "nvfp4", (500, 304, 416, 3), offsets=(131, 131, 500), activation=None),
        PlainCase(E4M3, E4M3, (500, 304, 416, 3), offsets=(131, 131, 500), fp8_scales=("row", "row")),
        PlainCase(BF16, "mxfp4", (32, 304, 416, 3), masked_m=(0, 5, 32)),
        PlainCase("mxfp8", "mxfp8", (200, 304, 416, 3), masked_m=(129, 0, 7), out_format="mxfp8"),
    ],
    ids=label,
)
def test_experts(engine, device, case):
    PlainCall(case, device).run().check(engine)


@on_gpu_engines
def test_global_scales_are_applied_on_the_device(engine, device):
    case = PlainCase(size=MANY_ROWS, prob=False)
    call = PlainCall(case, device)
    graph, call.d = captured(call.function)
    call.a.global_scale.mul_(3)
    call.b.global_scale.mul_(0.5)
    call.factor = call.factor * 1.5
    graph.replay()
    call.check(engine)


@on_engines("reference")
def test_defaults(engine, device):
    call = PlainCall(PlainCase(size=SMALL, prob=False, alpha=1.0), device)
    call.d = cudnn_srelu.gemm_srelu(call.a, call.b)
    assert call.check(engine).d.is_contiguous()


@on_engines("reference")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_quantized_tensors_mean_what_they_dequantize_to(engine, device, format):
    a, b = (cudnn_srelu.quantize(oracle.normal(rows, 96, seed=rows).float(), format) for rows in (40, 136))
    operands = {}
    for name, each in (("a", a), ("b", b)):
        values, scale = (
            oracle.dequantized(each.data, each.scales, oracle.FORMATS[format].block),
            each.global_scale.item(),
        )
        oracle.assert_equal(name, each.dequantize().double()[None], (values * scale).float())
        operands[name] = each, values, scale
    PlainCall(PlainCase(format, format, (40, 136, 96, 1), out_dtype=FP32), device, **operands).run().check(engine)
