"""The serving benchmarks, as far as they go without a GPU: real folders, arguments and layers, but no engine."""

import importlib
import importlib.util
import json
import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM; see docs/vllm.md", allow_module_level=True)

import torch
import vllm_on_cpu  # before vLLM, whose environment it sets

# isort: split
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm_checks import check_model, served
from vllm_on_cpu import FLAG, call, configure, loaded

NARROW = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 64),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("n_routed_experts", "num_experts"), 4),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
    "mamba_num_heads": 8,
    "vocab_size": 128,
}


@pytest.fixture(autouse=True)
def benchmark(monkeypatch, tmp_path):
    """Imports one by name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    with vllm_on_cpu.stubbed():
        yield importlib.import_module


@pytest.mark.parametrize(("name", "layers", "ours"), [("nano", 6, 14), ("dense", 8, 16), ("gated", 1, 5)])
def test_vllm_takes_each_model_and_the_engines_arguments(benchmark, tmp_path, name, layers, ours):
    models, folder = benchmark("serving_models"), tmp_path / "model"
    whole = models.config_of(name)
    assert len(whole.get("hybrid_override_pattern", "*" * 40)) == whole["num_hidden_layers"]
    sizes = {key: NARROW.get(key, value) for key, value in models.config_of(name, layers).items()}
    models.write(sizes, folder)
    arguments = benchmark("serving").engine_arguments(sizes, folder)
    EngineArgs(**arguments, quantization=FLAG[1], enforce_eager=True).create_engine_config()
    with loaded(config := configure(folder, *FLAG), tmp_path / "rendezvous") as model:
        assert len(check_model(config, model, folder)) == ours


class StandInLLM:
    """Stands for `vllm.LLM` and its engine. On its own clock the default takes 3 ms to decode, and 6 ms to prefill."""

    now = 0.0

    def __init__(self, quantization, **_):
        self.is_ours, self.llm_engine, self.tokens_left = quantization is not None, self, {}
        self.model_config = SimpleNamespace(get_vocab_size=lambda: 128)

    def apply_model(self, _):
        return [["CudnnSreluLinearMethod" if self.is_ours else "ModelOptLinearMethod"]]

    def add_request(self, request, prompt, sampling):
        self.tokens_left[request] = sampling.max_tokens

    def has_unfinished_requests(self):
        return any(self.tokens_left.values())

    def step(self):
        StandInLLM.now += 3e-3 / (1 + self.is_ours)
        self.tokens_left = {request: left - 1 for request, left in self.tokens_left.items() if left}
        return list(self.tokens_left)

    def generate(self, prompt, sampling, use_tqdm):
        StandInLLM.now += 6e-3 / (1 + self.is_ours)
        scored = [{token: SimpleNamespace(logprob=-1 - self.is_ours / 8)} for token in prompt["prompt_token_ids"]]
        return [SimpleNamespace(prompt_logprobs=scored)]


def test_the_table_has_the_defaults_time_over_ours(benchmark, monkeypatch, tmp_path, capsys):
    engine = benchmark("serving_engine")

    def as_a_thread(command, **_):
        thread = threading.Thread(target=engine.serve, args=[Connection(os.dup(int(command[-1])))])
        thread.start()
        return SimpleNamespace(wait=thread.join)

    def kernels(served, batch, steps):
        busy = 1e3 * steps * served.wall_ms(batch, steps) / 3
        return [(busy / 2, busy, "second"), (0, 3 * busy / 4, "first"), (1, 2, "hidden")]

    monkeypatch.setitem(vars(vllm), "LLM", StandInLLM)
    monkeypatch.setattr(engine, "subprocess", SimpleNamespace(Popen=as_a_thread))
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=lambda: StandInLLM.now))
    monkeypatch.setattr(engine._Served, "kernels", kernels)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(benchmark("serving_models"), "write", lambda config, folder: folder.mkdir(parents=True))
    benchmark("serving").main(["--models", "nano", "--jobs", "2", "--output", str(tmp_path / "serving.json")])

    printed = capsys.readouterr().out
    assert "| Decode step, batch 128 | 1.00 | 0.50 | 2.00 | 3.00 | 1.50 | 2.00 | 2.00 to 2.00 |" in printed
    assert "| Prefill of 4096, `allow_fp8` | 2.00 | 1.00 | 2.00 | 6.00 | 3.00 | 2.00 |" in printed
    ours = json.loads((tmp_path / "serving.json").read_text())["models"]["nano"]["cudnn_srelu"]
    assert (ours["logprob_difference"], ours["own_logprob_difference"]) == (1 / 8, 0)
    assert ours["kernel_ms"]["prefill"] == pytest.approx({"first": 0.75, "second": 0.25, "hidden": 0})


def test_the_spread_compares_each_round_with_its_own_turn(benchmark):
    """The host's speed drifts sevenfold, and two rounds are disturbed."""
    ours = [1, 2, 3, 4, 5, 6, 7]
    theirs = [time * ratio for time, ratio in zip(ours, [1.3, 9, 1.1, 1.2, 0.1, 1.2, 1.2], strict=True)]
    assert benchmark("serving").middle_half(theirs, ours) == "1.10 to 1.30"


class InTorch:
    """Takes the place of the CUDA kernel in vLLM's own method, and reads the weights as its emulation does."""

    def __init__(self, **_):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        parts = layer.weight.data, layer.weight_scale, layer.weight_global_scale
        layer.values = dequantize_to_dtype(*parts, torch.float32, swizzle=False)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x.float(), layer.values, bias).to(x.dtype)


@pytest.mark.soak
def test_a_trained_models_logprobs_agree_with_the_defaults(benchmark, monkeypatch, tmp_path):
    script = benchmark("serving_logprobs")
    monkeypatch.setattr(modelopt, "init_nvfp4_linear_kernel", InTorch)

    def score(contender, folder, prompt):
        config = configure(
            folder, *FLAG * (contender == script.OURS), "--max-model-len", "512", "--max-num-batched-tokens", "512"
        )
        with loaded(config, tmp_path / f"{contender}-rendezvous") as model:
            assert len(served(model)) == (4 * 30 if contender == script.OURS else 0)
            hidden = call(config, model, torch.tensor(prompt), torch.arange(len(prompt)))
            return script.logprobs_of(model.compute_logits(hidden), prompt).tolist()

    assert script.compare(script.MODEL, 256, tmp_path, score)["ours from the default"] < 0.1
