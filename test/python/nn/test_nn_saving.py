"""`save_pretrained` of a model with packed layers."""

import copy
import errno
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import TOKENS, WITH_MAMBA, tiny_model

from cudnn_srelu.nn import convert, from_pretrained

transformers = pytest.importorskip("transformers", minversion="5")

SAMPLES = Path(__file__).parents[1]


def converted(family="Arcee", **options):
    model = tiny_model(family, **(WITH_MAMBA if family == "NemotronH" else {}))
    convert(model, **options)
    return model


def contents(folder):
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("NemotronH", {"linears": True, "quantize_activations": True}),
        ("NanoChat", {"format": "mxfp4_16", "linears": True, "scales": "best"}),
        ("Persimmon", {"format": "mxfp8", "allow_fp8": True}),
        ("Jais2", {"format": "mxfp8", "master_weights": True}),
    ],
)
def test_the_logits_come_back_bit_for_bit(tmp_path, family, options):
    model = converted(family, **options)
    wanted = model(TOKENS).logits
    # The second time it is a loaded model that is saved, over the files that it came from.
    for shard_size in ("20KB", "1GB"):
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        before, model = repr(model), from_pretrained(tmp_path)
        assert repr(model) == before
        assert torch.equal(model(TOKENS).logits, wanted)
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_copy_saves_itself_and_arguments_outrank_what_was_saved(tmp_path):
    converted(quantize_activations=True).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, quantize_activations=False)
    assert torch.equal(model(TOKENS).logits, converted()(TOKENS).logits)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.lm_head.weight.data.zero_()
        other.save_pretrained(tmp_path)
        assert not from_pretrained(tmp_path)(TOKENS).logits.any()


def test_transformers_own_loader_says_what_to_call(tmp_path, monkeypatch):
    converted().save_pretrained(tmp_path)
    from_pretrained(tmp_path)
    for _ in ("registered", "as in a process that never imported us"):
        with pytest.raises(ValueError, match=r"load it with cudnn_srelu.nn.from_pretrained"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "cudnn_srelu_packed", False)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_no_new_folder_and_harms_no_old_one(tmp_path, monkeypatch, failure):
    converted().save_pretrained(tmp_path / "old", max_shard_size="20KB")
    (tmp_path / "old" / "tokenizer.json").write_text("{}")
    before, model = contents(tmp_path), converted(format="mxfp8")

    def write_half(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(transformers.modeling_utils, "safe_save_file", write_half)
        for name in ("old", "new"):
            with pytest.raises(type(failure)):
                model.save_pretrained(tmp_path / name)
    assert contents(tmp_path) == before
    model.save_pretrained(tmp_path / "old")
    assert (tmp_path / "old" / "tokenizer.json").exists()
    assert torch.equal(from_pretrained(tmp_path / "old")(TOKENS).logits, model(TOKENS).logits)


def test_a_later_version_is_refused(tmp_path):
    converted().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="saved in version 2"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_stored_folder_gives_the_logits_that_were_saved_beside_it(version):
    folder = SAMPLES / version / "saved_model"
    saved = load_file(folder / "logits.safetensors")
    torch.testing.assert_close(from_pretrained(folder)(saved["tokens"]).logits, saved["logits"])
