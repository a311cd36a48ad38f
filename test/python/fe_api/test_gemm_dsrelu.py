"""The backward fusion: `GemmDsreluSm100` and its wrapper."""

from dataclasses import replace

import oracle
import pytest
import torch
from gemm_calls import (
    FEW_ROWS,
    MANY_ROWS,
    SMALL,
    Call,
    Case,
    PlainCall,
    PlainCase,
    assert_all,
    batched,
    both_regimes,
    label,
    on_engines,
    ones,
)
from oracle import BF16, E4M3, E5M2, FP16, FP32

from cudnn_srelu.api import gemm_dsrelu


@pytest.mark.parametrize(
    "case",
    [
        Case("nvfp4", batched(MANY_ROWS, 2), FP32, FP32),
        Case("mxfp4", batched(MANY_ROWS, 2)),
        Case("mxfp4", FEW_ROWS, FP16, FP16, alpha=-0.5),
        Case("mxfp8", MANY_ROWS, BF16, E4M3),
        Case("mxfp8_e5m2", batched(FEW_ROWS, 2), FP32, E5M2, amax=False),
        Case("mxfp8", (131, 281, 331, 2), majors="mnm", view="offset", scale_layout="rows"),
    ],
    ids=label,
)
def test_class(engine, device, case):
    call = Call(replace(case, backward=True), device)
    gradient = oracle.memory_of(call.inputs["c_tensor"])
    call.execute().check(engine)
    assert torch.equal(gradient, oracle.memory_of(call.inputs["c_tensor"]))


@both_regimes
def test_wrapper(engine, device, size):
    call = Call(Case(size=size, backward=True), device).wrap().check(engine)
    assert list(call.wrapper().keys()) == ["d_tensor", "dprob_tensor", "amax_tensor", "sfd_tensor"]
    assert (call.outputs["dprob_tensor"].shape, call.outputs["dprob_tensor"].dtype) == ((size[0], 1, 1), FP32)
    assert "amax_tensor" in call.outputs


def test_dprob_does_not_depend_on_prob(engine, device):
    call = ones(Case(size=(3, 560, 32, 1), alpha=0.5, backward=True), device, [[0.0], [1.0], [2.5]])
    call.inputs["c_tensor"].fill_(-0.25)
    assert_all(call.execute(), d=[[0.0], [-8.0], [-20.0]], dprob=-64.0 * 560, amax=20.0)


@pytest.mark.parametrize("size", [(0, 128, 128, 1), (8, 0, 128, 1)], ids=label)
def test_an_empty_axis(engine, device, size):
    assert_all(Call(Case(size=size, backward=True), device).execute(), dprob=0.0, amax=0.0)
    Call(Case(size=FEW_ROWS, backward=True), device).wrap().check(engine)


@on_engines("reference")
def test_it_is_the_gradient_of_the_forward_equations(engine, device):
    call = Call(Case("mxfp4", SMALL, FP32, FP32, backward=True), device).execute()
    x = (call.case.alpha * call.a.values @ call.b.values.mT).requires_grad_()
    prob = oracle.read(call.inputs["prob_tensor"]).requires_grad_()
    (prob * x.relu() ** 2 * oracle.read(call.inputs["c_tensor"])).sum().backward()
    torch.testing.assert_close(call.values("d").float(), x.grad.float())
    torch.testing.assert_close(call.values("dprob"), prob.grad, rtol=0, atol=1e-5 * prob.grad.abs().max())


@on_engines("reference", "emulated", "triton", "mma", "hopper")
def test_the_function_with_experts(engine, device):
    """Each expert has its own global scale and bias, one is empty, and the last rows have none."""
    call = PlainCall(PlainCase(BF16, "nvfp4", (45, 72, 96, 3), offsets=(18, 18, 40), bias=True), device)
    valid, options = call.routing.valid, {name: call.options[name] for name in ("prob", "alpha", "bias", "offsets")}
    grad = oracle.normal(1, 45, 72, seed=9).where(valid, torch.nan).to(BF16)
    with oracle.PoisonedAllocations():
        d, dprob = gemm_dsrelu(call.a, call.b, grad[0].to(device), **options)
    sums = call.routing.sums(call.a_values, call.b_values, fp8_cores=False)
    wanted_d, wanted_dprob = oracle.backward(sums, grad.double(), call.prob, call.factor, call.bias)
    oracle.assert_stored("D", d[..., None], wanted_d, valid)
    oracle.assert_stored("dprob", dprob[:, None, None], wanted_dprob.map(lambda end: end.where(valid, 0.0)))
