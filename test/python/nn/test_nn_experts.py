"""Experts under top-k routing."""

import mlp_oracle as judge
import oracle
import pytest
import torch
from mlp_oracle import EXPERTS, HIDDEN, assert_close, layers_of, mlp_weights, probabilities, routing, sample, variants

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.nn import SquaredReluExperts

TOKENS = 21
INPUT = sample(TOKENS, HIDDEN, seed=0)


def build(format="nvfp4", quantized=False):
    return SquaredReluExperts.from_weights(**mlp_weights(EXPERTS), format=format, quantize_activations=quantized)


@variants()
def test_output_matches_the_equations_and_skips_foreign_experts(place, format, quantized):
    experts, (index, weights) = build(format, quantized).to(place), routing(TOKENS)
    index[3, 0], index[4, 1], index[7] = EXPERTS, -1, EXPERTS + 2
    x = INPUT.index_fill(0, torch.tensor(7), 1e5)  # a token with no expert must not set the others' scale
    with torch.no_grad(), record() as launches, oracle.PoisonedAllocations():
        y = experts(x.to(place), index.to(place), weights.to(place))
    assert [problem.grouping for problem, _, _ in launches] == ["contiguous"] * 2
    assert not y[7].any()
    assert_close(y, judge.mixture(INPUT, index, weights, *layers_of(experts), quantized))


def test_each_expert_has_its_own_global_scale():
    weights = mlp_weights(EXPERTS)
    weights["up"][2] *= 2.0**-20
    up, _ = layers_of(SquaredReluExperts.from_weights(**weights))
    wanted = torch.stack([judge.block_quantized(each.double(), "nvfp4") for each in weights["up"]])
    torch.testing.assert_close(up.matrix, wanted, rtol=1e-6, atol=0)


@pytest.mark.parametrize("awq", [False, True])
def test_calibrated_scales_are_used(awq):
    experts, choices = build("nvfp4", True), routing(TOKENS)
    for layer in (experts.up_proj, experts.down_proj):
        layer.input_scale = torch.tensor(0.037)
        layer.pre_quant_scale = probabilities(EXPERTS, layer.shape[-1]) if awq else None
    assert_close(experts(INPUT, *choices), judge.mixture(INPUT, *choices, *layers_of(experts), True))


def test_leading_axes_other_dtypes_repeats_and_no_tokens():
    experts, (index, weights) = build(), routing(TOKENS, top_k=3)
    index[:, 2], weights = index[:, 0], weights.bfloat16()
    y = experts(*(each.unflatten(0, (3, 7)) for each in (INPUT.float(), index.int(), weights)))
    assert y.dtype == torch.float32
    assert_close(y, judge.mixture(INPUT, index, weights, *layers_of(experts)).unflatten(0, (3, 7)))
    assert experts(INPUT[:0], index[:0], weights[:0]).shape == (0, HIDDEN)


def test_bad_routing_is_named():
    experts, (index, weights) = build(), routing(TOKENS)
    for choices, message in (
        ((weights, index), "top_k_index is torch.float32"),
        ((index[1:], weights[1:]), r"top_k_index has shape \(20, 2\)"),
        ((index, weights[:, :1]), r"top_k_weights has shape \(21, 1\)"),
        ((index.tolist(), weights), "top_k_index is a list"),
        ((index, weights.double()), "top_k_weights is torch.float64"),
        ((index.to("meta"), weights), "the routing is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            experts(INPUT, *choices)
