"""`quantize(scales="best")`, and what quantizing on the CPU costs in memory."""

import oracle
import pytest
import torch
from emulator import emulated
from formats_support import awkward, stored, varied
from torch.utils._python_dispatch import TorchDispatchMode

from cudnn_srelu import quantize
from cudnn_srelu.formats import FORMATS
from cudnn_srelu.nn import SquaredReluMLP

FP4_FORMATS = ["nvfp4", "mxfp4", "mxfp4_16"]


def block_errors(x, q):
    values = oracle.dequantized(q.data, q.scales, FORMATS[q.format].block)[0] * q.global_scale.double()
    return (values - x).unflatten(-1, (-1, FORMATS[q.format].block)).square().sum(-1)


@pytest.mark.parametrize("format", FP4_FORMATS)
def test_no_scale_of_the_format_has_less_error(format):
    x, blocks = varied(12, 256), FORMATS[format]
    q = quantize(x, format, scales="best")
    scales = torch.arange(255, dtype=torch.uint8).view(blocks.scale.dtype).double().nan_to_num().abs().unique()
    grids = scales[:, None] * q.global_scale.double() * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    errors = (x.abs().view(12, -1, blocks.block, 1, 1) - grids).square().amin(-1)
    # The search sums errors in fixed point.
    assert (block_errors(x, q) <= 1.002 * errors.sum(2).amin(-1)).all()


@pytest.mark.parametrize(("format", "bound"), [("nvfp4", 0.083), ("mxfp4", 0.113)])
def test_the_error_on_gaussian_weights(format, bound):
    x = oracle.normal(256, 512, seed=0).float()
    best, ceil = (block_errors(x, quantize(x, format, scales=rule)).sum().sqrt() for rule in ("best", "ceil"))
    assert best < bound * x.norm() < ceil


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_of_zeros_infinity_and_nan_keep_their_scales(format):
    x = awkward()
    best, ceil = (quantize(x, format, scales=rule).dequantize() for rule in ("best", "ceil"))
    for place in (0, (4, slice(16)), (5, slice(32, 48))):
        torch.testing.assert_close(best[place], ceil[place], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("where", [80, 90, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", FP4_FORMATS)
def test_the_kernel_gives_the_bits_of_the_cpu(format, where):
    gaussian = oracle.normal(2048 if where == "cuda" else 8, 128, seed=0).float()
    for x in (torch.cat([varied(24, 128, spread=12), gaussian]), awkward(), awkward()[2:3]):
        if where == "cuda":
            got = quantize(x.cuda(), format, scales="best")
        else:
            with emulated(where) as ran:
                got = quantize(x, format, scales="best")
            assert "with_least_error" in ran
        for part, wanted in zip(stored(got), stored(quantize(x, format, scales="best")), strict=True):
            assert torch.equal(part, wanted)


def test_it_traces():
    x = varied(4, 64)
    compiled = torch.compile(lambda x: quantize(x, "nvfp4", scales="best"), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x).dequantize(), quantize(x, "nvfp4", scales="best").dequantize())


def test_another_rule_is_refused():
    with pytest.raises(ValueError, match="scales is 'nearest'; it must be 'ceil' or 'best'"):
        quantize(torch.ones(4, 32), "nvfp4", scales="nearest")


@pytest.mark.parametrize("scales", ["ceil", "best"])
def test_slabs_change_no_bit(scales, monkeypatch):
    x, factors = varied(5, 7, 72), torch.tensor([0.37, 2.0, 1e-3, 1.0, 0.1])
    whole = [quantize(x, "nvfp4", global_scale=each, scales=scales) for each in (None, factors)]
    for size in (150, 1100):
        monkeypatch.setattr("cudnn_srelu.formats.blocks._SLAB", size)
        for each, wanted in zip((None, factors), whole, strict=True):
            got = quantize(x, "nvfp4", global_scale=each, scales=scales)
            assert all(map(torch.equal, stored(got), stored(wanted)))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None:
            self.sizes.append(result.untyped_storage().nbytes())
        return result


def test_no_temporary_on_the_cpu_is_as_large_as_the_packed_weight():
    up, down = torch.ones(4096, 2048, dtype=torch.bfloat16), quantize(torch.ones(2048, 4096), "mxfp8")
    with Allocations() as allocations:
        SquaredReluMLP.from_weights(up, down)
    assert [size for size in allocations.sizes if size >= up.numel() // 2] == [up.numel() // 2]
