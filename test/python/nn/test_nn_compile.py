"""torch.compile and CUDA graphs."""

import mlp_oracle as judge
import pytest
import torch
from mlp_oracle import (
    EXPERTS,
    GPU_VARIANTS,
    HIDDEN,
    assert_close,
    mlp_weights,
    probabilities,
    routing,
    sample,
    variants,
)

from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP


def build(kind, place, format, quantized, **options):
    weights = mlp_weights() if kind is SquaredReluMLP else mlp_weights(EXPERTS)
    return kind.from_weights(**weights, format=format, quantize_activations=quantized, **options).to(place)


def inputs(kind, place, tokens, seed=0):
    others = (probabilities(tokens, seed=seed),) if kind is SquaredReluMLP else routing(tokens, seed=seed)
    return [each.to(place) for each in (sample(tokens, HIDDEN, seed=seed), *others)]


def compiled(module, place):
    torch.compiler.reset()
    # Inductor's C++ takes many seconds to build, and adds nothing that is ours.
    return torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager" if place == "cpu" else "inductor")


def token_counts(place):
    """After the first, compiling again is an error. The GPU's are few, so that they share their kernels."""
    first, *others = (300, 129, 700) if place == "cpu" else (33, 21, 40)
    yield first, "default"
    yield from ((tokens, "fail_on_recompile") for tokens in others)


def result_and_gradients(module, *arguments):
    arguments = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
    y, leaves = module(*arguments), [each for each in arguments if each.requires_grad]
    return [y, *torch.autograd.grad(y, [*leaves, *module.parameters()], arguments[0].detach())]


@pytest.mark.parametrize("kind", [SquaredReluMLP, SquaredReluExperts])
@variants(cpu=[("nvfp4", True)])
def test_one_graph_serves_any_number_of_tokens(kind, place, format, quantized):
    module = build(kind, place, format, quantized)
    fast = compiled(module, place)
    for tokens, stance in token_counts(place):
        arguments = inputs(kind, place, tokens)
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert_close(fast(*arguments), module(*arguments))


@pytest.mark.parametrize("kind", [SquaredReluMLP, SquaredReluExperts])
@variants(cpu=[("mxfp8", True), ("nvfp4", False)])
def test_compiled_training(kind, place, format, quantized):
    module = build(kind, place, format, quantized, master_weights=quantized or kind is SquaredReluMLP)
    fast = compiled(module, place)
    for tokens, stance in token_counts(place):
        arguments = inputs(kind, place, tokens)
        with torch.compiler.set_stance(stance):
            results = result_and_gradients(fast, *arguments)
        for got, wanted in zip(results, result_and_gradients(module, *arguments), strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize(
    ("wanted", "quantized"),
    [("y", False), ("y hidden", False), ("y hidden.b hidden.sfb", True), ("x prob up.master", False)],
)
def test_the_operator_passes_opcheck(wanted, quantized):
    weights, (x, prob) = mlp_weights(bias=False), inputs(SquaredReluMLP, "cpu", 7)
    tensors = {"x": x, "prob": prob, "up.master": weights["up"], "down.master": weights["down"]}
    tensors |= {} if "y" in wanted else {"dy": x.clone()}
    layer = "mxfp4 mxfp4", x.dtype, "tanh_srelu", quantized, False
    arguments = list(tensors.values()), [1.5], " ".join(tensors), wanted, *layer
    assert set(torch.library.opcheck(torch.ops.cudnn_srelu.layer.default, arguments).values()) == {"SUCCESS"}


def replayed(step, first, second):
    """What `step` gives for `second`, from a graph captured on `first`. Capture fails on any synchronization."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*first)
    with torch.cuda.graph(graph, stream=stream):
        result = step(*first)
    for static, new in zip(first, second, strict=True):
        static.copy_(new)
    graph.replay()
    torch.cuda.synchronize()
    return result


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "quantized"), GPU_VARIANTS)
def test_a_cuda_graph_follows_new_routing(format, quantized):
    experts = build(SquaredReluExperts, "cuda", format, quantized)
    first, second = (inputs(SquaredReluExperts, "cuda", 21, seed) for seed in (1, 2))
    with torch.no_grad():
        y = replayed(experts, first, second)
        assert torch.equal(y, experts(*second))
    assert_close(y, judge.mixture(*second, *judge.layers_of(experts), quantized))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [SquaredReluMLP, SquaredReluExperts])
@pytest.mark.parametrize(("format", "quantized"), GPU_VARIANTS)
def test_a_cuda_graph_holds_the_forward_and_backward_passes(kind, format, quantized):
    captured, eager = (build(kind, "cuda", format, quantized, master_weights=True) for _ in range(2))
    first, second = (inputs(kind, "cuda", 33, seed) for seed in (1, 2))
    results = replayed(lambda *arguments: result_and_gradients(captured, *arguments), first, second)
    for got, wanted in zip(results, result_and_gradients(eager, *second), strict=True):
        assert_close(got, wanted)
