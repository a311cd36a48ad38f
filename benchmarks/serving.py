"""Times a vLLM engine with its own NVFP4 kernels and with ours, on three models with random weights.

    python benchmarks/serving.py --output serving.json

Each engine starts twice: once to fill the caches of compiled kernels and graphs, and once to be timed. The JSON also
has each round's time by the wall clock, and says which kernels a step's time goes to.
At full depth a model takes up to 20 GB on disk, and an engine up to 35 GB on the GPU.
"""

import argparse
import collections
import contextlib
import json
import random
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import serving_models
from serving_engine import CONTENDERS, DEFAULT, FP8, OURS, PREFILL, Engine, Json, Kernel

from cudnn_srelu.cli.output import to_json
from cudnn_srelu.files import check_replaceable, replace_file, user_path
from cudnn_srelu.measure.machine import package_version, versions

BATCHES = (1, 16, 128)
GPU_ROUNDS = 3
WALL_ROUNDS = 21  # The host may set the pace, and its speed varies far more than the GPU's.
SCORED = 512  # tokens


class Row(NamedTuple):
    title: str
    batch: int | None
    wall_steps: int
    gpu_steps: int


ROWS = {
    **{f"decode_{n}": Row(f"Decode step, batch {n}", n, 32, 4) for n in BATCHES},
    "prefill": Row(f"Prefill of {PREFILL}", None, 2, 3),
}


def engine_arguments(config: Json, folder: Path) -> Json:
    return {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL + 128,
        "max_num_batched_tokens": PREFILL,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,  # or each prefill but the first would be free
        # With a cache of a given size, engines can start side by side. The share is then only checked to be free.
        "kv_cache_memory_bytes": serving_models.cache_bytes(config, max(BATCHES)),
        "gpu_memory_utilization": 0.05,
    }


def fill_caches(config: Json, contender: str, work: Path, arguments: Json) -> list[list[float]]:
    """Takes every kind of step once. Returns the log-probabilities of a prompt, and of its first half by itself."""
    prompt = random.Random(0).choices(range(config["vocab_size"]), k=SCORED)
    with Engine(work, contender, arguments) as engine:
        for row in ROWS.values():
            engine.call("wall_ms", row.batch, 1)
        return [engine.call("logprobs", each) for each in (prompt, prompt[: SCORED // 2])]


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=False))


def time_together(contenders: Sequence[str], work: Path, arguments: Json) -> dict[str, Json]:
    """Starts the engines side by side."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(contenders)) as pool:
            engines = list(pool.map(lambda each: stack.enter_context(Engine(work, each, arguments)), contenders))
        return dict(zip(contenders, time_in_turn(engines), strict=True))


def time_in_turn(engines: Sequence[Engine]) -> list[Json]:
    """Only one engine works at a time. They take turns in each round, so that a drift of the clocks meets them all."""
    results: list[Json] = [
        {"methods": each.methods, "start_up_s": each.start_up_s}
        | {figures: {} for figures in ("wall_ms", "wall_rounds_ms", "gpu_ms", "kernel_ms")}
        for each in engines
    ]
    for key, row in ROWS.items():
        timing = "wall_ms", row.batch, row.wall_steps
        rounds = [[each.call(*timing) for each in engines] for _ in range(1 + WALL_ROUNDS)]  # The first warms up.
        for result, times in zip(results, zip(*rounds[1:], strict=True), strict=True):
            result["wall_ms"][key], result["wall_rounds_ms"][key] = statistics.median(times), times
    for key, row in ROWS.items():
        rounds = [[each.call("kernels", row.batch, row.gpu_steps) for each in engines] for _ in range(GPU_ROUNDS)]
        for result, traces in zip(results, zip(*rounds, strict=True), strict=True):
            profiles = sorted((kernel_ms(each, row.gpu_steps) for each in traces), key=collections.Counter.total)
            median = profiles[GPU_ROUNDS // 2]
            result["gpu_ms"][key], result["kernel_ms"][key] = median.total(), dict(median.most_common())
    return results


def kernel_ms(trace: Sequence[Kernel], steps: int) -> collections.Counter:
    """Kernels overlap, under PDL and on the shared experts' stream. Each gets the time that it adds to earlier ones."""
    added: collections.Counter = collections.Counter()
    reached = float("-inf")
    for start, end, name in sorted(trace):
        added[name] += max(end - max(start, reached), 0) / steps / 1e3
        reached = max(reached, end)
    return added


def race(config: Json, contenders: Sequence[str], work: Path, jobs: int, more_arguments: Json) -> dict[str, Json]:
    serving_models.write(config, folder := work / "model")
    arguments = engine_arguments(config, folder) | more_arguments
    with ThreadPoolExecutor(jobs) as pool:
        logprobs = list(pool.map(lambda each: fill_caches(config, each, work, arguments), contenders))
    results = {}
    for first in range(0, len(contenders), jobs):
        results |= time_together(contenders[first : first + jobs], work, arguments)
    shutil.rmtree(folder)
    # In a random model, any change of rounding sends some tokens to other experts. Another length shows how much.
    for result, (whole, half) in zip(results.values(), logprobs, strict=True):
        result["logprob_difference"] = distance(whole, logprobs[0][0])
        result["own_logprob_difference"] = distance(whole, half)
    return results


def middle_half(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """Returns the quartiles of the rounds' own ratios, which show whether a lead is more than noise."""
    low, _, high = statistics.quantiles(a / b for a, b in zip(theirs, ours, strict=True))
    return f"{low:.2f} to {high:.2f}"


def table(title: str, results: dict[str, Json]) -> str:
    """Returns Markdown, with the default's time over ours."""
    lines = [
        f"| {title} | GPU: default, ms | Ours | Ratio | Wall clock: default, ms | Ours | Ratio | Half the rounds |",
        "| --- " * 8 + "|",
    ]
    for contender in [each for each in results if each != DEFAULT]:
        for key, row in ROWS.items():
            cells = [row.title + (", `allow_fp8`" if contender == FP8 else "")]
            for clock in ("gpu_ms", "wall_ms"):
                theirs, ours = results[DEFAULT][clock][key], results[contender][clock][key]
                cells += [f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}"]
            cells.append(middle_half(*(results[each]["wall_rounds_ms"][key] for each in (DEFAULT, contender))))
            lines.append(f"| {' | '.join(cells)} |")

    def each_ones(key: str, digits: int) -> str:
        return ", ".join(f"{contender} {result[key]:.{digits}f}" for contender, result in results.items())

    lines += ["", f"Start-up with warm caches, s: {each_ones('start_up_s', 1)}"]
    lines += [f"Mean difference from the default's log-probabilities: {each_ones('logprob_difference', 3)}"]
    lines += [f"And from its own, on half the prompt: {each_ones('own_logprob_difference', 3)}", ""]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=serving_models.MODELS, default=list(serving_models.MODELS))
    parser.add_argument("--layers", type=int, help="only the first so many; with few, the host sets the wall clock")
    parser.add_argument("--jobs", type=int, default=1, help="engines that start side by side, and are timed in turns")
    parser.add_argument("--llm", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    parser.add_argument("--keep", type=user_path, metavar="FOLDER", help="keep vLLM's logs and caches in this folder")
    parser.add_argument("--output", type=user_path, help="also write JSON to this file")
    args = parser.parse_args(argv)
    if args.jobs < 1 or (args.layers is not None and args.layers < 8):
        parser.error("--jobs must be at least 1, and --layers at least 8, which includes every kind of layer")
    if args.output:
        check_replaceable(args.output)

    report: Json = {
        "version": 1,
        "machine": versions() | {"vllm": package_version("vllm")},
        "llm": args.llm,
        "models": {},
    }
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(args.keep or scratch)
        for model in args.models:
            config = serving_models.config_of(model, args.layers)
            layers, contenders = config["num_hidden_layers"], CONTENDERS if model == "nano" else (DEFAULT, OURS)
            results = race(config, contenders, work / f"{model}-{layers}", args.jobs, args.llm)
            print(table(f"{model}, {layers} layers", results), flush=True)
            report["models"][model] = {"layers": layers, **results}
            if args.output:
                replace_file(args.output, to_json(report).encode())


if __name__ == "__main__":
    main()
