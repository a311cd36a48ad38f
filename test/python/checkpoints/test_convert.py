"""Swapping modules into models, and weights that torchao has quantized."""

import copy

import mlp_oracle as judge
import pytest
import torch
from mlp_oracle import assert_close, layers_of, mlp_weights, routing, sample, stored_values
from tiny_models import FAMILIES, HYBRID_MODULES, TOKENS, tiny_model
from torch import nn

from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP, convert


class SquaredRelu(nn.Module):
    def forward(self, x):
        return x.relu().square()


class MLP(nn.Module):
    def __init__(self, activation=None, width=32):
        super().__init__()
        self.second, self.first = nn.Linear(64, width), nn.Linear(32, 64)
        self.activation = activation or SquaredRelu()

    def forward(self, x):
        return self.second(self.activation(self.first(x)))


@pytest.mark.parametrize(("family", "format"), list(zip(FAMILIES, judge.FORMATS * 2, strict=True)))
def test_a_converted_model_is_the_original_with_quantized_weights(family, format):
    model = tiny_model(family, torch.float32)
    original = copy.deepcopy(model)
    report = convert(model, format, scales="ceil")
    names = HYBRID_MODULES if family == "NemotronH" else ("model.layers.0.mlp", "model.layers.1.mlp")
    assert (tuple(report.swapped), report.skipped) == (names, {})

    seen = {}
    for name in names:
        for weight in original.get_submodule(name).parameters():
            if weight.ndim > 1:
                for matrix in weight.data.view(-1, *weight.shape[-2:]):
                    matrix.copy_(judge.block_quantized(matrix.double(), format))
        assert not model.get_submodule(name).training
        model.get_submodule(name).register_forward_hook(lambda *call, name=name: seen.update({name: call[1:]}))
    assert model(TOKENS).logits.isfinite().all()
    for name in names:
        (x, *choices), y = seen[name]
        assert_close(y, original.get_submodule(name)(x.bfloat16().float(), *choices), name)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_by_default_each_block_gets_its_best_scale(format):
    def error(**options):
        model = tiny_model("Arcee")
        weight = model.model.layers[0].mlp.up_proj.weight
        convert(model, format, **options)
        return (stored_values(model.model.layers[0].mlp.up_proj) - weight).norm()

    assert error() == error(scales="best") < error(scales="ceil") == error(master_weights=True)


def test_a_converted_model_generates_and_survives_safetensors(tmp_path):
    from safetensors.torch import load_model, save_model

    model, other = tiny_model("Arcee"), tiny_model("Arcee")
    other.model.layers[0].mlp.up_proj.weight.data.neg_()
    convert(model), convert(other)
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    first, second = (each.generate(TOKENS[:1], min_new_tokens=3, max_new_tokens=3) for each in (model, other))
    assert first.shape == (1, 27) and torch.equal(first, second)
    assert torch.equal(model(TOKENS).logits, other(TOKENS).logits)


def test_master_weights_are_the_models_own_parameters():
    model = tiny_model("Jais2").train()
    parameters = set(model.parameters())
    convert(model, "mxfp8", master_weights=True)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert set(model.parameters()) == parameters
    assert all(each.grad.any() for each in model.model.layers[0].mlp.parameters())


def test_the_report_says_what_was_skipped_and_why():
    shared, hooked, scaled = MLP(), MLP(), MLP()
    hooked.first.register_forward_hook(lambda *_: None)
    scaled.register_buffer("gain", torch.ones(()))
    with torch.device("meta"):
        empty = MLP()
    skipped = {
        "gelu": (MLP(nn.GELU()), "does not compute"),
        "relu": (MLP(nn.ReLU()), "does not compute"),
        "clamped": (MLP(lambda x: x.clamp(0, 100).square()), "does not compute"),
        "dropout": (MLP(nn.Sequential(SquaredRelu(), nn.Dropout(0.1))).eval(), "does not compute"),
        "narrowing": (MLP(width=8), "not as wide"),
        "hooked": (hooked, "hooks"),
        "scaled": (scaled, "other parameters"),
        "empty": (empty, "meta device"),
        "kept": (MLP(), "keep asked"),
        "ours": (SquaredReluMLP(32, 64), "already converted"),
    }
    model = nn.ModuleDict({"one": shared, "again": shared} | {name: each for name, (each, _) in skipped.items()})
    random_state = torch.get_rng_state()
    report = convert(model, "MXFP4", keep=lambda name: name == "kept")

    assert report.swapped == dict.fromkeys(("one", "again"), "SquaredReluMLP in mxfp4")
    assert model["one"] is model["again"] and model["one"].first.bias is shared.first.bias
    assert report.skipped.keys() == skipped.keys()
    for name, (module, reason) in skipped.items():
        assert model[name] is module and reason in report.skipped[name], name
    assert str(report).startswith("2 swapped, 10 skipped\n  swapped one: SquaredReluMLP in mxfp4")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert "only a submodule" in convert(MLP()).skipped[""]


def test_other_activations_and_untrainable_experts_are_skipped():
    assert tuple(convert(tiny_model("NemotronH", mlp_hidden_act="gelu")).skipped) == HYBRID_MODULES
    hybrid = tiny_model("NemotronH")
    stacked = hybrid.get_submodule(HYBRID_MODULES[1]).up_proj
    convert(hybrid, master_weights=True)
    assert hybrid.get_submodule(HYBRID_MODULES[1]).up_proj.weight is stacked


def test_a_failure_leaves_the_model_untouched():
    model = nn.Sequential(MLP(), MLP())
    model[1].second.weight.data[3, 5] = torch.nan
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="1: the down projection: the weight holds NaN"):
        convert(model)
    with pytest.raises(ValueError, match="format is 'fp4'"):
        convert(model, "fp4")
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)


def by_torchao(weight, format, swizzled=False):
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if format == "nvfp4":
        scales = weight.float().abs().amax((-2, -1), keepdim=weight.ndim == 3) / (6 * 448)
        return NVFP4Tensor.to_nvfp4(weight, 16, scales, torch.tensor(0.03), is_swizzled_scales=swizzled)
    element = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}.get(format, format)
    return MXTensor.to_mx(weight, element, is_swizzled_scales=swizzled)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("format", judge.FORMATS)
def test_torchao_tensors_keep_their_values(format, swizzled):
    dense, stacked = mlp_weights(bias=False), mlp_weights(3, bias=False, hidden=128, intermediate=256)
    for kind, weights in ((SquaredReluMLP, dense), (SquaredReluExperts, stacked)):
        up, down = (by_torchao(each, format, swizzled) for each in weights.values())
        module = kind.from_weights(up, down, format="mxfp8", quantize_activations=True)
        for layer, source in zip(layers_of(module), (up, down), strict=True):
            assert layer.format == format
            assert layer.input_scale == (torch.tensor(0.03).double() if format == "nvfp4" else None)
            torch.testing.assert_close(layer.matrix.float(), source.dequantize(torch.float32), rtol=2**-22, atol=0)
    x, choices = sample(5, 128, seed=0), routing(5, experts=3)
    assert_close(module(x, *choices), judge.mixture(x, *choices, *layers_of(module), True))


def test_a_model_that_torchao_quantized_is_not_requantized():
    model = nn.Sequential(MLP()).bfloat16()
    for layer in (model[0].first, model[0].second):
        layer.weight = nn.Parameter(by_torchao(layer.weight.data, "mxfp4"), requires_grad=False)
    wanted = model[0].first.weight.dequantize(torch.float32)
    assert convert(model).swapped == {"0": "SquaredReluMLP in mxfp4"}
    assert torch.equal(stored_values(model[0].projections[0]).float(), wanted)


def test_bad_torchao_tensors_are_named():
    weights = mlp_weights(bias=False)
    good, nan, zero = (by_torchao(weights["up"], "nvfp4") for _ in range(3))
    nan.scale.view(torch.uint8)[7, 2] = 0x7F
    zero.per_tensor_scale.zero_()
    for up, message in (
        (nan, r"NVFP4Tensor has a NaN or negative scale at \(7, 2\)"),
        (zero, "per_tensor_scale holds 0.0"),
        (good.t(), "NVFP4Tensor is transposed"),
        (by_torchao(weights["up"], "fp6_e2m3"), "fp6_e2m3 in blocks of 32, an unknown scheme"),
    ):
        with pytest.raises(ValueError, match=f"the up projection: .*{message}"):
            SquaredReluMLP.from_weights(up, weights["down"])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="model is a str"):
        convert("arcee-ai/AFM-4.5B")
    with pytest.raises(ValueError, match="keep is a list"):
        convert(nn.Sequential(), keep=["layers.0.mlp"])
