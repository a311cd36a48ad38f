"""Gradients of the experts, the dense MLP's shortcuts, and the kernels behind both."""

import contextlib

import mlp_oracle as judge
import oracle
import pytest
import torch
from emulator import emulated
from mlp_oracle import EXPERTS, HIDDEN, assert_close, layers_of, mlp_weights, probabilities, routing, sample, variants

from cudnn_srelu import engine_config, quantize
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.formats import BF16, FORMATS, FP16, FP32
from cudnn_srelu.layer import gradients as gradient_gemms
from cudnn_srelu.layer.gradients import GroupedGradients, multiply_by_slope
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.problem import KNOWN_GPUS, Matrix
from cudnn_srelu.problem.auxiliary import GroupedDgrad, GroupedWgrad, Quantize, SreluSlope

TOKENS = 33
INPUT, DY = sample(TOKENS, HIDDEN, seed=0), sample(TOKENS, HIDDEN, seed=9)


def leaves_of(module):
    """The oracle's layers, and their tensors that stand for the module's parameters."""
    layers, leaves = layers_of(module), {}
    for name, _ in module.named_parameters():
        layer = layers[name.startswith("down")]
        leaves[name] = (layer.bias if name.endswith("bias") else layer.matrix).requires_grad_()
    return layers, leaves


def gradients_of(module, place, **inputs):
    inputs = {name: each.to(place, copy=True).requires_grad_(each.is_floating_point()) for name, each in inputs.items()}
    leaves = {name: each for name, each in inputs.items() if each.requires_grad} | dict(module.named_parameters())
    with oracle.PoisonedAllocations():
        found = torch.autograd.grad(module(*inputs.values()), list(leaves.values()), DY.to(place))
    assert [each.dtype for each in found] == [each.dtype for each in leaves.values()]
    return dict(zip(leaves, found, strict=True))


def check_experts(experts, place):
    index, weights = routing(TOKENS)
    index[3, 0], index[4, 1], index[7], index[9, 1], weights[5, 0] = EXPERTS, -1, EXPERTS + 2, index[9, 0], 0
    layers, wanted = leaves_of(experts)
    wanted |= {"x": INPUT.double().requires_grad_(), "weights": weights.double().requires_grad_()}
    judge.mixture(wanted["x"], index, wanted["weights"], *layers, experts.quantize_activations).backward(DY.double())

    x = INPUT.index_fill(0, torch.tensor(7), torch.nan)  # a token with no expert must reach no gradient
    got = gradients_of(experts, place, x=x, index=index, weights=weights)
    assert got.keys() == wanted.keys()
    for name, gradient in got.items():
        assert_close(gradient, wanted[name].grad, f"the gradient of {name}")
        assert "proj" not in name or not gradient[1].any(), "expert 1 is empty"
    assert not got["x"][7].any() and not got["weights"][7].any()
    return got, {"x": x, "index": index, "weights": weights}


def build_experts(format, quantized, bias=True, **options):
    weights = mlp_weights(EXPERTS, bias=bias)
    return SquaredReluExperts.from_weights(**weights, format=format, quantize_activations=quantized, **options)


@variants()
def test_experts_with_master_weights_give_the_same_right_gradients_every_time(place, format, quantized):
    experts = build_experts(format, quantized, master_weights=True).to(place)
    first, inputs = check_experts(experts, place)
    assert all(torch.equal(first[name], each) for name, each in gradients_of(experts, place, **inputs).items())


@pytest.mark.parametrize(("quantized", "awq"), [(False, False), (False, True), (True, False), (True, True)])
def test_frozen_and_calibrated_experts(quantized, awq):
    experts = build_experts("nvfp4", quantized, bias=awq)
    for layer in (experts.up_proj, experts.down_proj):
        layer.input_scale = 2.0 ** -torch.arange(3.0, 3 + EXPERTS) if quantized else None
        layer.pre_quant_scale = probabilities(EXPERTS, layer.shape[-1]) if awq else None
    check_experts(experts, "cpu")


def test_experts_on_the_portable_kernels():
    with emulated() as ran:
        check_experts(build_experts("nvfp4", False, master_weights=True).float(), "cpu")
    assert {"input_gradient_gemm", "weight_gradient_gemm", "squared_relu_backward", "gather", "combine"} <= ran.names


def test_frozen_experts_keep_nothing_but_their_inputs():
    experts, kept = build_experts("nvfp4", False), []
    given = [INPUT.clone().requires_grad_(), *routing(TOKENS)]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        experts(*given)
    own = (*given, *experts.buffers(), *experts.parameters())
    assert {each.data_ptr() for each in kept} == {each.data_ptr() for each in own}


@pytest.mark.parametrize("format", judge.FORMATS)
def test_master_experts_are_quantized_as_packed_ones_are(format):
    weights = mlp_weights(EXPERTS)
    weights["up"][2] *= 2.0**-20
    weights["down"][3] = 0
    packed, trained = (SquaredReluExperts.from_weights(**weights, format=format, master_weights=m) for m in (0, 1))
    y = trained(INPUT, *routing(TOKENS))
    assert torch.equal(y, packed(INPUT, *routing(TOKENS)))
    state = trained.pack().state_dict()
    assert state.keys() == packed.state_dict().keys()
    assert all(torch.equal(state[name], each) for name, each in packed.state_dict().items())


def test_no_tokens_give_zero_gradients():
    index, weights = routing(TOKENS)
    for module, others in (
        (build_experts("nvfp4", True, master_weights=True), (index[:0], weights[:0].requires_grad_())),
        (SquaredReluMLP(HIDDEN, 64, bias=True, master_weights=True), ()),
    ):
        with oracle.PoisonedAllocations():
            module(INPUT[:0].requires_grad_(), *others).sum().backward()
        assert not any(each.grad.any() for each in module.parameters())


def dense_gradients(mlp, place):
    """Ours and the oracle's, with no `prob`."""
    layers, wanted = leaves_of(mlp)
    wanted["x"] = INPUT.double().requires_grad_()
    judge.mlp(wanted["x"], *layers, mlp.quantize_activations).backward(DY.double())
    with record() as launches:
        got = gradients_of(mlp, place, x=INPUT)
    return [(name, got[name], each.grad) for name, each in wanted.items()], [each.problem for each in launches]


@variants()
def test_16_bit_hidden_values_spare_the_dense_step_a_gemm(place, format, quantized):
    options = {"format": format, "quantize_activations": quantized, "master_weights": True}
    gradients, problems = dense_gradients(SquaredReluMLP.from_weights(**mlp_weights(), **options).to(place), place)
    for name, got, wanted in gradients:
        assert_close(got, wanted, f"the gradient of {name}")
    assert sum(each.backward for each in problems) == (quantized and format != "nvfp4")


def test_allow_fp8_covers_the_gradient_gemms_where_that_is_faster(monkeypatch, tmp_path):
    assert gradient_gemms._fp8_is_faster(8192, 2560, 18432, 90)
    assert not gradient_gemms._fp8_is_faster(512, 2560, 18432, 90) and not gradient_gemms._fp8_is_faster(
        8192, 2560, 18432, 80
    )
    monkeypatch.setattr(gradient_gemms, "_fp8_is_faster", lambda *_: True)
    mlp = SquaredReluMLP.from_weights(**mlp_weights(), master_weights=True, allow_fp8=True)
    gradients, problems = dense_gradients(mlp, "cpu")
    assert [each.allow_fp8 for each in problems] == [True] * 6
    for name, got, wanted in gradients:
        # Up to three roundings to four bits lie behind a gradient, each of about 2.7 % in the mean square.
        assert (got - wanted).norm() < 2**-4 * wanted.norm(), name

    (tmp_path / "exact.yaml").write_text("version: 1\nexact: true\nrules: []\n")
    with engine_config(tmp_path / "exact.yaml"):
        assert len(dense_gradients(mlp, "cpu")[1]) == 2
    mlp.allow_fp8 = False
    assert len(dense_gradients(mlp, "cpu")[1]) == 2


@contextlib.contextmanager
def kernels_on(place, kernel):
    with emulated() if place == "cpu" else contextlib.nullcontext({kernel}) as ran, oracle.PoisonedAllocations():
        yield
    assert kernel in ran


PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ENDS = [0, 3, 3, 140, 150]  # two empty groups, one of two tiles, and ten rows in none
GROUPS = [slice(start, end) for start, end in zip([0, *ENDS], ENDS, strict=False)]


def assert_rounded_sum(got, left, right):
    """Within a rounding of the result, and of an operand's for fp16, and fp32's of the sum."""
    wanted, unit = left @ right, torch.finfo(got.dtype).eps / 2
    slack = unit * wanted.abs() + max(2.0**-18, unit * (got.dtype == torch.float16)) * (left.abs() @ right.abs())
    oracle.assert_within(
        "the product", got.cpu().double()[None], oracle.Interval(*(wanted[None] + s * slack for s in (-1, 1)))
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("format", "dtype", "columns"),
    [("nvfp4", torch.bfloat16, 138), ("mxfp4", torch.float16, 160), ("mxfp8", torch.bfloat16, 72)],
)
def test_the_grouped_gemms(place, format, dtype, columns):
    dy, x = sample(160, 70, seed=1, dtype=dtype), sample(160, columns, seed=2, dtype=dtype)
    dy[ENDS[-1] :] = x[ENDS[-1] :] = torch.nan
    scales = probabilities(len(ENDS)) / 64 if format == "nvfp4" else None
    weights = quantize(sample(len(ENDS), 70, columns, seed=3), format, global_scale=scales)
    ends = torch.tensor(ENDS, dtype=torch.int32, device=place)
    with kernels_on(place, "input_gradient_gemm"):
        dx = GroupedGradients(ends).dgrad(dy.to(place), weights.to(place))
    with kernels_on(place, "weight_gradient_gemm"):
        dw = GroupedGradients(ends).wgrad(dy.to(place), x.to(place), torch.float32)
    assert dx[ENDS[-1] :].isnan().all()
    for rows, matrix, gradient in zip(GROUPS, judge.values_of(weights), dw, strict=True):
        assert_rounded_sum(dx[rows], dy[rows].double(), matrix)
        assert_rounded_sum(gradient, dy[rows].double().T, x[rows].double())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("shape", [(256, 128), (70, 301)])
def test_quantizing_a_transpose(place, shape):
    values = sample(*shape, seed=1)
    with kernels_on(place, "quantize_columns"):
        got = quantize(values.to(place).T, "mxfp8")
    assert torch.equal(judge.values_of(got), judge.block_quantized(values.T.double(), "mxfp8"))
    assert torch.equal(got.scales.view(torch.uint8).cpu(), quantize(values.T, "mxfp8").scales.view(torch.uint8))


@pytest.mark.parametrize("place", PLACES)
def test_the_slope_comes_from_the_activated_values(place):
    gradient, activated = sample(3, 2100, seed=1), sample(3, 2100, seed=2).relu().square()
    with kernels_on(place, "multiply_by_slope"):
        got = multiply_by_slope(gradient.to(place, copy=True), activated.to(place))
    wanted = 2 * activated.double().sqrt() * gradient.double()
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=2.0**-8 + 2.0**-20, atol=0)


@pytest.mark.parametrize(
    ("arch", "format", "element"), [(86, "mxfp8", FP16), (90, "nvfp4", BF16), (100, "mxfp4", BF16)]
)
def test_the_kernels_fit_and_use_the_tensor_cores(arch, format, element):
    from cudnn_srelu.engines.triton import build

    device, counts, format = KNOWN_GPUS[arch], range(24000, 24577), FORMATS[format]
    dy, x = (Matrix.compact(element, 1, columns) for columns in (2688, 1856))
    transposed = Quantize(range(2688, 2689), 8192, 1, Matrix(element, (1, 2688, 0)), FORMATS["mxfp8"], 0, False)
    assert build(SreluSlope(counts, 18432, 1, BF16), device, {}).launches
    assert build(transposed, device, {}).launches
    for task in (
        GroupedDgrad(counts, 1856, 128, 2688, dy, format, 16, 128),
        GroupedDgrad(counts, 138, 128, 2688, dy, format, 16, 128),  # rows of no whole words
        GroupedWgrad(counts, 2688, 128, 1856, dy, x, FP32),
    ):
        ptx = build(task, device, {}).launches[-1].binary.asm["ptx"]
        assert {86: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}[arch] in ptx
