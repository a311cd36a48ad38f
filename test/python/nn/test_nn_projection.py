"""What a projection keeps beside packed data: a read-only weight, a scale for each row, and a checkpoint's scale."""

import copy
from pathlib import Path

import mlp_oracle as judge
import pytest
import torch
from mlp_oracle import EXPERTS, FORMATS, HIDDEN, assert_close, layers_of, mlp_weights, routing, sample
from safetensors.torch import load_file

from cudnn_srelu.layer.weights import plain_fp8
from cudnn_srelu.nn import BlockScaledLinear, SquaredReluExperts, SquaredReluMLP
from cudnn_srelu.nn.weights import quantize_weight

X = sample(21, HIDDEN, seed=0)
KINDS = pytest.mark.parametrize("kind", [BlockScaledLinear, SquaredReluMLP, SquaredReluExperts])
PLACES = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def fp8(weight, by_row):
    scale = (weight.float().abs().amax(-1) if by_row else weight.float().abs().amax((-2, -1))) / 448
    codes = (weight / scale.reshape(*weight.shape[:-2], -1, 1)).to(torch.float8_e4m3fn)
    return plain_fp8(codes, scale.reshape(-1, weight.shape[-2]) if by_row else scale)


def built(kind, scheme):
    def packed(weight):
        return quantize_weight(weight, scheme, "best") if scheme in FORMATS else fp8(weight, scheme == "fp8 by row")

    given = mlp_weights(*[EXPERTS] * (kind is SquaredReluExperts))
    if kind is BlockScaledLinear:
        return kind.from_weights(packed(given["up"]), given["up_bias"])
    return kind.from_weights(**given | {"up": packed(given["up"]), "down": packed(given["down"])})


def projections_of(module):
    return (module,) if isinstance(module, BlockScaledLinear) else module.projections


def run(module, x=X):
    chosen = routing(len(x)) if isinstance(module, SquaredReluExperts) else ()
    return module(x, *(each.to(x.device) for each in chosen))


def expected(module, x):
    """Returns the oracle's result, and its layers."""
    if isinstance(module, BlockScaledLinear):
        layers = [judge.Layer(judge.stored_values(module).requires_grad_(), module.format, module.bias.cpu().double())]
        return layers[0](x, None), layers
    layers = layers_of(module)
    for each in layers:
        each.matrix.requires_grad_()
    is_dense = isinstance(module, SquaredReluMLP)
    return judge.mlp(x, *layers) if is_dense else judge.mixture(x, *routing(len(x)), *layers), layers


@KINDS
def test_every_packed_projection_has_a_read_only_weight(kind):
    module = built(kind, "nvfp4").half()
    for layer in projections_of(module):
        assert (layer.weight.dtype, layer.weight.shape) == (torch.float16, layer.shape)
        assert torch.equal(layer.weight + 0, judge.stored_values(layer).float().half())
        with pytest.raises(ValueError, match="packed and cannot be written"):
            layer.weight.data.zero_()
        with pytest.raises(ValueError, match="packed and cannot be written"):
            layer.weight = torch.nn.Parameter(torch.zeros(layer.shape))


@KINDS
@PLACES
def test_fp8_with_a_scale_for_each_row(kind, place):
    module = built(kind, "fp8 by row").to(place)
    x, wide = X.to(place, copy=True).requires_grad_(), X.double().requires_grad_()
    y, (wanted, _) = run(module, x), expected(module, wide)
    assert_close(y, wanted)
    with torch.no_grad():
        assert all(torch.equal(run(module, x), y) for _ in range(3))
    dy = sample(*y.shape, seed=9)
    y.backward(dy.to(place)), wanted.backward(dy.double())
    assert_close(x.grad, wide.grad, "the gradient of x")


@KINDS
@pytest.mark.parametrize("scheme", [*FORMATS, "fp8", "fp8 by row"])
def test_a_master_weight_starts_from_the_packed_values(kind, scheme):
    packed = built(kind, scheme)
    module = copy.deepcopy(packed)
    for layer, original in zip(projections_of(module), projections_of(packed), strict=True):
        layer.make_master()
        assert layer.weight.requires_grad and torch.equal(judge.stored_values(layer), judge.stored_values(original))
    x, wide = X.clone().requires_grad_(), X.double().requires_grad_()
    y, (wanted, layers) = run(module, x), expected(module, wide)
    assert torch.equal(y, run(packed))
    dy = sample(*y.shape, seed=9)
    y.backward(dy), wanted.backward(dy.double())
    assert_close(x.grad, wide.grad, "the gradient of x")
    assert_close(projections_of(module)[-1].weight.grad, layers[-1].matrix.grad, "the gradient of the weight")

    sizes = {BlockScaledLinear: (HIDDEN, 160), SquaredReluMLP: (HIDDEN, 160)}.get(kind, (EXPERTS, HIDDEN, 160))
    for source, master in ((module, True), (packed, False)):
        fresh = kind(*sizes, bias=True, format=projections_of(module)[0].format, master_weights=master)
        fresh.load_state_dict(source.state_dict())
        assert torch.equal(run(fresh), y)
    assert torch.equal(run(module.pack()), y)


@pytest.mark.parametrize(("name", "format", "master"), [("rows", "mxfp8", False), ("master", "nvfp4", True)])
def test_states_of_version_3_give_the_output_that_was_saved_beside_them(name, format, master):
    state = load_file(Path(__file__).parents[1] / "version_3" / f"{name}.safetensors")
    x, output, module = (
        state.pop("input"),
        state.pop("output"),
        SquaredReluMLP(32, 64, format=format, master_weights=master),
    )
    module.load_state_dict(state)
    torch.testing.assert_close(module(x), output)
