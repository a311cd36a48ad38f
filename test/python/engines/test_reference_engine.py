"""What the reference promises beyond its numbers, which the public API's tests check."""

import pytest
import torch

from cudnn_srelu import gemm_srelu, quantize
from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.engines import reference
from cudnn_srelu.errors import Unsupported
from cudnn_srelu.planning import pinned
from cudnn_srelu.problem import KNOWN_GPUS


def operands(device):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(40, 256, generator=generator), torch.randn(3, 64, 256, generator=generator)
    return a.half().to(device), quantize(b, "mxfp8").to(device), torch.tensor([9, 9, 40]).int().to(device)


def test_a_gpu_gets_it_only_on_request():
    a, b, offsets = operands("cpu")
    with record() as launches:
        gemm_srelu(a, b, offsets=offsets)
    with pytest.raises(Unsupported, match="only on request"):
        reference.candidates(launches[0][0], KNOWN_GPUS[90])
    assert reference.candidates(launches[0][0], KNOWN_GPUS[90], {}) == [{}]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchs_modes_do_not_reach_it(device):
    a, b, offsets = operands(device)
    precision = torch.get_float32_matmul_precision()
    with pinned("reference"):
        expected = gemm_srelu(a, b, offsets=offsets, out_dtype=torch.float32)
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast(device), torch.inference_mode():
                result = gemm_srelu(a, b, offsets=offsets, out_dtype=torch.float32)
        finally:
            torch.set_float32_matmul_precision(precision)
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_a_captured_call_follows_new_offsets():
    a, b, offsets = operands("cuda")
    graph = torch.cuda.CUDAGraph()
    with pinned("reference"):
        gemm_srelu(a, b, offsets=offsets)
        with torch.cuda.graph(graph):
            result = gemm_srelu(a, b, offsets=offsets)
    offsets[:2] = 20
    graph.replay()
    torch.testing.assert_close(result.cpu(), gemm_srelu(a.cpu(), b.to("cpu"), offsets=offsets.cpu()))
