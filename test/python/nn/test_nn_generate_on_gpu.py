"""From a folder with layers of real sizes to generated tokens, against transformers on the dequantized weights."""

import pytest
import torch
from exporters import reference
from mlp_oracle import assert_close

from cudnn_srelu.dispatch.observers import record
from cudnn_srelu.nn import convert, export, from_pretrained

transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.* were quantized again")]

DEVICE = "cuda"
PROMPT, NEW = 12, 4
CONFIGS = {
    # Nemotron 3 Nano, with fewer experts.
    "NemotronH": {
        "hidden_size": 2688,
        "layers_block_type": ["mamba", "attention", "moe"],
        "n_routed_experts": 8,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "chunk_size": 16,
        "num_key_value_heads": 2,
    },
    "Arcee": {  # AFM-4.5B
        "hidden_size": 2560,
        "intermediate_size": 18432,
        "num_hidden_layers": 1,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
    },
}


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_a_loaded_model_generates_eagerly_and_on_a_static_cache(tmp_path, family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=512, bos_token_id=1, eos_token_id=2, **CONFIGS[family])
    with torch.device(DEVICE):
        source = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    convert(source, "nvfp4", linears=True)
    export(source, tmp_path)

    model = from_pretrained(tmp_path, device_map=DEVICE, dtype=torch.float32)
    plain, prompt = reference(tmp_path).to(DEVICE), torch.randint(3, 512, (1, PROMPT), device=DEVICE)
    options = {"min_new_tokens": NEW, "max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    for cache in ("dynamic", "static"):
        with record() as launches:
            result = model.generate(prompt, cache_implementation=cache, **options)
        wanted = plain(result.sequences).logits[0, PROMPT - 1 : -1]
        assert_close(torch.cat(result.logits), wanted, f"the logits on a {cache} cache")
        assert launches and all(each.device.is_gpu for each in launches)
