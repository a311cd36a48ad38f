"""The dense MLP: results, launches, gradients and refusals."""

import mlp_oracle as judge
import pytest
import torch
from mlp_oracle import HIDDEN, INTERMEDIATE, assert_close, layers_of, mlp_weights, probabilities, sample, variants

from cudnn_srelu import quantize
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.nn import SquaredReluMLP

INPUT = sample(3, 11, HIDDEN, seed=0)


def build(format="nvfp4", quantized=False, **options):
    return SquaredReluMLP.from_weights(**mlp_weights(), format=format, quantize_activations=quantized, **options)


def calibrate(mlp, input_scales, awq):
    for seed, layer in enumerate((mlp.up_proj, mlp.down_proj)):
        layer.input_scale = torch.tensor(0.037 * (seed + 1)) if input_scales else None
        layer.pre_quant_scale = probabilities(layer.shape[-1], seed=seed) if awq else None
    return mlp


@variants()
def test_output_matches_the_equations_in_two_gemms(place, format, quantized):
    mlp, prob = build(format, quantized).to(place), probabilities(3, 11)
    with torch.no_grad(), record() as launches:
        y = mlp(INPUT.to(place), prob.to(place))
    assert y.dtype == torch.bfloat16
    assert_close(y, judge.mlp(INPUT.double(), *layers_of(mlp), quantized, prob.double()))
    (up, _, first), (down, _, second) = launches
    assert (up.sfa is not None, down.sfa is not None) == (quantized, quantized)
    assert (up.sfd is not None) == (quantized and format != "nvfp4")
    assert [each.engine == "reference" for each in (first, second)] == [place == "cpu"] * 2


def test_16_bit_activations_need_nothing_but_the_gemms_and_views(monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Work(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                work.append(func)
            return func(*args, **(kwargs or {}))

    mlp, prob, work = build(), probabilities(3, 11), []
    monkeypatch.setattr("cudnn_srelu.engines.reference.gemm.ReferencePlan.launch", lambda *_: work.append("gemm"))
    with Work():
        mlp(INPUT, prob)
    assert work == ["gemm", "gemm"]


@pytest.mark.parametrize("format", judge.FORMATS)
def test_weights_are_the_quantized_ones_that_were_given(format):
    weights = mlp_weights()
    up, down = layers_of(build(format))
    for layer, name in ((up, "up"), (down, "down")):
        torch.testing.assert_close(
            layer.matrix, judge.block_quantized(weights[name].double(), format), rtol=1e-6, atol=0
        )
        assert torch.equal(layer.bias, weights[f"{name}_bias"].double())


@pytest.mark.parametrize(("quantized", "awq"), [(True, False), (True, True), (False, True)])
def test_calibrated_scales_are_used(quantized, awq):
    mlp = calibrate(build("nvfp4", quantized), input_scales=True, awq=awq)
    with record() as launches:
        y = mlp(INPUT)
    assert_close(y, judge.mlp(INPUT.double(), *layers_of(mlp), quantized))
    assert (launches[0][0].sfd is not None) == (quantized and not awq)


@pytest.mark.parametrize("quantized", [False, True])
def test_block_scaled_weights_keep_their_formats_with_partial_blocks(quantized):
    weights, x = mlp_weights(bias=False, hidden=70, intermediate=138), sample(5, 70, seed=0)
    up, down = quantize(weights["up"], "nvfp4"), quantize(weights["down"], "mxfp8")
    mlp = SquaredReluMLP.from_weights(up, down, format="mxfp4", quantize_activations=quantized)
    assert [layer.format for layer in layers_of(mlp)] == ["nvfp4", "mxfp8"]
    assert torch.equal(layers_of(mlp)[0].matrix.float(), up.dequantize())
    assert_close(mlp(x), judge.mlp(x.double(), *layers_of(mlp), quantized))


def test_any_leading_axes_and_strides():
    mlp, prob = build(), probabilities(3, 11)
    whole = mlp(INPUT, prob)
    assert_close(mlp(INPUT[1, 4], prob[1, 4]), whole[1, 4])
    assert_close(mlp(INPUT.transpose(0, 1), prob.T[..., None]), whole.transpose(0, 1))
    assert_close(mlp(INPUT[0].T.contiguous().T, prob[0]), whole[0])
    assert mlp(INPUT[:, :0], prob[:, :0]).shape == (3, 0, HIDDEN)
    assert build("nvfp4", True)(INPUT[:0]).shape == (0, 11, HIDDEN)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_output_has_the_dtype_of_the_input(dtype):
    mlp = build().to(dtype)
    y = mlp(INPUT.to(dtype))
    assert y.dtype == dtype
    assert_close(y, judge.mlp(INPUT.double(), *layers_of(mlp)))


def test_autocast_chooses_the_dtype():
    mlp, x = build(master_weights=True).float(), INPUT.float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = mlp(x)
    y.sum().backward()
    assert torch.equal(y, mlp(INPUT))
    assert x.grad.dtype == mlp.up_proj.weight.grad.dtype == torch.float32


def check_gradients(mlp, place):
    x, prob, dy = INPUT.clone(), probabilities(3, 11), sample(3, 11, HIDDEN, seed=9)
    up, down = layers_of(mlp)
    wanted = {"x": x.double(), "prob": prob.double(), "up_proj.bias": up.bias, "down_proj.bias": down.bias}
    if mlp.up_proj.master is not None:
        wanted |= {"up_proj.weight": up.matrix, "down_proj.weight": down.matrix}
    for leaf in wanted.values():
        leaf.requires_grad_()
    judge.mlp(wanted["x"], up, down, mlp.quantize_activations, wanted["prob"]).backward(dy.double())

    got = {"x": x.to(place).requires_grad_(), "prob": prob.to(place).requires_grad_(), **dict(mlp.named_parameters())}
    mlp(got["x"], got["prob"]).backward(dy.to(place))
    assert got.keys() == wanted.keys()
    for name, leaf in got.items():
        assert_close(leaf.grad, wanted[name].grad, f"the gradient of {name}")


@variants()
def test_gradients_with_master_weights(place, format, quantized):
    check_gradients(build(format, quantized, master_weights=True).to(place), place)


@pytest.mark.parametrize("quantized", [False, True])
def test_gradients_through_packed_and_calibrated_weights(quantized):
    check_gradients(calibrate(build("nvfp4", quantized), input_scales=quantized, awq=True), "cpu")


def test_an_optimizer_step_reaches_the_next_call_and_packing_changes_nothing():
    mlp = build("mxfp8", True, master_weights=True)
    optimizer, losses = torch.optim.SGD(mlp.parameters(), 0.1), []
    for _ in range(8):
        loss = mlp(INPUT).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    trained = mlp(INPUT)
    assert torch.equal(mlp.pack()(INPUT), trained)
    assert [name for name, _ in mlp.named_parameters()] == ["up_proj.bias", "down_proj.bias"]


def test_activation_checkpointing_gives_the_same_gradient():
    mlp, x = build("mxfp4", True, master_weights=True), INPUT.clone().requires_grad_()
    (plain,) = torch.autograd.grad(mlp(x).sum(), x)
    (recomputed,) = torch.autograd.grad(torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False).sum(), x)
    assert torch.equal(plain, recomputed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "int4"}, "format is 'int4'"),
        ({"down": torch.ones(HIDDEN, 32)}, r"down projection is \(96, 32\)"),
        ({"up_bias": torch.ones(3)}, r"up projection: the bias is \(3,\)"),
        ({"up_bias": torch.ones(INTERMEDIATE, dtype=torch.int64)}, "up projection: the bias is torch.int64"),
        ({"up": torch.full((INTERMEDIATE, HIDDEN), torch.inf)}, "up projection: the weight holds NaN or infinity"),
        ({"up": torch.ones(INTERMEDIATE, HIDDEN, dtype=torch.int8)}, "up projection: the weight is torch.int8"),
        ({"down": torch.nn.Linear(2, 2)}, "down projection: the weight is a Linear"),
        ({"up": torch.ones(INTERMEDIATE, 33), "master_weights": True}, "K must be even"),
        (mlp_weights(2), r"it must be \(intermediate_size, hidden_size\)"),
        ({"up": quantize(torch.ones(INTERMEDIATE, HIDDEN), "mxfp4"), "master_weights": True}, "already quantized"),
    ],
)
def test_bad_weights_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        SquaredReluMLP.from_weights(**mlp_weights() | changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((INPUT[..., :48],), "its last axis must be 96"),
        ((INPUT.double(),), "x is torch.float64"),
        ((INPUT.tolist(),), "x is a list"),
        ((INPUT, 0.5), "prob is a float"),
        ((INPUT.to("meta"),), "x is on meta"),
        ((INPUT, torch.ones(11, 3)), r"prob has shape \(11, 3\)"),
    ],
)
def test_bad_inputs_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        build()(*arguments)


def test_fractional_sizes_and_weights_that_were_never_loaded_are_named():
    with pytest.raises(ValueError, match="each must be a whole number"):
        SquaredReluMLP(HIDDEN, HIDDEN * 2.5)
    with pytest.raises(ValueError, match="the weights are on the meta device"):
        SquaredReluMLP(HIDDEN, INTERMEDIATE, device="meta")(INPUT)
