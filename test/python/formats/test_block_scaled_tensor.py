"""A BlockScaledTensor as users keep it: saved, with other layouts of scales, or with its memory freed."""

import copy
import io
import pickle
from dataclasses import replace

import oracle
import pytest
import torch
from formats_support import with_scales

from cudnn_srelu import BlockScaledTensor, quantize
from cudnn_srelu.formats import FORMATS
from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP

PARTS = ("data", "scales", "global_scale")
LAYOUTS = ("unpermuted", "row-major", "padded row-major")


def values(*shape):
    """With a scale of its own in every row and block."""
    generator = torch.Generator().manual_seed(sum(shape))
    exponents = torch.randint(-4, 4, (*shape[:-1], shape[-1] // 16), generator=generator)
    return torch.randn(shape, generator=generator) * 2.0 ** exponents.repeat_interleave(16, dim=-1)


def saved_and_loaded(matrix):
    torch.save(matrix, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("carry", [saved_and_loaded, lambda each: pickle.loads(pickle.dumps(each)), copy.deepcopy])
@pytest.mark.parametrize("format", FORMATS)
def test_it_comes_back_the_same(format, carry):
    plain, batched = quantize(values(130, 80), format), quantize(values(2, 5, 80), format)
    as_bytes = replace(plain, data=plain.data.view(torch.uint8))
    for matrix in (plain, with_scales(batched, "row-major"), as_bytes):
        again = carry(matrix)
        assert type(again) is BlockScaledTensor and vars(again).keys() == vars(matrix).keys()
        assert (again.format, again.batched) == (matrix.format, matrix.batched)
        for got, wanted in ((getattr(again, part), getattr(matrix, part)) for part in PARTS):
            assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
            assert bytes(got.untyped_storage()) == bytes(wanted.untyped_storage())


def test_a_file_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("cudnn_srelu.formats.tensor.PICKLE_VERSION", 3)
        saved = pickle.dumps(quantize(values(2, 32), "mxfp8"))
    with pytest.raises(ValueError, match=r"saved in version 3.*upgrade"):
        pickle.loads(saved)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_reads_every_layout_of_scales(format, layout):
    for matrix in (quantize(values(130, 80), format), quantize(values(3, 33, 80), format)):
        assert torch.equal(with_scales(matrix, layout).dequantize(), matrix.dequantize())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "experts"), [(SquaredReluMLP, ()), (SquaredReluExperts, (3,))])
def test_from_weights_reads_every_layout_of_scales(kind, experts, layout):
    weights = quantize(values(*experts, 160, 96), "nvfp4"), quantize(values(*experts, 96, 160), "mxfp8")
    module = kind.from_weights(*(with_scales(each, layout) for each in weights))
    torch.testing.assert_close(module.state_dict(), kind.from_weights(*weights).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shard_of_such_weights_has_their_values(layout, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    up, down = quantize(values(256, 96), "nvfp4"), quantize(values(96, 256), "mxfp4")
    module = SquaredReluMLP.from_weights(with_scales(up, layout), with_scales(down, layout)).shard()
    assert torch.equal(module.up_proj.weights().matrix.dequantize(), up.dequantize()[128:])
    assert torch.equal(module.down_proj.weights().matrix.dequantize(), down.dequantize()[:, 128:])


def test_scales_of_another_shape_are_refused():
    matrix = with_scales(quantize(values(32, 32), "nvfp4"), "row-major")
    wrong = replace(matrix, scales=matrix.scales[:-1])
    for use in (wrong.dequantize, lambda: SquaredReluMLP.from_weights(wrong, matrix)):
        with pytest.raises(ValueError, match=r"scales has shape \(31, 2, 1\).*row-major \(32, 2, 1\)"):
            use()


@pytest.mark.parametrize("part", PARTS)
def test_a_freed_part_is_refused_by_name(part):
    freed, sound = (quantize(values(32, 32), "nvfp4") for _ in range(2))
    getattr(freed, part).untyped_storage().resize_(0)
    for use in (freed.dequantize, lambda: SquaredReluMLP.from_weights(sound, freed), lambda: pickle.dumps(freed)):
        with pytest.raises(ValueError, match=rf"\b{part} has a storage of 0 bytes"):
            use()


@pytest.mark.parametrize(("kind", "experts"), [(SquaredReluMLP, ()), (SquaredReluExperts, (3,))])
def test_a_freed_ordinary_weight_is_refused(kind, experts):
    freed, sound = (values(*experts, 32, 32) for _ in range(2))
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"up projection.*the weight has a storage of 0 bytes"):
        kind.from_weights(freed, sound)


def row_major(format, *shape):
    """Random codes and scales as a checkpoint holds them, and their values."""
    generator, blocks = torch.Generator().manual_seed(sum(shape)), FORMATS[format]
    rows, k = shape[:-1], shape[-1]
    data = torch.randint(256, (*rows, k // blocks.element.packing), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 127, (*rows, -(-k // blocks.block)), generator=generator, dtype=torch.uint8)
    codes = data.view(blocks.element.dtype)
    codes = oracle.read(codes.flatten(0, -2)[..., None]).reshape(shape)
    return data, scales, codes * scales.view(blocks.scale.dtype).double().repeat_interleave(blocks.block, -1)[..., :k]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "scale"),
    [
        ((130, 72), None),
        ((5, 64), 0.25),
        ((5, 64), torch.tensor([0.5])),
        ((3, 5, 40), torch.tensor(2.0)),
        ((3, 5, 40), torch.tensor([0.5, 2.0, 3.0]).view(3, 1, 1)),
    ],
)
def test_from_row_major_has_the_values_of_a_checkpoint(format, shape, scale):
    (data, scales, wanted), blocks = row_major(format, *shape), FORMATS[format]
    for parts in ((data, scales), (data.view(blocks.element.dtype), scales.view(blocks.scale.dtype))):
        matrix = BlockScaledTensor.from_row_major(*parts, scale, format)
        assert matrix.shape == shape and matrix.data.data_ptr() == data.data_ptr()
        got = matrix.dequantize(torch.float64)
        torch.testing.assert_close(got, wanted * (1 if scale is None else scale), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": [[0]]}, "data is a list"),
        ({"data": torch.zeros(4, 16)}, "data is torch.float32; it must be torch.uint8 or .* for nvfp4"),
        ({"data": torch.zeros(16, dtype=torch.uint8)}, r"data has shape \(16,\)"),
        ({"scales": torch.ones(4, 2).to(torch.float8_e8m0fnu)}, "scales is torch.float8_e8m0fnu"),
        ({"format": "mxfp4"}, r"scales has shape \(4, 2\); for mxfp4 .* must be \(4, 1\)"),
        ({"scales": torch.zeros(4, 2, dtype=torch.uint8, device="meta")}, "scales is on meta"),
        ({"global_scale": torch.ones(4)}, r"global_scale is torch.float32 \(4,\).*with one value$"),
        ({"global_scale": torch.ones((), dtype=torch.float64)}, "global_scale is torch.float64"),
        ({"global_scale": -1.0}, "global_scale is -1.0"),
    ],
)
def test_from_row_major_names_what_is_wrong(change, cause):
    data, scales, _ = row_major("nvfp4", 4, 32)
    arguments = {"data": data, "scales": scales, "global_scale": None, "format": "nvfp4"}
    with pytest.raises(ValueError, match=cause):
        BlockScaledTensor.from_row_major(**arguments | change)
