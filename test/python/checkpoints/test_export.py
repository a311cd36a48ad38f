"""`cudnn_srelu.nn.export`, beside the folders that ModelOpt and transformers write."""

import copy
import json
import resource
from fnmatch import fnmatch

import pytest
import torch
from exported_folders import declarations_in, layout_of, snapshot, tensors_in, weights_in
from tiny_models import FAMILIES, TOKENS, tiny_model

from cudnn_srelu import quantize
from cudnn_srelu.nn import convert, export, from_pretrained

MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 16}
HYBRID = MAMBA | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_key_value_heads": 2, "head_dim": 32}


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def by_modelopt(model, folder, recipe, in_fp8=None):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    config = copy.deepcopy(getattr(quantization, recipe))
    for side in ("weight", "input") if in_fp8 else ():
        config["quant_cfg"].append({"quantizer_name": f"*{in_fp8}*{side}_quantizer", "cfg": {"num_bits": (4, 3)}})
    quantization.quantize(model, config, lambda model: model(TOKENS))
    pytest.importorskip("modelopt.torch.export").export_hf_checkpoint(model, export_dir=folder)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "options", "recipe", "in_fp8"),
    [
        ("NemotronH", HYBRID | {"n_routed_experts": 3}, "NVFP4_DEFAULT_CFG", None),
        ("Arcee", {"tie_word_embeddings": True}, "W4A16_NVFP4_CFG", None),
        ("Arcee", {}, "NVFP4_DEFAULT_CFG", "o_proj"),
        ("Arcee", {}, "FP8_PER_CHANNEL_PER_TOKEN_CFG", None),
        ("Arcee", {}, "MXFP8_DEFAULT_CFG", None),
        ("Arcee", {}, "MXFP4_DEFAULT_CFG", None),
    ],
)
def test_a_folder_of_modelopts_comes_back_as_it_was(family, options, recipe, in_fp8, tmp_path):
    theirs, ours = by_modelopt(tiny_model(family, **options), tmp_path / "theirs", recipe, in_fp8), tmp_path / "ours"
    export(from_pretrained(theirs, quantize_activations="MXFP4" in recipe), ours)

    assert {each.name for each in ours.iterdir()} == {each.name for each in theirs.iterdir()}
    got, wanted = tensors_in(ours), tensors_in(theirs)
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        if ".gate." in name:  # Some versions of transformers load the router in fp32.
            tensor, got[name] = tensor.float(), got[name].float()
        assert (name, got[name].dtype, got[name].shape) == (name, tensor.dtype, tensor.shape)
        assert torch.equal(got[name].double(), tensor.double()), name

    layers = {name.removesuffix(".weight") for name in wanted if name.endswith(".weight")} | {"lm_head"}
    layers = {name for name in layers if "norm" not in name}
    for mine, other, key in zip(
        declarations_in(ours), declarations_in(theirs), ("ignore", "exclude_modules"), strict=True
    ):
        assert set(mine.pop(key)) == {name for name in layers if any(fnmatch(name, each) for each in other[key])}
        for name in other.keys() - {key, "producer", "config_groups"}:
            assert mine[name] == other[name], name
        assert all(group in mine["config_groups"].values() for group in other.get("config_groups", {}).values())
    mine, other = (
        json.loads((each / "config.json").read_text()) | {"quantization_config": 0} for each in (ours, theirs)
    )
    assert ("transformers_weights" in mine) == ("FP8" in recipe)  # Only FP8 has nothing else to stop a plain loader.
    assert {key: value for key, value in mine.items() if key != "transformers_weights"} == other


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_has_its_weights_under_transformers_names(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "plain")
    convert(model)
    export(model, tmp_path / "packed")
    plain, packed, weights = (
        tensors_in(tmp_path / "plain"),
        tensors_in(tmp_path / "packed"),
        weights_in(tmp_path / "packed"),
    )

    assert len(weights) == (28 if family == "NemotronH" else 4)
    for layer, values in weights.items():
        assert torch.equal(
            values, quantize(plain.pop(f"{layer}.weight"), "nvfp4", scales="best").dequantize(torch.float64)
        )
        for name in ("weight", "weight_scale", "weight_scale_2"):
            del packed[f"{layer}.{name}"]
    torch.testing.assert_close(packed, plain, rtol=0, atol=0)
    assert [each["quant_algo"] for each in declarations_in(tmp_path / "packed")] == ["W4A16_NVFP4"] * 2


@pytest.mark.parametrize(
    ("options", "algorithm"),
    [
        ({"master_weights": True}, "W4A16_NVFP4"),
        ({"format": "mxfp4", "linears": True}, "W4A16_MXFP4"),
        ({"format": "mxfp8", "linears": True}, "MXFP8"),
    ],
)
def test_shards_load_with_the_same_logits(options, algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr("cudnn_srelu.checkpoints.folder_writer.SHARD_BYTES", 50_000)
    model = tiny_model("NemotronH", **HYBRID)
    convert(model, **options)
    export(torch.compile(model), tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = sorted(tmp_path.glob("model-0*-of-0*.safetensors"))
    assert len(shards) > 2 and set(index["weight_map"].values()) == {each.name for each in shards}
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors_in(tmp_path).values())
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1
    assert declarations_in(tmp_path)[0]["quant_algo"] == algorithm
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_layers_that_a_server_fuses_get_one_global_scale(tmp_path):
    model = tiny_model("Arcee")
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 7
    convert(model, linears=True)
    with pytest.warns(UserWarning, match=r"layers.0.self_attn.q_proj, .* quantized again"):
        export(model, tmp_path)
    tensors, weights = tensors_in(tmp_path), weights_in(tmp_path)
    for name, bound in (("q_proj", 0.035), ("k_proj", 0), ("v_proj", 0.035)):
        layer, before = f"model.layers.0.self_attn.{name}", getattr(attention, name).weights().matrix
        assert tensors[f"{layer}.weight_scale_2"] == attention.k_proj.global_scale
        assert (weights[layer] - before.dequantize(torch.float64)).norm() <= bound * weights[layer].norm()


def test_kept_experts_are_excluded_as_one(tmp_path):
    model = tiny_model("NemotronH")
    convert(model, keep=lambda name: name.endswith(".experts"))
    export(model, tmp_path)
    excluded = ["backbone.embeddings", "backbone.layers.1.mixer.experts*", "backbone.layers.1.mixer.gate", "lm_head"]
    assert declarations_in(tmp_path)[1]["exclude_modules"] == excluded
    assert layout_of(tmp_path)["backbone.layers.1.mixer.experts.11.up_proj.weight"] == (torch.bfloat16, (160, 64))


def test_awq_factors_are_written_and_declared(tmp_path):
    model = converted()
    for layer in model.model.layers:
        layer.mlp.up_proj.input_scale, layer.mlp.down_proj.input_scale = torch.tensor(0.5), torch.tensor(0.25)
        layer.mlp.down_proj.pre_quant_scale = torch.linspace(0.5, 2, 96)
    export(model, tmp_path)
    declared = declarations_in(tmp_path)[1]
    assert (declared["quant_algo"], declared["pre_quant_scale"]) == ("NVFP4_AWQ", True)
    assert torch.equal(tensors_in(tmp_path)["model.layers.1.mlp.down_proj.pre_quant_scale"], torch.linspace(0.5, 2, 96))


def converted(format="nvfp4", change=lambda model: None, **options):
    model = tiny_model("Arcee", **options)
    convert(model, format)
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Linear(2, 2), "model is a Linear; it must be a model of transformers"),
        (lambda: tiny_model("Arcee"), "no packed layer"),
        (lambda: converted("mxfp4_16"), r"layers.0.mlp.up_proj: it is in mxfp4_16"),
        (lambda: converted(intermediate_size=72), r"layers.0.mlp.down_proj: it has K = 72"),
        (lambda: converted(change=lambda m: m.lm_head.to("meta")), "lm_head.weight is on the meta device"),
        (lambda: converted(change=lambda m: m.add_module("extra", torch.nn.Linear(1, 1))), "extra.weight cannot be"),
        (lambda: converted(change=lambda m: m.lm_head.add_module("base_layer", torch.nn.Linear(1, 1))), "an adapter"),
        (lambda: converted(change=lambda m: m.model.layers.pop(1)), r"lacks model.layers.1"),
        (lambda: converted(change=lambda m: setattr(m.config, "intermediate_size", 192)), r"must be \(192, 64\)"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(make, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        export(make(), tmp_path / "new")
    assert not snapshot(tmp_path)


def test_a_full_disk_harms_no_folder(tmp_path):
    export(converted("mxfp8"), tmp_path)
    before, model, limits = snapshot(tmp_path), converted(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was changed"):
            export(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before
