"""Times a transformers model of AFM-4.5B's shape, with random weights, before and after `convert`.

    python benchmarks/generate.py --output generate.json

Two ways, one sequence each: eager `generate()`, where the host sets the pace, and the decode step on a static cache,
replayed from one CUDA graph. The two models take turns, and medians are kept.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cudnn_srelu.cli.output import to_json
from cudnn_srelu.files import check_replaceable, replace_file, user_path
from cudnn_srelu.jit.workers import Workers
from cudnn_srelu.measure.machine import local_device, package_version, versions
from cudnn_srelu.nn import SquaredReluMLP, convert

AFM = {
    "hidden_size": 2560,
    "intermediate_size": 18432,
    "num_hidden_layers": 36,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "vocab_size": 128004,
    "bos_token_id": None,
    "eos_token_id": None,  # so that no sequence ends early
}
PROMPT_TOKENS = 32


def compile_kernels(format: str, tokens: int) -> None:
    """Runs in a worker process, to fill the cache of compiled kernels on disk."""
    mlp = SquaredReluMLP(AFM["hidden_size"], AFM["intermediate_size"], format=format, device=local_device())
    mlp(torch.zeros(tokens, mlp.hidden_size, dtype=torch.bfloat16, device=local_device()))


def random_models(format: str, sizes: dict[str, Any]) -> dict[str, Any]:
    from transformers import ArceeConfig, AutoModelForCausalLM

    def build() -> Any:
        torch.manual_seed(0)
        with local_device():
            return AutoModelForCausalLM.from_config(ArceeConfig(**sizes), dtype=torch.bfloat16).eval()

    plain, converted = build(), build()
    report = convert(converted, format)
    if len(report.swapped) != sizes["num_hidden_layers"]:
        raise SystemExit(f"error: not every MLP was converted: {report}")
    return {"bf16": plain, format: converted}


def milliseconds(task: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    task()
    wait()
    return 1e3 * (time.perf_counter() - start)


def time_generate(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    """For each new token. The first comes from the prompt's pass."""
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": False}
    return milliseconds(functools.partial(model.generate, prompt, **options)) / tokens


class Decoder:
    """Greedy decoding whose whole state stays in place, so that a step can be captured."""

    def __init__(self, model: Any, prompt: torch.Tensor, tokens: int) -> None:
        from transformers import StaticCache

        self._model, self._prompt, self._tokens = model, prompt, tokens
        self._cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + tokens)
        self._token = prompt.new_zeros((1, 1))
        self._step: Callable[[], Any] = functools.partial(self._advance, self._token)
        self.logits = torch.zeros(model.config.vocab_size, device=prompt.device)

    def _advance(self, ids: torch.Tensor) -> None:
        self.logits.copy_(self._model(ids, past_key_values=self._cache, use_cache=True).logits[0, -1])
        self._token.copy_(self.logits.argmax())

    def _start(self) -> None:
        self._cache.reset()
        self._advance(self._prompt)

    def capture(self) -> None:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._start()
            self._step()  # makes whatever a library keeps for this stream
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        self._step = graph.replay

    def time(self, tokens: int | None = None) -> float:
        """For each step after the prompt's."""
        steps = range(tokens or self._tokens)
        self._start()
        return milliseconds(lambda: [self._step() for _ in steps]) / len(steps)


def captured(decoder: Decoder, tokens: int) -> Decoder:
    """Once the graph has given the logits that eager steps give. On a CPU the steps stay eager."""
    decoder.time(tokens)
    eager = decoder.logits.clone()
    if eager.is_cuda:
        decoder.capture()
    decoder.time(tokens)
    if not (error := float((decoder.logits - eager).norm() / eager.norm())) < 2**-6:
        raise SystemExit(f"error: the logits from the graph differ from the eager ones by {error:.3g} of their norm")
    return decoder


def medians_in_turn(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in timers}


@torch.no_grad()
def main(argv: Sequence[str] | None = None, sizes: dict[str, Any] = AFM) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="nvfp4", choices=["nvfp4", "mxfp4", "mxfp8"])
    parser.add_argument("--tokens", type=int, default=24, help="new tokens in each round")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--output", type=user_path, help="also write JSON to this file")
    args = parser.parse_args(argv)
    if min(args.tokens, args.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    if args.output:
        check_replaceable(args.output)

    device = local_device()
    with Workers(2) as workers:
        counts = (1, PROMPT_TOKENS) if device.type == "cuda" else ()
        compiling = [workers.submit(compile_kernels, args.format, count) for count in counts]
        models = random_models(args.format, sizes)
        prompt = torch.randint(sizes["vocab_size"], (1, PROMPT_TOKENS), device=device)
        for each in compiling:
            each.result()

    times = {}

    def measure(way: str, timers: dict[str, Callable[[], float]]) -> None:
        times[way] = medians_in_turn(timers, args.rounds)
        before, after = times[way].values()
        print(
            f"{way}: {before:.2f} ms a token in bf16, {after:.2f} in {args.format}: {before / after:.2f}×", flush=True
        )

    eager = {name: functools.partial(time_generate, model, prompt, args.tokens) for name, model in models.items()}
    medians_in_turn(eager, 1)  # plans attention for every length
    measure("generate", eager)
    decoders = {
        name: captured(Decoder(model, prompt, args.tokens), min(args.tokens, 3)) for name, model in models.items()
    }
    measure("graph", {name: decoder.time for name, decoder in decoders.items()})
    if args.output:
        machine = versions() | {"transformers": package_version("transformers")}
        replace_file(args.output, to_json({"version": 1, "machine": machine, "milliseconds": times}).encode())


if __name__ == "__main__":
    main()
