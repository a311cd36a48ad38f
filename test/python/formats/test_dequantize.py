"""`BlockScaledTensor.dequantize`: torch's on the CPU and the kernel, against the oracle."""

from dataclasses import replace

import oracle
import pytest
import torch
from emulator import emulated
from formats_support import with_scales
from torch._dynamo.testing import CompileCounterWithBackend

from cudnn_srelu import BlockScaledTensor
from cudnn_srelu.api.quantize import dequantize_on_gpu
from cudnn_srelu.formats import FORMATS

CASES = [
    ("nvfp4", (130, 320), "six axes", "compact", torch.bfloat16),
    ("nvfp4", (2, 33, 70), "padded row-major", "offset", torch.float16),
    ("mxfp4", (3, 40, 96), "unpermuted", "compact", torch.float32),
    ("mxfp4_16", (5, 48), "row-major", "transposed", torch.float64),
    ("mxfp8", (2, 64, 288), "six axes", "compact", torch.float32),
    ("mxfp8", (40, 128), "row-major", "compact", torch.bfloat16),
    ("mxfp8_e5m2", (33, 75), "six axes", "transposed", torch.float32),
]


def random_bytes(format, shape, layout="six axes", view="compact", device="cpu"):
    """Every code under every scale, NaN included; and the values of the codes times their block scales, in fp32."""
    generator, blocks = torch.Generator().manual_seed(sum(shape)), FORMATS[format]
    data, scales = (
        torch.randint(256, (*shape[:-1], -(-shape[-1] // each)), generator=generator, dtype=torch.uint8)
        for each in (blocks.element.packing, blocks.block)
    )
    matrix = BlockScaledTensor.from_row_major(data, scales, torch.rand(shape[:-2], generator=generator) + 0.5, format)
    exact = oracle.dequantized(matrix.data, matrix.scales, blocks.block).float()
    matrix = (matrix if layout == "six axes" else with_scales(matrix, layout)).to(device)
    data = matrix.data.view(torch.uint8)
    if view == "offset":
        data = torch.nn.functional.pad(data.permute(2, 0, 1), (1, 2)).permute(1, 2, 0)[:, 1:-2]
    elif view == "transposed":
        data = data.transpose(0, 1).contiguous().transpose(0, 1)
    return replace(matrix, data=data.view(blocks.element.dtype)), exact


def assert_values(got, matrix, exact, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    wanted = (exact.to(wide) * matrix.global_scale.cpu().view(-1, 1, 1)).to(dtype).view(matrix.shape)
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.cpu().nan_to_num().signbit(), wanted.nan_to_num().signbit()) and got.is_contiguous()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("format", "shape", "layout", "view", "dtype"), CASES)
def test_every_value_is_exact(format, shape, layout, view, dtype, device, monkeypatch):
    monkeypatch.setattr("cudnn_srelu.formats.blocks._SLAB", 8000)
    if device == "cuda":
        monkeypatch.delattr("cudnn_srelu.formats.blocks.BlockFormat.decode")  # so it must be the kernel
    matrix, exact = random_bytes(format, shape, layout, view, device)
    with oracle.PoisonedAllocations():
        assert_values(matrix.dequantize(dtype), matrix, exact, dtype)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(("format", "shape", "layout", "view", "dtype"), CASES)
def test_the_emulated_kernel_is_exact(format, shape, layout, view, dtype, arch):
    matrix, exact = random_bytes(format, shape, layout, view)
    parts = matrix.data.view(torch.uint8), matrix.scales.view(torch.uint8), matrix.global_scale
    with emulated(arch) as ran, oracle.PoisonedAllocations():
        got = dequantize_on_gpu(*parts, format, dtype)
    assert "dequantize" in ran
    assert_values(got.view(shape), matrix, exact, dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_height(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda q: q.dequantize(torch.bfloat16), fullgraph=True, dynamic=True, backend=counter)
    for rows in (300, 330):
        matrix, exact = random_bytes("nvfp4", (rows, 320), device=device)
        assert_values(compiled(matrix), matrix, exact, torch.bfloat16)
    assert counter.frame_count == 1


def test_the_global_scale_has_a_gradient():
    codes = torch.full((2, 3, 16), 0x42, dtype=torch.uint8)  # 1 and 2
    scale = torch.tensor([0.5, 3.0], requires_grad=True)
    matrix = BlockScaledTensor.from_row_major(codes, torch.full((2, 3, 1), 127, dtype=torch.uint8), scale, "mxfp4")
    matrix.dequantize().sum().backward()
    assert scale.grad.tolist() == [144, 144]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": torch.zeros(4, 16, 1)}, "data is torch.float32"),
        ({"data": torch.zeros(4, 16, 2, dtype=torch.uint8)}, r"it must be \(rows, bytes of K, 1\)"),
        ({"scales": torch.zeros(4, 2, 1)}, "scales is torch.float32; it must be e4m3"),
        ({"global_scale": torch.ones(0)}, r"global_scale is of shape \(0,\)"),
        ({"global_scale": torch.ones((), device="meta")}, "global_scale is on meta"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(random_bytes("nvfp4", (4, 32))[0], **change).dequantize()
