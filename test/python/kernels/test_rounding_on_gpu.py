"""The Hopper method "round", element by element against float64 on operands that the oracle rounds.

Thousands of products in the FP8 tensor cores leave a sum uncertain by a few percent, which is also what rounding the
operands changes. So each kernel meets thinned rows as well, whose sums show every bit of both operands.
"""

from dataclasses import replace

import mlp_oracle as judge
import oracle
import pytest
import torch
from gemm_calls import PlainCall, PlainCase, label, packed, same_bits
from oracle import BF16, E4M3, FORMATS, FP16, FP32
from rounding_support import allowed, hopper, layer_intervals, plain, rounding, thinned

from cudnn_srelu.api import gemm_dsrelu
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.planning import pinned

pytestmark = pytest.mark.gpu

RAGGED = (150, 424, 1184, 2)
# The tests at the edges share one kernel for each format.
LINEAR = PlainCase(BF16, size=(150, 424, 1024, 1), prob=False, alpha=1.0, activation=None, out_dtype=FP32)
TILE = {"tile_m": 80, "tile_n": 128, "chunk": 128, "splits": 1}
each_kind_of_scale = pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])


def thinned_a(case, device):
    m, _, k, l = case.size
    batches = l if case.offsets is None else 1
    if not isinstance(case.a, str):
        return plain(thinned(oracle.normal(batches, m, k, seed=11), 8), case.a, device)
    a = oracle.random_operand(case.a, m, k, batches, seed=11)
    a.codes = thinned(a.codes, 8)
    return packed(case.a, a, device, torch.ones(batches).squeeze(0) if case.a == "nvfp4" else 1.0), a.values, 1.0


def linear(format, device, a=None, b=None, size=LINEAR.size):
    """Checks the product of `(1, M, K)` values and an Operand, and returns the call."""
    a = None if a is None else plain(a, BF16, device)
    b = None if b is None else (packed(format, b, device), b.values, 1.0)
    return allowed(PlainCall(replace(LINEAR, b=format, size=size), device, a, b)).run().check("hopper")


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        (PlainCase(BF16, "nvfp4", RAGGED, bias=True, return_c=True), (96, 256, 128, 1)),
        (PlainCase(FP16, "mxfp4", (21, 9001, 1570, 1), view="offset"), (40, 64, 256, 8)),
        (PlainCase("nvfp4", "nvfp4", RAGGED, masked_m=(131, 0)), (64, 192, 256, 2)),
        (PlainCase("mxfp8", "mxfp8", (700, 424, 1171, 1), out_format="mxfp8"), (256, 128, 128, 4)),
        (PlainCase("mxfp4", "mxfp4", (300, 424, 416, 4), offsets=(7, 7, 224, 291), bias=True), (208, 128, 256, 1)),
        (PlainCase(BF16, "mxfp8", RAGGED, masked_m=(0, 149)), (8, 128, 128, 3)),
    ],
    ids=label,
)
def test_forward(case, tile):
    with rounding(**dict(zip(TILE, tile, strict=True))) as device:
        for a in (thinned_a(case, device), None):
            call = allowed(PlainCall(case, device, a)).run().check("hopper")
        if case.masked_m is None and case.offsets is None and case.out_format is None:
            assert same_bits(call.d, call.run().d)


@pytest.mark.parametrize(("format", "tile_m", "chunk"), [("mxfp4_16", 40, 256), ("mxfp8_e5m2", 208, 128)])
def test_backward(format, tile_m, chunk):
    case = PlainCase(BF16, format, RAGGED, bias=True)
    (m, n, _, l), grad = RAGGED, oracle.normal(2, *RAGGED[:2], seed=3).bfloat16()
    with rounding(tile_m=tile_m, tile_n=128, chunk=chunk, splits=2) as device:
        for a in (thinned_a(case, device), None):
            call = allowed(PlainCall(case, device, a))
            options = {name: call.options[name] for name in ("prob", "alpha", "bias", "allow_fp8")}
            with oracle.PoisonedAllocations():
                d, dprob = gemm_dsrelu(call.a, call.b, grad.to(device), **options)
            sums = oracle.product(call.a_values, call.b_values, "unpromoted")
            wanted_d, wanted_dprob = oracle.backward(sums, grad.double(), call.prob, call.factor, call.bias)
            oracle.assert_stored("D", d.view(l, m, n).permute(1, 2, 0), wanted_d)
            oracle.assert_stored("dprob", dprob.T[:, None], wanted_dprob)


@each_kind_of_scale
def test_a_row_has_its_own_scale_and_keeps_its_nan(format):
    m, _, k, _ = LINEAR.size
    a = thinned(oracle.normal(1, m, k, seed=0), 8)
    with rounding(**TILE) as device:
        before = linear(format, device, a).d
        changed = torch.arange(0, m, 3)
        a[0, changed] *= 2.0 ** (30 * (changed % 9 // 3 - 1))[:, None]
        a[0, 9], a[0, 12, 700], a[0, 15, 0], a[0, 147, -1] = 0, torch.nan, torch.inf, -torch.inf
        after = linear(format, device, a).d
    assert after.isnan().any(1).nonzero().flatten().tolist() == [12, 15, 147]
    assert not after[9].any()
    assert same_bits(before[1::3], after[1::3]) and same_bits(before[2::3], after[2::3])


@each_kind_of_scale
def test_every_weight_is_rounded_once_under_any_scale(format):
    """A's rows pick single weights. Some scales are zero, subnormal, or far below their row's largest."""
    _, n, k, _ = LINEAR.size
    b = oracle.random_operand(format, n, k, seed=0)
    draws = oracle.uniform(*b.scale_codes.shape, seed=1)
    b.scale_codes = (127 * draws if FORMATS[format].scale == E4M3 else 140 - 36 * draws).to(torch.uint8)
    b.scale_codes[0, :, 3], b.codes[0, 5], b.scale_codes[0, 7, 9] = 0, 0, oracle.POISON
    with rounding(**TILE) as device:
        d = linear(format, device, torch.eye(k)[None], b, (k, n, k, 1)).d
    assert d.isnan().any(0).nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("tile", [(16, 64, 256, 1), (40, 128, 128, 1), (72, 256, 128, 3)], ids=label)
def test_a_short_mxfp4_tile_follows_each_rows_largest_scale(tile):
    """Rows whose scales rise, fall or wander over 28 binades keep every weight, whenever their largest comes."""
    _, n, k, _ = LINEAR.size
    b = oracle.random_operand("mxfp4", n, k, seed=0)
    shifts = (28.99 * oracle.uniform(*b.scale_codes.shape, seed=1)).int()
    shifts[0, ::3], shifts[0, 1::3] = shifts[0, ::3].sort().values, shifts[0, 1::3].sort(descending=True).values
    b.scale_codes = (shifts + 60 + torch.arange(n)[:, None] % 100).to(torch.uint8)
    b.scale_codes[0, 7, 9] = oracle.POISON
    # A first chunk of zeros under the smallest scale, so that the next one raises it past fp32's range.
    b.codes[0, 99, :256], b.scale_codes[0, 99, :8] = 0, 0
    with rounding(**dict(zip(TILE, tile, strict=True))) as device:
        d = linear("mxfp4", device, torch.eye(k)[None], b, (k, n, k, 1)).d
    assert d.isnan().any(0).nonzero().flatten().tolist() == [7]


@each_kind_of_scale
def test_a_row_of_32768_is_within_2_to_the_minus_7_of_its_norm(format):
    with rounding(**TILE) as device:
        call = linear(format, device, size=(20, 424, 32768, 1))
    wanted = (call.a_values @ call.b_values.mT * call.factor)[0]
    errors = (oracle.decode(call.d) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.max() <= 2.0**-7


def test_without_permission_or_under_exact_nothing_is_rounded():
    call = PlainCall(replace(LINEAR, size=(2048, 2048, 1024, 1)), hopper())
    with record() as launches:
        today = call.run().check("hopper").d
        off, on = call.function(allow_fp8=False), call.function(allow_fp8=True)
        with pinned("hopper", exact=True):
            exact = call.function(allow_fp8=True)
    usual, *methods = (selection.knobs["method"] for *_, selection in launches)
    assert usual in ("decode", "direct") and methods == [usual, "round", usual]
    assert same_bits(today, off) and same_bits(today, exact) and not same_bits(today, on)


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", BF16), ("mxfp8", FP16)], ids=label)
def test_an_mlp(format, dtype):
    weights = judge.mlp_weights(hidden=160, intermediate=296)
    with torch.no_grad(), rounding(**TILE) as device:
        mlp = SquaredReluMLP.from_weights(**weights, format=format, allow_fp8=True).to(device)
        for tokens in (19, 150):
            x, prob = thinned(judge.sample(1, tokens, 160, seed=tokens, dtype=dtype), 2), judge.probabilities(tokens)
            with oracle.PoisonedAllocations():
                y = mlp(x[0].to(device), prob.to(device))
            wanted, is_certain = layer_intervals(mlp, x, prob.double()[:, None])
            assert is_certain.double().mean() > 0.9
            oracle.assert_stored("y", y[..., None], wanted, is_certain)


def test_experts():
    weights = judge.mlp_weights(judge.EXPERTS)
    with torch.no_grad(), rounding(**TILE) as device:
        experts = SquaredReluExperts.from_weights(**weights, allow_fp8=True).to(device)
        for tokens in (21, 300):
            x, (ids, shares) = thinned(judge.sample(1, tokens, judge.HIDDEN, seed=0), 2), judge.routing(tokens)
            ids[::5, 1] = -1
            with oracle.PoisonedAllocations():
                y = experts(x[0].to(device), ids.to(device), shares.to(device))
            low, high, is_certain = 0, 0, True
            for expert in range(judge.EXPERTS):
                share = (shares.double() * (ids == expert)).sum(1, keepdim=True)
                part, its_certainty = layer_intervals(experts, x, expert=expert, row_weights=share)
                low, high = low + oracle.rounded(part.low, BF16), high + oracle.rounded(part.high, BF16)
                is_certain = is_certain & (its_certainty | (share == 0))
            assert is_certain.double().mean() > 0.9
            oracle.assert_stored("y", y[..., None], oracle.Interval(low, high).after(1), is_certain)
