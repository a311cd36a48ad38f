"""Checkpoints that ModelOpt and compressed-tensors write themselves, against their own dequantization."""

import mlp_oracle as judge
import pytest
import torch
from exporters import export_with_compressed_tensors, export_with_modelopt
from mlp_oracle import assert_close, layers_of, routing, sample
from safetensors.torch import load_file
from tiny_models import HYBRID_MODULES, TOKENS, tiny_model

from cudnn_srelu.nn import SquaredReluExperts, SquaredReluMLP, convert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the exporters', about calibrating a toy

MLP, EXPERTS = "backbone.layers.0.mixer", "backbone.layers.1.mixer.experts"
LAYERS = ("up_proj", "down_proj")
INPUT = sample(9, 64, seed=0)


def tensors_in(folder, layer):
    state = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    return {name.removeprefix(f"{layer}."): each for name, each in state.items() if name.startswith(f"{layer}.")}


def check_modules(folder, format, dequantize, input_scale, rtol):
    """`dequantize` and `input_scale` read one layer's tensors as the exporter means them."""
    mlp = SquaredReluMLP.from_checkpoint(folder, MLP, quantize_activations=True)
    experts = SquaredReluExperts.from_checkpoint(folder, EXPERTS, quantize_activations=True)
    for module, prefixes in ((mlp, [MLP]), (experts, [f"{EXPERTS}.{each}" for each in range(12)])):
        for name, layer in zip(LAYERS, layers_of(module), strict=True):
            stored = [tensors_in(folder, f"{prefix}.{name}") for prefix in prefixes]
            wanted = torch.stack([dequantize(each).double() for each in stored]).reshape(layer.matrix.shape)
            assert layer.format == format
            torch.testing.assert_close(layer.matrix, wanted, rtol=rtol, atol=0)
            scales = [input_scale(each) for each in stored]
            found = [None] * len(scales) if layer.input_scale is None else layer.input_scale.flatten().tolist()
            assert found == scales
    choices = routing(len(INPUT), experts=12)
    assert_close(mlp(INPUT), judge.mlp(INPUT.double(), *layers_of(mlp), True))
    assert_close(experts(INPUT, *choices), judge.mixture(INPUT, *choices, *layers_of(experts), True))


def dequantize_with_modelopt(layer, kind):
    from modelopt.torch.quantization import qtensor

    data, scale = layer["weight"], layer["weight_scale"]
    shape = torch.Size((len(data), data.shape[1] * (2 if data.dtype == torch.uint8 else 1)))
    scales = {
        "NVFP4": {"scale": scale, "double_scale": layer.get("weight_scale_2"), "block_sizes": {-1: 16}},
        "MXFP4": {"scale": scale.reshape(-1, 1), "block_sizes": {-1: 32}},
    }.get(kind, {"scale": scale})
    return getattr(qtensor, f"{kind}QTensor")(shape, torch.float32, data).dequantize(torch.float32, **scales)


@pytest.mark.parametrize(
    ("recipe", "kind", "shard_size"),
    [
        ("NVFP4_DEFAULT_CFG", "NVFP4", "20KB"),
        ("W4A16_NVFP4_CFG", "NVFP4", "1GB"),
        ("MXFP4_DEFAULT_CFG", "MXFP4", "1GB"),
        ("MXFP8_DEFAULT_CFG", "MXFP8", "1GB"),
        ("FP8_DEFAULT_CFG", "FP8", "1GB"),
    ],
)
def test_modelopt(tmp_path, recipe, kind, shard_size):
    export_with_modelopt(tmp_path, recipe, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "20KB")
    check_modules(
        tmp_path,
        "mxfp8" if kind == "FP8" else kind.lower(),
        lambda layer: dequantize_with_modelopt(layer, kind),
        lambda layer: layer["input_scale"] if recipe == "NVFP4_DEFAULT_CFG" else None,
        rtol=2**-22,
    )


def test_modelopt_pre_quant_scale_multiplies_the_input(tmp_path):
    factors = judge.probabilities(96).bfloat16()

    def smooth(model):
        # What AWQ's search ends with; the search itself needs a GPU.
        from modelopt.torch.quantization.model_calib import apply_pre_quant_scale_and_smooth

        layer = model.model.layers[0].mixer.down_proj
        layer.input_quantizer._amax_for_smoothing = layer.input_quantizer.amax
        apply_pre_quant_scale_and_smooth(layer, factors)

    export_with_modelopt(tmp_path, "NVFP4_DEFAULT_CFG", smooth)
    _, down = layers_of(SquaredReluMLP.from_checkpoint(tmp_path, MLP))
    assert torch.equal(down.pre_quant_scale, factors.double())
    original = tiny_model("NemotronH").model.layers[0].mixer.down_proj.weight
    # Of the three ways to read the factors, only multiplying gives the layer back.
    errors = {power: (down.matrix * down.pre_quant_scale**power - original).norm() for power in (1, 0, -1)}
    assert 4 * errors[1] < min(errors[0], errors[-1])


def test_convert_takes_a_models_weights_from_its_checkpoint(tmp_path):
    def leave_out_the_shared_expert(model):
        for name, module in model.get_submodule(HYBRID_MODULES[2]).named_modules():
            if name.endswith("quantizer"):
                module.disable()

    export_with_modelopt(tmp_path, "NVFP4_DEFAULT_CFG", leave_out_the_shared_expert)
    model = tiny_model("NemotronH")
    model.get_submodule(HYBRID_MODULES[1]).to("meta")
    report = convert(model, "mxfp8", checkpoint=tmp_path)
    assert list(report.swapped.values()) == ["SquaredReluMLP in nvfp4", "SquaredReluExperts in nvfp4"]
    assert report.skipped == {HYBRID_MODULES[2]: "the checkpoint does not quantize it"}
    assert torch.equal(model.model.layers[0].mixer.up_proj.data[0], tensors_in(tmp_path, f"{MLP}.up_proj")["weight"])
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "MXFP4", "MXFP8", "FP8", "FP8_DYNAMIC"])
def test_compressed_tensors(tmp_path, preset):
    scheme, format = export_with_compressed_tensors(tmp_path, preset)
    from compressed_tensors.compressors import BaseCompressor

    check_modules(
        tmp_path,
        "mxfp8" if preset.startswith("FP8") else preset[:5].lower(),
        lambda layer: BaseCompressor.get_value_from_registry(format).decompress(layer, scheme)["weight"],
        lambda layer: 1 / layer["input_global_scale"] if preset == "NVFP4" else None,
        rtol=0 if "MX" in preset else 2**-8,  # it dequantizes to bf16, which holds MX values exactly
    )


def test_a_scheme_that_we_cannot_run_is_named(tmp_path):
    export_with_compressed_tensors(tmp_path, "W8A8")
    with pytest.raises(ValueError, match=rf"{MLP}.up_proj has an unknown scheme \(.*-quantized in config.json\)"):
        SquaredReluMLP.from_checkpoint(tmp_path, MLP)
