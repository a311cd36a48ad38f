"""The other ways to say the same thing, and the result type."""

import copy
import pickle

import numpy as np
import pytest
import torch

from cudnn_srelu import gemm_srelu, gemm_srelu_wrapper_sm100, quantize
from cudnn_srelu.api.nvidia.mirror import TupleDict
from cudnn_srelu.dispatch.arguments import as_dtype, stream_handle


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("bfloat16", torch.bfloat16),
        ("bf16", torch.bfloat16),
        ("torch.float8_e5m2", torch.float8_e5m2),
        ("float4_e2m1fn", torch.float4_e2m1fn_x2),
        (np.float16, torch.float16),
        (np.dtype("f4"), torch.float32),
        (type("Float8E4M3FN", (), {}), torch.float8_e4m3fn),
    ],
)
def test_dtypes(spelling, dtype):
    assert as_dtype("d_dtype", spelling) == dtype


@pytest.mark.parametrize("spelling", ["bfloat17", None, 16, np.float64])
def test_what_is_no_supported_dtype(spelling):
    with pytest.raises(ValueError, match=r"^d_dtype is"):
        as_dtype("d_dtype", spelling)


@pytest.mark.parametrize("stream", ["0", 1.0, True, -4, torch.zeros(())])
def test_what_is_no_stream(stream):
    with pytest.raises(ValueError, match=r"^the stream is"):
        stream_handle(stream, torch.device("cuda", 0))


def test_numpy_numbers_and_lists_stand_for_pythons():
    a, b = (quantize(torch.randn(rows, 32), "mxfp4") for rows in (3, 5))
    tensors = (a.data, b.data, a.scales, b.scales, torch.ones(3, 1, 1))
    masked_m = torch.tensor([3], dtype=torch.int32)
    expected = gemm_srelu_wrapper_sm100(*tensors, 0.5, sf_vec_size=32)
    result = gemm_srelu_wrapper_sm100(
        *tensors,
        np.float32(0.5),
        mma_tiler_mn=[128, 64],
        sf_vec_size=np.int64(32),
        masked_m=masked_m,
        expected_m=np.int32(2),
    )
    assert torch.equal(result["c_tensor"], expected["c_tensor"])


class Hollow(torch.Tensor):
    """Like a DTensor, it has a shape but no memory."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("it was used")


@pytest.mark.parametrize(
    ("prob", "message"),
    [
        (np.ones(3), "numpy.ndarray"),
        (torch.ones(3).to_sparse(), "sparse"),
        (torch.Tensor._make_wrapper_subclass(Hollow, (3,)), "Hollow"),
        (0.5, "float;"),
        (torch.ones(3, dtype=torch.complex64).conj().imag, "lazily negated view"),
    ],
    ids=["numpy", "sparse", "subclass", "number", "negated"],
)
def test_what_is_no_ordinary_tensor(prob, message):
    a = quantize(torch.randn(3, 32), "mxfp4")
    with pytest.raises(ValueError, match=f"^prob is a {message}"):
        gemm_srelu(a, a, prob=prob)


def test_a_negated_view_is_refused_on_a_warm_call_too():
    a, values = quantize(torch.randn(3, 32), "mxfp4"), torch.ones(3, dtype=torch.complex64)
    gemm_srelu(a, a, prob=values.imag)
    with pytest.raises(ValueError, match="lazily negated"):
        gemm_srelu(a, a, prob=values.conj().imag)


def test_operands_whose_batches_differ_are_both_named():
    with pytest.raises(ValueError, match=r"^a has shape \(2, 3, 32\), so L = 2; it must have the L of b.data"):
        gemm_srelu(torch.ones(2, 3, 32).half(), quantize(torch.ones(3, 5, 32), "mxfp4"))


def test_a_result_is_a_dict_and_a_tuple():
    result = TupleDict(c_tensor=1, d_tensor=2, amax_tensor=None)
    for each in (result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert tuple(each) == (each[0], each["d_tensor"], each[2]) == (1, 2, None)
        assert {**each} == dict(each) == {"c_tensor": 1, "d_tensor": 2, "amax_tensor": None}
    with pytest.raises(IndexError, match="c_tensor, d_tensor, amax_tensor"):
        result[3]
