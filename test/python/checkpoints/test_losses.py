"""No writer loses a user's model or files, nor what a checkpoint held that we do not compute with."""

import json
import shutil

import pytest
import torch
from exported_folders import declarations_in, snapshot, tensors_in
from exporters import export_with_compressed_tensors, export_with_modelopt
from releases import (
    AUTO_MAP,
    CODE,
    add_tokenizer,
    assert_same_tensors,
    config_in,
    draft_in,
    edit_json,
    edit_tensors,
    make_release,
    nemotron_h,
)
from tiny_models import TOKENS, tiny_model

from cudnn_srelu.nn import convert, export, from_pretrained

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WRITERS = pytest.mark.parametrize(
    "write", [export, lambda model, *args, **options: model.save_pretrained(*args, **options)], ids=["export", "save"]
)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Two unquantized models, `a` and `b`, and `links` to the files of `b`."""
    monkeypatch.chdir(tmp_path)
    tiny_model("Arcee").save_pretrained("a")
    tiny_model("NanoChat").save_pretrained("b")
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "b").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    return tmp_path


@pytest.mark.parametrize(("source", "target"), [("a", "a/new/.."), ("links", "b"), ("b", "links")])
def test_the_command_never_replaces_its_source(source, target, folders, command):
    before = snapshot(folders)
    status, _, error = command(source, "-o", target, "--overwrite")
    assert status == 1 and "the model's own folder" in error and snapshot(folders) == before


@WRITERS
def test_a_writer_never_replaces_the_source(write, folders):
    converted = transformers.AutoModelForCausalLM.from_pretrained("links")
    convert(converted)
    models = (from_pretrained("links", format="nvfp4"), converted)
    shutil.move("b", "moved")
    before = snapshot(folders)
    for model in models:
        with pytest.raises(ValueError, match="the model's own folder"):
            write(model, "moved/new/..", overwrite=True)
    assert snapshot(folders) == before


@WRITERS
def test_another_model_is_replaced_only_if_we_wrote_it_or_on_request(write, folders, command):
    model, before = from_pretrained("a", format="nvfp4"), snapshot(folders)
    with pytest.raises(ValueError, match=r"holds model\.safetensors, which cudnn-srelu did not write"):
        write(model, "b")
    status, _, error = command("a", "-o", "b")
    assert status == 1 and "--overwrite" in error and snapshot(folders) == before
    write(model, "b", overwrite=True)
    assert command("a", "-o", "b", "--format", "mxfp8")[0] == 0
    write(model, "b")
    assert torch.equal(from_pretrained("b")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["config.json", "README.md", "chat_template.jinja"])
def test_the_command_replaces_no_file_of_a_project(name, folders, command):
    add_tokenizer("a")
    (folders / "a" / "README.md").write_text("the card")
    (folders / name).write_text('{"mine": 1}')
    before = snapshot(folders)
    status, _, error = command("a", "-o", ".")
    assert status == 1 and name in error and snapshot(folders) == before


def test_the_command_copies_only_the_models_own_files_and_lists_them(tmp_path, command):
    source, target = tmp_path / "source", tmp_path / "target"
    nemotron_h().save_pretrained(source)
    add_tokenizer(make_release(source))
    private = ["data", "notes.txt", "results.json", "train.jsonl", "train.py"]
    for name in ("LICENSE", "README.md", "chat_template.jinja", ".env", *private):
        (source / name).write_text("x")
    own = sorted(
        [
            *CODE,
            "LICENSE",
            "README.md",
            "chat_template.jinja",
            "generation_config.json",
            "tokenizer.json",
            "tokenizer_config.json",
        ]
    )
    report = json.loads(command(source, "-o", target, "--json")[1])
    assert (report["copied"], report["not_copied"]) == (own, private)
    assert {each.name for each in target.iterdir()} == {
        *own,
        "config.json",
        "hf_quant_config.json",
        "model.safetensors",
    }

    (source / "chat_template.jinja").unlink()
    out = command(source, "-o", target)[1]
    assert "copied  LICENSE, README.md, " in out and f"left    {', '.join(private)}" in out
    assert not (target / "chat_template.jinja").exists()  # It would outrank the new tokenizer's own.


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """ModelOpt's NVFP4 beside FP8 Mamba layers, with KV scales, a quantized draft head and an expert never reached."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    extra = [
        {"quantizer_name": f"*{layer}*{side}_quantizer", "cfg": {"num_bits": (4, 3)}}
        for layer in ("in_proj", "out_proj")
        for side in ("weight", "input")
    ]
    folder = tmp_path_factory.mktemp("calibrated")
    export_with_modelopt(
        folder, "NVFP4_DEFAULT_CFG", model=nemotron_h(), extra=extra + quantization.FP8_KV_CFG["quant_cfg"]
    )
    edit_tensors(folder, {"backbone.layers.3.mixer.experts.1.down_proj.input_scale": torch.tensor(0.0)})
    return make_release(folder)


@pytest.mark.parametrize("route", ["export", "save first", "convert", "master weights"])
def test_scales_the_draft_head_and_the_config_arrive_as_they_were(route, calibrated, tmp_path):
    if route == "convert":
        model = transformers.NemotronHForCausalLM(transformers.AutoConfig.from_pretrained(calibrated)).bfloat16()
        plain = {name.replace("backbone.", "model."): each for name, each in tensors_in(calibrated).items()}
        convert(model, checkpoint=calibrated, linears=True)
        model.load_state_dict({name: plain[name] for name, _ in model.named_parameters()}, strict=False)
    else:
        source = shutil.copytree(calibrated, tmp_path / "source")
        model = from_pretrained(source, master_weights=route == "master weights")
        shutil.rmtree(source)
    if route == "save first":
        model.save_pretrained(tmp_path / "saved")
        assert config_in(tmp_path / "saved") == config_in(calibrated)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
        assert not any(info.values())
    model.model.layers[3].mixer.gate.weight.data = model.model.layers[3].mixer.gate.weight.data.bfloat16()  # as stored
    export(model, ours := tmp_path / "ours")

    got, wanted = tensors_in(ours), tensors_in(calibrated)
    assert {"backbone.layers.0.mixer.in_proj.input_scale", "backbone.layers.2.mixer.k_proj.k_scale"} < wanted.keys()
    assert "mtp.layers.1.mixer.experts.0.up_proj.weight_scale" in wanted
    for name in wanted.keys() & got.keys():
        if "e_score" in name or (route == "master weights" and name.endswith((".weight", ".weight_scale"))):
            del got[name], wanted[name]  # The first is kept in fp32. The others may spell the same values otherwise.
    assert_same_tensors(got, wanted)
    assert config_in(ours) == config_in(calibrated) and {name: (ours / name).read_text() for name in CODE} == CODE
    (mine, my_sidecar), (theirs, their_sidecar) = declarations_in(ours), declarations_in(calibrated)
    assert (mine["kv_cache_scheme"], my_sidecar["kv_cache_quant_algo"]) == (theirs["kv_cache_scheme"], "FP8")
    assert their_sidecar["quantized_layers"].keys() and my_sidecar["quantized_layers"]["mtp.layers.0.mixer.q_proj"]


def test_what_compressed_tensors_carries_is_written_as_modelopt_spells_it(tmp_path):
    export_with_compressed_tensors(
        source := tmp_path / "source", "NVFP4", model=tiny_model("Arcee"), for_attention="FP8"
    )
    stored = {name: each.clone() for name, each in tensors_in(source).items()}
    for shard in list(source.glob("model*")):
        shard.unlink()
    draft = {
        name.replace("model.layers.0", "mtp.layers.0"): each for name, each in stored.items() if "layers.0.mlp" in name
    }
    attention = "model.layers.0.self_attn"
    scales = {f"{attention}.k_scale": torch.tensor([0.5]), f"{attention}.o_proj.input_scale": torch.tensor([0.25])}
    edit_tensors(source, stored | draft | scales)
    edit_json(
        source / "config.json",
        lambda config: config["quantization_config"].update(kv_cache_scheme={"type": "float", "num_bits": 8}),
    )
    export(from_pretrained(source), ours := tmp_path / "ours")
    got = tensors_in(ours)
    assert (got[f"{attention}.k_proj.k_scale"], got[f"{attention}.o_proj.input_scale"]) == (0.5, 0.25)
    assert declarations_in(ours)[1]["kv_cache_quant_algo"] == "FP8"
    own = {name.replace("model.", "mtp."): each for name, each in got.items() if name.startswith("model.layers.0.mlp")}
    assert_same_tensors(draft_in(ours), own)


@WRITERS
def test_a_dequantized_model_is_written_plain_with_its_draft_head(write, calibrated, tmp_path):
    model = from_pretrained(calibrated).dequantize()
    write(model, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    tensors = tensors_in(tmp_path)
    assert not [name for name in tensors if name.endswith("_scale")]
    assert torch.equal(tensors["mtp.layers.0.mixer.q_proj.weight"], tensors["backbone.layers.2.mixer.q_proj.weight"])
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@WRITERS
def test_the_users_changes_reach_the_releases_config(write, tmp_path):
    nemotron_h().save_pretrained(source := tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(make_release(source))
    convert(model)
    model.config.pad_token_id = 7
    model.config.layers_block_type = model.config.layers_block_type[:3]
    del model.model.layers[3]
    write(model, ours := tmp_path / "ours")
    config, before = config_in(ours), config_in(source)
    assert (config["pad_token_id"], config["hybrid_override_pattern"], config["num_hidden_layers"]) == (7, "M-*", 3)
    assert config.keys() >= before.keys() and (config["auto_map"], config["torch_dtype"]) == (AUTO_MAP, "bfloat16")
    assert_same_tensors(draft_in(ours), draft_in(source))
    assert torch.equal(from_pretrained(ours)(TOKENS).logits, model(TOKENS).logits)


@WRITERS
def test_a_large_draft_head_outlives_its_file_but_is_not_taken_from_a_rewritten_one(write, folders):
    edit_tensors(folders / "a", head := {"mtp.fc.weight": torch.randn(1024, 512)})
    shutil.copytree("a", "copy")
    first, second = (from_pretrained(each, format="nvfp4") for each in ("a", "copy"))
    shutil.rmtree("a")
    write(first, "ours")
    assert_same_tensors(draft_in(folders / "ours"), head)
    with open("copy/model.safetensors", "ab") as file:
        file.write(b"more")
    with pytest.raises(ValueError, match=r"model\.safetensors has been rewritten"):
        write(second, "ours")


def test_auto_map_names_no_absent_file(tmp_path):
    snapshot = tmp_path / "cache" / "models--someone--model" / "snapshots" / ("a" * 40)
    nemotron_h().save_pretrained(snapshot)
    (make_release(snapshot) / "modeling_tiny.py").unlink()
    local = shutil.copytree(snapshot, tmp_path / "local")
    upstream = {"AutoModelForCausalLM": "someone/model--modeling_tiny.TinyForCausalLM"}
    for source, found in ((snapshot, upstream), (local, {})):
        export(from_pretrained(source, format="nvfp4"), tmp_path / "ours")
        assert config_in(tmp_path / "ours")["auto_map"] == {"AutoConfig": AUTO_MAP["AutoConfig"], **found}
