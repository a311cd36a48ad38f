"""From shapes and strides to a Problem: packed axes, canonical strides and overlaps."""

import collections
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnn_srelu import gemm_srelu_wrapper_sm100
from cudnn_srelu.dispatch import cache
from cudnn_srelu.dispatch.geometry import Layout
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.dispatch.overlap import overlap_check
from cudnn_srelu.formats import E2M1, FORMATS, ceil_div, swizzle
from cudnn_srelu.problem import Matrix, Scales


def packed(rows, k, column_major, unit_stride):
    """A compact FP4 operand, but for `unit_stride` on each size-1 axis."""
    shape = (rows // 2, k, 1) if column_major else (rows, k // 2, 1)
    compact = Matrix.compact(E2M1, rows, k, column_major).strides
    strides = [unit_stride if size == 1 else stride for size, stride in zip(shape, compact, strict=True)]
    return torch.zeros(math.prod(shape), dtype=torch.uint8).as_strided(shape, strides)


def scales(rows, k, unit_stride):
    usual = swizzle(torch.zeros(1, rows, ceil_div(k, 32), dtype=torch.uint8)).view(torch.float8_e8m0fnu)
    strides = [unit_stride if size == 1 else stride for size, stride in zip(usual.shape, usual.stride(), strict=True)]
    return usual.as_strided(usual.shape, strides)


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_size_one_axes_change_neither_the_packed_axis_nor_the_problem(a_transposed, b_transposed):
    for m, n, k in itertools.product([1, 2, 4], repeat=3):
        if 1 in (m if a_transposed else k, n if b_transposed else k):
            continue  # not a whole byte
        with record() as launches:
            for stride in (0, 1, 2, 77):
                cache.clear()  # or an earlier call's Problem would serve
                a, b = packed(m, k, a_transposed, stride), packed(n, k, b_transposed, stride)
                prob = torch.ones(m).as_strided((m, 1, 1), (1 if m > 1 else stride, stride, stride))
                gemm_srelu_wrapper_sm100(a, b, scales(m, k, stride), scales(n, k, stride), prob, sf_vec_size=32)
        (problem,) = {each for each, _, _ in launches}
        assert (problem.m, problem.n, problem.k) == (m, n, k)
        assert problem.a == Matrix.compact(E2M1, m, k, a_transposed)
        assert problem.b == Matrix.compact(E2M1, n, k, b_transposed)
        assert problem.sfa == Scales.swizzled(FORMATS["mxfp4"], m, k)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=3))
    dtype = draw(st.sampled_from([torch.uint8, torch.float16, torch.float32]))
    return Layout("x", *zip(*axes, strict=True), dtype, torch.device("cpu")), draw(st.integers(0, 12)) * dtype.itemsize


def bytes_of(layout, address):
    size = layout.dtype.itemsize
    offsets = itertools.product(*([i * s for i in range(n)] for n, s in zip(layout.shape, layout.strides, strict=True)))
    return collections.Counter(address + size * sum(each) + byte for each in offsets for byte in range(size))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(views(), views())
def test_overlaps_are_those_that_counting_bytes_finds(output, other):
    written, read = bytes_of(*output), bytes_of(*other)
    expected = "overlaps itself" if len(written) < written.total() else "overlaps x" if written & read else "disjoint"
    outcome = "disjoint"
    try:
        if check := overlap_check([output[0], other[0]], [0]):
            check([output[1], other[1]])
    except ValueError as error:
        outcome = str(error)
    assert expected in outcome
