"""`gemm_srelu` among torch's habits: leading axes, and tensors that require a gradient."""

import warnings

import pytest
import torch
from oracle import bits, normal, uniform
from torch._dynamo.testing import CompileCounterWithBackend

from cudnn_srelu import gemm_srelu, quantize
from cudnn_srelu.nn import BlockScaledLinear, SquaredReluExperts, SquaredReluMLP

N, K = 64, 32
W = quantize(normal(N, K, seed=0), "nvfp4")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr("cudnn_srelu.api.gemm._warned", False)


@pytest.mark.parametrize("leading", [(), (1, 5), (3, 5), (2, 1, 3), (2, 0)])
def test_leading_axes_are_rows(leading):
    rows = torch.Size(leading).numel()
    x, prob, bias = normal(rows, K, seed=1).bfloat16(), uniform(rows, seed=2).float(), normal(N, seed=3).float()
    wanted = gemm_srelu(x, W, prob=prob, bias=bias, return_c=True)
    got = gemm_srelu(x.view(*leading, K), W, prob=prob.view(leading), bias=bias, return_c=True)
    for result, flat in zip(got, wanted, strict=True):
        assert torch.equal(result, flat.view(*leading, N))


def test_leading_axes_may_have_any_strides():
    x, prob = normal(5, 3, K, seed=1).bfloat16().transpose(0, 1), uniform(5, 3, seed=2).float().T
    wanted = torch.stack([gemm_srelu(rows, W, prob=weights) for rows, weights in zip(x, prob, strict=True)])
    assert torch.equal(gemm_srelu(x, W, prob=prob), wanted)


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 1), (3, 1, 5)])
def test_the_scales_of_fp8_rows_follow(shape):
    x, w = (normal(rows, K, seed=rows).to(torch.float8_e4m3fn) for rows in (15, N))
    scale = uniform(15, seed=2).float()
    got = gemm_srelu(x.view(3, 5, K), w, a_scale=scale.view(shape))
    assert torch.equal(got, gemm_srelu(x, w, a_scale=scale).view(3, 5, N))


@pytest.mark.parametrize("batches", [1, 3])
def test_a_quantized_result_is_batched(batches):
    x = normal(batches, 5, K, seed=1).bfloat16()
    got, flat = (gemm_srelu(a, W, out_format="nvfp4", out_global_scale=0.5) for a in (x, x.flatten(0, 1)))
    assert torch.equal(got.dequantize(), flat.dequantize().view(batches, 5, N))


def test_one_batch_can_still_be_masked():
    x = normal(1, 5, K, seed=1).bfloat16()
    got = gemm_srelu(x, W, masked_m=torch.tensor([3], dtype=torch.int32))
    assert torch.equal(got[0, :3], gemm_srelu(x[0, :3], W))


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((), {}, r"a has shape \(\); it must be \(\.\.\., K\)"),
        ((3, 5, K), {"prob": torch.ones(5, 3)}, r"prob is of shape \(5, 3\); it must be \(3, 5\)"),
        ((2, 3, 5, K), {"out_format": "mxfp8"}, r"it must be \(M, K\) or \(L, M, K\)"),
    ],
)
def test_what_cannot_follow_is_refused(shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        gemm_srelu(torch.ones(shape, dtype=torch.bfloat16), W, **options)


def test_one_graph_serves_all_leading_sizes():
    def call(x, prob):
        return gemm_srelu(x, W, prob=prob), gemm_srelu(x, W, out_format="mxfp8").data

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    for leading in ((3, 5), (4, 7)):
        x, prob = normal(*leading, K, seed=1).bfloat16(), uniform(*leading, seed=2).float()
        for got, wanted in zip(compiled(x, prob), call(x, prob), strict=True):
            assert torch.equal(bits(got), bits(wanted))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_lost_gradient_warns_once(compiled, recwarn):
    counter = CompileCounterWithBackend("eager")
    call = torch.compile(gemm_srelu, fullgraph=True, backend=counter) if compiled else gemm_srelu
    x, bias = normal(4, K, seed=1).bfloat16(), torch.zeros(N, requires_grad=True)
    for _ in range(3):
        assert not call(x, W, bias=bias).requires_grad
    assert sum("requires a gradient" in str(each.message) for each in recwarn) == 1
    assert counter.frame_count == compiled


@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_warns_where_no_gradient_is_lost(compiled):
    x, mlp = normal(4, K, seed=1).bfloat16().requires_grad_(), SquaredReluMLP(K, N, master_weights=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*requires a gradient")
        gemm_srelu(x.detach(), W)
        with torch.no_grad():
            gemm_srelu(x, W)
        ids = torch.tensor([[0], [1], [1], [0]])
        SquaredReluExperts(2, K, N)(BlockScaledLinear(K, K)(x), ids, torch.ones(4, 1)).sum().backward()
        (torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp)(x).sum().backward()
    assert x.grad.any()
