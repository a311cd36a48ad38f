"""Checks a prompt's log-probabilities from vLLM with our kernels against those with its own, on a trained model.

    python benchmarks/serving_logprobs.py

The model is quantized by `cudnn-srelu quantize`. Rounding to 16 bits parts any two engines, so each is also compared
with the same weights in fp32, and ours may be at most half as far again from those as the default is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from serving_engine import DEFAULT, OURS, Engine
from transformers import AutoTokenizer

from cudnn_srelu.nn import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["exceptions"] + topics["objects"]  # English prose that every Python has

Scorer = Callable[[str, Path, list[int]], list[float]]  # from a contender, a folder and a prompt


def compare(model: str, tokens: int, work: Path, score: Scorer) -> dict[str, float]:
    """Returns mean absolute differences. Exits if ours is too far."""
    folder = work / "model"
    subprocess.run([sys.executable, "-m", "cudnn_srelu.cli", "quantize", model, "-o", folder], check=True)
    prompt = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"][:tokens]
    exact = from_pretrained(folder, dtype=torch.float32)
    exact.dequantize()
    with torch.inference_mode():
        wanted = logprobs_of(exact(torch.tensor([prompt], device=exact.device)).logits[0], prompt)
    theirs, ours = (torch.tensor(score(contender, folder, prompt)) for contender in (DEFAULT, OURS))
    pairs = {
        "ours from the default": (ours, theirs),
        "ours from fp32": (ours, wanted),
        "the default from fp32": (theirs, wanted),
    }
    distances = {name: (a - b).abs().mean().item() for name, (a, b) in pairs.items()}
    print(f"Over {len(wanted)} tokens, whose mean log-probability is {wanted.mean():.3f}:")
    print("\n".join(f"  {name}: {distance:.4f}" for name, distance in distances.items()))
    if not distances["ours from fp32"] <= 1.5 * distances["the default from fp32"]:
        raise SystemExit("error: our log-probabilities are too far from those in fp32")
    return distances


def logprobs_of(logits: torch.Tensor, prompt: list[int]) -> torch.Tensor:
    return logits[:-1].float().log_softmax(-1).cpu().gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder or a hub id, unquantized")
    parser.add_argument("--llm", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    args = parser.parse_args()

    def score(contender: str, folder: Path, prompt: list[int]) -> list[float]:
        arguments = {"model": str(folder), "max_model_len": 1024, "gpu_memory_utilization": 0.3, **args.llm}
        with Engine(folder.parent, contender, arguments) as engine:
            return engine.call("logprobs", prompt)

    with tempfile.TemporaryDirectory() as work:
        compare(args.model, 512, Path(work), score)


if __name__ == "__main__":
    main()
