"""Train a small squared-ReLU language model in bf16 and through MXFP8, then quantize the bf16 one to each format.

    python examples/train_language_model.py --output training.png

The text is Python's own reference manual, unless --text names a file. Tokens are bytes.
"""

import argparse
import copy
import itertools
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from cudnn_srelu.cli.output import print_table, to_json
from cudnn_srelu.files import user_path
from cudnn_srelu.jit.workers import Workers
from cudnn_srelu.measure.machine import local_device, versions
from cudnn_srelu.nn import convert

HEAD_SIZE = 32
INFERENCE = list(itertools.product(("mxfp8", "nvfp4", "mxfp4"), (False, True)))


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return self.down_proj(self.up_proj(x).relu().square())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = MLP(width)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Parameter(0.05 * torch.randn(context, width))
        nn.init.normal_(self.tokens.weight, std=0.05)
        self.layers = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows):
        """The mean loss of predicting each byte of `(batch, context + 1)` windows from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            logits = self.layers(self.tokens(windows[:, :-1]) + self.positions)
        return cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def read_text(file):
    if file is not None:
        return file.read_bytes()
    # Topics repeat one another, and a repeat would leak into the held-out text.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(paragraphs).encode()


def converted(model, format, quantized, trainable=False):
    model = copy.deepcopy(model)
    report = convert(model, format, quantize_activations=quantized, master_weights=trainable)
    assert report.swapped and not report.skipped, report
    return model


def train(model, text, args):
    windows = text.unfold(0, args.context + 1, 1)
    starts = torch.randint(len(windows), (args.steps, args.batch), generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / args.steps, 1.0, 2 - 2 * step / args.steps)
    )
    losses = []
    for batch in starts.to(text.device):
        loss = model(windows[batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def perplexity(model, text, args):
    windows = text.unfold(0, args.context + 1, args.context)
    batches = windows[: len(windows) // args.batch * args.batch].split(args.batch)
    return math.exp(torch.stack([model(batch) for batch in batches]).mean())


def compile_kernels(args, format, quantized, trainable=False):
    """Runs in a worker process, to fill the cache of compiled kernels on disk."""
    device = local_device()
    block = converted(nn.Sequential(MLP(args.width)).to(device), format, quantized, trainable)
    y = block(torch.randn(args.batch * args.context, args.width, dtype=torch.bfloat16, device=device))
    if trainable:
        y.sum().backward()


def plot(losses, file):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in losses.items():
        axes.plot(range(1, len(curve) + 1), curve, label=name, linewidth=1, alpha=0.8)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)", title="The same start and batches")
    axes.legend()
    figure.savefig(file, dpi=130)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=user_path, default=Path("training.png"), help="the plot; JSON goes beside it")
    parser.add_argument("--text", type=user_path)
    for name, default in (("steps", 400), ("batch", 32), ("context", 128), ("width", 256), ("layers", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    jobs = os.cpu_count() - 1 if torch.cuda.is_available() else 0
    parser.add_argument("--jobs", type=int, default=jobs, help="compiling processes")
    args = parser.parse_args(argv)
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    return args


def main(argv=None):
    args, device = parse(argv), local_device()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    raw, needed = read_text(args.text), 10 * (args.batch * args.context + 1)
    if len(raw) < needed:
        raise SystemExit(f"the text has {len(raw)} bytes; holding out a tenth of it needs {needed}")

    cases = [("mxfp8", True, True), *INFERENCE] if args.jobs else []
    with Workers(max(min(args.jobs, len(cases)), 1)) as workers:
        compiling = [workers.submit(compile_kernels, args, *case) for case in cases]
        text = torch.frombuffer(bytearray(raw), dtype=torch.uint8).to(device, torch.int64)
        seen, held_out = text[: -(len(text) // 10)], text[-(len(text) // 10) :]
        torch.manual_seed(0)
        plain = LanguageModel(args.width, args.layers, args.context).to(device)
        ours = converted(plain, "mxfp8", quantized=True, trainable=True)
        losses = {"bf16": train(plain, seen, args)}
        for each in compiling:
            each.result()
    losses["mxfp8"] = train(ours, seen, args)

    models = {("bf16", "bf16", False): plain, ("mxfp8", "mxfp8", True): ours}
    models |= {("bf16", *variant): converted(plain, *variant) for variant in INFERENCE}
    rows = [
        {
            "trained_in": trained_in,
            "weights": format,
            "activations": "quantized" if quantized else "16-bit",
            "perplexity": round(perplexity(model, held_out, args), 4),
        }
        for (trained_in, format, quantized), model in models.items()
    ]
    print_table(
        ("trained in", "MLP weights", "activations", "held-out perplexity per byte"),
        [[str(value) for value in row.values()] for row in rows],
    )
    plot(losses, args.output)
    result = {"version": 1, "machine": versions(), "text_bytes": len(raw), "rows": rows, "losses": losses}
    args.output.with_suffix(".json").write_text(to_json(result))
    print(f"wrote {args.output} and {args.output.with_suffix('.json')}")


if __name__ == "__main__":
    main()
