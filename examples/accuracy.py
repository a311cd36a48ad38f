"""Measure what each format and mode costs a trained language model, with every MLP projection quantized.

    python examples/accuracy.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The measure is the mean KL divergence of the next token from the fp32 model's, on Python's own reference manual unless
--text names a file. On a GPU the real kernels run. Only Hopper's take up allow_fp8, so elsewhere their rounding of both
operands is emulated, with fp32 sums. Needs transformers.
"""

import argparse
import contextlib
import itertools
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy, kl_div, linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from cudnn_srelu import quantize
from cudnn_srelu.cli.output import print_table, to_json
from cudnn_srelu.files import user_path
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.measure.rounding import rounded_rows, rounded_weights
from cudnn_srelu.nn import BlockScaledLinear
from cudnn_srelu.planning import pinned

FORMATS = ("nvfp4", "mxfp4", "mxfp8")
MODES = {
    "16-bit activations": {},
    "allow_fp8": {"allow_fp8": True},
    "quantize_activations": {"quantize_activations": True},
}


class EmulatedFp8(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = rounded_weights(weight), bias

    def forward(self, x):
        return linear(rounded_rows(x.bfloat16()).float(), self.weight, self.bias)


def windows_of(text, tokenizer, count, length):
    ids = tokenizer(" ".join(text.split()), verbose=False).input_ids
    if len(ids) < count * length:
        raise SystemExit(f"error: the text has {len(ids)} tokens, and {count} windows need {count * length}")
    return torch.tensor(ids[: count * length]).view(count, length)


def predictions(model, windows):
    return [model(window[None]).logits[0].log_softmax(dim=-1) for window in windows]


def scores(predicted, exact, windows):
    divergences = [kl_div(*pair, reduction="batchmean", log_target=True) for pair in zip(predicted, exact, strict=True)]
    losses = [cross_entropy(each[:-1], window[1:]) for each, window in zip(predicted, windows, strict=True)]
    return {"divergence": torch.stack(divergences).mean().item(), "perplexity": torch.stack(losses).mean().exp().item()}


@torch.no_grad()
def measure(model, windows, formats, emulate):
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name.endswith(("gate_proj", "up_proj", "down_proj"))
    }
    if not layers:
        raise SystemExit("error: the model has no linear layer named gate_proj, up_proj or down_proj")
    exact = predictions(model, windows)
    yield {"format": "fp32", "mode": "-", "emulated": False, **scores(exact, exact, windows)}
    for format, (mode, options) in itertools.product(formats, MODES.items()):
        emulated = emulate and mode == "allow_fp8"
        for name, layer in layers.items():
            weight = quantize(layer.weight, format, scales="best")  # as `convert` does
            if emulated:
                quantized = EmulatedFp8(weight, layer.bias)
            else:
                quantized = BlockScaledLinear.from_weights(weight, layer.bias, **options)
            model.set_submodule(name, quantized)
        # allow_fp8 is only a permission, which a small product might not take up.
        must_round = mode == "allow_fp8" and not emulated
        with pinned("hopper", {"method": "round"}) if must_round else contextlib.nullcontext():
            predicted = predictions(model, windows)
        yield {"format": format, "mode": mode, "emulated": emulated, **scores(predicted, exact, windows)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=user_path, help="a UTF-8 file")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--context", type=int, default=512, help="the tokens in a window")
    parser.add_argument("--emulate", action="store_true", help="emulate allow_fp8 on Hopper too")
    parser.add_argument("--output", type=user_path, help="also write JSON to this file")
    args = parser.parse_args(argv)
    if args.windows < 1 or args.context < 2:
        parser.error("it takes at least one window of two tokens")
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)

    device = local_device()
    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    text = args.text.read_text(encoding="utf-8-sig") if args.text else f"{topics['execmodel']} {topics['types']}"
    windows = windows_of(text, AutoTokenizer.from_pretrained(args.model), args.windows, args.context).to(device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    rows = list(measure(model, windows, args.formats, emulate=args.emulate or not on_hopper))
    cells = [
        [
            row["format"],
            row["mode"] + ", emulated" * row["emulated"],
            f"{row['divergence']:.4g}",
            f"{row['perplexity']:.3f}",
        ]
        for row in rows
    ]
    print(f"{args.model}, {windows.numel()} tokens, on {versions()['gpu'] if device.type == 'cuda' else 'the CPU'}")
    print_table(("weights", "mode", "KL divergence", "perplexity"), cells)
    if args.output:
        args.output.write_text(to_json({"version": 1, "machine": versions(), "model": args.model, "rows": rows}))


if __name__ == "__main__":
    main()
