"""Tiny folders with what real releases have: an old-style config, code, a tokenizer and a draft head."""

import json

import torch
from exported_folders import tensors_in
from safetensors.torch import save_file
from tiny_models import WITH_MAMBA, tiny_model

CODE = {
    "configuration_tiny.py": "from transformers import NemotronHConfig\n\nclass TinyConfig(NemotronHConfig): ...\n",
    "modeling_tiny.py": "from .layers_tiny import TinyForCausalLM\n",
    "layers_tiny.py": "TinyForCausalLM = None\n",
}
AUTO_MAP = {"AutoConfig": "configuration_tiny.TinyConfig", "AutoModelForCausalLM": "modeling_tiny.TinyForCausalLM"}


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_tensors(folder, added=None, without=(), rename=lambda name: name):
    state = {rename(name): each for name, each in tensors_in(folder).items() if not name.startswith(without)}
    save_file({name: each.clone() for name, each in (state | (added or {})).items()}, folder / "model.safetensors")


def config_in(folder):
    """Returns config.json but for what declares the quantization."""
    config = json.loads((folder / "config.json").read_text())
    return {key: value for key, value in config.items() if key not in ("quantization_config", "transformers_weights")}


def nemotron_h(dtype=torch.bfloat16):
    """Each token takes every expert, so that no rounding can change its choice."""
    return tiny_model("NemotronH", dtype, **WITH_MAMBA, n_routed_experts=3, num_experts_per_tok=3)


def make_release(folder):
    """Gives a Nemotron-H's folder, quantized or not, the draft head, config and code of a release."""

    def old_style(config):
        for key in ("layers_block_type", "layer_types", "mtp_layers_block_type"):
            config.pop(key, None)
        config |= {"hybrid_override_pattern": "M-*E", "num_hidden_layers": 4, "torch_dtype": config.pop("dtype")}
        config |= {"mtp_hybrid_override_pattern": "*E", "num_nextn_predict_layers": 1, "auto_map": AUTO_MAP}
        config["transformers_version"] = "4.55.4"

    layers = {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.3.": "mtp.layers.1."}
    state = tensors_in(folder)
    draft = {name.replace(old, new): each for old, new in layers.items() for name, each in state.items() if old in name}
    edit_tensors(folder, draft)
    edit_json(folder / "config.json", old_style)
    for name, text in CODE.items():
        (folder / name).write_text(text)
    return folder


def draft_in(folder):
    return {name: each for name, each in tensors_in(folder).items() if name.startswith("mtp.")}


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (name, got[name].dtype, got[name].shape) == (name, tensor.dtype, tensor.shape)
        assert torch.equal(got[name].double(), tensor.double()), name


def add_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
