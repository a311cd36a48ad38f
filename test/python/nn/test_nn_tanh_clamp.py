"""`tanh_clamp_scale` on both squared-ReLU modules: their results, their gradients and their state."""

import contextlib
import pickle
from pathlib import Path

import mlp_oracle as judge
import oracle
import pytest
import torch
from emulator import emulated
from safetensors.torch import load_file

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP

CLAMP, TOKENS = 1.5, 19  # About half of the positive values lie beyond the clamp.
X, DY = (judge.sample(TOKENS, judge.HIDDEN, seed=seed) for seed in (0, 9))
KINDS = [SquaredReluMLP, SquaredReluExperts]


def build(kind, clamp=CLAMP, **options):
    weights = judge.mlp_weights() if kind is SquaredReluMLP else judge.mlp_weights(judge.EXPERTS)
    return kind.from_weights(**weights, tanh_clamp_scale=clamp, **options)


def inputs(kind):
    return (X,) if kind is SquaredReluMLP else (X, *judge.routing(TOKENS))


def exact(module, x, *routing, layers=None, clamp=CLAMP):
    up, down = layers or judge.layers_of(module)
    up.clamp = clamp
    if routing:
        return judge.mixture(x, *routing, up, down, module.quantize_activations)
    return judge.mlp(x.double(), up, down, module.quantize_activations)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_result_follows_the_clamp(kind, place):
    module, device = build(kind), place.replace("emulated", "cpu")
    module.to(device)
    with emulated(90) if place == "emulated" else contextlib.nullcontext(), torch.no_grad(), record() as launches:
        for clamp in (CLAMP, CLAMP, 0.5):
            module.tanh_clamp_scale = clamp
            with oracle.PoisonedAllocations():
                y = module(*(each.to(device) for each in inputs(kind)))
            judge.assert_close(y, exact(module, *inputs(kind), clamp=clamp))
    assert [each.problem.activation for each in launches] == ["tanh_srelu", "none"] * 3
    assert len({id(each.selection.plan) for each in launches}) == (2 if place == "cpu" else 1)


@pytest.mark.parametrize("kind", KINDS)
@judge.variants(cpu=[("nvfp4", False), ("mxfp8", True)])
def test_the_gradients(kind, place, format, quantized):
    module = build(kind, format=format, quantize_activations=quantized, master_weights=True).to(place)
    layers, wide = judge.layers_of(module), X.double().requires_grad_()
    wanted = [wide, *(each.requires_grad_() for layer in layers for each in (layer.matrix, layer.bias))]
    exact(module, wide, *inputs(kind)[1:], layers=layers).backward(DY.double())

    x, *routing = (each.to(place, copy=True) for each in inputs(kind))
    got = torch.autograd.grad(module(x.requires_grad_(), *routing), [x, *module.parameters()], DY.to(place))
    for gradient, leaf in zip(got, wanted, strict=True):
        judge.assert_close(gradient, leaf.grad)


def test_the_unfused_route_and_the_compiler_clamp_too():
    mlp = build(SquaredReluMLP)
    with torch.no_grad():
        assert torch.equal(torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")(X), mlp(X))
        mlp.up_proj.register_forward_hook(lambda *_: None)
        judge.assert_close(mlp(X), exact(mlp, X))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_loads_only_under_its_own_clamp(kind):
    module, sizes = build(kind), (judge.EXPERTS,) * (kind is SquaredReluExperts) + (judge.HIDDEN, judge.INTERMEDIATE)
    twin = kind(*sizes, bias=True, tanh_clamp_scale=CLAMP)
    twin.load_state_dict(module.state_dict())
    for each in (twin, pickle.loads(pickle.dumps(module))):
        assert torch.equal(each(*inputs(kind)), module(*inputs(kind)))
    for saved, loaded in ((CLAMP, None), (None, CLAMP), (CLAMP, 2.0)):
        with pytest.raises(ValueError, match=f"saved with tanh_clamp_scale {saved}; this module has {loaded}"):
            build(kind, loaded).load_state_dict(build(kind, saved).state_dict())


def test_a_stored_state_gives_the_output_that_was_saved_beside_it():
    state = load_file(Path(__file__).parents[1] / "version_3" / "clamped.safetensors")
    mlp, x, output = SquaredReluMLP(32, 64, tanh_clamp_scale=0.25), state.pop("input"), state.pop("output")
    mlp.load_state_dict(state)
    torch.testing.assert_close(mlp(x), output)


@pytest.mark.parametrize("clamp", [0, -1.0, float("inf"), "2", True])
def test_a_bad_clamp_is_refused_and_changes_nothing(clamp):
    mlp = build(SquaredReluMLP)
    for give in (lambda: build(SquaredReluExperts, clamp), lambda: setattr(mlp, "tanh_clamp_scale", clamp)):
        with pytest.raises(ValueError, match=r"^tanh_clamp_scale is "):
            give()
    assert torch.equal(mlp(X), build(SquaredReluMLP)(X))
