"""Exactness at the edges: every code and scale, NaN, range, rounding and the width of the accumulator."""

import oracle
import pytest
import torch
from gemm_calls import Call, Case, assert_all, both_regimes, label, on_engines, ones
from oracle import BF16, CODES, E4M3, E5M2, FORMATS, FP16, FP32, Interval, Operand

from cudnn_srelu.planning import pinned

few_and_many_rows = pytest.mark.parametrize("m", [16, 320], ids=["few_rows", "many_rows"])


def every_code_under_every_scale(name):
    """A row of all the finite codes for each finite scale; a row's blocks take that scale and the next ones."""
    format = FORMATS[name]
    codes = torch.arange(256) % len(CODES[format.element])
    finite_scales = 255 if format.scale == oracle.E8M0 else 127
    scale_codes = (torch.arange(256)[:, None] + torch.arange(256 // format.block)) % finite_scales
    # Each row starts one code further on, so that a code meets every position of a word.
    codes = torch.stack([codes.roll(row % 16 if format.element == oracle.E2M1 else 0) for row in range(256)])
    operand = Operand(format, codes[None].to(torch.uint8), scale_codes[None].to(torch.uint8))
    operand.codes[~operand.values.float().isfinite()] = 0
    return operand


def rows_of(operand, rows):
    return Operand(operand.format, operand.codes[:, rows].clone(), operand.scale_codes[:, rows].clone())


@pytest.mark.parametrize("rows", [16, 256], ids=["few_rows", "many_rows"])
@pytest.mark.parametrize(("format", "dtype"), [*((name, FP32) for name in FORMATS), ("mxfp4", BF16)], ids=label)
def test_an_identity_operand_returns_the_other_bit_for_bit(engine, device, format, dtype, rows):
    operand = every_code_under_every_scale(format)
    values = operand.values
    # Only E8M0's lowest scales take an FP8 value between two of bf16's subnormals, where either neighbour will do.
    decoded = Interval(oracle.rounded(values, BF16, torch.floor), oracle.rounded(values, BF16, torch.ceil))
    # The identity is scaled so that no product is subnormal: each pass judges the values that it keeps normal.
    for gain in (1.0,) if format == "nvfp4" else (1.0, 2.0**64):
        identity = oracle.operand(format, torch.eye(256)[None], gain)
        wanted = decoded.times(gain)
        judged = (values == 0) | ((values * gain).abs() >= oracle.TINY) & ((values * gain).abs() < 2.0**128)
        for start in range(0, 256, rows):
            part = slice(start, start + rows)
            case = Case(format, (rows, 256, 256, 1), dtype, dtype, alpha=1.0)
            as_a = Call(case, device, rows_of(operand, part), identity).wrap().values("c")
            oracle.assert_within(
                f"A[{start}:] * {gain}", as_a, Interval(*(end[:, part] for end in wanted)), judged[:, part]
            )
            as_b = Call(case, device, rows_of(identity, part), operand).wrap().values("c").mT
            oracle.assert_within(
                f"B[:, {start}:] * {gain}", as_b, Interval(*(end[..., part] for end in wanted)), judged[..., part]
            )


@both_regimes
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"])
def test_nan_reaches_exactly_the_rows_and_columns_that_use_it(engine, device, format, size):
    m, n, k, _ = size
    a, b = oracle.random_operand(format, m, k, seed=0), oracle.random_operand(format, n, k, seed=1)
    a.scale_codes[0, 1, 0] = b.scale_codes[0, 300, -1] = 0xFF
    # A NaN scale counts even over a block of zeros.
    a.codes[0, 4, -32:] = b.codes[0, 5, :32] = 0
    a.scale_codes[0, 4, -1] = b.scale_codes[0, 5, 0] = 0x7F if format == "nvfp4" else 0xFF
    fp8 = format.startswith("mxfp8")
    if fp8:
        a.codes[0, m - 1, 77], b.codes[0, 130, 401], b.codes[0, n - 1, k - 1] = 0x7F, 0xFF, 0x7F
    call = Call(Case(format, size, amax=not fp8), device, a, b).execute().check(engine)
    nan = call.values("c")[0].isnan()
    assert (nan.all(dim=1).sum(), nan.all(dim=0).sum()) == ((3, 4) if fp8 else (2, 2))


@few_and_many_rows
def test_sfd_and_amax_skip_nan(engine, device, m):
    b = oracle.random_operand("mxfp8", 96, 128, seed=1)
    b.codes[0, 7, 3] = 0x7F
    b.scale_codes[0, 32:64, 1] = 0xFF
    Call(Case("mxfp8", (m, 96, 128, 1), d_dtype=E4M3), device, b=b).execute().check(engine)


@both_regimes
@pytest.mark.parametrize("wide", ["a", "b"])
@pytest.mark.parametrize("binades", [11, 14, 15, 17, 28, 29, 31, 60])
def test_mxfp4_rows_whose_scales_span_many_binades(engine, device, size, wide, binades):
    """Their large blocks meet zeros, so the tiny ones decide the result."""
    m, n, k, _ = size
    operands = {
        name: oracle.random_operand("mxfp4", rows, k, seed=seed)
        for seed, (name, rows) in enumerate([("a", m), ("b", n)])
    }
    spanning, other = operands[wide], operands["b" if wide == "a" else "a"]
    rows = [1, 2, 11, -1] if binades % 2 else slice(None)
    lowest = spanning.scale_codes[0, rows].amin(dim=-1)
    for block in (1, k // 32 - 1):
        spanning.scale_codes[0, rows, block] = lowest + binades
        other.codes[..., 32 * block : 32 * block + 32] = 0
    Call(Case("mxfp4", size), device, **operands).wrap().check(engine)


@few_and_many_rows
@pytest.mark.parametrize("wide", ["a", "b"])
def test_mxfp4_keeps_each_bit_of_a_rows_smallest_block(engine, device, m, wide):
    """Row r spans r % 40 binades; each result is one product, so it is exact on any tensor core."""
    rows, others = (m, 320) if wide == "a" else (320, m)
    for first in range(0, 40, rows):
        spanning = oracle.random_operand("mxfp4", rows, 128, seed=0)
        spanning.scale_codes[0] = 127
        spanning.scale_codes[0, :, 2] += ((first + torch.arange(rows)) % 40).to(torch.uint8)
        selector = oracle.operand("mxfp4", torch.eye(128)[None, 7 * torch.arange(others) % 128])
        a, b = (spanning, selector) if wide == "a" else (selector, spanning)
        assert_all(Call(Case("mxfp4", (m, 320, 128, 1), alpha=1.0), device, a, b).wrap(), c=a.values @ b.values.mT)


@few_and_many_rows
def test_mxfp4_zero_blocks_and_zero_rows_may_have_any_scale(engine, device, m):
    a, b = oracle.random_operand("mxfp4", m, 256, seed=0), oracle.random_operand("mxfp4", 144, 256, seed=1)
    for operand in (a, b):
        operand.codes[:, :, 32:64], operand.codes[:, :, 128:160], operand.codes[:, 3] = 0, 8, 0  # 8 is minus zero
        operand.scale_codes[:, :, 1], operand.scale_codes[:, :, 4] = 0, 254
    Call(Case("mxfp4", (m, 144, 256, 1)), device, a, b).wrap().check(engine)


@few_and_many_rows
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("shift", [-100, 100])
def test_huge_scales_cancel_tiny_ones(engine, device, format, m, shift):
    a, b = oracle.random_operand(format, m, 256, seed=0), oracle.random_operand(format, 144, 256, seed=1)
    a.scale_codes, b.scale_codes = (a.scale_codes.int() + shift).byte(), (b.scale_codes.int() - shift).byte()
    Call(Case(format, (m, 144, 256, 1)), device, a, b).wrap().check(engine)


def cancelling(m, k, large, small, dtype, device):
    """Ones times an A whose `large` blocks are 2^12, the last of them negative, and whose `small` ones are 1/2."""
    elements, scales = torch.zeros(1, m, k // 32, 32), torch.ones(k // 32)
    elements[:, :, small], elements[:, :, large[0]], elements[:, :, large[1]] = 0.5, 4, -4
    scales[list(large)] = 2.0**10
    a, b = oracle.operand("mxfp4", elements.flatten(2), scales), oracle.operand("mxfp4", torch.ones(1, 144, k))
    return Call(Case("mxfp4", (m, 144, k, 1), dtype, dtype, alpha=1.0), device, a, b).wrap()


@few_and_many_rows
def test_partial_sums_reach_fp32_within_128_of_k(engine, device, m):
    assert_all(cancelling(m, 1024, (0, 31), slice(8, 24), BF16, device), c=256.0)


@few_and_many_rows
def test_fp32_outputs_keep_every_partial_sum_in_fp32(engine, device, m):
    assert_all(cancelling(m, 128, (0, 3), slice(1, 3), FP32, device), c=32.0)


@few_and_many_rows
def test_exact_keeps_every_partial_sum_in_fp32(engine, device, m):
    with pinned(engine, exact=True):
        assert_all(cancelling(m, 128, (0, 3), slice(1, 3), BF16, device), c=32.0)


@pytest.mark.parametrize("amax", [True, False])
def test_d_comes_from_the_unrounded_c(engine, device, amax):
    alpha = 1 + 2**-9
    call = ones(Case("nvfp4", (4, 16, 32, 1), BF16, FP32, alpha=alpha, amax=amax), device).execute()
    assert_all(call, c=32.0, d=(32 * alpha) ** 2)


@few_and_many_rows
def test_ties_round_to_even_and_amax_is_not_rounded(engine, device, m):
    prob = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8]).repeat(m // 2)[:, None]
    call = ones(Case("nvfp4", (m, 16, 32, 1), alpha=1.0), device, prob).execute()
    assert_all(call, d=torch.tensor([1024.0, 1040.0]).repeat(m // 2)[:, None], amax=1036.0)


def test_fp16_overflows_to_infinity(engine, device):
    prob = torch.tensor([[65519.0], [65520.0], [-1e6]]) / 1024
    call = ones(Case("nvfp4", (3, 16, 32, 1), FP16, FP16, alpha=1.0), device, prob).execute()
    assert_all(call, d=[[65504.0], [torch.inf], [-torch.inf]], amax=1e6)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
def test_fp8_c_saturates(engine, device, dtype):
    call = Call(Case("mxfp8_e5m2", (13, 144, 128, 1), dtype, dtype, alpha=1e5), device).execute().check(engine)
    assert call.values("c").aminmax() == (-torch.finfo(dtype).max, torch.finfo(dtype).max)


@few_and_many_rows
def test_sfd_rounds_up_only_past_a_power_of_two(engine, device, m):
    prob = torch.tensor([448.0, 449.0, 447.0, -896.0]).repeat(m // 4)[:, None] / 1024
    call = ones(Case("mxfp8", (m, 64, 32, 1), d_dtype=E4M3, alpha=1.0, norm_const=1.0), device, prob).execute()
    scales = oracle.read_scales(call.outputs["sfd_tensor"], 1, m, 2)
    oracle.assert_equal("SFD", scales, torch.tensor([1, 2, 1, 2]).repeat(m // 4)[:, None])
    assert_all(call, d=torch.tensor([448, 224, 448, -448]).repeat(m // 4)[:, None])


@on_engines("reference", "triton", "mma", "hopper")
@few_and_many_rows
def test_sfd_follows_tiny_and_huge_blocks(engine, device, m):
    prob = 2 ** torch.linspace(-100, 100, m)[:, None]
    Call(Case("mxfp8", (m, 96, 128, 1), d_dtype=E4M3), device, prob=prob).execute().check(engine)
