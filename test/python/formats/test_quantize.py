import math

import pytest
import torch
from formats_support import awkward, stored, varied

from cudnn_srelu import quantize
from cudnn_srelu.formats import E2M1, FORMATS, swizzle, unswizzle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PUBLIC_FORMATS = ["nvfp4", "mxfp4", "mxfp8"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(130, 72), (2, 5, 256)])
def test_each_value_is_the_nearest_under_the_smallest_scale_that_clips_nothing(format, shape):
    x, blocks = varied(*shape), FORMATS[format]
    q = quantize(x, format)
    rows, k = shape[-2:]
    codes = unswizzle(q.scales, rows, math.ceil(k / blocks.block)).view(torch.uint8)

    def unit(codes):
        scales = codes.view(blocks.scale.dtype).double() * q.global_scale.double()
        return scales.repeat_interleave(blocks.block, -1)[..., :k].reshape(shape)

    every_code = torch.arange(256, dtype=torch.uint8)
    grid = blocks.element.decode(every_code).double().nan_to_num(0, 0, 0).unique()
    nearest = (x.double()[..., None] - unit(codes)[..., None] * grid).abs().amin(-1)
    assert q.shape == shape
    assert ((q.dequantize(torch.float64) - x).abs() <= nearest + 1e-6 * x.abs()).all()
    assert (x.abs() <= unit(codes) * blocks.element.largest * (1 + 1e-6)).all()
    clipped_by_the_next_scale_down = (x.abs() * (1 + 1e-6) > unit(codes - 1) * blocks.element.largest).float()
    assert torch.nn.functional.max_pool1d(clipped_by_the_next_scale_down, blocks.block, ceil_mode=True).all()


def test_fp4_has_the_even_value_in_the_low_nibble_and_rounds_ties_to_even():
    assert E2M1.decode(torch.tensor([0x21, 0xF8], dtype=torch.uint8)).tolist() == [0.5, 1.0, -0.0, -6.0]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 100.0])
    assert E2M1.decode(E2M1.encode(ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("shape", [(128, 4), (200, 7), (1, 1)])
def test_scales_lie_where_torchao_puts_them(shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = torch.randint(1, 127, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    ours = swizzle(scales[None])
    assert torch.equal(ours.permute(5, 2, 4, 0, 1, 3).flatten(), utils.to_blocked(scales).flatten())
    assert ours.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    assert torch.equal(unswizzle(ours, *shape)[0], scales)


def test_torchao_reads_our_nvfp4_tensor_as_we_do():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = varied(256, 128)
    ours = quantize(x, "nvfp4")
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=ours.global_scale, is_swizzled_scales=True)
    theirs.qdata.view(torch.uint8).copy_(ours.data.view(torch.uint8)[..., 0])
    theirs.scale.view(-1).copy_(ours.scales.permute(5, 2, 4, 0, 1, 3).flatten())
    torch.testing.assert_close(theirs.dequantize(torch.float32), ours.dequantize(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", PUBLIC_FORMATS)
def test_awkward_values_have_defined_results(format, device):
    x, block = awkward(), FORMATS[format].block
    q = quantize(x.to(device), format).to("cpu")
    values = q.dequantize(torch.float64)
    assert (values[0] == 0).all()
    assert values[2].abs().max() <= 2 * x[2].abs().max()
    assert q.global_scale.isfinite() and q.global_scale > 0
    assert values[4, 3] > 1e38 and values[4, 70] < -1e38
    poisoned = torch.zeros_like(x, dtype=torch.bool)
    poisoned[5, 40 if format == "mxfp8" else slice(40 // block * block, 40 // block * block + block)] = True
    assert torch.equal(values.isnan(), poisoned)
    zeros = quantize(torch.zeros(3, 64, device=device), format)
    assert (zeros.dequantize() == 0).all() and zeros.global_scale == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 3, 32)])
def test_empty_inputs_round_trip(shape, device):
    assert quantize(torch.empty(shape, device=device), "nvfp4").dequantize().shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_kernel_gives_the_bits_of_the_cpu(format):
    views = [
        (varied(300, 1056, dtype=torch.bfloat16, spread=40), lambda x: x),
        (varied(3, 70, 131, dtype=torch.float16), lambda x: x.transpose(1, 2)[:, 1:]),
        *((awkward()[rows], lambda x: x) for rows in (slice(None), slice(0, 3), slice(2, 3))),
    ]
    for x, view in views:
        scales = [None]
        if format == "nvfp4":
            scales += [torch.tensor(1.0), torch.tensor([0.37, 2.0, 1e-3])[: len(x) if x.ndim == 3 else 1]]
        for scale in scales:
            expected = quantize(view(x), format, global_scale=scale)
            actual = quantize(view(x.cuda()), format, global_scale=None if scale is None else scale.cuda())
            for name, got, wanted in zip(("data", "scales", "global"), stored(actual), stored(expected), strict=True):
                assert torch.equal(got, wanted), (name, x.shape, scale, (got != wanted).nonzero()[:5])


@pytest.mark.parametrize(
    ("x", "format", "scale", "cause"),
    [
        (torch.ones(4, 32), "int4", None, "format is 'int4'"),
        (torch.ones(32), "nvfp4", None, r"shape \(32,\)"),
        (torch.ones(4, 32, dtype=torch.int32), "nvfp4", None, "torch.int32"),
        (torch.ones(4, 33), "mxfp4", None, "K must be even"),
        (torch.ones(4, 32), "mxfp8", 2.0, "mxfp8 has none"),
        (torch.ones(4, 32), "nvfp4", 0.0, "global_scale is 0.0"),
        (torch.ones(4, 32), "nvfp4", torch.ones(2), r"global_scale is torch.float32 \(2,\)"),
        (torch.ones(4, 32), "nvfp4", "1", "global_scale is '1'"),
        (torch.ones(4, 32).to_sparse(), "nvfp4", None, "must be dense"),
        ([[1.0] * 32], "nvfp4", None, "x is a list"),
    ],
)
def test_bad_input_is_named(x, format, scale, cause):
    with pytest.raises(ValueError, match=cause):
        quantize(x, format, global_scale=scale)
