"""The models of `serving.py`, as ModelOpt's NVFP4 folders with random weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from cudnn_srelu import quantize
from cudnn_srelu.formats.tensor import row_major_scales

Config = dict[str, Any]
Tensors = Iterator[tuple[str, torch.Tensor]]

_NEMOTRON_H = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "num_hidden_layers": 52,
    "vocab_size": 131072,
    "num_attention_heads": 32,
    "mlp_hidden_act": "relu2",
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "chunk_size": 128,
}
MODELS: dict[str, Config] = {
    # Nemotron 3 Nano. In a pattern, M is Mamba, * is attention, E is experts and - is an MLP.
    "nano": {
        **_NEMOTRON_H,
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "intermediate_size": 1856,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
    },
    # Nemotron-H 8B.
    "dense": {
        **_NEMOTRON_H,
        "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5,
        "hidden_size": 4096,
        "num_key_value_heads": 8,
        "mamba_num_heads": 128,
        "intermediate_size": 21504,
    },
    # Qwen3.6-35B's depth, width and experts, with Qwen3's plain attention in every layer.
    "gated": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 40,
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "hidden_act": "silu",
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
_COMMON = {"head_dim": 128, "dtype": "bfloat16", "max_position_embeddings": 8192, "tie_word_embeddings": False}
_UNQUANTIZED = ["lm_head", "*.conv1d", "*.gate", "*.shared_expert_gate"]
_NVFP4_RANGE = 6 * 448
_OUTPUT_GAIN = 0.25  # Each layer adds only a little, so that tokens stay distinct and meet different experts.


def config_of(model: str, layers: int | None = None) -> Config:
    """With fewer layers the vocabulary shrinks too, so that the head keeps its share of a step."""
    config = _COMMON | MODELS[model]
    depth = config["num_hidden_layers"]
    layers = min(layers or depth, depth)
    config |= {"num_hidden_layers": layers, "vocab_size": config["vocab_size"] * layers // depth // 128 * 128}
    if pattern := config.get("hybrid_override_pattern"):
        config["hybrid_override_pattern"] = pattern[:layers]
    return config


def cache_bytes(config: Config, requests: int) -> int:
    """Returns enough for short requests. In a hybrid model, every page of the cache is as large as Mamba's state."""
    state = 4 * config.get("mamba_num_heads", 0) * config.get("mamba_head_dim", 0) * config.get("ssm_state_size", 0)
    pattern = config.get("hybrid_override_pattern", "*" * config["num_hidden_layers"])
    pages = pattern.count("M") + 2 * pattern.count("*")  # Mamba's layers are padded to groups as large as attention's.
    return int(1.15 * max(state, 1 << 18) * pages * (requests + 16))


def write(config: Config, folder: Path) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        files = _nemotron_h(config) if config["model_type"] == "nemotron_h" else _qwen(config)
        for index, tensors in enumerate(files):
            save_file({name: each.to("cpu", copy=True) for name, each in tensors}, folder / f"{index:02}.safetensors")
    torch.cuda.empty_cache()
    scheme = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": _UNQUANTIZED}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": scheme}))
    (folder / "config.json").write_text(json.dumps(config))


def _nemotron_h(config: Config) -> Iterator[Tensors]:
    def layer(name: str, kind: str) -> Tensors:
        mixer, hidden = f"{name}.mixer", config["hidden_size"]
        yield f"{name}.norm.weight", _ones(hidden)
        if kind == "M":
            yield from _mamba(mixer, config)
        elif kind == "*":
            yield from _attention(mixer, config)
        elif kind == "-":
            yield from _mlps([mixer], hidden, config["intermediate_size"])
        else:
            count = config["n_routed_experts"]
            yield f"{mixer}.gate.weight", _normal(count, hidden)
            yield f"{mixer}.gate.e_score_correction_bias", torch.zeros(count)
            yield from _mlps([f"{mixer}.shared_experts"], hidden, config["moe_shared_expert_intermediate_size"])
            yield from _mlps([f"{mixer}.experts.{i}" for i in range(count)], hidden, config["moe_intermediate_size"])

    yield _ends("backbone.embeddings", "backbone.norm_f", config)
    for index, kind in enumerate(config["hybrid_override_pattern"]):
        yield layer(f"backbone.layers.{index}", kind)


def _qwen(config: Config) -> Iterator[Tensors]:
    def layer(name: str) -> Tensors:
        hidden, count, mlp = config["hidden_size"], config["num_experts"], f"{name}.mlp"
        yield from ((f"{name}.{each}_layernorm.weight", _ones(hidden)) for each in ("input", "post_attention"))
        yield from ((f"{name}.self_attn.{each}_norm.weight", _ones(config["head_dim"])) for each in "qk")
        yield from _attention(f"{name}.self_attn", config)
        yield f"{mlp}.gate.weight", _normal(count, hidden)
        yield f"{mlp}.shared_expert_gate.weight", _normal(1, hidden)
        yield from _mlps([f"{mlp}.shared_expert"], hidden, config["shared_expert_intermediate_size"], is_gated=True)
        experts = [f"{mlp}.experts.{i}" for i in range(count)]
        yield from _mlps(experts, hidden, config["moe_intermediate_size"], is_gated=True)

    yield _ends("model.embed_tokens", "model.norm", config)
    for index in range(config["num_hidden_layers"]):
        yield layer(f"model.layers.{index}")


def _ends(embedding: str, norm: str, config: Config) -> Tensors:
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    yield f"{embedding}.weight", _normal(vocabulary, hidden, gain=hidden**0.5)
    yield f"{norm}.weight", _ones(hidden)
    yield "lm_head.weight", _normal(vocabulary, hidden)


def _attention(name: str, config: Config) -> Tensors:
    hidden = config["hidden_size"]
    queries, keys = (config[f"num_{each}_heads"] * config["head_dim"] for each in ("attention", "key_value"))
    for part, width in zip("qkv", (queries, keys, keys), strict=True):
        yield from _linears([f"{name}.{part}_proj"], width, hidden)
    yield from _linears([f"{name}.o_proj"], hidden, queries, _OUTPUT_GAIN)


def _mamba(name: str, config: Config) -> Tensors:
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    width = heads * config["mamba_head_dim"]
    channels = width + 2 * config["n_groups"] * config["ssm_state_size"]
    yield from _linears([f"{name}.in_proj"], width + channels + heads, hidden)
    yield from _linears([f"{name}.out_proj"], hidden, width, _OUTPUT_GAIN)
    yield f"{name}.conv1d.weight", _normal(channels, config["conv_kernel"])[:, None]
    yield f"{name}.conv1d.bias", 0 * _ones(channels)
    yield f"{name}.A_log", torch.empty(heads).uniform_(0, 2.5)
    yield f"{name}.dt_bias", -4 * _ones(heads)
    yield f"{name}.D", _ones(heads)
    yield f"{name}.norm.weight", _ones(width)


def _mlps(names: list[str], hidden: int, width: int, is_gated: bool = False) -> Tensors:
    for part in ("gate", "up") if is_gated else ("up",):
        yield from _linears([f"{name}.{part}_proj" for name in names], width, hidden)
    yield from _linears([f"{name}.down_proj" for name in names], hidden, width, _OUTPUT_GAIN)


def _linears(names: list[str], n: int, k: int, gain: float = 1.0) -> Tensors:
    """Layers that vLLM fuses get the same global scale, as its own methods need."""
    global_scale = 8 * gain * k**-0.5 / _NVFP4_RANGE
    matrix = quantize(_normal(len(names) * n, k, gain), "nvfp4", global_scale=global_scale)
    codes, scales = matrix.data.view(torch.uint8)[..., 0].cpu(), row_major_scales(matrix)[0].view(torch.uint8).cpu()
    for name, own_codes, own_scales in zip(names, codes.split(n), scales.split(n), strict=True):
        yield f"{name}.weight", own_codes
        yield f"{name}.weight_scale", own_scales.view(torch.float8_e4m3fn)
        yield f"{name}.weight_scale_2", torch.tensor(global_scale, device="cpu")
        yield f"{name}.input_scale", torch.tensor(64 / _NVFP4_RANGE, device="cpu")


def _normal(n: int, k: int, gain: float = 1.0) -> torch.Tensor:
    """Returns a weight that multiplies the size of its input by `gain`."""
    return torch.empty(n, k, dtype=torch.bfloat16).normal_(std=gain * k**-0.5)


def _ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)
