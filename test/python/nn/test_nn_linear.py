"""`BlockScaledLinear` against the oracle, and as code written for `nn.Linear` uses it."""

import copy
import pickle
import weakref

import pytest
import torch
from mlp_oracle import HIDDEN, INTERMEDIATE, Layer, assert_close, sample, stored_values, variants

from cudnn_srelu import quantize
from cudnn_srelu.nn import BlockScaledLinear

WEIGHT, BIAS = sample(INTERMEDIATE, HIDDEN, seed=1, scale=0.2), sample(INTERMEDIATE, seed=2)
X = sample(2, 7, HIDDEN, seed=3)


def linear(**options):
    return BlockScaledLinear.from_weights(WEIGHT, BIAS.clone(), **options)


@variants()
def test_the_result_and_the_gradients(place, format, quantized):
    layer = linear(format=format, quantize_activations=quantized).to(place)
    x, dy = X.to(place, copy=True).requires_grad_(), sample(2, 7, INTERMEDIATE, seed=4)
    y = layer(x)
    y.backward(dy.to(place))

    wide, bias = X.double().requires_grad_(), BIAS.double().requires_grad_()
    exact = Layer(stored_values(layer), format, bias)
    wanted = exact(exact.operand(wide, quantized, torch.bfloat16, None), None)
    wanted.backward(dy.double())
    assert_close(y, wanted)
    assert_close(x.grad, wide.grad, "dx")
    assert_close(layer.bias.grad, bias.grad, "the bias's gradient")
    with torch.inference_mode():
        assert torch.equal(layer(x), y)


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 0), (2, 1, 3)])
def test_any_leading_dimensions(leading):
    layer, x = linear(), torch.randn(*leading, HIDDEN)
    y = layer(x)
    assert (y.shape, y.dtype) == ((*leading, INTERMEDIATE), torch.float32)
    assert torch.equal(y.reshape(-1, INTERMEDIATE), layer(x.reshape(-1, HIDDEN)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_weight_can_be_read_and_not_written(mode):
    layer = BlockScaledLinear.from_weights(quantize(WEIGHT, "mxfp4")).half()
    values = stored_values(layer).half()
    with mode():
        weight = layer.weight
        assert (weight.shape, weight.dtype, weight.device) == (WEIGHT.shape, torch.float16, WEIGHT.device)
        assert torch.equal(weight.t()[3:].float(), values.t()[3:].float())
        assert torch.equal(weight.chunk(2)[1].clone(), values.chunk(2)[1])
        assert torch.equal(torch.nn.functional.linear(X.half(), weight), torch.nn.functional.linear(X.half(), values))
        for write in (
            lambda: weight.data.add_(1),
            lambda: weight[3].zero_(),
            lambda: torch.add(values, 1, out=weight),
            lambda: setattr(weight, "data", values),
            lambda: setattr(layer, "weight", torch.nn.Parameter(values)),
            layer.reset_parameters,
        ):
            with pytest.raises(ValueError, match="packed and cannot be written"):
                write()


def test_it_follows_its_buffers_and_lets_them_go():
    layer, other = BlockScaledLinear(HIDDEN, INTERMEDIATE), linear()
    layer(X)
    first = weakref.ref(layer.data.untyped_storage())
    layer.load_state_dict(copy.deepcopy(other).state_dict(), assign=True)
    assert first() is None
    assert torch.equal(layer(X), other(X))
    layer.global_scale = other.global_scale = layer.global_scale * 2
    assert torch.equal(layer(X), pickle.loads(pickle.dumps(other))(X))
    with pytest.raises(ValueError, match="saved with format nvfp4; this module has mxfp4"):
        linear(format="mxfp4").load_state_dict(layer.state_dict())


def test_it_compiles_whole_with_its_hooks():
    layer = linear()
    layer.register_forward_hook(lambda module, inputs, y: 2 * y.to(module.weight.dtype))
    results = []
    for run in (layer, torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")):
        x = X.clone().requires_grad_()
        y = run(x)
        results.append((y, *torch.autograd.grad(y.sum(), x)))
    assert torch.equal(results[0][0], 2 * linear()(X))
    assert all(map(torch.equal, *results))


def test_refusals():
    with pytest.raises(ValueError, match=r"must be \(out_features, in_features\)"):
        BlockScaledLinear.from_weights(WEIGHT[None])
    with pytest.raises(ValueError, match=f"its last axis must be {HIDDEN}"):
        linear()(X[..., 1:])
