"""Building a graph from a Problem and recognizing it gives that Problem back."""

from dataclasses import replace

from graph_problems import problem
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cudnn_srelu.formats import BF16, E4M3, E5M2, FORMATS, FP16, FP32, ceil_div
from cudnn_srelu.graph import describe
from cudnn_srelu.graph.builder import build_graph
from cudnn_srelu.graph.recognizer import recognize
from cudnn_srelu.problem import Matrix, Problem, Scales, Vector

WIDE = (FP16, BF16, FP32)


@st.composite
def problems(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    m, l = draw(st.integers(1, 300)), one_of(1, 2, 5)
    n, k = (2 * draw(st.integers(1, 200)) for _ in range(2))

    def matrix(element, rows, columns, may_transpose=True):
        column_major = may_transpose and rows > 1 and rows % element.packing == 0 and one_of(False, True)
        gap = one_of(0, 32) * (rows > 1)
        padded = (rows + gap, columns) if column_major else (rows, columns + gap)
        return Matrix.compact(element, *padded, column_major)

    def scales(format, rows, columns):
        if one_of(True, False):
            return Scales.swizzled(format, rows, columns)
        pitch = ceil_div(columns, format.block) + one_of(0, 3)
        return Scales(format.scale, format.block, (pitch, 32 * pitch, 128 * pitch, 1, 4, rows * pitch), padded=False)

    def vector(length, batch=l, elements=(FP32,)):
        stride = one_of(0, 1, 3) * (length > 1)
        return one_of(None, Vector(one_of(*elements), stride, one_of(0, 3 * length) * (batch > 1)))

    format, d_format = one_of(*FORMATS.values()), one_of(None, None, *FORMATS.values())
    a, b = one_of((format, format), (one_of(BF16, FP16), format), (one_of(E4M3, E5M2), E4M3))
    fields = {}
    for name, kind, rows in (("a", a, m), ("b", b, n)):
        fields[name] = matrix(format.element if kind is format else kind, rows, k)
        fields[f"sf{name}"] = scales(format, rows, k) if kind is format else None
    if d_format:
        fields |= {"d": matrix(d_format.element, m, n, may_transpose=False), "sfd": scales(d_format, m, n)}
        fields |= {"norm_const": vector(1, 1), "d_scale": vector(1, 1)}
    else:
        fields["d"] = matrix(one_of(*WIDE), m, n)
    fields |= {"c": one_of(None, matrix(one_of(*WIDE, E4M3, E5M2), m, n)), "activation": one_of("srelu", "none")}
    fields |= {"prob": vector(m, l, WIDE), "bias": vector(n, l, WIDE), "a_scale": vector(m), "b_scale": vector(n)}
    drawn = Problem(m, n, k, l, alpha=vector(1), amax=vector(1), **fields)
    d_is_c = drawn.activation == "none" and not drawn.prob
    assume(not (d_is_c and drawn.c and drawn.c.element == drawn.d.element == FP32))  # which cuDNN cannot write
    return drawn


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(problems())
def test_a_built_graph_is_recognized_as_its_problem(drawn):
    assert recognize(build_graph(drawn)).problem == drawn


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(problems())
def test_names_are_not_needed_where_shapes_tell_the_tensors_apart(drawn):
    assume(drawn.m > 1)
    ambiguous = dict.fromkeys(("a_scale", "b_scale"))
    drawn = replace(drawn, activation="srelu", prob=Vector(FP32, 1), **ambiguous)
    graph = build_graph(drawn)
    for number, tensor in enumerate(list(graph.tensors.values())):
        tensor.set_name(f"t{number}")
    assert recognize(graph).problem == drawn


def test_an_activations_nodes_are_spliced_where_the_fusion_names_them():
    backward = problem(c=None, amax=None, backward=True, grad=Matrix.compact(BF16, 256, 384), dprob=Vector(FP32, 1))
    assert describe(backward)[4:] == [
        "rectified = relu(scaled)",
        "weighted = mul(rectified, grad)",
        "gate_terms = mul(weighted, rectified)",
        "gate_gradient = reduction(gate_terms, ADD) -> dprob",
        "doubled = add(weighted, weighted)",
        "times_prob = mul(doubled, prob) -> d",
    ]


def test_the_description_lists_the_nodes_that_a_problem_needs():
    assert describe(problem("mxfp8", d_format="mxfp8")) == [
        "a_hat = block_scale_dequantize(a, sfa)",
        "b_hat = block_scale_dequantize(b, sfb)",
        "product = matmul(a_hat, b_hat)",
        "scaled = mul(product, host_alpha) -> c",
        "rectified = relu(scaled)",
        "squared = mul(rectified, rectified)",
        "times_prob = mul(squared, prob)",
        "peak = reduction(times_prob, AMAX) -> amax",
        "normalized = mul(times_prob, norm_const)",
        "quantized = block_scale_quantize(normalized) -> d, sfd",
    ]
    assert describe(problem(sfa=None, sfb=None, c=None, prob=None, amax=None, activation="none")) == [
        "product = matmul(a, b)",
        "scaled = mul(product, host_alpha) -> d",
    ]
